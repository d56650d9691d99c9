//===- RankGroup.h - The ranks that run one layer ---------------*- C++ -*-===//

#ifndef MOEDIALECT_EXECUTION_RANKGROUP_H
#define MOEDIALECT_EXECUTION_RANKGROUP_H

#include "MoeDialect/Execution/Batch.h"
#include "MoeRuntime/Executor.h"

namespace mlir::moe::execution {

/// How a batch and its result lie over the ranks.
struct BatchLayout {
  int64_t numRanks = 1;
  /// Whether each rank has a part of the tokens, and not all of them.
  bool splitsTokens = false;
  /// Each rank's part; empty for even parts.
  std::vector<int64_t> rankTokens;
  /// Whether a rank's result is whole, and not one term of a sum.
  bool reduces = true;

  /// The tokens that each rank is given of a batch of `count`.
  std::vector<int64_t> shareOut(int64_t count) const;
  /// The most that any rank is given.
  int64_t getGroupTokens(int64_t count) const {
    return *llvm::max_element(shareOut(count));
  }
  /// The mean rank's share of that.
  double getFill(int64_t count) const {
    return splitsTokens && count > 0
               ? static_cast<double>(count) /
                     static_cast<double>(numRanks * getGroupTokens(count))
               : 1;
  }
};

/// One rank's view of them all: their link, their hosts and devices, and their
/// shares of a batch. Every rank holds the whole batch and runs its share. Rank
/// 0 gets the whole result, and speaks for all.
class RankGroup {
public:
  /// Without a `group`, rank 0 is the only one that runs.
  RankGroup(BatchLayout layout, moert::Group *group)
      : layout(std::move(layout)), group(group) {}

  int getRank() const { return group ? group->getRank() : 0; }
  bool leads() const { return getRank() == 0; }
  bool hasOthers() const { return group != nullptr; }

  /// Finds out which ranks share a host, and then which share a device.
  Status findHosts();
  Status findDevices(const moert::DeviceInfo &device);
  int localRank = 0;
  bool sharesDevice = false;

  /// Finds out if the ranks can open each other's GPU memory. `gpu` is null for
  /// a rank that runs on none, or that has no use for peer memory.
  Status findPeerAccess(moert::Device *gpu);

  /// `sharding`, less what the ranks' hosts and devices rule out.
  MoeShardOptions restrict(MoeShardOptions sharding, bool isOnGpu) const;

  /// Fails unless every rank has the same settings.
  Status agreeOn(ArrayRef<std::pair<std::string, std::string>> settings);
  Status meet(const std::string &what) {
    return group ? group->meet(what) : Status();
  }
  /// Meets, and runs `steps` under the timeout of a forward.
  Status step(function_ref<Status()> steps);
  void advance() {
    if (group)
      group->advance();
  }

  Batch takeShare(const Batch &whole) const;
  /// Puts all ranks' results into `whole`, on rank 0. With `comparesCopies`,
  /// ranks that each have the whole result must have the same bits.
  Status gather(const Batch &own, Batch &whole, bool comparesCopies);
  /// Adds each of the numbers over all ranks.
  template <typename Number>
  Status addUp(std::vector<Number> &numbers);

  const BatchLayout layout;
  moert::Group *const group;

private:
  /// The fewest on any host; 0 if all are on one.
  int64_t ranksPerNode = 0;
  bool lacksPeerAccess = false;
};

} // namespace mlir::moe::execution

#endif // MOEDIALECT_EXECUTION_RANKGROUP_H
