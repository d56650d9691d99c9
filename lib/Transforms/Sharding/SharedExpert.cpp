//===- SharedExpert.cpp - A shared expert among the routed ----------------===//

#include "Transforms/Sharding/SharedExpert.h"

#include "MoeDialect/Moe/Moe.h"
#include "Transforms/Layer.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace mlir::moe;

namespace {
/// A sum of the routed experts and a shared one, which may be scaled.
struct Match {
  MapOp sum;
  CombineOp combine;
  LinearOp shared;
  DispatchOp dispatch;
  /// Each routed weight, and the shared one that plays its part.
  SmallVector<std::pair<WeightOp, WeightOp>> weights{};
  int64_t count = 0;

  bool addWeights(ExpertGemmOp routed, LinearOp dense);
  bool matchExperts();
};
} // namespace

/// Whether the body gives `routed + shared * f(others)`, with others of
/// width 1.
static bool addsScaled(MapOp map, BlockArgument routed, BlockArgument shared) {
  auto sum = map.getBody()
                 .front()
                 .getTerminator()
                 ->getOperand(0)
                 .getDefiningOp<arith::AddFOp>();
  if (!sum || !routed.hasOneUse() ||
      !llvm::is_contained(sum->getOperands(), routed))
    return false;
  Value term = shared;
  while (term.hasOneUse() && *term.user_begin() != sum) {
    OpOperand &use = *term.use_begin();
    if (!isa<arith::MulFOp>(use.getOwner()) &&
        !(isa<arith::DivFOp>(use.getOwner()) && use.getOperandNumber() == 0))
      return false;
    term = use.getOwner()->getResult(0);
  }
  return term.hasOneUse() && llvm::count_if(map.getInputs(), [](Value input) {
                               return getWidth(input.getType()) > 1;
                             }) == 2;
}

bool Match::addWeights(ExpertGemmOp routed, LinearOp dense) {
  if (!routed || !dense || !routed->hasOneUse() || !dense->hasOneUse())
    return false;
  WeightOp own = lookupWeight(routed, routed.getWeightAttr());
  WeightOp other = lookupWeight(dense, dense.getWeightAttr());
  weights.emplace_back(own, other);
  return llvm::hasSingleElement(
             *SymbolTable::getSymbolUses(own, sum->getParentOp())) &&
         !own.getPlaced() && !own.getAppending() && !other.getPart() &&
         !other.getTransposed() && canAppend(own, other) &&
         cast<ShapedType>(own.getType()).getElementType() ==
             cast<ShapedType>(other.getType()).getElementType() &&
         getElementType(routed.getType()) == getElementType(dense.getType());
}

bool Match::matchExperts() {
  auto down = combine.getRows().getDefiningOp<ExpertGemmOp>();
  if (!addWeights(down, shared) ||
      getWidth(down.getType()) != getWidth(shared.getType()))
    return false;
  auto hidden = down.getRows().getDefiningOp<MapOp>();
  auto sharedHidden = shared.getInput().getDefiningOp<MapOp>();
  if (!hidden || !sharedHidden || !hidden->hasOneUse() ||
      !sharedHidden->hasOneUse() ||
      getElementType(hidden.getType()) !=
          getElementType(sharedHidden.getType()) ||
      !OperationEquivalence::isRegionEquivalentTo(
          &hidden.getBody(), &sharedHidden.getBody(),
          OperationEquivalence::IgnoreLocations))
    return false;
  int64_t width = getWidth(hidden.getType());
  count = getWidth(sharedHidden.getType()) / width;
  for (auto [own, other] :
       llvm::zip(hidden.getInputs(), sharedHidden.getInputs())) {
    auto routed = own.getDefiningOp<ExpertGemmOp>();
    auto dense = other.getDefiningOp<LinearOp>();
    if (!addWeights(routed, dense) || routed.getRows() != dispatch.getRows() ||
        dense.getInput() != dispatch.getTokens() ||
        getWidth(own.getType()) != width ||
        getWidth(other.getType()) != count * width)
      return false;
  }
  // The plan serves those GEMMs and the sum, and nothing else.
  return getWidth(sharedHidden.getType()) == count * width &&
         llvm::range_size(dispatch.getPlan().getUses()) == weights.size() + 1 &&
         llvm::range_size(dispatch.getRows().getUses()) == weights.size() - 1;
}

