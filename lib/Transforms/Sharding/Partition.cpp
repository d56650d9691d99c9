//===- Partition.cpp - One rank's part of a layer -------------------------===//
//
// First the weights and the widths are cut. A GEMM over a cut width then gives
// a part of a sum, as does a `moe.combine`. Parts flow through linear ops, and
// are reduced only where something else needs them.
//
//===----------------------------------------------------------------------===//

#include "MoeDialect/Transforms/Planner.h"
#include "Transforms/Layer.h"
#include "Transforms/Sharding/Exchange.h"
#include "Transforms/Sharding/Linearity.h"
#include "Transforms/Sharding/SharedExpert.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;
using llvm::divideCeilSigned;
using moert::Status;

namespace {

class Partitioner {
public:
  Partitioner(func::FuncOp function, const Sharding &sharding)
      : function(function), sharding(sharding), mesh(getMesh(function)),
        symbols(function->getParentOp()) {}

  Status run();

private:
  void cutWeight(Operation *user, int64_t dimension, Axis axis, int64_t size);
  void cutExperts();
  void cutWidth(Operation *last, Axis axis);
  void cutWidths();
  void reduce(OpOperand &use);
  Status followParts(Operation *op);

  func::FuncOp function;
  const Sharding &sharding;
  MeshAttr mesh;
  SymbolTable symbols;
  /// The ops whose results have a cut width, and the GEMMs that read them.
  DenseSet<Operation *> cutOps;
  DenseSet<Operation *> lastGemms;
  /// Values that are one term of a sum: over `tp` for rows, else over `all`.
  DenseSet<Value> parts;
  DenseMap<Value, Value> totals;
};

} // namespace

static bool isGemm(Operation *op) {
  return isa_and_present<LinearOp, ExpertGemmOp>(op);
}

static WeightOp getGemmWeight(Operation *gemm) {
  return lookupWeight(gemm, gemm->getAttr("weight"));
}

/// Rows of 8 bits need it, as do the packed rows that share a scale.
constexpr int64_t kLeastQuantisedUnit = 16;

/// Kernels take one scale for the rows of a block, as far as a warpgroup has
/// them.
static int64_t getRowCutUnit(Operation *gemm, int64_t numRows) {
  constexpr int64_t kMostRows = 128;
  QuantAttr format = getGemmWeight(gemm).getFormatAttr();
  if (!format)
    return 1;
  return std::lcm(
      kLeastQuantisedUnit,
      format.getRows() < numRows ? std::gcd(format.getRows(), kMostRows) : 1);
}

/// Tensor cores take rows that fill a multiple of 16 bytes, and a cut must not
/// part the columns that share a scale.
static int64_t getCutUnit(Operation *gemm) {
  QuantAttr format = getGemmWeight(gemm).getFormatAttr();
  if (!format)
    return 8;
  return std::lcm(
      kLeastQuantisedUnit,
      format.isActOrder() ? 1 : std::max<int64_t>(format.getGroup(), 1));
}

/// `dimension` counts from the end if it is negative.
void Partitioner::cutWeight(Operation *user, int64_t dimension, Axis axis,
                            int64_t size) {
  auto name = user->getAttrOfType<FlatSymbolRefAttr>("weight");
  auto weight = symbols.lookup<WeightOp>(name.getAttr());
  // Another user may need another part.
  if (!llvm::hasSingleElement(*SymbolTable::getSymbolUses(weight, function))) {
    Block::iterator place = weight->getIterator();
    weight = weight.clone();
    weight.setSource(weight.getSourceName());
    user->setAttr("weight",
                  FlatSymbolRefAttr::get(symbols.insert(weight, ++place)));
  }
  auto type = cast<RankedTensorType>(weight.getType());
  auto shape = llvm::to_vector(type.getShape());
  SmallVector<int64_t> whole = shape;
  SmallVector<Axis> axes(shape.size(), Axis::None);
  if (ShardAttr shard = weight.getShardAttr()) {
    axes = llvm::to_vector(shard.getAxes());
    whole = llvm::to_vector(shard.getWhole());
  }
  size_t index = dimension < 0 ? shape.size() + dimension : dimension;
  shape[index] = size;
  axes[index] = axis;
  weight.setType(type.clone(shape));
  weight.setShardAttr(ShardAttr::get(type.getContext(), axes, whole));
}

void Partitioner::cutExperts() {
  for (Operation &op : function.front()) {
    if (op.getNumResults() == 0 || !isa<RowsType>(op.getResult(0).getType()))
      continue;
    auto rows = cast<RowsType>(op.getResult(0).getType());
    int64_t slots = divideCeilSigned(rows.getNumGroups(), sharding.ep);
    op.getResult(0).setType(rows.withGroups(slots));
    if (auto dispatch = dyn_cast<DispatchOp>(op)) {
      dispatch.setOwn(true);
      if (slots * sharding.ep > rows.getNumGroups())
        dispatch.setLimit(std::min<uint64_t>(
            rows.getNumGroups(), dispatch.getLimit().value_or(kMaxExperts)));
    }
    if (isa<ExpertGemmOp, BroadcastOp>(op))
      cutWeight(&op, 0, Axis::Ep, slots);
  }
}

