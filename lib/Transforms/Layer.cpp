//===- Layer.cpp - What passes expect of a layer --------------------------===//

#include "Transforms/Layer.h"

#include "MoeDialect/Moe/Moe.h"

using namespace mlir;
using namespace mlir::moe;

/// Each op gets the tokens that it expects.
static LogicalResult verifyDomains(Operation *op) {
  SmallVector<Domain> domains =
      llvm::map_to_vector(op->getOperands(), getDomain);
  bool isValid = llvm::all_equal(domains);
  if (isa<ReplyOp>(op))
    isValid = domains[0] == Domain::Received;
  else if (isa<JoinOp>(op))
    isValid = domains[0] == Domain::Share;
  else if (isa<SplitOp, AllReduceOp, func::ReturnOp>(op))
    isValid &= domains[0] == Domain::Given;
  if (!isValid)
    return op->emitOpError("is given tokens from the wrong side of a "
                           "moe.split or a moe.send");
  if (isa<SplitOp, AllReduceOp>(op) &&
      (getMesh(op).getNumRanks() == 1 ||
       getMesh(op).getTokens() != TokenLayout::Replicated))
    return op->emitOpError("expected several ranks with replicated tokens");
  return success();
}

static LogicalResult verifySharding(func::FuncOp function) {
  for (Operation &op : function.front()) {
    if (isa<OnceOp>(op))
      return op.emitOpError("can only stand in a scalar body");
    if (failed(verifyDomains(&op)))
      return failure();
  }
  if (llvm::range_size(function.getOps<SendOp>()) > 1 ||
      llvm::range_size(function.getOps<ReplyOp>()) !=
          llvm::range_size(function.getOps<SendOp>()))
    return function.emitError(
        "expected at most one moe.send, with one moe.reply");
  return success();
}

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
  return verifySharding(function);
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

void moe::eraseUnusedOps(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (isOpTriviallyDead(&op))
      op.erase();
}
