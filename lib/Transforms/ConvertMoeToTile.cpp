//===- ConvertMoeToTile.cpp - Scheduled ops to kernels over buffers -------===//

#include "Codegen/Kernels/Kernels.h"
#include "MoeDialect/Transforms/Passes.h"
#include "Transforms/Layer.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::moe {
#define GEN_PASS_DEF_CONVERTMOETOTILE
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

static LogicalResult verifyScheduled(Operation *op) {
  if (failed(verifyFused(op)))
    return failure();
  if (auto send = dyn_cast<SendOp>(op); send && !send.getLimits().empty())
    return op->emitOpError("needs one dispatcher; run moe-select-schedule");
  if (auto quantiser = dyn_cast<QuantizeOp>(op);
      quantiser && !quantiser.getPacked() &&
      quantiser.getScaling().getScale() == ScaleRule::Static)
    return op->emitOpError("needs packed weights; run moe-pack-weights");
  auto gemm = dyn_cast<FusedGemmOp>(op);
  if (!gemm || gemm.isDot())
    return success();
  if (!gemm.getSchedule() || !gemm.getPacked())
    return op->emitOpError("needs a schedule and packed weights; run "
                           "moe-select-schedule and moe-pack-weights");
  if (gemm.getScheduleAttr().getTiling().tileColumns %
      static_cast<int64_t>(gemm.getWeights().size()))
    return op->emitOpError("expected its projections to share the columns "
                           "evenly");
  return success();
}

static LogicalResult convertFunction(func::FuncOp source) {
  if (failed(verifyLayerFunction(source)))
    return failure();
  if (!getMaxTokens(source))
    return source.emitError("expected moe.max_tokens; run moe-select-schedule");
  for (Operation &op : source.front())
    if (failed(verifyScheduled(&op)))
      return failure();

  auto toBuffer = [](Type type) {
    return MemRefType::get({ShapedType::kDynamic, getWidth(type)},
                           getElementType(type));
  };
  OpBuilder b(source);
  SmallVector<Port> ports = listPorts(source);
  SmallVector<Type> types{b.getI32Type()};
  for (const Port &port : ports)
    types.push_back(toBuffer(port.type));
  auto function = func::FuncOp::create(b, source.getLoc(), source.getName(),
                                       b.getFunctionType(types, {}));
  for (auto [index, port] : llvm::enumerate(ports)) {
    // The usual two need no marks.
    if (ports.size() == 2 && port.name == getUsualName(port.isResult))
      continue;
    function.setArgAttr(index + 1, kNameAttrName, b.getStringAttr(port.name));
    if (port.isResult)
      function.setArgAttr(index + 1, kResultAttrName, b.getUnitAttr());
  }
  function->setDiscardableAttrs(source->getDiscardableAttrDictionary());

  for (SendOp send : source.getOps<SendOp>())
    MoeDialect::DispatcherAttrHelper(b.getContext())
        .setAttr(function, b.getStringAttr(
                               stringifyDispatcher(send.getDispatcherFor(1))));

  HostFunction host(source, function);
  for (Operation &op : source.front()) {
    host.builder().setLoc(op.getLoc());
    host.awaitOperands(&op);
    LogicalResult emitted =
        llvm::TypeSwitch<Operation *, LogicalResult>(&op)
            .Case<RouteOp, SortOp, FusedGemmOp, FusedCombineOp, GatherOp, MapOp,
                  QuantizeOp, MeanSquareOp, WeightSumOp, LookupOp, PlaceOp,
                  AlwaysOp, AllReduceOp, SplitOp, JoinOp, SendOp, ReplyOp>(
                [&](auto concrete) {
                  emitKernels(host, concrete);
                  return success();
                })
            // Whatever reads these loads their values in place.
            .Case<BroadcastOp, SpreadOp>([](auto) { return success(); })
            .Case([](func::ReturnOp) { return success(); })
            .Default([](Operation *other) {
              return other->emitOpError("has no kernel");
            });
    if (failed(emitted))
      return failure();
  }
  func::ReturnOp::create(host.builder());
  source.erase();
  return success();
}

namespace {
struct ConvertMoeToTile : moe::impl::ConvertMoeToTileBase<ConvertMoeToTile> {
  void runOnOperation() override {
    for (auto source : llvm::to_vector(getOperation().getOps<func::FuncOp>()))
      if (failed(convertFunction(source)))
        return signalPassFailure();
  }
};
} // namespace
