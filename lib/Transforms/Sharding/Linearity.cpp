//===- Linearity.cpp - Scalar bodies on partial sums ----------------------===//

#include "Transforms/Sharding/Linearity.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::moe;

LogicalResult moe::applyToParts(MapOp map, Axis axis,
                                function_ref<bool(Value)> isPartial) {
  DenseSet<Value> parts;
  for (auto [input, argument] :
       llvm::zip(map.getInputs(), map.getBody().getArguments()))
    if (isPartial(input))
      parts.insert(argument);

  SmallVector<OpOperand *> wholeTerms;
  for (Operation &op : map.getBody().front()) {
    auto isPart = [&](unsigned index) {
      return parts.contains(op.getOperand(index));
    };
    if (!isa<YieldOp>(op) &&
        llvm::none_of(llvm::seq(op.getNumOperands()), isPart))
      continue;
    // The operands from this one on are terms of the result.
    unsigned firstTerm = op.getNumOperands();
    if (isa<arith::AddFOp, arith::SubFOp, arith::NegFOp, YieldOp>(op))
      firstTerm = 0;
    else if (isa<arith::SelectOp>(op))
      firstTerm = 1;
    else if (isa<math::FmaOp>(op) && !(isPart(0) && isPart(1)))
      firstTerm = 2;
    else if (!(isa<arith::MulFOp>(op) && isPart(0) != isPart(1)) &&
             !(isa<arith::DivFOp>(op) && !isPart(1)))
      return failure();

    for (unsigned index : llvm::seq(firstTerm, op.getNumOperands()))
      if (!isPart(index))
        wholeTerms.push_back(&op.getOpOperand(index));
    // Whole factors would make the product a whole term.
    if (firstTerm == 2 && isa<math::FmaOp>(op) && !isPart(0) && !isPart(1))
      wholeTerms.push_back(&op.getOpOperand(0));
    parts.insert(op.result_begin(), op.result_end());
  }
  for (OpOperand *term : wholeTerms) {
    OpBuilder b(term->getOwner());
    term->set(OnceOp::create(b, map.getLoc(), axis, term->get()));
  }
  return success();
}
