//===- PlaceExperts.cpp - Slots in place of experts -----------------------===//

#include "MoeDialect/Moe/Moe.h"
#include "MoeDialect/Transforms/Passes.h"
#include "MoeRuntime/ModuleAbi.h"
#include "Transforms/Layer.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOEPLACEEXPERTS
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

static StringAttr addState(func::FuncOp layer, StringRef name,
                           ArrayRef<int64_t> shape) {
  OpBuilder b(layer.getContext());
  WeightOp state =
      createWeight(b, layer.getLoc(), name,
                   RankedTensorType::get(shape, b.getI32Type()), name);
  state.setState(true);
  return SymbolTable(layer->getParentOp()).insert(state, layer->getIterator());
}

static LogicalResult place(func::FuncOp layer, int64_t slots) {
  if (!llvm::hasSingleElement(layer.getOps<DispatchOp>()) ||
      !layer.getOps<PlaceOp>().empty() || getMesh(layer).getNumRanks() > 1)
    return emitError(layer.getLoc(), "expected one moe.dispatch, whose experts "
                                     "are neither placed nor sharded yet");
  if (isForEngine(layer->getParentOfType<ModuleOp>()))
    return emitError(layer.getLoc(),
                     "expected weights that are not in parameters, and ids and "
                     "routing weights of 32 bits");
  if (!layer.getOps<AlwaysOp>().empty())
    return emitError(layer.getLoc(), "a shared expert is folded already; place "
                                     "the experts before moe-shard");
  DispatchOp dispatch = *layer.getOps<DispatchOp>().begin();
  int64_t experts = dispatch.getRows().getType().getNumGroups();
  // The table gives no slot to an id beyond the experts.
  if (dispatch.getLimit().value_or(experts) < static_cast<uint64_t>(experts))
    return emitError(layer.getLoc(), "expected no limit below the experts");
  dispatch.removeLimitAttr();
  slots = slots ? slots : experts;
  if (slots < experts || slots > kMaxExperts)
    return emitError(layer.getLoc(), "expected between ")
           << experts << " and " << kMaxExperts << " slots, got " << slots;

  for (Operation &op : layer.front().without_terminator()) {
    auto rows = dyn_cast<RowsType>(op.getResult(0).getType());
    if (!rows)
      continue;
    op.getResult(0).setType(rows.withGroups(slots));
    if (isa<ExpertGemmOp, BroadcastOp>(op)) {
      WeightOp weight = lookupWeight(&op, op.getAttr("weight"));
      auto type = cast<RankedTensorType>(weight.getType());
      weight.setType(
          type.clone({slots, type.getDimSize(1), type.getDimSize(2)}));
      weight.setPlaced(experts);
    }
  }
  // One expert may have all spare slots.
  StringAttr replicas =
      addState(layer, moert::kReplicasState, {experts, slots - experts + 2});
  StringAttr loads = addState(layer, moert::kLoadsState, experts);
  OpBuilder b(dispatch);
  dispatch.getIdsMutable().assign(
      PlaceOp::create(b, dispatch.getLoc(), dispatch.getIds(),
                      replicas.getValue(), loads.getValue()));
  return success();
}

namespace {
struct PlaceExperts : moe::impl::MoePlaceExpertsBase<PlaceExperts> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp layer = findLayerFunction(getOperation());
    if (!layer || failed(place(layer, slots)))
      signalPassFailure();
  }
};
} // namespace
