//===- Passes.h - Passes and pipelines --------------------------*- C++ -*-===//

#ifndef MOEDIALECT_TRANSFORMS_PASSES_H
#define MOEDIALECT_TRANSFORMS_PASSES_H

#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace mlir::moe {

#define GEN_PASS_DECL
#include "MoeDialect/Transforms/Passes.h.inc"

/// From logical ops to planned kernels, for the target in `options`.
void buildKernelPipeline(OpPassManager &passes,
                         const MoeSelectScheduleOptions &options);

/// From planned kernels to the LLVM dialect. Kernels that were scheduled for a
/// GPU can take either route.
void buildCpuLowering(OpPassManager &passes);
void buildNvvmLowering(OpPassManager &passes);

/// Registers every dialect that some level of the IR holds.
void registerDialects(DialectRegistry &registry);

/// Registers the passes and the named pipelines, for `moe-opt`.
void registerPassesAndPipelines();

} // namespace mlir::moe

#endif // MOEDIALECT_TRANSFORMS_PASSES_H
