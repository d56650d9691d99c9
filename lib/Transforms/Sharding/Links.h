//===- Links.h - A model of traffic between ranks ---------------*- C++ -*-===//

#ifndef TRANSFORMS_SHARDING_LINKS_H
#define TRANSFORMS_SHARDING_LINKS_H

#include "MoeDialect/Transforms/Planner.h"
#include "Transforms/Sharding/Machine.h"

namespace mlir::moe {

struct LinkCost {
  Traffic traffic;
  double microseconds = 0;
  /// The part of that time which other kernels can overlap.
  double overlappable = 0;
  /// The part for the replies, which only another half's kernels can.
  double back = 0;
};

/// The ranks that a token goes to under uniform routing, its own among them.
double estimateDestinations(SendOp send);

/// `send` and its reply, with `numTokens` tokens on each rank.
LinkCost estimateExchange(SendOp send, Dispatcher dispatcher, int64_t numTokens,
                          const Machine &machine);

/// Any other collective op, for `numTokens` tokens of its operand.
LinkCost estimateCollective(Operation *op, int64_t numTokens,
                            const Machine &machine);

/// `machine`, with the links that explain these times over `numRanks` ranks:
/// those within a node, or the network if there are several nodes.
Machine fitLinks(Machine machine, int64_t numRanks, GatherTime small,
                 GatherTime large);

} // namespace mlir::moe

#endif // TRANSFORMS_SHARDING_LINKS_H
