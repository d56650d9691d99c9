//===- PackWeights.cpp - Layouts for the weights of GEMMs -----------------===//

#include "Codegen/Gemm/Backend.h"
#include "MoeDialect/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOEPACKWEIGHTS
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

/// The layout that the back end of `op` reads; null after a diagnostic.
static LayoutAttr chooseLayout(FusedGemmOp op) {
  GemmScheduleAttr schedule = op.getScheduleAttr();
  if (!schedule) {
    op.emitOpError("has no schedule; run moe-select-schedule");
    return {};
  }
  OperandTypes types = op.getGemmTypes();
  types.quantisesOutput = op.fusesQuantiser();
  moert::WeightLayout layout =
      getBackend(schedule).chooseLayout(schedule, types, getTarget(op));
  std::string violation = schedule.findViolation(types, layout);
  if (violation.empty())
    return LayoutAttr::get(op.getContext(), layout);
  op.emitOpError("cannot use ") << schedule.getUnit() << ": " << violation;
  return {};
}

/// A static scale is a plane of the weights that ask for it.
static void findStaticScale(QuantizeOp op) {
  if (op.getScaling().getScale() != ScaleRule::Static)
    return;
  for (FusedGemmOp gemm : op->getBlock()->getOps<FusedGemmOp>())
    if (gemm.getWeights() == op.getWeights())
      op.setPackedAttr(gemm.getPackedAttr());
}

static void placeEscapes(ModuleOp module, SymbolTable &symbols) {
  StringAttr name;
  for (PackedWeightOp op : module.getOps<PackedWeightOp>()) {
    if (!op.getFirstWeight().getCompact() || !op.getLayout().getCompressed() ||
        op.getEscapes())
      continue;
    OpBuilder b(module.getContext());
    if (!name)
      name = symbols.insert(
          ParameterOp::create(b, op.getLoc(), "escapes", "escapes",
                              MemRefType::get(1, b.getI64Type())),
          op->getIterator());
    op.setEscapes(name);
  }
}

/// One parameter has all of an expert's planes in one row, so that a caller can
/// move an expert by copying that row.
static void placeRepacked(ModuleOp module, SymbolTable &symbols) {
  llvm::MapVector<int64_t, SmallVector<PackedWeightOp>> bySlots;
  for (PackedWeightOp op : module.getOps<PackedWeightOp>())
    if (op.getFirstWeight().getRepacked() && !op.getInto())
      bySlots[op.describe().numSlots].push_back(op);
  for (auto &[numSlots, ops] : bySlots) {
    int64_t bytes = 0;
    for (PackedWeightOp op : ops)
      op.setOffset(std::exchange(bytes, bytes + op.getSlotBytes()));
    OpBuilder b(module.getContext());
    StringAttr name = symbols.insert(
        ParameterOp::create(b, ops[0].getLoc(), "packed", "packed",
                            MemRefType::get({numSlots, bytes}, b.getI8Type())),
        ops[0]->getIterator());
    for (PackedWeightOp op : ops)
      op.setInto(name);
  }
}

namespace {
struct PackWeights : moe::impl::MoePackWeightsBase<PackWeights> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    DenseMap<std::pair<Attribute, Attribute>, PackedWeightOp> made;
    WalkResult result = getOperation().walk([&](FusedGemmOp op) -> WalkResult {
      if (op.isDot())
        return WalkResult::advance();
      LayoutAttr layout = chooseLayout(op);
      if (!layout)
        return WalkResult::interrupt();
      PackedWeightOp &packed = made[{op.getWeights(), layout}];
      if (!packed) {
        OpBuilder b(&getContext());
        packed = PackedWeightOp::create(
            b, op.getLoc(), op.getLabel() + ".packed", op.getWeights(), layout,
            FlatSymbolRefAttr(), IntegerAttr(), FlatSymbolRefAttr());
        symbols.insert(packed, getOperation()
                                   .getBody()
                                   ->findAncestorOpInBlock(*op)
                                   ->getIterator());
      }
      op.setPacked(packed.getSymName());
      return WalkResult::advance();
    });
    if (result.wasInterrupted())
      return signalPassFailure();
    getOperation().walk(findStaticScale);
    placeEscapes(getOperation(), symbols);
    placeRepacked(getOperation(), symbols);
  }
};
} // namespace
