//===- PackWeights.cpp - Layouts for the weights of products --------------===//

#include "MoeDialect/Moe/Schedule.h"
#include "MoeDialect/Transforms/Passes.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOEPACKWEIGHTS
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

/// Each layout makes what a work item reads one stream of memory.
static LayoutAttr chooseLayout(FusedGemmOp op) {
  ScheduleAttr schedule = op.getScheduleAttr();
  if (schedule.getUnit() == MatmulUnit::Wgmma)
    return LayoutAttr::get(op.getContext(), hopper::kPanelRows,
                           hopper::kBlockDepth, hopper::kInterleave);
  auto numProjections = static_cast<int64_t>(op.getWeights().size());
  if (cpu::runs(schedule.getUnit())) {
    // Every unit takes bf16 in pairs along K, which fill a 32-bit lane.
    TargetAttr target = getTarget(op);
    int64_t rows = cpu::getPanelRows(schedule.getUnit(),
                                     target ? target.getVectorBits() : 512);
    int64_t depth = op.getWeightType().getElementType().isBF16() ? 2 : 1;
    return LayoutAttr::get(op.getContext(), rows, depth, rows / numProjections);
  }
  return LayoutAttr::get(
      op.getContext(), schedule.getColumns(), int64_t{1},
      llvm::divideCeilSigned(schedule.getColumns(), numProjections));
}

namespace {
struct PackWeights : moe::impl::MoePackWeightsBase<PackWeights> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    DenseMap<std::pair<Attribute, Attribute>, PackedWeightOp> made;
    WalkResult result = getOperation().walk([&](FusedGemmOp op) -> WalkResult {
      if (op.isDot())
        return WalkResult::advance();
      if (!op.getSchedule())
        return op.emitOpError("has no schedule; run moe-select-schedule");
      LayoutAttr layout = chooseLayout(op);
      PackedWeightOp &packed = made[{op.getWeights(), layout}];
      if (!packed) {
        OpBuilder b(&getContext());
        packed = PackedWeightOp::create(
            b, op.getLoc(), op.getLabel() + ".packed", op.getWeights(), layout);
        symbols.insert(packed, getOperation()
                                   .getBody()
                                   ->findAncestorOpInBlock(*op)
                                   ->getIterator());
      }
      op.setPacked(packed.getSymName());
      return WalkResult::advance();
    });
    if (result.wasInterrupted())
      signalPassFailure();
  }
};
} // namespace
