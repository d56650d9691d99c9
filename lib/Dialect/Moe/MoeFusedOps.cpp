//===- MoeFusedOps.cpp - The ops that passes produce ----------------------===//

#include "Dialect/Moe/Verifiers.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeDialect/Moe/Schedule.h"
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

//===----------------------------------------------------------------------===//
// FusedGemmOp
//===----------------------------------------------------------------------===//

std::string FusedGemmOp::getLabel() {
  return llvm::join(getWeights().getAsValueRange<FlatSymbolRefAttr>(), "_");
}

RankedTensorType FusedGemmOp::getWeightType() {
  return cast<RankedTensorType>(lookupWeight(*this, getWeights()[0]).getType());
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
      return emitOpError("expected rows as the result of a product by a plan");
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

/// All of `names` are weights, and have one type.
static LogicalResult verifySameWeightType(Operation *op, ArrayAttr names) {
  for (Attribute name : names) {
    WeightOp weight = lookupWeight(op, name);
    if (!weight)
      return op->emitOpError("expected ") << name << " to name a moe.weight";
    Type first = lookupWeight(op, names[0]).getType();
    if (weight.getType() != first)
      return op->emitOpError("expected weights of one type, got ")
             << first << " and " << weight.getType();
    if (!weight.isCutLike(lookupWeight(op, names[0])))
      return op->emitOpError("expected weights that are sharded alike");
  }
  return success();
}

LogicalResult FusedGemmOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (failed(verifySameWeightType(*this, getWeights())) ||
      failed(verifyProductWeight(*this,
                                 cast<FlatSymbolRefAttr>(getWeights()[0]),
                                 getInput().getType(), getType())))
    return failure();
  if (!getPacked())
    return success();
  auto packed =
      symbols.lookupNearestSymbolFrom<PackedWeightOp>(*this, getPackedAttr());
  if (!packed || packed.getWeights() != getWeights())
    return emitOpError("expected ")
           << getPackedAttr() << " to be a moe.packed_weight of "
           << getWeights();
  return success();
}

//===----------------------------------------------------------------------===//
// FusedCombineOp
//===----------------------------------------------------------------------===//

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

LogicalResult PackedWeightOp::verifySymbolUses(SymbolTableCollection &) {
  if (getWeights().empty())
    return emitOpError("expected at least one weight");
  if (failed(verifySameWeightType(*this, getWeights())))
    return failure();
  auto type = cast<ShapedType>(lookupWeight(*this, getWeights()[0]).getType());
  if (type.getRank() < 2 || type.getElementType().isInteger())
    return emitOpError("expected matrices, got ") << type;
  int64_t run =
      getLayout().getInterleave() * static_cast<int64_t>(getWeights().size());
  if (getLayout().getRows() % run != 0)
    return emitOpError("expected the rows of a block (")
           << getLayout().getRows()
           << ") to be a multiple of one run of every projection (" << run
           << ")";
  return success();
}

MemRefType PackedWeightOp::getBufferType() {
  auto type = cast<ShapedType>(lookupWeight(*this, getWeights()[0]).getType());
  LayoutAttr layout = getLayout();
  ArrayRef<int64_t> matrix = type.getShape().take_back(2);
  int64_t rowsOfEach =
      layout.getRows() / static_cast<int64_t>(getWeights().size());
  SmallVector<int64_t> shape{
      type.getRank() == 3 ? type.getDimSize(0) : 1,
      llvm::divideCeilSigned(matrix[0], rowsOfEach),
      llvm::divideCeilSigned(matrix[1], layout.getDepth()), layout.getRows()};
  if (layout.getDepth() > 1)
    shape.push_back(layout.getDepth());
  return MemRefType::get(shape, type.getElementType());
}
