//===- MoeShardedOps.cpp - The ops that join ranks ------------------------===//

#include "Dialect/Moe/Verifiers.h"
#include "MoeDialect/Moe/Moe.h"

using namespace mlir;
using namespace mlir::moe;

/// The op that fixed the token count of `value`; null for the function's own.
static Operation *findOrigin(Value value) {
  while (Operation *op = value.getDefiningOp()) {
    bool isTrip = isa<PlanType>(value.getType());
    if (isa<SplitOp>(op) || (isa<SendOp>(op) && !isTrip))
      return op;
    if (isa<JoinOp>(op) || op->getNumOperands() == 0)
      break;
    value = op->getOperand(isa<ReplyOp>(op) ? 1 : 0);
  }
  return nullptr;
}

Domain moe::getDomain(Value value) {
  Operation *origin = findOrigin(value);
  if (!origin)
    return Domain::Given;
  return isa<SplitOp>(origin) ? Domain::Share : Domain::Received;
}

int64_t moe::getMaxTokensOf(Value value, int64_t bound) {
  Operation *origin = findOrigin(value);
  if (!origin)
    return bound;
  int64_t ranks = getMesh(origin).getNumRanks();
  bound = getMaxTokensOf(origin->getOperand(0), bound);
  return isa<SplitOp>(origin) ? llvm::divideCeilSigned(bound, ranks)
                              : bound * ranks;
}

LogicalResult SendOp::inferReturnTypes(MLIRContext *context,
                                       std::optional<Location>, Adaptor adaptor,
                                       SmallVectorImpl<Type> &types) {
  types.push_back(PlanType::get(context));
  llvm::append_range(types, adaptor.getOperands().getTypes());
  return success();
}

LogicalResult SendOp::verify() {
  auto isKnown = [](int32_t kind) {
    return symbolizeDispatcher(kind).has_value();
  };
  if (getDispatchers().size() != getLimits().size() + 1 ||
      !llvm::all_of(getDispatchers(), isKnown))
    return emitOpError("expected a limit for each dispatcher but the last");
  int64_t below = 0;
  for (int64_t limit : getLimits())
    if (std::exchange(below, limit) >= limit || !llvm::isPowerOf2_64(limit))
      return emitOpError("expected limits that are increasing powers of two");
  if (getPayload().empty() || getSlots() > kMaxExperts)
    return emitOpError("expected a payload, and at most ")
           << kMaxExperts << " slots";
  auto usesTripWell = [](Operation *user) {
    auto combine = dyn_cast<CombineOp>(user);
    auto fused = dyn_cast<FusedCombineOp>(user);
    return isa<ReplyOp>(user) || (combine && !combine.getWeights()) ||
           (fused && !fused.getRouting());
  };
  if (!llvm::all_of(getTrip().getUsers(), usesTripWell))
    return emitOpError("expected only a moe.reply and an unweighted "
                       "moe.combine to use the trip");
  if (getMesh(*this).getNumRanks() == 1)
    return emitOpError("expected a moe.mesh of several ranks");
  return success();
}

Dispatcher SendOp::getDispatcherFor(int64_t numTokens) {
  ArrayRef<int64_t> limits = getLimits();
  return static_cast<Dispatcher>(
      getDispatchers()[llvm::lower_bound(limits, numTokens) - limits.begin()]);
}

void SendOp::select(ArrayRef<Dispatcher> dispatchers,
                    ArrayRef<int64_t> limits) {
  setDispatchers(llvm::map_to_vector(
      dispatchers, [](Dispatcher kind) { return static_cast<int32_t>(kind); }));
  setLimits(limits);
}

LogicalResult ReplyOp::verify() {
  if (!getTrip().getDefiningOp<SendOp>())
    return emitOpError("expected the trip of a moe.send");
  if (!isa_and_present<CombineOp, FusedCombineOp>(
          getPartial().getDefiningOp()) ||
      !getPartial().hasOneUse())
    return emitOpError("expected to be the only user of a moe.combine");
  // Some dispatchers have added the rows already.
  if (!llvm::all_of(getOperation()->getUsers(),
                    llvm::IsaPred<CombineOp, FusedCombineOp>))
    return emitOpError("expected only a moe.combine to use the rows");
  if (failed(verifyPlanFits(*this, getTrip(), getType())))
    return failure();
  return verifyCopy(*this, getPartial().getType(), getType());
}

LogicalResult PlaceOp::verifySymbolUses(SymbolTableCollection &) {
  constexpr int64_t kAny = ShapedType::kDynamic;
  if (failed(verifyWeightUse(*this, getReplicasAttr(), {kAny, kAny},
                             /*isTable=*/true)))
    return failure();
  WeightOp replicas = lookupWeight(*this, getReplicasAttr());
  if (failed(verifyWeightUse(*this, getLoadsAttr(),
                             cast<ShapedType>(replicas.getType()).getDimSize(0),
                             /*isTable=*/true)))
    return failure();
  if (!replicas.getState() || !lookupWeight(*this, getLoadsAttr()).getState())
    return emitOpError("expected the replicas and the loads to be state");
  return success();
}
