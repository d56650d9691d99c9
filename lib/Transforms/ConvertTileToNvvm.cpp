//===- ConvertTileToNvvm.cpp - Kernels to functions for a GPU -------------===//

#include "Codegen/Gemm/SpareBlocks.h"
#include "Codegen/Gpu/SpecialFunctions.h"
#include "Codegen/Gpu/WarpLowering.h"
#include "MoeDialect/Transforms/Passes.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace mlir::moe {
#define GEN_PASS_DEF_CONVERTTILETONVVM
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

static gpu::GPUModuleOp createKernelModule(ModuleOp module) {
  OpBuilder b(module.getContext());
  auto kernels = gpu::GPUModuleOp::create(b, module.getLoc(), "kernels");
  SymbolTable(module).insert(kernels);
  b.setInsertionPointToStart(kernels.getBody());
  // The 128-byte swizzle repeats every 1024 bytes of address.
  LLVM::GlobalOp::create(b, module.getLoc(),
                         LLVM::LLVMArrayType::get(b.getI8Type(), 0),
                         /*isConstant=*/false, LLVM::Linkage::External,
                         kSharedMemoryName, Attribute(), /*alignment=*/1024,
                         static_cast<unsigned>(NVVM::NVVMMemorySpace::Shared));
  return kernels;
}

/// The canonicaliser moves constants to the host, but a vector's type is about
/// to change with the kernel that uses it.
static void sinkVectorConstants(tile::KernelOp kernel) {
  kernel.walk([&](Operation *op) {
    for (OpOperand &use : op->getOpOperands())
      if (auto constant = use.get().getDefiningOp<arith::ConstantOp>();
          constant && isa<VectorType>(constant.getType()) &&
          !kernel->isAncestor(constant)) {
        use.set(OpBuilder(op).clone(*constant)->getResult(0));
        if (constant->use_empty())
          constant.erase();
      }
  });
}

static LogicalResult lowerKernels(ModuleOp module) {
  TargetAttr target = getTarget(module);
  if (!target || !target.isGpu())
    return emitError(module.getLoc(), "expected a GPU as the moe.target");

  SmallVector<tile::KernelOp> kernels = collectKernels(module);
  for (tile::KernelOp kernel : kernels) {
    sinkVectorConstants(kernel);
    tile::MatmulOp matmul = kernel.getMatmul();
    if (!matmul)
      continue;
    const TensorCoreBackend *backend = findTensorCoreBackend(kernel);
    if (!backend)
      return matmul.emitOpError(
          "must be expanded first; run moe-expand-matmul");
    if (!backend->runsOn(target, matmul.getGemmTypes()))
      return matmul.emitOpError("cannot use ")
             << matmul.getSchedule().getUnit() << " on "
             << StringRef(target.getArch()->name);
    if (int64_t bytes = findResources(kernel)->sharedBytes;
        bytes > target.getArch()->maxSharedBytes)
      return matmul.emitOpError("needs ")
             << bytes << " bytes of shared memory, and "
             << target.getArch()->maxSharedBytes << " fit";
    if (kernel.getEarlyRelease())
      return kernel.emitOpError(
          "expected early_release only without a GEMM on tensor cores");
    if (kernel.getSpareBlocks() && countSpareBlocks(kernel, target) == 0)
      return kernel.emitOpError(
          "expected spare_blocks only where moe-plan-overlap finds independent "
          "phases and room for them");
    approximateSigmoids(matmul);
  }

  gpu::GPUModuleOp container = createKernelModule(module);
  KernelTable table(container);
  for (tile::KernelOp kernel : kernels) {
    const TensorCoreBackend *backend = findTensorCoreBackend(kernel);
    if (failed(backend ? backend->emitKernel(kernel, table, target)
                       : lowerToWarps(kernel, table, target)))
      return failure();
  }
  useSpecialFunctions(container);
  return success();
}

namespace {
struct ConvertTileToNvvm : moe::impl::ConvertTileToNvvmBase<ConvertTileToNvvm> {
  void runOnOperation() override {
    if (failed(lowerKernels(getOperation())))
      signalPassFailure();
  }
};
} // namespace
