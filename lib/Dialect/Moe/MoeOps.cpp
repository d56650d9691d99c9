//===- MoeOps.cpp - The ops that a layer is written in --------------------===//

#include "Dialect/Moe/Verifiers.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeTarget/ExpertNames.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"

using namespace mlir;
using namespace mlir::moe;

// A scale is written without its type, which would swallow the op's `: type`.
static ParseResult parseScale(OpAsmParser &parser, FloatAttr &scale) {
  APFloat value(0.0F);
  if (parser.parseFloat(APFloat::IEEEsingle(), value))
    return failure();
  scale = FloatAttr::get(parser.getBuilder().getF32Type(), value);
  return success();
}

static void printScale(OpAsmPrinter &printer, Operation *, FloatAttr scale) {
  printer.printFloat(scale.getValue());
}

// Inside an `oilist`, the generated parser would not take the short form.
static ParseResult parseGroups(OpAsmParser &parser, GroupsAttr &groups) {
  return parser.parseCustomAttributeWithFallback(groups);
}

static void printGroups(OpAsmPrinter &printer, Operation *, GroupsAttr groups) {
  printer.printStrippedAttrOrType(groups);
}

static ParseResult parseDispatchers(OpAsmParser &parser,
                                    DenseI32ArrayAttr &dispatchers,
                                    DenseI64ArrayAttr &limits) {
  SmallVector<int32_t> kinds;
  SmallVector<int64_t> counts;
  while (true) {
    FailureOr<Dispatcher> kind = FieldParser<Dispatcher>::parse(parser);
    if (failed(kind))
      return failure();
    kinds.push_back(static_cast<int32_t>(*kind));
    if (failed(parser.parseOptionalKeyword("up_to")))
      break;
    if (parser.parseInteger(counts.emplace_back()) || parser.parseComma())
      return failure();
  }
  dispatchers = parser.getBuilder().getDenseI32ArrayAttr(kinds);
  limits = parser.getBuilder().getDenseI64ArrayAttr(counts);
  return success();
}

static void printDispatchers(OpAsmPrinter &printer, Operation *,
                             ArrayRef<int32_t> dispatchers,
                             ArrayRef<int64_t> limits) {
  for (auto [kind, limit] : llvm::zip(dispatchers, limits))
    printer << static_cast<Dispatcher>(kind) << " up_to " << limit << ", ";
  printer << static_cast<Dispatcher>(dispatchers.back());
}

#define GET_OP_CLASSES
#include "MoeDialect/Moe/MoeOps.cpp.inc"

//===----------------------------------------------------------------------===//
// WeightOp and LinearOp
//===----------------------------------------------------------------------===//

static LogicalResult verifyShard(WeightOp op, ShardAttr shard) {
  ArrayRef<int64_t> shape = cast<ShapedType>(op.getType()).getShape();
  if (shard.getAxes().size() != shape.size() ||
      shard.getWhole().size() != shape.size())
    return op.emitOpError("expected an axis and a whole size for each of the ")
           << shape.size() << " dimensions";
  MeshAttr mesh = getMesh(op);
  for (auto [size, axis, whole] :
       llvm::zip(shape, shard.getAxes(), shard.getWhole()))
    if (whole < 1 || whole > kMaxWidth || whole > size * mesh.getSize(axis) ||
        (axis == Axis::None && whole != size))
      return op.emitOpError("expected ")
             << mesh.getSize(axis) << " parts of " << size
             << " to cover the whole size " << whole;
  return success();
}

static LogicalResult verifyFormat(WeightOp op, QuantAttr format) {
  auto type = cast<RankedTensorType>(op.getType());
  if (!format)
    return op.getInputs()
               ? op.emitOpError("expected inputs only with quantized")
               : success();
  if (type.getRank() < 2 || type.getElementType().isInteger() || op.getState())
    return op.emitOpError("expected only a matrix of floats to be quantized");
  if (format.getCodes() == Codec::Int8 && format.getZeros() && op.getInputs())
    return op.emitOpError("expected no inputs for int8 with zeros");
  // Slices of a row must not cut its groups.
  int64_t group = format.isActOrder() ? 0 : format.getGroup();
  if (group != 0 && op.getWholeShape().back() != type.getShape().back() &&
      type.getShape().back() % group != 0)
    return op.emitOpError("expected each part to hold whole groups of ")
           << group;
  return success();
}

