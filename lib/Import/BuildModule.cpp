//===- BuildModule.cpp - Writing a layer in the moe dialect ---------------===//

#include "LayerBuilder.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;

Type importer::getElementType(Builder &b, DType type) {
  if (isInteger(type))
    return b.getIntegerType(8 * sizeOf(type));
  if (type == DType::BF16)
    return b.getBF16Type();
  return type == DType::F16 ? b.getF16Type() : b.getF32Type();
}

/// With f32 activations nothing may be rounded, and widening would only waste
/// memory. Otherwise tensor cores need both operands in one type, but what
/// decides the choice of experts keeps its precision.
static DType chooseElementType(const Weight &weight, DType activationType) {
  if (weight.role == Role::Vector)
    return DType::F32;
  if (activationType == DType::F32 || (!weight.views.empty() && !weight.format))
    return weight.storedType;
  if (weight.role == Role::Router && weight.storedType == DType::F32)
    return DType::F32;
  return activationType;
}

static void declareWeight(ImplicitLocOpBuilder &b, const Weight &weight,
                          DType activationType) {
  Type element = weight.role == Role::Table
                     ? b.getI32Type()
                     : importer::getElementType(
                           b, chooseElementType(weight, activationType));
  WeightOp op =
      createWeight(b, b.getLoc(), weight.symbol,
                   RankedTensorType::get(weight.shape, element), weight.source);
  if (weight.numParts > 1) {
    op.setPart(weight.part);
    op.setParts(weight.numParts);
  }
  if (weight.span > 1)
    op.setSpan(weight.span);
  if (weight.spare > 0)
    op.setSpare(weight.spare);
  op.setTransposed(weight.isTransposed);
  op.setInterleaved(weight.isInterleaved);
  declareFormat(op, weight);
}

void LayerBuilder::buildFunction() {
  Type type = getType(settings.hiddenSize, element);
  auto function =
      func::FuncOp::create(b, "layer", b.getFunctionType(type, type));
  b.setInsertionPointToStart(function.addEntryBlock());
  tokens = function.getArgument(0);
  SmallVector<Value> results{buildResult(buildRouting())};
  if (nextState)
    results.push_back(nextState);
  function.setType(b.getFunctionType(function.getArgumentTypes(),
                                     ValueRange(results).getTypes()));
  if (nextState)
    function.setResultAttr(1, kNameAttrName,
                           b.getStringAttr("next_router_states"));
  func::ReturnOp::create(b, results);
}

OwningOpRef<ModuleOp> importer::buildModule(Location loc,
                                            const Settings &settings,
                                            ArrayRef<Weight> weights,
                                            DType activationType,
                                            const StackedExperts *stacked) {
  loc.getContext()->loadDialect<MoeDialect, func::FuncDialect>();
  OwningOpRef<ModuleOp> module = ModuleOp::create(loc);
  auto b = ImplicitLocOpBuilder::atBlockEnd(loc, module->getBody());
  MoeDialect::VersionAttrHelper(b.getContext())
      .setAttr(*module, b.getI64IntegerAttr(kIrVersion));
  for (const Weight &weight : weights)
    declareWeight(b, weight, activationType);
  LayerBuilder(b, *module, settings,
               importer::getElementType(b, activationType),
               stacked ? *stacked : StackedExperts())
      .buildFunction();
  return module;
}
