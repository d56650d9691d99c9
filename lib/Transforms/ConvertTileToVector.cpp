//===- ConvertTileToVector.cpp - Kernels to functions for a CPU -----------===//

#include "Codegen/Cpu/CpuLowering.h"
#include "MoeDialect/Transforms/Passes.h"

namespace mlir::moe {
#define GEN_PASS_DEF_CONVERTTILETOVECTOR
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

namespace {
struct ConvertTileToVector
    : moe::impl::ConvertTileToVectorBase<ConvertTileToVector> {
  void runOnOperation() override {
    KernelTable table(getOperation());
    for (tile::KernelOp kernel : collectKernels(getOperation()))
      if (failed(lowerToCpu(kernel, table)))
        return signalPassFailure();
  }
};
} // namespace