LogicalResult WeightOp::verify() {
  auto type = cast<RankedTensorType>(getType());
  auto inRange = [](int64_t size) { return size >= 1 && size <= kMaxWidth; };
  if (type.getRank() < 1 || type.getRank() > 3 ||
      !llvm::all_of(type.getShape(), inRange))
    return emitOpError("expected 1 to 3 dimensions, each between 1 and ")
           << kMaxWidth << ", got " << type;
  if (moert::hasExpertMark(getSourceName()) && type.getRank() != 3)
    return emitOpError("expected {e} only in the source of a matrix for each "
                       "expert, got ")
           << type;
  if ((getTransposed() && type.getRank() == 1) ||
      (getInterleaved() && !getPart()))
    return emitOpError("expected only a matrix to be transposed, and only a "
                       "part to be interleaved");
  if (getPlaced() &&
      (type.getRank() != 3 || !inRange(getPlacedAttr().getInt())))
    return emitOpError(
        "expected a matrix for each slot, placed from at least one expert");
  if ((getShard() && failed(verifyShard(*this, getShardAttr()))) ||
      failed(verifyFormat(*this, getFormatAttr())))
    return failure();
  if (getSpare() &&
      (type.getRank() != 3 || moert::hasExpertMark(getSourceName()) ||
       !inRange(getSpareAttr().getInt())))
    return emitOpError("expected from 1 to ")
           << kMaxWidth << " spare matrices, and only in a stack";
  if (!getPart() && !getParts() && !getSpan())
    return success();
  const uint64_t most = getInterleaved() ? 64 : 2 * kMaxExperts;
  const uint64_t parts = getParts().value_or(0);
  const uint64_t part = getPart().value_or(parts);
  if (part >= parts || parts > most)
    return emitOpError("expected part p of n with p below n, and n at most ")
           << most;
  const uint64_t span = getSpan().value_or(1);
  if (span < 1 || span > parts - part ||
      getWholeShape()[type.getRank() == 3] % span != 0 ||
      (getSpan() && getInterleaved()))
    return emitOpError("expected a span of parts that exist, that divides the "
                       "rows, and that is not interleaved");
  return success();
}

WeightOp moe::createWeight(OpBuilder &b, Location loc, StringRef name,
                           Type type, StringRef source) {
  return WeightOp::create(b, loc, TypeRange(), ValueRange(),
                          {b.getNamedAttr("sym_name", b.getStringAttr(name)),
                           b.getNamedAttr("type", TypeAttr::get(type)),
                           b.getNamedAttr("source", b.getStringAttr(source))});
}

std::optional<moert::WeightFormat> WeightOp::getWeightFormat() {
  if (!getFormat())
    return std::nullopt;
  moert::WeightFormat format = getFormatAttr().getValue();
  if (ScalingAttr inputs = getInputsAttr())
    format.inputs = {inputs.getCodes(), inputs.getGroup(), inputs.getScale()};
  return format;
}

double WeightOp::getBitsPerValue() {
  auto type = cast<ShapedType>(getType());
  QuantAttr format = getFormatAttr();
  if (!format)
    return type.getElementTypeBitWidth();
  int64_t depth = type.getShape().back();
  int64_t groups = countGroups(
      format.isActOrder() ? getWholeShape().back() : depth, format.getGroup());
  int64_t bits =
      format.getScales().getIntOrFloatBitWidth() + (format.getZeros() ? 8 : 0);
  return static_cast<double>(format.getCodec().bits) +
         static_cast<double>(groups * bits) /
             static_cast<double>(depth * format.getRows());
}

ArrayRef<int64_t> WeightOp::getWholeShape() {
  return getShard() ? getShardAttr().getWhole()
                    : cast<ShapedType>(getType()).getShape();
}

bool moe::canAppend(WeightOp experts, WeightOp matrix) {
  QuantAttr format = experts.getFormatAttr();
  if (!format || !experts.isQuantisedLike(matrix))
    return experts.isQuantisedLike(matrix);
  ArrayRef<int64_t> own = experts.getWholeShape().take_back(2);
  ArrayRef<int64_t> other = matrix.getWholeShape();
  ScalingAttr inputs = experts.getInputsAttr();
  return (!inputs || inputs.getScale() != ScaleRule::Static) &&
         (own[0] == other[0] || own[0] % format.getRows() == 0) &&
         (own[1] == other[1] || format.getGroup() == 0 ||
          (!format.isActOrder() && own[1] % format.getGroup() == 0));
}

