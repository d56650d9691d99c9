//===- MatmulOp.cpp - The operands and planes of a GEMM -------------------===//

#include "MoeDialect/Tile/Tile.h"
#include "MoeTarget/Compression.h"

using namespace mlir;
using namespace mlir::tile;

RoundOp MatmulOp::getRounding() {
  auto found = getOps<RoundOp>();
  return found.empty() ? nullptr : *found.begin();
}

moe::OperandTypes MatmulOp::getGemmTypes() {
  moe::QuantAttr format = getFormatAttr();
  bool isCompressed = getLayout().getCompressed();
  return {getInput().getType().getElementType(),
          isCompressed ? BFloat16Type::get(getContext())
                       : getWeights().getType().getElementType(),
          format ? std::optional(format.getValue()) : std::nullopt,
          static_cast<int64_t>(getInputGroup().value_or(0)),
          getNumProjections(),
          static_cast<bool>(getRounding()),
          getInPlace() ? getWeights().getType() : MemRefType(),
          isCompressed,
          getDepth()};
}

int64_t MatmulOp::getNumPanels() {
  MemRefType weights = getWeights().getType();
  return getInPlace() ? llvm::divideCeilSigned(weights.getDimSize(2),
                                               getLayout().getRows() /
                                                   getNumProjections())
                      : weights.getDimSize(1);
}

static LogicalResult verifyInPlace(MatmulOp op) {
  moe::OperandTypes types = op.getGemmTypes();
  MemRefType weights = types.inPlace;
  bool isFloat = isa<BFloat16Type, Float16Type, Float32Type>(types.weightType);
  if (weights.getRank() != 4 || !weights.isStrided() ||
      weights.getDimSize(1) != op.getNumProjections() ||
      weights.getDimSize(3) != op.getDepth() ||
      op.getLayout().getRows() % op.getNumProjections() != 0 ||
      (types.format ? !moe::isQuantisedType(types.weightType) ||
                          !types.format->getCodec().isActivationType()
                    : !isFloat))
    return op.emitOpError("expected [slot, projection, row, column] of floats "
                          "or of 8 bits, got ")
           << weights;
  bool hasScales =
      op.getScales() && types.hasScales() &&
      op.getScales().getType() ==
          op.getScales().getType().clone(
              {weights.getDimSize(0), weights.getDimSize(1),
               llvm::divideCeilSigned(weights.getDimSize(2),
                                      types.format->rows),
               moe::countGroups(op.getDepth(), types.getWeightGroup())},
              op.getFormatAttr().getScales());
  if (op.getZeros() || op.getGroups() || types.isCompressed ||
      ((op.getScales() || types.hasScales()) && !hasScales))
    return op.emitOpError(
        "expected the scales of its format in place, and no other plane");
  return success();
}

/// The buffer of the weights has the blocks of their layout.
static LogicalResult verifyBlocks(MatmulOp op) {
  MemRefType weights = op.getWeights().getType();
  moe::LayoutAttr layout = op.getLayout();
  int64_t depth = weights.getRank() == 5 ? weights.getDimSize(4) : 1;
  if (layout.getFragment() &&
      (!op.getFormat() || depth != moert::kFragmentBlockWords))
    return op.emitOpError(
        "expected fragments only of quantised weights, with 8 words in a row");
  if (moe::QuantAttr format = op.getFormatAttr())
    depth *= format.getCodec().getValuesPerWord();
  if (weights.getDimSize(3) != layout.getRows() || depth != layout.getDepth())
    return op.emitOpError(
               "expected weights in the blocks of their layout, got ")
           << weights;
  return success();
}

