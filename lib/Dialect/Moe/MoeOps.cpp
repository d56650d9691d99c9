//===- MoeOps.cpp - The ops that a layer is written in --------------------===//

#include "Dialect/Moe/Verifiers.h"
#include "MoeDialect/Moe/Moe.h"
#include "mlir/IR/Builders.h"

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

#define GET_OP_CLASSES
#include "MoeDialect/Moe/MoeOps.cpp.inc"

//===----------------------------------------------------------------------===//
// WeightOp and LinearOp
//===----------------------------------------------------------------------===//

LogicalResult WeightOp::verify() {
  auto type = cast<RankedTensorType>(getType());
  auto inRange = [](int64_t size) { return size >= 1 && size <= kMaxWidth; };
  if (type.getRank() < 1 || type.getRank() > 3 ||
      !llvm::all_of(type.getShape(), inRange))
    return emitOpError("expected 1 to 3 dimensions, each between 1 and ")
           << kMaxWidth << ", got " << type;
  if (getSourceName().contains("{e}") && type.getRank() != 3)
    return emitOpError("expected {e} only in the source of a matrix for each "
                       "expert, got ")
           << type;
  if (!getPart() && !getParts())
    return success();
  if (type.getRank() == 1)
    return emitOpError("expected a part only of a matrix, got ") << type;
  constexpr uint64_t kMaxParts = 64;
  uint64_t parts = getParts().value_or(0);
  if (getPart().value_or(parts) >= parts || parts > kMaxParts)
    return emitOpError("expected part p of n with p below n, and n at most ")
           << kMaxParts;
  return success();
}

LogicalResult LinearOp::verifySymbolUses(SymbolTableCollection &) {
  return verifyProductWeight(*this, getWeightAttr(), getInput().getType(),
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
  if (GroupsAttr groups = getGroupsAttr())
    return verifyGroups(*this, groups);
  return success();
}

LogicalResult RouteOp::verifySymbolUses(SymbolTableCollection &) {
  if (!getBias())
    return success();
  return verifyWeightUse(*this, getBiasAttr(), getWidth(getLogits().getType()));
}

//===----------------------------------------------------------------------===//
// DispatchOp, ExpertGemmOp and CombineOp
//===----------------------------------------------------------------------===//

LogicalResult DispatchOp::verify() {
  return verifyCopy(*this, getTokens().getType(), getRows().getType());
}

LogicalResult ExpertGemmOp::verify() {
  if (failed(verifyOwnPlan(*this, getRows(), getPlan())))
    return failure();
  return verifyPlanFits(*this, getPlan(), getType());
}

LogicalResult ExpertGemmOp::verifySymbolUses(SymbolTableCollection &) {
  return verifyProductWeight(*this, getWeightAttr(), getRows().getType(),
                             getType());
}

LogicalResult CombineOp::verify() {
  if (failed(verifyOwnPlan(*this, getRows(), getPlan())) ||
      failed(verifyRouting(*this, getWeights(), getPlan())))
    return failure();
  return verifySameWidth(*this, getRows().getType(), getType());
}

//===----------------------------------------------------------------------===//
// MapOp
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
  Value plan = getPlanOf(getInputs().front());
  if (failed(verifyElementwiseInputs(*this, getInputs(), getType(), plan)))
    return failure();
  auto rows = dyn_cast<RowsType>(getType());
  if (!rows)
    return success();
  if (!plan)
    return emitOpError("expected rows that were grouped by a plan");
  return verifyPlanFits(*this, plan, rows);
}

LogicalResult MapOp::verifyRegions() {
  return verifyScalarBody(*this, getBody(), getInputs().size());
}