/// Cuts the width of the input of the GEMM `last`, if just maps and other GEMMs
/// make it, for `last` alone.
void Partitioner::cutWidth(Operation *last, Axis axis) {
  int64_t width = getWidth(last->getOperand(0).getType());
  SetVector<Operation *> inner;
  inner.insert(last->getOperand(0).getDefiningOp());
  for (size_t i = 0; i < inner.size(); ++i) {
    if ((isGemm(inner[i]) && !lastGemms.contains(inner[i])) ||
        isa_and_present<BroadcastOp>(inner[i]))
      continue;
    if (!isa_and_present<MapOp>(inner[i]))
      return;
    for (Value input : inner[i]->getOperands())
      if (getWidth(input.getType()) == width)
        inner.insert(input.getDefiningOp());
  }
  for (Operation *op : inner)
    for (Operation *user : op->getUsers())
      if (user != last && (!inner.contains(user) || isGemm(user)))
        return;

  int64_t unit = getCutUnit(last);
  for (Operation *op : llvm::make_filter_range(inner, isGemm))
    unit = std::lcm(unit, getRowCutUnit(op, width));
  int64_t part =
      llvm::alignTo(divideCeilSigned(width, mesh.getSize(axis)), unit);
  for (Operation *op : inner) {
    Type type = op->getResult(0).getType();
    op->getResult(0).setType(makeLike(type, part, getElementType(type)));
    if (!isa<MapOp>(op))
      cutWeight(op, isa<RowsType>(type) ? 1 : 0, axis, part);
    cutOps.insert(op);
  }
  cutWeight(last, -1, axis, part);
  lastGemms.insert(last);
}

void Partitioner::cutWidths() {
  // Cutting what leads to a choice of experts would cost a reduction more.
  DenseSet<Operation *> leading;
  for (Operation &op : llvm::reverse(function.front()))
    if (isa<DispatchOp, RouteOp, MeanSquareOp>(op) || leading.contains(&op))
      for (Value operand : op.getOperands())
        leading.insert(operand.getDefiningOp());
  for (Operation &op : function.front()) {
    if (isa<ExpertGemmOp>(op) && sharding.tp > 1)
      cutWidth(&op, Axis::Tp);
    if (isa<LinearOp>(op) && sharding.dispatchers.empty() &&
        !leading.contains(&op))
      cutWidth(&op, Axis::All);
  }
}

void Partitioner::reduce(OpOperand &use) {
  Value &total = totals[use.get()];
  if (!total) {
    OpBuilder b(use.getOwner());
    total = AllReduceOp::create(b, use.get().getLoc(), use.get(),
                                sharding.peerLimit
                                    ? b.getI64IntegerAttr(sharding.peerLimit)
                                    : IntegerAttr(),
                                sharding.isOrdered);
  }
  use.set(total);
}

Status Partitioner::followParts(Operation *op) {
  auto isPart = [&](Value value) { return parts.contains(value); };
  bool hasParts = llvm::any_of(op->getOperands(), isPart);
  bool givesPart = lastGemms.contains(op);
  if (auto combine = dyn_cast<CombineOp>(op)) {
    if (sharding.tp > 1 && !isPart(combine.getRows()))
      return moert::fail("TP needs experts that end in two GEMMs, with "
                         "only maps between them");
    if (combine.getWeights() && isPart(combine.getWeights()))
      reduce(op->getOpOperand(1));
    // A reply adds the parts of the other dispatchers.
    givesPart = sharding.dispatchers.empty();
  } else if (hasParts && !isa<BroadcastOp>(op)) {
    auto map = dyn_cast<MapOp>(op);
    bool isRows = isa<RowsType>(op->getOperand(0).getType());
    Axis axis = isRows ? Axis::Tp : Axis::All;
    givesPart = !cutOps.contains(op) &&
                (map ? succeeded(applyToParts(map, axis, isPart)) : isGemm(op));
    if (!givesPart && isRows)
      return moert::fail("TP needs experts that are linear after their second "
                         "GEMM");
    for (OpOperand &use : op->getOpOperands())
      if (!givesPart && isPart(use.get()))
        reduce(use);
  }
  if (givesPart)
    parts.insert(op->getResult(0));
  return {};
}

Status Partitioner::run() {
  cutWidths();
  if (sharding.ep > 1)
    cutExperts();
  Block &block = function.front();
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(block.without_terminator())))
    MOE_TRY(followParts(op));
  if (!sharding.dispatchers.empty())
    return insertExchange(function, sharding);

  OpOperand &result = block.getTerminator()->getOpOperand(0);
  for (OpOperand &use : block.getTerminator()->getOpOperands())
    if ((sharding.reduces || &use != &result) && parts.contains(use.get()))
      reduce(use);
  if (!sharding.reduces && !parts.contains(result.get()))
    return moert::fail("the layer does not end in a sum over ranks that could "
                       "be left to the caller");
  return {};
}

Status moe::applySharding(ModuleOp layer, const Sharding &sharding) {
  func::FuncOp function = getFunction(layer);
  if (sharding.chunkTokens > 0)
    setMaxTokens(function, sharding.chunkTokens);
  if (sharding.foldsShared && sharding.ep == 1 &&
      sharding.dispatchers.empty() && !layer->hasAttr(kMeshAttrName))
    foldSharedExpert(function, sharding.tp);
  if (sharding.ep * sharding.tp == 1)
    return {};
  layer->setAttr(kMeshAttrName, MeshAttr::get(layer.getContext(), sharding.ep,
                                              sharding.tp, sharding.tokens));
  setPipelinedAbove(function, sharding.pipelinedAbove);
  eraseUnusedOps(function.front());
  return Partitioner(function, sharding).run();
}
