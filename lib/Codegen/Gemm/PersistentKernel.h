//===- PersistentKernel.h - Around a GEMM's mainloop ------------*- C++ -*-===//

#ifndef CODEGEN_GEMM_PERSISTENTKERNEL_H
#define CODEGEN_GEMM_PERSISTENTKERNEL_H

#include "Codegen/Gpu/GpuBuilder.h"

namespace mlir::moe {

/// The captures of `kernel`, if its GEMM can run on tensor cores.
FailureOr<SmallVector<Value>> prepareGemmKernel(tile::KernelOp kernel);

/// As many blocks as the multiprocessors hold at once, or as have work.
LaunchShape getGemmLaunchShape(tile::KernelOp kernel, TargetAttr target);

/// All warps call it. Runs the phases before the GEMM: in every block, or in
/// spare blocks if the GEMM does not need them.
LogicalResult emitEarlierPhases(GpuBuilder &b, tile::KernelOp kernel,
                                IRMapping &values, LaunchShape &shape);

/// Waits for the previous kernel, and lets the next one start.
void passOnLaunch(GpuBuilder &b, tile::KernelOp kernel);

} // namespace mlir::moe

#endif // CODEGEN_GEMM_PERSISTENTKERNEL_H