/// The planes are those of the format, and cover the weights.
static LogicalResult verifyPlanes(MatmulOp op) {
  moe::OperandTypes types = op.getGemmTypes();
  moe::QuantAttr format = op.getFormatAttr();
  MemRefType weights = op.getWeights().getType();
  if (format ? !weights.getElementType().isInteger(32)
             : weights.getElementTypeBitWidth() < 16 ||
                   weights.getElementType().isInteger())
    return op.emitOpError("expected weights of floats, or words of i32 if they "
                          "are quantized, got ")
           << weights;
  int64_t scaleRows = op.getLayout().getScaleRows();
  auto isGrid = [&](Value plane, bool isWanted, Type element) {
    if (!plane || !isWanted)
      return !plane && !isWanted;
    auto type = cast<MemRefType>(plane.getType());
    return type.getRank() == 4 && type.getElementType() == element &&
           type.getShape().take_front(2) == weights.getShape().take_front(2) &&
           type.getDimSize(2) >=
               moe::countGroups(op.getDepth(), types.getWeightGroup()) +
                   op.getLayout().getValue().keepsPeaks(*types.format) &&
           type.getDimSize(3) * scaleRows == weights.getDimSize(3);
  };
  SmallVector<int64_t> table{weights.getDimSize(0), op.getNumProjections(),
                             op.getDepth()};
  if (!isGrid(op.getScales(), types.hasScales(),
              format ? format.getScales() : Type()) ||
      !isGrid(op.getZeros(), format && format.getZeros(),
              IntegerType::get(op.getContext(), 8)) ||
      static_cast<bool>(op.getGroups()) != (format && format.isActOrder()) ||
      (op.getGroups() &&
       op.getGroups().getType().getShape() != ArrayRef(table)))
    return op.emitOpError(
        "expected the planes that moe-pack-weights gives its format");
  return success();
}

static LogicalResult verifyCompressed(MatmulOp op) {
  using namespace moert::compression;
  MemRefType weights = op.getWeights().getType();
  ArrayRef<int64_t> records = op.getEscapes().getType().getShape();
  if (op.getFormat() || op.getScales() || op.getZeros() || op.getGroups() ||
      !weights.getElementType().isInteger(32) ||
      weights.getShape().drop_front(3) != ArrayRef{kBlockLines, kRecordWords} ||
      records.size() != 3 || records[2] != kRecordWords ||
      (records[0] != 1 && records[0] != weights.getDimSize(0)))
    return op.emitOpError(
        "expected the planes that moe-pack-weights gives a compressed layout");
  return success();
}

static LogicalResult verifyPacked(MatmulOp op) {
  MemRefType weights = op.getWeights().getType();
  if (weights.getRank() < 4 || weights.getRank() > 5 || op.getDepth() < 1 ||
      weights.getDimSize(2) * op.getLayout().getDepth() < op.getDepth())
    return op.emitOpError("expected packed weights as deep as the input, got ")
           << weights << " for " << op.getInput().getType();
  if (op.getEscapes())
    return verifyCompressed(op);
  return success(succeeded(verifyPlanes(op)) && succeeded(verifyBlocks(op)));
}

static LogicalResult verifyInputScales(MatmulOp op) {
  constexpr int64_t kGroupUnit = 32;
  moe::OperandTypes types = op.getGemmTypes();
  if (static_cast<bool>(op.getInputScales()) != (types.inputGroup != 0) ||
      (op.getInputScales() &&
       (types.inputGroup % kGroupUnit != 0 ||
        op.getInputScales().getType().getDimSize(1) !=
            moe::countGroups(op.getDepth(), types.inputGroup))))
    return op.emitOpError(
        "expected a scale for each group of the input, a multiple of 32");
  return success();
}

LogicalResult MatmulOp::verify() {
  if ((*this)->getNextNode())
    return emitOpError("expected to be the last op of its tile.for_each");
  TypeRange arguments = getBody()->getArgumentTypes();
  if (arguments.size() < 2 || arguments.size() > 3 ||
      !arguments[0].isSignlessInteger(32) ||
      getTiling().tileColumns % getNumProjections() != 0)
    return emitOpError("expected a body that takes a row and 1 or 2 "
                       "projections, which share the columns evenly");
  Type sums = VectorType::get(getNumColumns(), Float32Type::get(getContext()));
  for (Type type : arguments.drop_front())
    if (type != sums)
      return emitOpError("expected accumulators of type ")
             << sums << ", got " << type;
  if (static_cast<bool>(getEscapes()) != getLayout().getCompressed())
    return emitOpError("expected escapes just for a compressed layout");
  if (failed(getInPlace() ? verifyInPlace(*this) : verifyPacked(*this)) ||
      failed(verifyInputScales(*this)))
    return failure();
  int64_t parts = getTiling().numKSplits;
  if ((parts - 1) * getSplitDepth() >= getDepth())
    return emitOpError("expected each of the ")
           << parts << " split-K parts to get some of the depth " << getDepth();
  std::string violation =
      getSchedule().findViolation(getGemmTypes(), getLayout().getValue());
  if (!violation.empty())
    return emitOpError("cannot use ")
           << getSchedule().getUnit() << ": " << violation;
  if (getTiling().dynamicScheduler && !getParentOp().getCounter())
    return emitOpError("expected the tile.for_each to have a counter, for the "
                       "dynamic tile scheduler");
  return success();
}
