//===- MoeFusedOps.cpp - The ops that passes produce ----------------------===//

#include "Dialect/Moe/Verifiers.h"
#include "MoeDialect/Moe/Moe.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::moe;

LogicalResult AlwaysOp::verify() {
  int64_t before = getWidth(getIds().getType());
  int64_t after = getWidth(getAllIds().getType());
  if (getWidth(getWeights().getType()) != before ||
      getWidth(getAllWeights().getType()) != after || after <= before ||
      (getFactor() && getWidth(getFactor().getType()) != 1))
    return emitOpError("expected a weight for each id, more of them in the "
                       "results, and one factor");
  return success();
}

LogicalResult GatherOp::verify() {
  if (failed(verifyPlanFits(*this, getPlan(), getType())))
    return failure();
  return verifyCopy(*this, getTokens().getType(), getType());
}

/// All of `names` are weights, and have one type.
static LogicalResult verifySameWeightType(Operation *op, ArrayAttr names) {
  if (names.empty())
    return op->emitOpError("expected at least one weight");
  for (Attribute name : names) {
    WeightOp weight = lookupWeight(op, name);
    if (!weight)
      return op->emitOpError("expected ") << name << " to name a moe.weight";
    WeightOp first = lookupWeight(op, names[0]);
    if (weight.getType() != first.getType())
      return op->emitOpError("expected weights of one type, got ")
             << first.getType() << " and " << weight.getType();
    if (!weight.isCutLike(first))
      return op->emitOpError("expected weights that are sharded alike");
    if (!weight.isQuantisedLike(first))
      return op->emitOpError("expected weights that are quantized alike");
    if (!first.canPrecede(weight))
      return op->emitOpError(
          "expected weights that are parts of one parameter, in its order");
  }
  return success();
}

static LogicalResult verifyPacked(Operation *op, FlatSymbolRefAttr name,
                                  ArrayAttr weights) {
  if (!name)
    return success();
  auto packed = SymbolTable::lookupNearestSymbolFrom<PackedWeightOp>(op, name);
  if (!packed || packed.getWeights() != weights)
    return op->emitOpError("expected ")
           << name << " to be a moe.packed_weight of " << weights;
  return success();
}

//===----------------------------------------------------------------------===//
// QuantizeOp
//===----------------------------------------------------------------------===//

/// The types of the quantised values and the scales of a value like `input`.
static SmallVector<Type> getQuantisedTypes(Type input, ScalingAttr scaling) {
  return {makeLike(input, getWidth(input), scaling.getElementType()),
          makeLike(input, countGroups(getWidth(input), scaling.getGroup()),
                   Float32Type::get(input.getContext()))};
}

static LogicalResult verifyQuantised(Operation *op, WeightOp weight, Type input,
                                     TypeRange types) {
  if (!weight.getInputs())
    return op->emitOpError("expected weights that have inputs");
  SmallVector<Type> expected = getQuantisedTypes(input, weight.getInputsAttr());
  if (!llvm::equal(types, expected))
    return op->emitOpError("expected quantised values and scales of the types ")
           << expected;
  return success();
}

void QuantizeOp::build(OpBuilder &b, OperationState &state, Value input,
                       ArrayAttr weights, ScalingAttr scaling) {
  SmallVector<Type> types = getQuantisedTypes(input.getType(), scaling);
  build(b, state, types[0], types[1], input, weights, FlatSymbolRefAttr());
}

ScalingAttr QuantizeOp::getScaling() {
  return lookupWeight(*this, getWeights()[0]).getInputsAttr();
}

bool QuantizeOp::fitsRun(int64_t length) {
  return getWidth(getScales().getType()) == 1
             ? getWidth(getInput().getType()) <= length
             : getScaling().getGroup() == length;
}

LogicalResult QuantizeOp::verifySymbolUses(SymbolTableCollection &) {
  if (isa<RowsType>(getInput().getType()) && !getPlanOf(getInput()))
    return emitOpError("expected rows that were grouped by a plan");
  if (failed(verifySameWeightType(*this, getWeights())) ||
      failed(verifyPacked(*this, getPackedAttr(), getWeights())))
    return failure();
  return verifyQuantised(*this, lookupWeight(*this, getWeights()[0]),
                         getInput().getType(), getResultTypes());
}

