//===- Overrides.h - Schedule fields that the user forces -------*- C++ -*-===//

#ifndef TRANSFORMS_SCHEDULING_OVERRIDES_H
#define TRANSFORMS_SCHEDULING_OVERRIDES_H

#include "MoeDialect/Moe/Moe.h"
#include "llvm/ADT/StringMap.h"

namespace mlir::moe {

/// Field names and their values.
using ForcedFields = llvm::StringMap<int64_t>;

/// The forced fields of each product, by its label.
using Overrides = llvm::StringMap<ForcedFields>;

/// Reads `text`, a list of `[label.]field=value`, for the products of `layer`.
LogicalResult parseOverrides(StringRef text, Operation *layer,
                             Overrides &overrides);

} // namespace mlir::moe

#endif // TRANSFORMS_SCHEDULING_OVERRIDES_H
