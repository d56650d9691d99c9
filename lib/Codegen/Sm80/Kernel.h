//===- Kernel.h - A GEMM kernel on mma.sync ---------------------*- C++ -*-===//

#ifndef CODEGEN_SM80_KERNEL_H
#define CODEGEN_SM80_KERNEL_H

#include "Codegen/Builder/Outliner.h"

namespace mlir::moe::sm80 {

/// Replaces `kernel`, whose GEMM has an Sm80 schedule, with a launch.
LogicalResult lowerKernel(tile::KernelOp kernel, KernelTable &table,
                          TargetAttr target);

} // namespace mlir::moe::sm80

#endif // CODEGEN_SM80_KERNEL_H
