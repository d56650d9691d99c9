//===- CpuLowering.h - Tile kernels as vector code --------------*- C++ -*-===//

#ifndef CODEGEN_CPU_CPULOWERING_H
#define CODEGEN_CPU_CPULOWERING_H

#include "Codegen/Builder/Outliner.h"

namespace mlir::moe {

/// Replaces `kernel` with a launch of a `MoeCpuKernel` (see ModuleAbi.h).
LogicalResult lowerToCpu(tile::KernelOp kernel, KernelTable &table);

} // namespace mlir::moe

#endif // CODEGEN_CPU_CPULOWERING_H
