//===- Overlap.h - What may run at the same time ----------------*- C++ -*-===//

#ifndef CODEGEN_HOPPER_OVERLAP_H
#define CODEGEN_HOPPER_OVERLAP_H

#include "MoeDialect/Tile/Tile.h"

namespace mlir::moe {

/// Whether a product may fetch weights while the kernel before it still runs.
bool canFetchWeightsEarly(tile::KernelOp kernel);

/// Whether a kernel without a product may let the next start while the one
/// before still runs.
bool canReleaseEarly(tile::KernelOp kernel);

} // namespace mlir::moe

#endif // CODEGEN_HOPPER_OVERLAP_H
