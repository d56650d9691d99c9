//===- Fuse.cpp - Compose maps and gathers with GEMMs and sums ------------===//

#include "MoeDialect/Moe/Moe.h"
#include "MoeDialect/Transforms/Passes.h"
#include "Transforms/Layer.h"
#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOEFUSE
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

//===----------------------------------------------------------------------===//
// Fused forms that do nothing more than the logical ops
//===----------------------------------------------------------------------===//

static Operation *withIdentityBody(OpBuilder &b, Operation *op) {
  OpBuilder::InsertionGuard guard(b);
  Block *body =
      b.createBlock(&op->getRegion(0), {}, b.getF32Type(), op->getLoc());
  YieldOp::create(b, op->getLoc(), body->getArgument(0));
  return op;
}

static Operation *createGemm(OpBuilder &b, Value result, Value input,
                             ArrayRef<Attribute> weights, Value plan) {
  return FusedGemmOp::create(b, result.getLoc(), result.getType(), input,
                             Value(), b.getArrayAttr(weights), plan, Value(),
                             ValueRange(), GemmScheduleAttr(),
                             FlatSymbolRefAttr(), /*compressed=*/false);
}

static void convertToFusedForm(Operation *op) {
  OpBuilder b(op);
  auto replace = [&](auto &&replacement) {
    op->replaceAllUsesWith(replacement);
    op->erase();
  };
  llvm::TypeSwitch<Operation *>(op)
      .Case([&](DispatchOp dispatch) {
        RowsType type = dispatch.getRows().getType();
        Value plan = SortOp::create(
            b, op->getLoc(), dispatch.getPlan().getType(), dispatch.getIds(),
            type.getNumGroups(), dispatch.getOwn(), dispatch.getLimitAttr());
        Value rows =
            GatherOp::create(b, op->getLoc(), type, dispatch.getTokens(), plan);
        replace(ValueRange{rows, plan});
      })
      .Case([&](LinearOp linear) {
        replace(withIdentityBody(b, createGemm(b, linear, linear.getInput(),
                                               linear.getWeightAttr(), {})));
      })
      .Case([&](ExpertGemmOp gemm) {
        Value input = gemm.getRows();
        if (auto gather = input.getDefiningOp<GatherOp>())
          input = gather.getTokens();
        replace(
            withIdentityBody(b, createGemm(b, gemm, input, gemm.getWeightAttr(),
                                           gemm.getPlan())));
      })
      .Case([&](CombineOp combine) {
        replace(withIdentityBody(
            b, FusedCombineOp::create(b, op->getLoc(), combine.getType(),
                                      combine.getRows(), combine.getPlan(),
                                      combine.getWeights(), ValueRange(),
                                      combine.getApart())));
      });
}

//===----------------------------------------------------------------------===//
// Composing a map with the ops that feed it
//===----------------------------------------------------------------------===//

/// The operands that an op's body takes elementwise, after its own values.
static MutableOperandRange getElementwiseOperands(Operation *op) {
  if (auto gemm = dyn_cast<FusedGemmOp>(op))
    return gemm.getExtrasMutable();
  if (auto combine = dyn_cast<FusedCombineOp>(op))
    return combine.getExtrasMutable();
  return cast<MapOp>(op).getInputsMutable();
}

static bool canShareKernel(FusedGemmOp a, FusedGemmOp b) {
  return a.getInput() == b.getInput() && a.getPlan() == b.getPlan() &&
         a.getWeightType() == b.getWeightType() &&
         a.getFirstWeight().isCutLike(b.getFirstWeight()) &&
         a.getFirstWeight().isQuantisedLike(b.getFirstWeight()) &&
         a.getFirstWeight().canPrecede(b.getFirstWeight()) &&
         a.getWeights().size() + b.getWeights().size() <= 2;
}