static std::optional<Match> match(MapOp map) {
  Match found{map, {}, {}, {}};
  BlockArgument routed, shared;
  for (auto [input, argument] :
       llvm::zip(map.getInputs(), map.getBody().getArguments())) {
    if (auto combine = input.getDefiningOp<CombineOp>())
      std::tie(found.combine, routed) = std::pair(combine, argument);
    if (auto linear = input.getDefiningOp<LinearOp>();
        linear && getWidth(input.getType()) > 1)
      std::tie(found.shared, shared) = std::pair(linear, argument);
  }
  if (!routed || !shared || !found.combine->hasOneUse() ||
      !found.combine.getWeights() || found.combine.getApart() ||
      !addsScaled(map, routed, shared))
    return std::nullopt;
  found.dispatch = found.combine.getPlan().getDefiningOp<DispatchOp>();
  // Other ids might hold the numbers that the shared expert is to get.
  if (!found.dispatch || !found.dispatch.getIds().getDefiningOp<RouteOp>() ||
      found.dispatch.getLimit() || !found.matchExperts())
    return std::nullopt;
  return found;
}

/// What the sum multiplies the shared expert by: its value for 0 and 1.
static Value extractFactor(OpBuilder &b, const Match &found) {
  auto factor = cast<MapOp>(b.clone(*found.sum));
  Block &body = factor.getBody().front();
  auto inside = OpBuilder::atBlockBegin(&body);
  for (unsigned index : llvm::reverse(llvm::seq(body.getNumArguments()))) {
    Operation *source = factor->getOperand(index).getDefiningOp();
    if (source != found.combine && source != found.shared)
      continue;
    body.getArgument(index).replaceAllUsesWith(arith::ConstantOp::create(
        inside, factor.getLoc(),
        inside.getF32FloatAttr(source == found.shared)));
    body.eraseArgument(index);
    factor->eraseOperand(index);
  }
  factor.getResult().setType(
      RankedTensorType::get({ShapedType::kDynamic, 1}, b.getF32Type()));
  return factor;
}

static void fold(Match &found) {
  int64_t numExperts = found.dispatch.getRows().getType().getNumGroups();
  int64_t numSlots = numExperts + found.count;
  for (auto [routed, shared] : found.weights) {
    auto type = cast<RankedTensorType>(routed.getType());
    routed.setType(
        type.clone({numSlots, type.getDimSize(1), type.getDimSize(2)}));
    routed.setAppending(shared.getSymName());
  }
  OpBuilder b(found.sum);
  Value factor =
      found.sum.getInputs().size() > 2 ? extractFactor(b, found) : Value();
  auto widen = [&](Value value) {
    auto type = cast<RankedTensorType>(value.getType());
    return type.clone({ShapedType::kDynamic, type.getDimSize(1) + found.count});
  };
  Value ids = found.dispatch.getIds();
  Value weights = found.combine.getWeights();
  auto always =
      AlwaysOp::create(b, found.sum.getLoc(), widen(ids), widen(weights), ids,
                       weights, factor, numExperts);
  found.dispatch.getIdsMutable().assign(always.getAllIds());
  found.combine.getWeightsMutable().assign(always.getAllWeights());

  // The routed experts now need the factor, so they follow it.
  Value plan = found.dispatch.getPlan();
  for (Operation &op : llvm::make_early_inc_range(llvm::make_range(
           found.dispatch->getIterator(), always->getIterator()))) {
    Value result = op.getResult(0);
    if (getPlanOf(result) == plan)
      result.setType(cast<RowsType>(result.getType()).withGroups(numSlots));
    if (getPlanOf(result) == plan || &op == found.combine)
      op.moveBefore(found.sum);
  }
  found.combine.getResult().setType(
      cast<RankedTensorType>(found.sum.getType()));
  found.sum.replaceAllUsesWith(found.combine.getResult());
}

void moe::foldSharedExpert(func::FuncOp layer, int64_t ranks) {
  // Launches of its own add 3 to 5 µs, which is a tenth of the time to read
  // this much.
  constexpr int64_t kMostBytes = int64_t{128} << 20;
  constexpr int64_t kMostExperts = 8;
  for (MapOp map : layer.getOps<MapOp>()) {
    std::optional<Match> found = match(map);
    if (!found || found->count > kMostExperts ||
        found->dispatch.getRows().getType().getNumGroups() + found->count >
            kMaxExperts)
      continue;
    double bits = 0;
    for (auto [routed, shared] : found->weights)
      bits += shared.getBitsPerValue() *
              static_cast<double>(
                  cast<ShapedType>(shared.getType()).getNumElements());
    if (bits > static_cast<double>(8 * kMostBytes * ranks))
      continue;
    fold(*found);
    return eraseUnusedOps(layer.front());
  }
}
