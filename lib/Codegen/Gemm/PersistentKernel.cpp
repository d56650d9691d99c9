//===- PersistentKernel.cpp - Around a GEMM's mainloop --------------------===//

#include "Codegen/Gemm/PersistentKernel.h"

#include "Codegen/Gemm/Backend.h"
#include "Codegen/Gemm/Epilogue.h"
#include "Codegen/Gpu/Isa.h"
#include "Codegen/Gpu/WarpLowering.h"

using namespace mlir;
using namespace mlir::moe;

static int64_t getSpareBlocks(tile::KernelOp kernel) {
  return static_cast<int64_t>(kernel.getSpareBlocks().value_or(0));
}

/// Whether every block runs the phases before the GEMM.
static bool repeatsPhases(tile::KernelOp kernel) {
  return kernel.getRepeating() && !kernel.getSpareBlocks();
}

/// With PDL, the next kernel may read what the earlier phases wrote as soon as
/// it starts. All blocks wrote the same, so one fence will do. It lasts until
/// the block's pipeline has filled, so it goes to the last block, which has the
/// fewest tiles.
static bool fencesPhases(tile::KernelOp kernel, bool hasPdl) {
  return hasPdl && repeatsPhases(kernel);
}

FailureOr<SmallVector<Value>> moe::prepareGemmKernel(tile::KernelOp kernel) {
  for (Operation *op : getLeadingOps(kernel))
    if (!isScalarOp(op))
      return op->emitOpError(
          "expected only scalar ops before a GEMM on tensor cores");
  FailureOr<SmallVector<Value>> captures = getCaptures(kernel);
  if (succeeded(captures) && failed(Epilogue::verify(kernel.getMatmul())))
    return failure();
  return captures;
}

LaunchShape moe::getGemmLaunchShape(tile::KernelOp kernel, TargetAttr target) {
  tile::MatmulOp matmul = kernel.getMatmul();
  BlockResources resources = *findResources(kernel);
  int64_t clusterSize = matmul.getTiling().clusterSize;
  // Where there is room, the block with the fence gets no tile.
  int64_t clusters = std::min(
      matmul.getParentOp().getMaxCountAttr().getInt() +
          (fencesPhases(kernel, target.has(GpuFeature::Pdl)) ? 1 : 0),
      std::max<int64_t>(
          target.getProcessors() * resources.occupancy / clusterSize, 1));
  return {clusters * clusterSize + getSpareBlocks(kernel),
          resources.warps * kWarpSize, resources.sharedBytes};
}

/// These blocks follow those that have tiles, so they find none.
static LogicalResult emitSpareBlocks(GpuBuilder &b, tile::KernelOp kernel,
                                     IRMapping &values, LaunchShape &shape) {
  LogicalResult result = success();
  int64_t count = getSpareBlocks(kernel);
  Val index = b.numBlocks() - 1 - b.blockId();
  b.when(index < count, [&] {
    b.waitForPreviousKernel();
    result = emitPhases(b, kernel, values, shape, {index, count});
    if (!b.has(GpuFeature::Pdl))
      return;
    // Orders the phases' stores before the next kernel's early reads. The
    // barrier keeps any warp from releasing that kernel sooner.
    ptx::fenceDevice(b);
    NVVM::Barrier0Op::create(b);
  });
  return result;
}

LogicalResult moe::emitEarlierPhases(GpuBuilder &b, tile::KernelOp kernel,
                                     IRMapping &values, LaunchShape &shape) {
  if (kernel.getSpareBlocks())
    return emitSpareBlocks(b, kernel, values, shape);
  if (!repeatsPhases(kernel))
    return success();
  b.waitForPreviousKernel();
  return emitPhases(b, kernel, values, shape);
}

void moe::passOnLaunch(GpuBuilder &b, tile::KernelOp kernel) {
  b.waitForPreviousKernel();
  if (fencesPhases(kernel, b.has(GpuFeature::Pdl)))
    b.when(b.blockId() == b.numBlocks() - 1, [&] { ptx::fenceDevice(b); });
  b.releaseNextKernel();
}
