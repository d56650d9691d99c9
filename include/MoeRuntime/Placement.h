//===- Placement.h - Which slot holds which expert --------------*- C++ -*-===//

#ifndef MOERUNTIME_PLACEMENT_H
#define MOERUNTIME_PLACEMENT_H

#include "MoeRuntime/Result.h"

#include <cstdint>
#include <vector>

namespace moert {

/// Each `ep` position holds an equal run of the slots.
struct Placement {
  int64_t numExperts = 0;
  /// Each slot's expert, or -1.
  std::vector<int64_t> slots;

  static Placement inOrder(int64_t numExperts);
  static Result<Placement> read(const std::string &path);
  std::string toJson() const;

  int64_t getNumSlots() const { return static_cast<int64_t>(slots.size()); }
  int64_t getExpert(int64_t slot) const {
    return slot < getNumSlots() ? slots[slot] : -1;
  }
  /// Fails unless each expert has a slot, and each slot is valid.
  Status check() const;

  /// What each of `ranks` gets, if an expert's slots share its load evenly.
  std::vector<double> getRankLoads(const std::vector<int64_t> &loads,
                                   int64_t ranks) const;
};

struct BalanceOptions {
  /// A multiple of `ranks`.
  int64_t numSlots;
  int64_t ranks;
  /// If `nodes` divides both, each of `groups` runs of experts stays on a node.
  int64_t nodes = 1;
  int64_t groups = 1;
};

/// Gives heavy experts the spare slots, and evens out the ranks' loads.
Result<Placement> balance(const std::vector<int64_t> &loads,
                          const BalanceOptions &options);

/// Files of how often each expert was chosen.
Result<std::vector<int64_t>> readLoads(const std::string &path);
std::string loadsToJson(const std::vector<int64_t> &loads);

} // namespace moert

#endif // MOERUNTIME_PLACEMENT_H