//===----------------------------------------------------------------------===//
// FusedGemmOp
//===----------------------------------------------------------------------===//

std::string FusedGemmOp::getLabel() {
  return llvm::join(getWeights().getAsValueRange<FlatSymbolRefAttr>(), "_");
}

WeightOp FusedGemmOp::getFirstWeight() {
  return lookupWeight(*this, getWeights()[0]);
}

RankedTensorType FusedGemmOp::getWeightType() {
  return cast<RankedTensorType>(getFirstWeight().getType());
}

bool FusedGemmOp::isDot() {
  return !getPlan() && getWeights().size() == 1 &&
         getWeightType().getDimSize(0) == 1 && !getFirstWeight().getFormat();
}

QuantizeOp FusedGemmOp::getQuantiser() {
  return getResult().hasOneUse()
             ? dyn_cast<QuantizeOp>(*getResult().user_begin())
             : nullptr;
}

bool FusedGemmOp::fitsQuantiser(const GemmTiling &tiling) {
  QuantizeOp quantiser = getQuantiser();
  // It rounds as the store would that it saves, so that both give the same
  // bits.
  return quantiser && tiling.numKSplits == 1 &&
         getElementType(getType()).getIntOrFloatBitWidth() == 16 &&
         quantiser.fitsRun(tiling.tileColumns /
                           static_cast<int64_t>(getWeights().size()));
}

bool FusedGemmOp::fusesQuantiser() {
  GemmScheduleAttr schedule = getScheduleAttr();
  return !isDot() && fitsQuantiser(schedule.getTiling()) &&
         schedule.canQuantiseOutput();
}

OperandTypes FusedGemmOp::getGemmTypes() {
  WeightOp weight = getFirstWeight();
  bool isGrouped = getScales() && getWidth(getScales().getType()) > 1;
  return {getElementType(getInput().getType()),
          getElementType(weight.getType()),
          weight.getWeightFormat(),
          isGrouped ? weight.getInputsAttr().getGroup() : 0,
          static_cast<int64_t>(getWeights().size()),
          /*quantisesOutput=*/false,
          weight.isInPlace()
              ? getInPlaceType(*this, getWeights(), Plane::Values)
              : MemRefType(),
          getCompressed(),
          getWidth(getInput().getType())};
}

LogicalResult FusedGemmOp::verify() {
  if (getWeights().empty() || getWeights().size() > 2)
    return emitOpError("expected 1 or 2 weights, got ") << getWeights().size();
  auto rows = dyn_cast<RowsType>(getType());
  Value plan = getPlan();
  if (!plan && (rows || getRouting() || isa<RowsType>(getInput().getType())))
    return emitOpError("expected a plan for rows or routing weights");
  if (plan) {
    if (!rows)
      return emitOpError("expected rows as the result of a grouped GEMM");
    if (failed(verifyPlanFits(*this, plan, rows)) ||
        (!gathers() && failed(verifyOwnPlan(*this, getInput(), plan))) ||
        (getRouting() && failed(verifyRouting(*this, getRouting(), plan))))
      return failure();
  }
  return verifyElementwiseInputs(*this, getExtras(), getType(), plan);
}

LogicalResult FusedGemmOp::verifyRegions() {
  return verifyScalarBody(*this, getBody(),
                          getWeights().size() + getExtras().size());
}

LogicalResult FusedGemmOp::verifySymbolUses(SymbolTableCollection &) {
  Type input = getInput().getType();
  if (failed(verifySameWeightType(*this, getWeights())) ||
      failed(verifyGemmWeight(*this, cast<FlatSymbolRefAttr>(getWeights()[0]),
                              input, getType())))
    return failure();
  if (isQuantisedType(getElementType(input)) !=
          static_cast<bool>(getScales()) ||
      (getScales() && getPlanOf(getScales()) != getPlanOf(getInput())))
    return emitOpError(
        "expected scales just for quantised values, for the same rows");
  if (getScales() && failed(verifyQuantised(*this, getFirstWeight(), input,
                                            {input, getScales().getType()})))
    return failure();
  return verifyPacked(*this, getPackedAttr(), getWeights());
}