/// The ops that will run in one kernel with `map`: any maps, and either a sum
/// or up to two GEMMs. A sum is preferred, as it reads its extras in order.
static SetVector<Operation *> chooseProducers(MapOp map) {
  // Composing a body, and LLVM's back ends, take more than linear time in its
  // length. No activation comes near this one.
  constexpr size_t kMostScalarOps = 128;
  SetVector<Operation *> chosen;
  SetVector<Operation *> anchors;
  for (Value input : map.getInputs()) {
    Operation *op = input.getDefiningOp();
    if (!isa_and_present<MapOp, FusedGemmOp, FusedCombineOp>(op) ||
        getWidth(input.getType()) != getWidth(map.getType()) ||
        !llvm::all_equal(op->getUsers()) ||
        llvm::hasNItemsOrMore(op->getRegion(0).front(), kMostScalarOps))
      continue;
    auto gemm = dyn_cast<FusedGemmOp>(op);
    if (!gemm || (!gemm.getRouting() && !gemm.getScales()))
      (isa<MapOp>(op) ? chosen : anchors).insert(op);
  }
  const auto *sum = llvm::find_if(anchors, llvm::IsaPred<FusedCombineOp>);
  if (sum != anchors.end()) {
    chosen.insert(*sum);
  } else if (!anchors.empty()) {
    auto first = cast<FusedGemmOp>(anchors.front());
    chosen.insert(first);
    const auto *partner =
        std::find_if(anchors.begin() + 1, anchors.end(), [&](Operation *op) {
          return canShareKernel(first, cast<FusedGemmOp>(op));
        });
    if (partner != anchors.end())
      chosen.insert(*partner);
  }
  return chosen;
}

/// Creates the op that replaces `map` and `producers`, with an empty region.
static Operation *createComposed(OpBuilder &b, MapOp map,
                                 ArrayRef<Operation *> producers) {
  SmallVector<Attribute> weights;
  FusedGemmOp gemm;
  for (Operation *op : producers) {
    if (auto combine = dyn_cast<FusedCombineOp>(op))
      return FusedCombineOp::create(
          b, op->getLoc(), map.getType(), combine.getRows(), combine.getPlan(),
          combine.getRouting(), ValueRange(), combine.getApart());
    if (isa<FusedGemmOp>(op)) {
      gemm = cast<FusedGemmOp>(op);
      llvm::append_range(weights, gemm.getWeights());
    }
  }
  if (gemm)
    return createGemm(b, map, gemm.getInput(), weights, gemm.getPlan());
  return MapOp::create(b, map.getLoc(), map.getType(), ValueRange());
}

static void composeWithProducers(MapOp map) {
  SetVector<Operation *> steps = chooseProducers(map);
  if (steps.empty())
    return;
  OpBuilder b(map);
  Operation *composed = createComposed(b, map, steps.getArrayRef());
  Block *body = b.createBlock(&composed->getRegion(0));
  steps.insert(map);

  // Maps the bodies' values, and each operand to its element.
  IRMapping values;
  auto addArgument = [&](Value value) {
    values.map(value, body->addArgument(b.getF32Type(), value.getLoc()));
  };
  for (Operation *op : steps)
    llvm::for_each(op->getRegion(0).getArguments().drop_back(
                       getElementwiseOperands(op).size()),
                   addArgument);
  for (Operation *op : steps) {
    Block &inner = op->getRegion(0).front();
    OperandRange operands = getElementwiseOperands(op);
    for (auto [operand, argument] :
         llvm::zip(operands, inner.getArguments().take_back(operands.size()))) {
      if (!values.contains(operand)) {
        addArgument(operand);
        getElementwiseOperands(composed).append(operand);
      }
      values.map(argument, values.lookup(operand));
    }
    for (Operation &scalar : inner.without_terminator())
      b.clone(scalar, values);
    values.map(op->getResult(0),
               values.lookup(inner.getTerminator()->getOperand(0)));
  }
  YieldOp::create(b, map.getLoc(), values.lookup(map.getResult()));

  map->replaceAllUsesWith(composed);
  for (Operation *op : llvm::reverse(steps))
    op->erase();
}

static void weightBeforeRounding(FusedCombineOp combine) {
  auto gemm = combine.getRows().getDefiningOp<FusedGemmOp>();
  Value routing = combine.getRouting();
  if (!gemm || !gemm->hasOneUse() || gemm.getRouting() || !routing ||
      !getElementType(gemm.getType()).isF16())
    return;
  gemm->moveBefore(combine);
  gemm.getRoutingMutable().assign(routing);
  combine.getRoutingMutable().clear();
}

namespace {
struct Fuse : moe::impl::MoeFuseBase<Fuse> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (failed(verifyLayerFunction(function)))
        return signalPassFailure();
      Block &block = function.front();
      for (Operation &op : llvm::make_early_inc_range(block))
        convertToFusedForm(&op);
      eraseUnusedOps(block);
      for (MapOp map : llvm::to_vector(block.getOps<MapOp>()))
        composeWithProducers(map);
      llvm::for_each(block.getOps<FusedCombineOp>(), weightBeforeRounding);
    }
  }
};
} // namespace
