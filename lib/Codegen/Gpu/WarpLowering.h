//===- WarpLowering.h - Tile kernels with a warp for each item --*- C++ -*-===//

#ifndef CODEGEN_GPU_WARPLOWERING_H
#define CODEGEN_GPU_WARPLOWERING_H

#include "Codegen/Gpu/GpuBuilder.h"

namespace mlir::moe {

/// Replaces `kernel`, which has no product, with a launch.
LogicalResult lowerToWarps(tile::KernelOp kernel, KernelTable &table,
                           TargetAttr target);

/// Lowers a load of a scalar whose operands are now `indices` and `mask`.
Val emitScalarLoad(GpuBuilder &b, Value buffer, ArrayRef<Val> indices,
                   Val mask);

} // namespace mlir::moe

#endif // CODEGEN_GPU_WARPLOWERING_H
