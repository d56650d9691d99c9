//===- WorkItem.cpp - A product's work item, as one role sees it ----------===//

#include "Codegen/Hopper/WorkItem.h"

#include "Codegen/Gpu/WarpLowering.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

Val WorkItem::beginDepth() const {
  return (*this)[matmul.getSplit()] * matmul.getSplitDepth();
}

Val WorkItem::endDepth() const {
  return min(beginDepth() + matmul.getSplitDepth(), matmul.getDepth());
}

bool hopper::isScalarOp(Operation *op) {
  return op->getNumRegions() == 0 &&
         (isa<tile::LoadOp>(op) || isMemoryEffectFree(op)) &&
         llvm::none_of(op->getOperandTypes(), llvm::IsaPred<VectorType>) &&
         llvm::none_of(op->getResultTypes(), llvm::IsaPred<VectorType>);
}

void hopper::emitScalarOp(GpuBuilder &b, Operation *op, IRMapping &values) {
  auto load = dyn_cast<tile::LoadOp>(op);
  if (!load) {
    b.clone(*op, values);
    return;
  }
  Vals indices;
  for (Value index : load.getIndices())
    indices.push_back(b.wrap(values.lookup(index)));
  Val mask = b.wrap(values.lookupOrNull(load.getMask()));
  Val value = emitScalarLoad(b, values.lookup(load.getBuffer()), indices, mask);
  values.map(load.getResult(), value.get());
}

/// Emits the ops of `end`'s block that come before it.
static void emitOpsBefore(GpuBuilder &b, Operation *end, IRMapping &values) {
  for (Operation &op :
       llvm::make_range(end->getBlock()->begin(), end->getIterator()))
    emitScalarOp(b, &op, values);
}

void hopper::forEachItem(GpuBuilder &b, tile::KernelOp kernel, IRMapping outer,
                         ArrayRef<Val> initial, ItemBody body) {
  tile::MatmulOp matmul = kernel.getMatmul();
  tile::ForEachOp items = matmul.getParentOp();
  emitOpsBefore(b, items, outer);
  b.loop(b.blockId(), b.wrap(outer.lookup(items.getCount())), b.numBlocks(),
         initial, [&](Val index, ArrayRef<Val> carried) {
           IRMapping values = outer;
           values.map(items.getBody()->getArgument(0), index.get());
           emitOpsBefore(b, matmul, values);
           return body(WorkItem(b, matmul, std::move(values)), carried);
         });
}