//===----------------------------------------------------------------------===//
// FusedCombineOp
//===----------------------------------------------------------------------===//

bool FusedCombineOp::isPartOfReply() {
  return llvm::any_of((*this)->getUsers(), llvm::IsaPred<ReplyOp>);
}

LogicalResult FusedCombineOp::verify() {
  if (failed(verifyOwnPlan(*this, getRows(), getPlan())) ||
      (getRouting() && failed(verifyRouting(*this, getRouting(), getPlan()))) ||
      failed(verifyCombinedWidth(*this, getRows(), getType(), getApart())))
    return failure();
  return verifyElementwiseInputs(*this, getExtras(), getType(), Value());
}

LogicalResult FusedCombineOp::verifyRegions() {
  return verifyScalarBody(*this, getBody(), 1 + getExtras().size());
}

//===----------------------------------------------------------------------===//
// PackedWeightOp
//===----------------------------------------------------------------------===//

/// What L2 fetches at a time for TMA.
constexpr int64_t kPlaneAlignment = 256;

LogicalResult PackedWeightOp::verifySymbolUses(SymbolTableCollection &) {
  if (failed(verifySameWeightType(*this, getWeights())))
    return failure();
  WeightOp weight = lookupWeight(*this, getWeights()[0]);
  auto type = cast<ShapedType>(weight.getType());
  if (type.getRank() < 2 || type.getElementType().isInteger())
    return emitOpError("expected matrices, got ") << type;
  int64_t run =
      getLayout().getInterleave() * static_cast<int64_t>(getWeights().size());
  if (getLayout().getRows() % run != 0)
    return emitOpError("expected the rows of a block (")
           << getLayout().getRows()
           << ") to be a multiple of one run of every projection (" << run
           << ")";
  QuantAttr format = weight.getFormatAttr();
  LayoutAttr layout = getLayout();
  if (!format && (layout.getFragment() || layout.getScaleRows() > 1))
    return emitOpError("expected no fragment or scale_rows for floats");
  if (layout.getCompressed() &&
      (format || weight.isInPlace() || !type.getElementType().isBF16()))
    return emitOpError(
        "expected compression only of bf16 that is not read in place");
  if (format &&
      (layout.getDepth() % format.getCodec().getValuesPerWord() != 0 ||
       (layout.getFragment() &&
        layout.getDepth() !=
            moert::kFragmentBlockWords * format.getCodec().getValuesPerWord())))
    return emitOpError("expected blocks that are whole words deep, and 8 words "
                       "for fragments");
  if (getInto().has_value() != weight.getRepacked() ||
      getOffset().has_value() != weight.getRepacked())
    return emitOpError("expected a parameter just for repacked weights");
  if (getEscapes().has_value() !=
      (weight.getCompact() && layout.getCompressed()))
    return emitOpError(
        "expected escapes just for compact weights that are compressed");
  if (getEscapes()) {
    ParameterOp address = lookupParameter(*this, getEscapesAttr());
    if (!address || address.getBufferType() !=
                        MemRefType::get(1, IntegerType::get(getContext(), 64)))
      return emitOpError("expected the escapes' address in a memref<1xi64>");
  }
  if (!getInto())
    return success();
  ParameterOp into = lookupParameter(*this, getIntoAttr());
  MemRefType rows = into ? into.getBufferType() : MemRefType();
  if (!rows || rows.getRank() != 2 || !rows.getLayout().isIdentity() ||
      !rows.getElementType().isInteger(8) ||
      rows.getDimSize(0) != type.getDimSize(0) ||
      (rows.getDimSize(1) | *getOffset()) % kPlaneAlignment != 0 ||
      rows.getDimSize(1) - getSlotBytes() < getOffsetAttr().getInt())
    return emitOpError("expected a parameter with a row of bytes for each "
                       "expert, with room at a multiple of ")
           << kPlaneAlignment;
  return success();
}

