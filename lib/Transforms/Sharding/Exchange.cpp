//===- Exchange.cpp - Experts between a send and a reply ------------------===//

#include "Transforms/Sharding/Exchange.h"

using namespace mlir;
using namespace mlir::moe;

/// Each rank works on a share of the tokens, and ends with all of the results.
static void splitTokens(func::FuncOp function) {
  auto b = OpBuilder::atBlockBegin(&function.front());
  for (Value argument : function.getArguments()) {
    if (argument.use_empty())
      continue;
    auto share = SplitOp::create(b, function.getLoc(), argument);
    argument.replaceAllUsesExcept(share, share);
  }
  Operation *end = function.front().getTerminator();
  b.setInsertionPoint(end);
  for (OpOperand &result : end->getOpOperands())
    result.set(JoinOp::create(b, end->getLoc(), result.get()));
}

/// Puts what `send` needs before it, and all that does not need it right after.
static void startEarly(SendOp send) {
  Block *block = send->getBlock();
  DenseSet<Operation *> needed{send};
  SmallVector<Operation *> worklist{send};
  while (!worklist.empty())
    for (Value operand : worklist.pop_back_val()->getOperands())
      if (Operation *op = operand.getDefiningOp();
          op && needed.insert(op).second)
        worklist.push_back(op);

  DenseSet<Operation *> waiting{send};
  SmallVector<Operation *> groups[3];
  for (Operation &op : block->without_terminator()) {
    if (llvm::any_of(op.getOperands(), [&](Value operand) {
          return waiting.contains(operand.getDefiningOp());
        }))
      waiting.insert(&op);
    if (&op != send)
      groups[needed.contains(&op) ? 0 : 1 + waiting.contains(&op)].push_back(
          &op);
  }
  groups[0].push_back(send);
  for (Operation *op :
       llvm::concat<Operation *>(groups[0], groups[1], groups[2]))
    op->moveBefore(block->getTerminator());
}

moert::Status moe::insertExchange(func::FuncOp function,
                                  const Sharding &sharding) {
  if (!llvm::hasSingleElement(function.getOps<DispatchOp>()) ||
      !llvm::hasSingleElement(function.getOps<CombineOp>()))
    return moert::fail("sending tokens needs a layer with one moe.dispatch and "
                       "one moe.combine");
  DispatchOp dispatch = *function.getOps<DispatchOp>().begin();
  CombineOp combine = *function.getOps<CombineOp>().begin();
  if (sharding.tokens == TokenLayout::Replicated)
    splitTokens(function);

  // All tensors that the ops on rows read must travel.
  SetVector<Value> sent;
  sent.insert(dispatch.getIds());
  SmallVector<OpOperand *> uses;
  SetVector<Operation *> readers;
  readers.insert(dispatch);
  readers.insert_range(dispatch.getPlan().getUsers());
  for (Operation *op : readers)
    for (OpOperand &operand : op->getOpOperands())
      if (isa<TensorType>(operand.get().getType())) {
        sent.insert(operand.get());
        uses.push_back(&operand);
      }

  OpBuilder b(dispatch);
  RowsType rows = dispatch.getRows().getType();
  auto send = SendOp::create(
      b, dispatch.getLoc(), sent.front(), sent.getArrayRef().drop_front(),
      ArrayRef<int32_t>(), ArrayRef<int64_t>(), rows.getNumGroups(),
      sharding.usesPeerMemory &&
          llvm::is_contained(sharding.dispatchers, Dispatcher::LowLatency));
  send.select(sharding.dispatchers, sharding.limits);
  for (OpOperand *use : uses)
    use->set(send.getReceived()[llvm::find(sent, use->get()) - sent.begin()]);

  b.setInsertionPointAfter(combine);
  RankedTensorType type = combine.getType();
  auto reply = ReplyOp::create(b, combine.getLoc(),
                               b.getType<RowsType>(sharding.ep * sharding.tp,
                                                   getWidth(type),
                                                   type.getElementType()),
                               combine, send.getTrip());
  Value total = CombineOp::create(b, combine.getLoc(), type, reply, Value(),
                                  send.getTrip());
  combine.getResult().replaceAllUsesExcept(total, reply);
  startEarly(send);
  return {};
}
