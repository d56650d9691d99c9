//===- Layer.cpp - What passes expect of a layer --------------------------===//

#include "Transforms/Layer.h"

#include "MoeDialect/Moe/Moe.h"

using namespace mlir;
using namespace mlir::moe;

LogicalResult moe::verifyLayerFunction(func::FuncOp function) {
  auto isTokens = [](TypeRange types) {
    return types.size() == 1 && hasTokenShape(types[0]) &&
           isa<BFloat16Type, Float16Type, Float32Type>(
               getElementType(types[0]));
  };
  if (!isTokens(function.getArgumentTypes()) ||
      !isTokens(function.getResultTypes()))
    return function.emitError("expected a layer to take one ?xN tensor of "
                              "bf16, f16 or f32 and to return one, got ")
           << function.getFunctionType();
  if (!function.getBody().hasOneBlock())
    return function.emitError("expected a layer to have a body of one block");
  for (Operation &op : function.front())
    if (!isa<func::ReturnOp>(op) &&
        !isa_and_present<MoeDialect>(op.getDialect()))
      return op.emitOpError("cannot stand in a layer, which holds moe ops");
  if (isa<BlockArgument>(function.front().getTerminator()->getOperand(0)))
    return function.emitError("expected a layer to compute its result, not to "
                              "return its input");
  return success();
}

func::FuncOp moe::findLayerFunction(ModuleOp module) {
  for (Operation &op : module.getOps()) {
    if (!isa<func::FuncOp, WeightOp, PackedWeightOp>(op)) {
      op.emitOpError("cannot stand beside a layer; only weights can");
      return {};
    }
  }
  auto functions = llvm::to_vector(module.getOps<func::FuncOp>());
  if (functions.size() != 1) {
    emitError(module.getLoc(), "expected one function, the layer, got ")
        << functions.size();
    return {};
  }
  return succeeded(verifyLayerFunction(functions[0])) ? functions[0] : nullptr;
}