int64_t WeightOp::getNumAppended() {
  WeightOp matrix =
      getAppending() ? lookupWeight(*this, getAppendingAttr()) : nullptr;
  if (!matrix || getWholeShape().size() != 3 ||
      matrix.getWholeShape().size() != 2)
    return 0;
  ArrayRef<int64_t> own = getWholeShape().drop_front();
  ArrayRef<int64_t> other = matrix.getWholeShape();
  for (size_t cut : {0, 1})
    if (other[1 - cut] == own[1 - cut] && other[cut] % own[cut] == 0)
      return other[cut] / own[cut];
  return 0;
}

LogicalResult WeightOp::verifySymbolUses(SymbolTableCollection &) {
  if (failed(verifyViews(*this)))
    return failure();
  if (!getAppending())
    return success();
  int64_t count = getNumAppended();
  WeightOp matrix = lookupWeight(*this, getAppendingAttr());
  if (count == 0 || count >= getWholeShape()[0] || getPlaced() ||
      matrix.getPart() || matrix.getTransposed())
    return emitOpError(
        "expected to append a plain matrix that makes some of its experts");
  if (!canAppend(*this, matrix))
    return emitOpError("expected to append a matrix of the same format, cut "
                       "between its scales");
  return success();
}

MemRefType WeightOp::getBufferType() {
  auto type = cast<ShapedType>(getType());
  bool isColumn = type.getRank() == 3 && type.getDimSize(2) == 1;
  ArrayRef<int64_t> shape = type.getShape().drop_back(isColumn);
  ViewAttr view = getView();
  if (!view)
    return MemRefType::get(shape, type.getElementType());
  const int64_t strides[] = {view.getExpertStride(),
                             view.getRowStride() * view.getRowStep(),
                             view.getColumnStride()};
  return getStridedType(
      shape,
      lookupParameter(*this, view.getOf()).getBufferType().getElementType(),
      ArrayRef(strides).slice(type.getRank() < 3, shape.size()),
      view.getFirstRow() * view.getRowStride());
}

LogicalResult LinearOp::verifySymbolUses(SymbolTableCollection &) {
  return verifyGemmWeight(*this, getWeightAttr(), getInput().getType(),
                          getType());
}

//===----------------------------------------------------------------------===//
// RouteOp
//===----------------------------------------------------------------------===//

LogicalResult RouteOp::inferReturnTypes(MLIRContext *context,
                                        std::optional<Location> location,
                                        Adaptor adaptor,
                                        SmallVectorImpl<Type> &types) {
  IntegerAttr attr = adaptor.getTopKAttr();
  int64_t topK = attr ? attr.getInt() : 0;
  if (topK < 1)
    return emitOptionalError(location, "expected top_k (", topK,
                             ") to be at least 1");
  Builder builder(context);
  for (Type element : {Type(builder.getI32Type()), Type(builder.getF32Type())})
    types.push_back(
        RankedTensorType::get({ShapedType::kDynamic, topK}, element));
  return success();
}

static LogicalResult verifyGroups(RouteOp op, GroupsAttr groups) {
  int64_t numExperts = getWidth(op.getLogits().getType());
  if (groups.getCount() < 1 || numExperts % groups.getCount() != 0)
    return op.emitOpError("expected the number of groups (")
           << groups.getCount() << ") to divide the number of experts ("
           << numExperts << ")";
  if (groups.getKeep() < 1 || groups.getKeep() > groups.getCount())
    return op.emitOpError("expected the groups to keep (")
           << groups.getKeep() << ") to be between 1 and their count ("
           << groups.getCount() << ")";
  int64_t groupSize = numExperts / groups.getCount();
  if (groups.getScore() == GroupScore::Top2Sum && groupSize < 2)
    return op.emitOpError(
        "expected at least 2 experts in a group for top2_sum");
  int64_t topK = op.getTopKAttr().getInt();
  if (groups.getScore() == GroupScore::OneEach)
    groupSize = 1;
  if (topK > groups.getKeep() * groupSize)
    return op.emitOpError("expected top_k (")
           << topK << ") to be at most the experts in the kept groups ("
           << groups.getKeep() * groupSize << ")";
  return success();
}