static Type getPlaneElement(PackedWeightOp op, Plane plane) {
  WeightOp weight = op.getFirstWeight();
  using Element = moert::PlaneSpec::Element;
  Builder b(weight);
  switch (moert::getSpec(plane).element) {
  case Element::Value:
    return op.describe().hasWords() ? b.getI32Type()
                                    : getElementType(weight.getType());
  case Element::Scale:
    return weight.getFormatAttr().getScales();
  case Element::I8:
    return b.getI8Type();
  case Element::I32:
    return b.getI32Type();
  case Element::F32:
    break;
  }
  return b.getF32Type();
}

WeightOp PackedWeightOp::getFirstWeight() {
  return lookupWeight(*this, getWeights()[0]);
}

moert::PackedWeight PackedWeightOp::describe() {
  WeightOp weight = getFirstWeight();
  ArrayRef<int64_t> sizes = cast<ShapedType>(weight.getType()).getShape();
  return {getLayout().getValue(),
          weight.getWeightFormat(),
          sizes.size() == 3 ? sizes[0] : 1,
          static_cast<int64_t>(getWeights().size()),
          sizes.end()[-2],
          sizes.back(),
          weight.getWholeShape().back()};
}

FlatSymbolRefAttr PackedWeightOp::getParameter(Plane plane) {
  if (plane == Plane::Escapes && getEscapes())
    return getEscapesAttr();
  if (getInto() && !isInputScale(plane))
    return getIntoAttr();
  ViewAttr view = getFirstWeight().getView(plane);
  return view ? view.getOf() : nullptr;
}

int64_t PackedWeightOp::getSlotBytes(std::optional<Plane> end) {
  moert::PackedWeight slot = describe();
  slot.numSlots = 1;
  int64_t floatBytes =
      getElementType(getFirstWeight().getType()).getIntOrFloatBitWidth() / 8;
  int64_t bytes = 0;
  for (const moert::PlaneSpec &plane : moert::listSpecs(Plane())) {
    if (plane.id == end)
      break;
    if (slot.has(plane.id) && !isInputScale(plane.id) &&
        !(plane.id == Plane::Escapes && getEscapes()))
      bytes += llvm::divideCeilSigned(slot.getBytes(plane.id, floatBytes),
                                      kPlaneAlignment) *
               kPlaneAlignment;
  }
  return bytes;
}

static bool sharesEscapes(PackedWeightOp op) {
  return op.getLayout().getCompressed() && (!op.getInto() || op.getEscapes());
}

/// The room in the escapes that weights share, whose first record counts them.
static int64_t countSharedRecords(ModuleOp module) {
  int64_t count = 1;
  for (PackedWeightOp op : module.getOps<PackedWeightOp>())
    if (sharesEscapes(op)) {
      std::vector<int64_t> shape = op.describe().getShape(Plane::Escapes);
      count += shape[0] * shape[1];
    }
  return count;
}

MemRefType PackedWeightOp::getBufferType(Plane plane) {
  WeightOp weight = getFirstWeight();
  moert::PackedWeight packed = describe();
  if (!packed.has(plane))
    return {};
  if (weight.isInPlace() || (weight.getViews() && isInputScale(plane)))
    return getInPlaceType(*this, getWeights(), plane);
  std::vector<int64_t> shape = packed.getShape(plane);
  if (plane == Plane::Values && shape.back() == 1)
    shape.pop_back();
  if (plane == Plane::Escapes && sharesEscapes(*this))
    return MemRefType::get({1, countSharedRecords(getParentOp()), shape.back()},
                           getPlaneElement(*this, plane));
  auto type = MemRefType::get(shape, getPlaneElement(*this, plane));
  if (!getInto())
    return type;
  int64_t bytes = type.getElementTypeBitWidth() / 8;
  SmallVector<int64_t> strides = type.getStridesAndOffset().first;
  strides[0] =
      lookupParameter(*this, getIntoAttr()).getBufferType().getDimSize(1) /
      bytes;
  return getStridedType(shape, type.getElementType(), strides,
                        (getOffsetAttr().getInt() + getSlotBytes(plane)) /
                            bytes);
}
