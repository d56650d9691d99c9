//===- Planner.h - Choosing how to shard a layer ----------------*- C++ -*-===//

#ifndef MOEDIALECT_TRANSFORMS_PLANNER_H
#define MOEDIALECT_TRANSFORMS_PLANNER_H

#include "MoeDialect/Moe/Moe.h"
#include "MoeDialect/Transforms/Passes.h"
#include "MoeRuntime/Result.h"

namespace mlir::moe {

struct Sharding {
  int64_t ep = 1;
  int64_t tp = 1;
  TokenLayout tokens = TokenLayout::Replicated;
  /// As on `moe.send`; none for the `local` dispatcher.
  SmallVector<Dispatcher> dispatchers{};
  SmallVector<int64_t> limits{};
  bool usesPeerMemory = false;
  /// As on `moe.all_reduce`; a limit of 0 is none.
  int64_t peerLimit = 0;
  bool isOrdered = false;
  /// As `moe.pipelined_above`; 0 if no chunk is.
  int64_t pipelinedAbove = 0;
  /// Whether the result is whole, and not each rank's part of a sum.
  bool reduces = true;
  /// Whether a shared expert may run among the routed ones.
  bool foldsShared = true;
  /// The most tokens of one chunk of a forward; 0 leaves it open.
  int64_t chunkTokens = 0;

  /// As in `low-latency to 128, then all-to-all`.
  std::string describeDispatchers() const;
};

/// The bytes that a rank sends: some whatever the routing, and more for each
/// time that a token goes to another rank.
struct Traffic {
  double fixedBytes = 0;
  /// For uniform routing.
  double rows = 0;
  int64_t rowBytes = 0;

  double getBytes() const {
    return fixedBytes + rows * static_cast<double>(rowBytes);
  }
};

/// The size of a batch. Split tokens may be uneven, or fewer than the ranks.
struct BatchSize {
  /// The most that any rank has, and the mean rank's share of that.
  int64_t tokens = 0;
  double fill = 1;

  bool isSameSize(const BatchSize &other) const {
    return tokens == other.tokens && fill == other.fill;
  }
  /// The tokens of a rank, as a fraction if some ranks have none.
  std::string describeTokens() const;
};

/// One forward. Times are in microseconds.
struct Forecast : BatchSize {
  /// Of the busiest rank, which all wait for, and of the average one under
  /// uniform routing.
  double compute = 0;
  double meanCompute = 0;
  /// Modelled from the machine's figures.
  double link = 0;
  /// Less than the sum, where the two overlap.
  double total = 0;
  /// Of a whole forward on the ranks at hand, if it has been timed.
  std::optional<double> measured{};
  Traffic traffic{};
};

struct Candidate {
  Sharding sharding;
  /// Empty if it is possible.
  std::string rejection{};
  /// Of one rank; the second includes symmetric memory.
  int64_t weightBytes = 0;
  int64_t workspaceBytes = 0;
  std::vector<Forecast> forecasts{};

  /// The geometric mean of the forecasts' totals, and that of their measured
  /// times if all have one.
  double getScore() const;
  std::optional<double> getMeasuredScore() const;
  /// What a rank needs for so many layers.
  double getBytes(int64_t numLayers) const {
    return static_cast<double>(weightBytes) * static_cast<double>(numLayers) +
           static_cast<double>(workspaceBytes);
  }
};

struct ShardingPlan {
  std::string machine;
  /// Of one GPU, and the layers that must fit in it.
  double memoryBytes;
  int64_t numLayers;
  int64_t ranksPerNode;
  std::vector<Candidate> candidates{};
  /// Absent if all are rejected.
  std::optional<size_t> chosen{};

  /// The candidates that compete, from the fastest on. Those that were measured
  /// come first, and those that only lack memory last.
  std::vector<const Candidate *> rank() const;
  /// The one that needs the least memory; null if none can be built.
  const Candidate *findSmallest() const;
  /// The chosen sharding, or why there is none.
  moert::Result<Sharding> getSharding() const;
};

/// What is known of the tokens' choices.
struct ExpectedRouting {
  /// 0 if it is the number of slots.
  int64_t numExperts = 0;
  /// How often each expert is chosen; none if all are equally likely.
  std::vector<int64_t> loads{};
  /// Each slot's expert, or -1; none if the experts are in order.
  std::vector<int64_t> slots{};
  /// `BatchSize::fill` for each of the token counts; none if all are 1.
  std::vector<double> fills{};
};

/// The layout that `options` name or imply. Fails on an unknown or a
/// contradictory option.
moert::Result<TokenLayout> checkShardOptions(const MoeShardOptions &options);

/// Weighs every sharding that `options` allow, for a layer of logical ops.
moert::Result<ShardingPlan> planSharding(ModuleOp layer,
                                         const MoeShardOptions &options,
                                         const ExpectedRouting &routing = {});

struct GatherTime {
  double bytesOfRank;
  double microseconds;
};

/// The text of a machine file for `machine`, with the links that explain these
/// times of all-gathers over `numRanks` ranks.
moert::Result<std::string> describeMeasuredMachine(const std::string &machine,
                                                   int64_t numRanks,
                                                   int64_t ranksPerNode,
                                                   GatherTime small,
                                                   GatherTime large);

/// Rewrites a layer of logical ops as one rank's.
moert::Status applySharding(ModuleOp layer, const Sharding &sharding);

} // namespace mlir::moe

#endif // MOEDIALECT_TRANSFORMS_PLANNER_H
