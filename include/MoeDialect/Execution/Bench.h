//===- Bench.h - Timing a layer ---------------------------------*- C++ -*-===//

#ifndef MOEDIALECT_EXECUTION_BENCH_H
#define MOEDIALECT_EXECUTION_BENCH_H

#include "MoeDialect/Execution/Runner.h"
#include "MoeDialect/Reference/Reference.h"

namespace mlir::moe::execution {

/// Times are microseconds for one forward.
struct BenchResult {
  double median = 0;
  double floor = 0;
  double teraflops = 0;
  double gigabytesPerSecond = 0;
  /// What each kernel adds to the time of those before it.
  std::vector<double> kernels;
};

/// Batches of one size on the device, which timed forwards take in turn.
struct Workload {
  int64_t numTokens = 0;
  std::vector<DeviceBatch> inputs;
  /// The mean over the batches.
  LayerCost cost{0, 0};
};

/// `getBatch` gives the input of each forward. Only the floor and the rates of
/// `bench` need the cost.
Result<Workload> makeWorkload(Runner &runner, int64_t numTokens,
                              BatchSource getBatch, bool hasCost);

/// `quick` takes the fewest replays, and leaves the kernels' times out. So do
/// several ranks, which must all make the same calls.
Result<BenchResult> bench(Runner &runner, const Workload &workload, bool quick);

/// The time of each rank's kernels, without the exchanges, in microseconds.
struct RankTimes {
  /// The mean over the batches, for each rank.
  std::vector<double> means;
  /// The mean over the batches of the time of each batch's slowest rank.
  double slowest = 0;
};

/// The ranks run the workload together. Then each repeats it on what it has
/// received, while the others rest. All must call it.
Result<RankTimes> timeRanks(Runner &runner, const Workload &workload,
                            bool quick);

/// The time of an all-gather of `bytes` from each rank, which all must call it.
/// The runner must have been prepared.
Result<double> timeAllGather(Runner &runner, int64_t bytes);

} // namespace mlir::moe::execution

#endif // MOEDIALECT_EXECUTION_BENCH_H
