//===- QuantizeInputs.cpp - Quantisation before GEMMs ---------------------===//

#include "MoeDialect/Moe/Moe.h"
#include "MoeDialect/Transforms/Passes.h"
#include "Transforms/Layer.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOEQUANTIZEINPUTS
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

static bool quantisesAlike(QuantizeOp op, ArrayAttr weights,
                           ScalingAttr scaling) {
  return op.getScaling() == scaling &&
         (scaling.getScale() != ScaleRule::Static ||
          op.getWeights() == weights);
}

/// An op that quantises `input` as the GEMM `like` asks, before `user`.
static QuantizeOp getQuantiser(Value input, FusedGemmOp like, Operation *user) {
  ScalingAttr scaling = like.getFirstWeight().getInputsAttr();
  for (Operation *other : input.getUsers()) {
    auto known = dyn_cast<QuantizeOp>(other);
    if (!known || !quantisesAlike(known, like.getWeights(), scaling))
      continue;
    if (user->isBeforeInBlock(known))
      known->moveBefore(user);
    return known;
  }
  OpBuilder b(user);
  return QuantizeOp::create(b, like.getLoc(), input, like.getWeights(),
                            scaling);
}

namespace {
struct NeedsQuantiser {
  bool widensFp8;

  bool operator()(Operation *op) const {
    auto gemm = dyn_cast<FusedGemmOp>(op);
    return gemm && !gemm.getScales() && gemm.getFirstWeight().getInputs() &&
           !(widensFp8 && gemm.getFirstWeight().asksForFp8());
  }
};
} // namespace

static void feed(FusedGemmOp gemm, ValueRange quantised) {
  gemm.getInputMutable().assign(quantised[0]);
  gemm.getScalesMutable().assign(quantised[1]);
}

/// Sends quantised values and scales, and the floats only if something else
/// reads them.
static void quantiseBeforeSending(SendOp send, NeedsQuantiser needsQuantiser) {
  SetVector<Value> sent;
  SmallVector<std::pair<FusedGemmOp, QuantizeOp>> gemms;
  for (auto [operand, received] :
       llvm::zip(send->getOperands(), send.getReceived())) {
    if (operand == send.getIds() ||
        !llvm::all_of(received.getUsers(), needsQuantiser))
      sent.insert(operand);
    for (Operation *user :
         llvm::make_filter_range(received.getUsers(), needsQuantiser)) {
      auto gemm = cast<FusedGemmOp>(user);
      if (gemm.getInput() != received ||
          llvm::is_contained(gemm.getExtras(), received) ||
          gemm.getRouting() == received)
        sent.insert(operand);
      if (gemm.getInput() != received)
        continue;
      QuantizeOp quantiser = getQuantiser(operand, gemm, send);
      sent.insert_range(quantiser->getResults());
      gemms.emplace_back(gemm, quantiser);
    }
  }
  if (gemms.empty())
    return;

  OpBuilder b(send);
  auto next =
      SendOp::create(b, send.getLoc(), sent.front(),
                     sent.getArrayRef().drop_front(), send.getDispatchers(),
                     send.getLimits(), send.getSlots(), send.getPeerMemory());
  auto onArrival = [&](Value value) -> Value {
    return next.getReceived()[llvm::find(sent, value) - sent.begin()];
  };
  for (auto [gemm, quantiser] : gemms)
    feed(gemm,
         {onArrival(quantiser.getValues()), onArrival(quantiser.getScales())});
  send.getTrip().replaceAllUsesWith(next.getTrip());
  for (auto [operand, received] :
       llvm::zip(send->getOperands(), send.getReceived()))
    if (!received.use_empty())
      received.replaceAllUsesWith(onArrival(operand));
  send.erase();
}

namespace {
struct QuantizeInputs : moe::impl::MoeQuantizeInputsBase<QuantizeInputs> {
  using Base::Base;

  void runOnOperation() override {
    const moert::GpuArch *arch = moert::findGpuArch(target);
    NeedsQuantiser needsQuantiser{arch && arch->widensFp8()};
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (failed(verifyLayerFunction(function)))
        return signalPassFailure();
      for (SendOp send : llvm::to_vector(function.getOps<SendOp>()))
        quantiseBeforeSending(send, needsQuantiser);
      for (FusedGemmOp gemm : function.getOps<FusedGemmOp>())
        if (needsQuantiser(gemm))
          feed(gemm, getQuantiser(gemm.getInput(), gemm, gemm)->getResults());
    }
  }
};
} // namespace
