//===- GemmTile.cpp - A GEMM's tile, as one role sees it ------------------===//

#include "Codegen/Gemm/GemmTile.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gpu/WarpLowering.h"

using namespace mlir;
using namespace mlir::moe;

GemmTile::GemmTile(GpuBuilder &b, tile::MatmulOp matmul, IRMapping mapped,
                   Val ordinal)
    : matmul(matmul), tiling(matmul.getTiling()), types(matmul.getGemmTypes()),
      ordinal(ordinal), b(b), values(std::move(mapped)) {
  firstRow = (*this)[matmul.getFirstRow()];
  numRows = (*this)[matmul.getNumRows()];
  if (tiling.clusterSize == 2)
    keepHalf(getBlockInCluster(b, tiling) == 0);
  firstPanel =
      (*this)[matmul.getColumn()] / (kPanelRows / types.numProjections);
  beginK = (*this)[matmul.getSplit()] * matmul.getSplitDepth();
  endK = min(beginK + matmul.getSplitDepth(), matmul.getDepth());
}

Val GemmTile::keepHalf(Val isFirst) {
  Val padded = ceilDiv(numRows, 2 * tiling.rowStep) * tiling.rowStep;
  Val half = min(padded, numRows);
  firstRow = select(isFirst, firstRow, firstRow + half);
  numRows = select(isFirst, half, numRows - half);
  return padded;
}

SmallVector<Operation *> moe::getLeadingOps(tile::KernelOp kernel) {
  tile::MatmulOp matmul = kernel.getMatmul();
  SmallVector<Operation *> ops;
  for (Operation *end : {matmul->getParentOp(), matmul.getOperation()})
    for (Operation &op :
         llvm::make_range(end->getBlock()->begin(), end->getIterator()))
      if (!isa<tile::ForEachOp, tile::BufferOp>(op))
        ops.push_back(&op);
  return ops;
}

bool moe::isScalarOp(Operation *op) {
  return op->getNumRegions() == 0 &&
         (isa<tile::LoadOp>(op) || isMemoryEffectFree(op)) &&
         llvm::none_of(op->getOperandTypes(), llvm::IsaPred<VectorType>) &&
         llvm::none_of(op->getResultTypes(), llvm::IsaPred<VectorType>);
}

void moe::emitScalarOp(GpuBuilder &b, Operation *op, IRMapping &values,
                       LoadKind kind) {
  if (auto indirect = dyn_cast<tile::IndirectOp>(op))
    return values.map(indirect.getResult(),
                      lowerIndirect(b, values.lookup(indirect.getAddress()),
                                    indirect.getType()));
  auto load = dyn_cast<tile::LoadOp>(op);
  if (!load) {
    b.clone(*op, values);
    return;
  }
  Vals indices;
  for (Value index : load.getIndices())
    indices.push_back(b.wrap(values.lookup(index)));
  Val mask = b.wrap(values.lookupOrNull(load.getMask()));
  Val value =
      emitScalarLoad(b, values.lookup(load.getBuffer()), indices, mask, kind);
  values.map(load.getResult(), value.get());
}
