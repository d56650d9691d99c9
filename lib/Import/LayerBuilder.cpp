//===- LayerBuilder.cpp - The pieces that a layer is made of --------------===//

#include "LayerBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;

Value LayerBuilder::buildMap(Type type, function_ref<Value(Read)> body) {
  auto map = MapOp::create(b, type, ValueRange());
  OpBuilder::InsertionGuard guard(b);
  Block *block = b.createBlock(&map.getBody());
  auto read = [&](Value input) -> Value {
    auto found = llvm::find(map.getInputs(), input);
    if (found != map.getInputs().end())
      return block->getArgument(found - map.getInputs().begin());
    map.getInputsMutable().append(input);
    return block->addArgument(b.getF32Type(), b.getLoc());
  };
  YieldOp::create(b, body(read));
  return map;
}

/// Null if there is no such weight.
Value LayerBuilder::broadcast(const Twine &name, int64_t width, Value plan) {
  FlatSymbolRefAttr weight = find(name);
  if (!weight)
    return {};
  return BroadcastOp::create(b, getType(width, b.getF32Type(), plan), weight,
                             plan ? plan : tokens);
}

LayerBuilder::Projection LayerBuilder::project(const Twine &name, Value input,
                                               Value plan, Type result) {
  auto shape = cast<ShapedType>(symbols.lookup<WeightOp>(name.str()).getType())
                   .getShape();
  int64_t width = shape[shape.size() - 2];
  Type type = getType(width, result ? result : element, plan);
  Value gemm =
      plan ? ExpertGemmOp::create(b, type, input, find(name), plan).getResult()
           : Value(LinearOp::create(b, type, input, find(name)));
  return {gemm, broadcast(name + "_bias", width, plan)};
}

Value LayerBuilder::readSum(Read read, const Projection &projection,
                            Value factor) {
  Value value = read(projection.gemm);
  if (factor)
    value = arith::MulFOp::create(b, value, read(factor));
  if (projection.bias)
    value = arith::AddFOp::create(b, value, read(projection.bias));
  return value;
}

Value LayerBuilder::finish(const Projection &projection) {
  if (!projection.bias)
    return projection.gemm;
  return buildMap(projection.gemm.getType(),
                  [&](Read read) { return readSum(read, projection); });
}

/// An RMS norm; the input itself, unless the layer has the weight `scales`.
Value LayerBuilder::normalise(Value input, StringRef scales, double factor) {
  Value weights = broadcast(scales, getWidth(input.getType()));
  if (!weights)
    return input;
  Value &meanSquare = meanSquares[input];
  if (!meanSquare)
    meanSquare = MeanSquareOp::create(b, getType(1, b.getF32Type()), input);
  return buildMap(input.getType(), [&](Read read) {
    Value value = read(input);
    Value inverse = math::RsqrtOp::create(
        b, plus(b, read(meanSquare), settings.normEpsilon));
    value = arith::MulFOp::create(b, value, times(b, inverse, factor));
    return arith::MulFOp::create(b, value, read(weights));
  });
}

Value LayerBuilder::addArgument(StringRef name, Type type) {
  auto function = cast<func::FuncOp>(b.getBlock()->getParentOp());
  unsigned index = function.getNumArguments();
  (void)function.insertArgument(index, type, {}, b.getLoc());
  function.setArgAttr(index, kNameAttrName, b.getStringAttr(name));
  return function.getArgument(index);
}