LogicalResult RouteOp::verify() {
  int64_t numExperts = getWidth(getLogits().getType());
  if (numExperts > kMaxExperts)
    return emitOpError("expected at most ")
           << kMaxExperts << " experts, got " << numExperts;
  if (getTopKAttr().getInt() > numExperts)
    return emitOpError("expected top_k (")
           << getTopK() << ") to be at most the number of experts ("
           << numExperts << ")";
  bool isMixer = getScoring() == Scoring::SparseMixer;
  if (isMixer != getMargin().has_value() ||
      (isMixer && (getBias() || getGroups())))
    return emitOpError("expected a margin just for sparse_mixer, which takes "
                       "no bias or groups");
  if (getFloor() && !getNormalize())
    return emitOpError("expected a floor only with normalize");
  if (getGiven() && getGiven().getType() != getIds().getType())
    return emitOpError("expected ") << getTopK() << " given ids for each token";
  if (GroupsAttr groups = getGroupsAttr())
    return verifyGroups(*this, groups);
  return success();
}

LogicalResult RouteOp::verifySymbolUses(SymbolTableCollection &) {
  for (FlatSymbolRefAttr name : {getBiasAttr(), getExpertScaleAttr()})
    if (name &&
        failed(verifyWeightUse(*this, name, getWidth(getLogits().getType()))))
      return failure();
  return success();
}

LogicalResult LookupOp::verifySymbolUses(SymbolTableCollection &) {
  int64_t numKeys = getWidth(getKeys().getType());
  if (numKeys != 1 && numKeys != getWidth(getType()))
    return emitOpError("expected one key for each token, or for each result");
  return verifyWeightUse(*this, getWeightAttr(),
                         {ShapedType::kDynamic, getWidth(getType()) / numKeys},
                         /*isTable=*/true);
}

//===----------------------------------------------------------------------===//
// DispatchOp, ExpertGemmOp and CombineOp
//===----------------------------------------------------------------------===//

LogicalResult DispatchOp::verify() {
  int64_t numGroups = getRows().getType().getNumGroups() *
                      (getOwn() ? getMesh(*this).getEp() : 1);
  if (auto route = getIds().getDefiningOp<RouteOp>())
    if (int64_t numExperts = getWidth(route.getLogits().getType());
        std::min<int64_t>(numExperts, getLimit().value_or(numExperts)) >
        numGroups)
      return emitOpError("expected a group for each of the router's ")
             << numExperts << " experts, got " << numGroups;
  return verifyCopy(*this, getTokens().getType(), getRows().getType());
}

LogicalResult ExpertGemmOp::verify() {
  if (failed(verifyOwnPlan(*this, getRows(), getPlan())))
    return failure();
  return verifyPlanFits(*this, getPlan(), getType());
}

LogicalResult ExpertGemmOp::verifySymbolUses(SymbolTableCollection &) {
  return verifyGemmWeight(*this, getWeightAttr(), getRows().getType(),
                          getType());
}

ParseResult CombineOp::parse(OpAsmParser &parser, OperationState &state) {
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  SmallVector<Type> types;
  SMLoc location = parser.getCurrentLocation();
  if (succeeded(parser.parseOptionalKeyword("apart")))
    state.getOrAddProperties<Properties>().setApart(
        parser.getBuilder().getUnitAttr());
  if (parser.parseOperandList(operands) ||
      parser.parseOptionalAttrDict(state.attributes) ||
      parser.parseColonTypeList(types) ||
      parser.parseArrowTypeList(state.types))
    return failure();
  types.push_back(parser.getBuilder().getType<PlanType>());
  return parser.resolveOperands(operands, types, location, state.operands);
}

void CombineOp::print(OpAsmPrinter &printer) {
  printer << (getApart() ? " apart " : " ") << getOperands();
  printer.printOptionalAttrDict((*this)->getAttrs(), {getApartAttrName()});
  printer << " : " << getOperands().drop_back().getTypes() << " -> "
          << getType();
}

