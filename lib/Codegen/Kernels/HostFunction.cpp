//===- HostFunction.cpp - Buffers of a host function ----------------------===//

#include "Codegen/Kernels/Kernels.h"

using namespace mlir;
using namespace mlir::moe;

HostFunction::HostFunction(func::FuncOp source, func::FuncOp host)
    : b(source.getLoc(), host.addEntryBlock()), source(source) {
  Val count = b.wrap(host.getArgument(0));
  tokens = {[count] { return count; }, getMaxTokens(source).value_or(1)};
  buffers[source.getArgument(0)] = host.getArgument(1);
  buffers[source.front().getTerminator()->getOperand(0)] = host.getArgument(2);
}

Extent HostFunction::numRowsOf(Value value) const {
  Value plan = getPlanOf(value);
  return plan ? planOf(plan).numRows : tokens;
}

/// Moves `b` out of the kernel that it is emitting, if any.
static void moveBeforeKernel(OpBuilder &b) {
  Region *region = b.getInsertionBlock()->getParent();
  if (auto kernel = region->getParentOfType<tile::KernelOp>())
    b.setInsertionPoint(kernel);
}

Value HostFunction::bufferOf(Value value) {
  Value &buffer = buffers[value];
  if (!buffer) {
    OpBuilder::InsertionGuard guard(b);
    moveBeforeKernel(b);
    Type type = value.getType();
    buffer =
        b.buffer({numRowsOf(value).max, getWidth(type)}, getElementType(type));
  }
  return buffer;
}

Value HostFunction::weight(FlatSymbolRefAttr name) {
  Operation *symbol = SymbolTable::lookupNearestSymbolFrom(source, name);
  MemRefType type;
  if (auto packed = dyn_cast<PackedWeightOp>(symbol)) {
    type = packed.getBufferType();
  } else {
    auto declared = cast<ShapedType>(cast<WeightOp>(symbol).getType());
    type = MemRefType::get(declared.getShape(), declared.getElementType());
  }
  OpBuilder::InsertionGuard guard(b);
  moveBeforeKernel(b);
  return tile::WeightOp::create(b, type, name);
}
