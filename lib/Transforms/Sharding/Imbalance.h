//===- Imbalance.h - What the busiest rank gets -----------------*- C++ -*-===//

#ifndef TRANSFORMS_SHARDING_IMBALANCE_H
#define TRANSFORMS_SHARDING_IMBALANCE_H

#include "MoeDialect/Transforms/Planner.h"
#include "Transforms/Scheduling/Search.h"

namespace mlir::moe {

/// Each token keeps some groups of the experts, and chooses among theirs.
struct RoutingShape {
  int64_t numTokens;
  /// For tokens, some of which may be empty.
  int64_t numPlaces;
  int64_t topK;
  /// Any without a slot cost nothing.
  int64_t numExperts;
  /// Of one `ep` position.
  int64_t numSlots;
  int64_t ep;
  int64_t numGroups = 1;
  int64_t numKeptGroups = 1;

  bool operator<(const RoutingShape &other) const {
    auto tie = [](const RoutingShape &r) {
      return std::tie(r.numTokens, r.numPlaces, r.topK, r.numExperts,
                      r.numSlots, r.ep, r.numGroups, r.numKeptGroups);
    };
    return tie(*this) < tie(other);
  }
};

/// Even choices for each place that give one position, on average, as many rows
/// and as many experts to read as the busiest is expected to have.
EvenChoices estimateBusiest(const RoutingShape &shape,
                            const ExpectedRouting &expected);

} // namespace mlir::moe

#endif // TRANSFORMS_SHARDING_IMBALANCE_H
