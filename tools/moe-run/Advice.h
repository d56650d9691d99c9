//===- Advice.h - What `--explain` adds to a plan ---------------*- C++ -*-===//

#ifndef MOE_RUN_ADVICE_H
#define MOE_RUN_ADVICE_H

#include "Layer.h"

namespace moerun {

/// Forecasts within this factor of each other do not tell which is faster.
/// It is the most that shows as 1.05.
constexpr double kTie = 1.055;

struct Advice {
  /// The plan to take from a count of tokens on, until the next one's.
  struct Leader {
    int64_t tokens;
    mlir::moe::Sharding sharding;
  };
  std::vector<Leader> leaders;
  /// The largest count that was weighed for them.
  int64_t mostTokens = 0;
  /// Where no plan fits in memory, the fewest ranks on which one does.
  std::optional<int64_t> neededRanks;
};

/// Plans the layer again, for other counts of tokens or of ranks.
Result<Advice> advise(const Layer &layer, const driver::ProgramRequest &request,
                      const mlir::moe::ShardingPlan &plan);

} // namespace moerun

#endif // MOE_RUN_ADVICE_H
