//===- Bench.h - Timing a layer ---------------------------------*- C++ -*-===//

#ifndef MOE_RUN_BENCH_H
#define MOE_RUN_BENCH_H

#include "Runner.h"

namespace moerun {

/// Times are microseconds for one forward.
struct BenchResult {
  double median = 0;
  double floor = 0;
  double teraflops = 0;
  double gigabytesPerSecond = 0;
  /// What each kernel adds to the time of those before it.
  std::vector<double> kernels;
};

/// Times forwards of `input`. With a `seed`, random batches of the same size
/// run in between, so that the cache does not hold the weights.
Result<BenchResult> bench(Runner &runner, const Batch &input,
                          std::optional<uint64_t> seed);

} // namespace moerun

#endif // MOE_RUN_BENCH_H