LogicalResult CombineOp::verify() {
  if (failed(verifyOwnPlan(*this, getRows(), getPlan())) ||
      (getWeights() && failed(verifyRouting(*this, getWeights(), getPlan()))))
    return failure();
  return verifyCombinedWidth(*this, getRows(), getType(), getApart());
}

//===----------------------------------------------------------------------===//
// MapOp, and what only it reads
//===----------------------------------------------------------------------===//

ParseResult MapOp::parse(OpAsmParser &parser, OperationState &state) {
  SmallVector<OpAsmParser::Argument> arguments;
  SmallVector<OpAsmParser::UnresolvedOperand> inputs;
  SmallVector<Type> types;
  Type result;
  SMLoc location = parser.getCurrentLocation();
  if (parser.parseAssignmentList(arguments, inputs) ||
      parser.parseOptionalAttrDict(state.attributes) ||
      parser.parseColonTypeList(types) || parser.parseArrow() ||
      parser.parseType(result) ||
      parser.resolveOperands(inputs, types, location, state.operands))
    return failure();
  state.addTypes(result);
  for (OpAsmParser::Argument &argument : arguments)
    argument.type = parser.getBuilder().getF32Type();
  return parser.parseRegion(*state.addRegion(), arguments,
                            /*enableNameShadowing=*/true);
}

void MapOp::print(OpAsmPrinter &printer) {
  printer << " (";
  llvm::interleaveComma(llvm::zip(getBody().getArguments(), getInputs()),
                        printer, [&](auto pair) {
                          printer << std::get<0>(pair) << " = "
                                  << std::get<1>(pair);
                        });
  printer << ')';
  printer.printOptionalAttrDict((*this)->getAttrs());
  printer << " : " << getInputs().getTypes() << " -> " << getType() << ' ';
  printer.printRegion(getBody(), /*printEntryBlockArgs=*/false);
}

LogicalResult MapOp::verify() {
  if (getInputs().empty())
    return emitOpError("expected at least one input");
  auto rows = dyn_cast<RowsType>(getType());
  // Another map has checked its own plan, which keeps a chain of them linear.
  bool followsMap = llvm::all_equal(getInputs()) &&
                    getInputs()[0].getDefiningOp<MapOp>() &&
                    getInputs()[0].getType() == getType();
  if (followsMap)
    return success();
  Value plan = getPlanOf(getInputs().front());
  if (failed(verifyElementwiseInputs(*this, getInputs(), getType(), plan)))
    return failure();
  if (!rows)
    return success();
  if (!plan)
    return emitOpError("expected rows that were grouped by a plan");
  return verifyPlanFits(*this, plan, rows);
}

LogicalResult MapOp::verifyRegions() {
  return verifyScalarBody(*this, getBody(), getInputs().size());
}

LogicalResult BroadcastOp::verify() {
  auto rows = dyn_cast<RowsType>(getType());
  if (isa<PlanType>(getLike().getType()) != static_cast<bool>(rows))
    return emitOpError("expected rows for a plan, and tokens for tokens");
  if (rows && failed(verifyPlanFits(*this, getLike(), rows)))
    return failure();
  return verifyReadInPlace(*this);
}

LogicalResult BroadcastOp::verifySymbolUses(SymbolTableCollection &) {
  auto rows = dyn_cast<RowsType>(getType());
  SmallVector<int64_t> shape{getWidth(getType())};
  if (rows)
    shape = {rows.getNumGroups(), rows.getWidth(), 1};
  return verifyWeightUse(*this, getWeightAttr(), shape);
}

LogicalResult SpreadOp::verify() {
  if (getType().getWidth() != 1)
    return emitOpError("expected rows of width 1");
  if (failed(verifyPlanFits(*this, getPlan(), getType())) ||
      failed(verifyRouting(*this, getValues(), getPlan())))
    return failure();
  return verifyReadInPlace(*this);
}

LogicalResult MeanSquareOp::verify() {
  if (getWidth(getType()) != 1)
    return emitOpError("expected a result of width 1");
  return success();
}

LogicalResult WeightSumOp::verify() {
  if (getWidth(getType()) != 1 ||
      getWidth(getIds().getType()) != getWidth(getWeights().getType()))
    return emitOpError(
        "expected a weight for each id, and a result of width 1");
  return success();
}
