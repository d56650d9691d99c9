//===- Search.h - Choosing among schedules ----------------------*- C++ -*-===//

#ifndef TRANSFORMS_SCHEDULING_SEARCH_H
#define TRANSFORMS_SCHEDULING_SEARCH_H

#include "Transforms/Scheduling/Overrides.h"

namespace mlir::moe {

/// Gives `products` their cheapest schedules for `numTokens` tokens. They get
/// the same `rows`, as the products of one plan share its work list.
LogicalResult scheduleTogether(ArrayRef<FusedGemmOp> products,
                               int64_t numTokens, TargetAttr target,
                               const Overrides &overrides);

} // namespace mlir::moe

#endif // TRANSFORMS_SCHEDULING_SEARCH_H
