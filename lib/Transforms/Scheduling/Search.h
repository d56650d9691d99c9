//===- Search.h - Choosing among schedules ----------------------*- C++ -*-===//

#ifndef TRANSFORMS_SCHEDULING_SEARCH_H
#define TRANSFORMS_SCHEDULING_SEARCH_H

#include "Transforms/Scheduling/Overrides.h"

namespace mlir::moe {

/// Gives `op` its cheapest schedule for `numTokens` tokens.
LogicalResult chooseSchedule(FusedGemmOp op, int64_t numTokens,
                             TargetAttr target, const ForcedFields &forced);

} // namespace mlir::moe

#endif // TRANSFORMS_SCHEDULING_SEARCH_H
