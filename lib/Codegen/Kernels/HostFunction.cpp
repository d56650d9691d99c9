//===- HostFunction.cpp - Buffers of a host function ----------------------===//

#include "Codegen/Kernels/Kernels.h"
#include "MoeRuntime/ModuleAbi.h"

using namespace mlir;
using namespace mlir::moe;

HostFunction::HostFunction(func::FuncOp source, func::FuncOp host)
    : b(source.getLoc(), host.addEntryBlock()), source(source) {
  tokens = groupTokens = b.wrap(host.getArgument(0));
  if (mesh().getNumRanks() > 1)
    rank = b.make<tile::RankOp>(b.getI32Type());
  if (mesh().getTokens() == TokenLayout::Split)
    groupTokens = b.make<tile::GroupTokensOp>(b.getI32Type());
  unsigned index = 1;
  for (Value argument : source.getArguments())
    buffers[argument] = host.getArgument(index++);
  for (Value result : source.front().getTerminator()->getOperands())
    buffers[result] = host.getArgument(index++);
}

Val HostFunction::position(Axis axis) {
  if (mesh().getSize(axis) == 1)
    return b.i32(0);
  if (axis == Axis::Ep)
    return rank / mesh().getTp();
  return axis == Axis::Tp ? rank % mesh().getTp() : rank;
}

Extent HostFunction::groupTokensOf(Value value) {
  int64_t parts = getDomain(value) == Domain::Share ? mesh().getNumRanks() : 1;
  return {[this, parts] { return ceilDiv(groupTokens, parts); },
          getMaxTokensOf(value, getMaxTokens(source).value_or(1))};
}

Extent HostFunction::numTokensOf(Value value) {
  Extent most = groupTokensOf(value);
  switch (getDomain(value)) {
  case Domain::Given:
    return {[this] { return tokens; }, most.max};
  case Domain::Received:
    return {received, most.max};
  case Domain::Share:
    break;
  }
  auto emitShare = [this, most] {
    Val share = most.emit();
    return min(max(tokens - rank * share, 0), share);
  };
  return {emitShare, most.max};
}

Extent HostFunction::numRowsOf(Value value) {
  Value plan = getPlanOf(value);
  return plan ? planOf(plan).numRows : numTokensOf(value);
}

void HostFunction::expect(ValueRange values, std::function<void()> wait) {
  expected = values;
  awaitExpected = std::move(wait);
}

void HostFunction::awaitOperands(Operation *op) {
  auto isExpected = [&](Value v) { return llvm::is_contained(expected, v); };
  if (llvm::none_of(op->getOperands(), isExpected))
    return;
  expected.clear();
  awaitExpected();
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

static FlatSymbolRefAttr getParameter(WeightOp weight) {
  return weight.getViews() ? weight.getView().getOf() : nullptr;
}

static Value getAddressParameter(TileBuilder &b, FlatSymbolRefAttr name) {
  OpBuilder::InsertionGuard guard(b);
  moveBeforeKernel(b);
  return tile::ParameterOp::create(b, MemRefType::get(1, b.getI64Type()), name);
}

Value HostFunction::weight(FlatSymbolRefAttr name, Plane plane) {
  Operation *symbol = SymbolTable::lookupNearestSymbolFrom(source, name);
  auto packed = dyn_cast<PackedWeightOp>(symbol);
  MemRefType type = packed ? packed.getBufferType(plane)
                           : cast<WeightOp>(symbol).getBufferType();
  if (!type)
    return {};
  if (plane == Plane::Escapes && packed.getEscapes())
    return tile::IndirectOp::create(
        b, type, getAddressParameter(b, packed.getEscapesAttr()));
  OpBuilder::InsertionGuard guard(b);
  moveBeforeKernel(b);
  if (FlatSymbolRefAttr parameter = packed
                                        ? packed.getParameter(plane)
                                        : getParameter(cast<WeightOp>(symbol)))
    return tile::ParameterOp::create(b, type, parameter);
  return tile::WeightOp::create(b, type, name.getValue(), plane);
}

Value HostFunction::addSymmetricBuffer(ArrayRef<int64_t> shape, Type element) {
  symmetricHeader();
  return tile::SymmetricBufferOp::create(b, MemRefType::get(shape, element),
                                         ++numSymmetricBuffers, IntegerAttr());
}

Value HostFunction::symmetricHeader() {
  if (!header) {
    int64_t words = moert::getSymmetricHeaderBytes(mesh().getNumRanks()) / 4;
    header = tile::SymmetricBufferOp::create(
        b, MemRefType::get(words, b.getI32Type()), 0, IntegerAttr());
  }
  return header;
}
