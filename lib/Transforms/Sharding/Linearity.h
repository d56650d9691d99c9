//===- Linearity.h - Scalar bodies on partial sums --------------*- C++ -*-===//

#ifndef TRANSFORMS_SHARDING_LINEARITY_H
#define TRANSFORMS_SHARDING_LINEARITY_H

#include "MoeDialect/Moe/Moe.h"

namespace mlir::moe {

/// Makes the sum of `map` over the ranks of `axis` equal `map` of the summed
/// inputs, where those for which `isPartial` holds are parts of a sum. Fails,
/// changing nothing, unless the body is affine in them.
LogicalResult applyToParts(MapOp map, Axis axis,
                           function_ref<bool(Value)> isPartial);

} // namespace mlir::moe

#endif // TRANSFORMS_SHARDING_LINEARITY_H
