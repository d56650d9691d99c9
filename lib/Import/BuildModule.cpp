//===- BuildModule.cpp - Writing a layer in the moe dialect ---------------===//

#include "Layer.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;

static Type getFloatType(Builder &b, DType type) {
  if (type == DType::BF16)
    return b.getBF16Type();
  return type == DType::F16 ? b.getF16Type() : b.getF32Type();
}

/// With f32 activations nothing may be rounded, and widening would only waste
/// memory. Otherwise tensor cores need both operands in one type, but what
/// decides the choice of experts keeps its precision.
static DType chooseElementType(const Weight &weight, DType activationType) {
  if (weight.role == Role::Correction)
    return DType::F32;
  if (activationType == DType::F32)
    return weight.storedType;
  if (weight.role == Role::Router && weight.storedType == DType::F32)
    return DType::F32;
  return activationType;
}

static void declareWeight(ImplicitLocOpBuilder &b, const Weight &weight,
                          DType activationType) {
  Type element = getFloatType(b, chooseElementType(weight, activationType));
  IntegerAttr part, numParts;
  if (weight.numParts > 1) {
    part = b.getI64IntegerAttr(weight.part);
    numParts = b.getI64IntegerAttr(weight.numParts);
  }
  WeightOp::create(b, b.getStringAttr(weight.symbol),
                   TypeAttr::get(RankedTensorType::get(weight.shape, element)),
                   b.getStringAttr(weight.source), part, numParts, ShardAttr());
}

namespace {

class LayerBuilder {
public:
  LayerBuilder(ImplicitLocOpBuilder &b, const Settings &settings, Type element)
      : b(b), settings(settings), element(element) {}

  void buildFunction() {
    Type type = getTokens(settings.hiddenSize);
    auto function =
        func::FuncOp::create(b, "layer", b.getFunctionType(type, type));
    b.setInsertionPointToStart(function.addEntryBlock());
    Value tokens = function.getArgument(0);
    Value result = buildRoutedExperts(tokens);
    if (settings.sharedWidth > 0)
      result =
          buildMap(result, buildSharedExpert(tokens), [&](Value x, Value y) {
            return arith::AddFOp::create(b, x, y);
          });
    func::ReturnOp::create(b, result);
  }

private:
  Type getTokens(int64_t width) const {
    return RankedTensorType::get({ShapedType::kDynamic, width}, element);
  }

  Type getRows(int64_t width) const {
    return RowsType::get(b.getContext(), settings.numExperts, width, element);
  }

  Value buildMap(Value x, Value y, function_ref<Value(Value, Value)> body) {
    auto map = MapOp::create(b, x.getType(), ValueRange{x, y});
    OpBuilder::InsertionGuard guard(b);
    Block *block = b.createBlock(&map.getBody());
    Value first = block->addArgument(b.getF32Type(), b.getLoc());
    Value second = block->addArgument(b.getF32Type(), b.getLoc());
    YieldOp::create(b, body(first, second));
    return map;
  }

  Value buildGating(Value gate, Value up) {
    return buildMap(gate, up, [&](Value g, Value u) {
      return arith::MulFOp::create(b, settings.activation->build(b, g), u);
    });
  }

  RouteOp buildRouting(Value tokens) {
    const Family &family = *settings.family;
    auto type = RankedTensorType::get(
        {ShapedType::kDynamic, settings.numExperts}, b.getF32Type());
    Value logits = LinearOp::create(b, type, tokens, "router");
    FlatSymbolRefAttr bias;
    if (!family.tensors.correction.empty())
      bias = FlatSymbolRefAttr::get(b.getContext(), "correction");
    GroupsAttr groups;
    if (settings.groups)
      groups =
          GroupsAttr::get(b.getContext(), settings.groups->count,
                          settings.groups->keep, family.routing.groupScore);
    FloatAttr scale;
    if (settings.scale != 1)
      scale = b.getF32FloatAttr(settings.scale);
    return RouteOp::create(b, family.routing.scoring, logits, settings.topK,
                           bias, groups, settings.normalize, scale);
  }

  Value buildRoutedExperts(Value tokens) {
    Type outer = getRows(settings.hiddenSize);
    Type inner = getRows(settings.expertWidth);
    RouteOp route = buildRouting(tokens);
    auto dispatch = DispatchOp::create(b, outer, b.getType<PlanType>(), tokens,
                                       route.getIds());
    Value rows = dispatch.getRows();
    Value plan = dispatch.getPlan();
    Value gate = ExpertGemmOp::create(b, inner, rows, "gate", plan);
    Value up = ExpertGemmOp::create(b, inner, rows, "up", plan);
    Value down =
        ExpertGemmOp::create(b, outer, buildGating(gate, up), "down", plan);
    return CombineOp::create(b, tokens.getType(), down, route.getWeights(),
                             plan);
  }

  Value buildSharedExpert(Value tokens) {
    Type inner = getTokens(settings.sharedWidth);
    Value gate = LinearOp::create(b, inner, tokens, "shared_gate");
    Value up = LinearOp::create(b, inner, tokens, "shared_up");
    return LinearOp::create(b, tokens.getType(), buildGating(gate, up),
                            "shared_down");
  }

  ImplicitLocOpBuilder &b;
  const Settings &settings;
  Type element;
};

} // namespace

OwningOpRef<ModuleOp> importer::buildModule(Location loc,
                                            const Settings &settings,
                                            ArrayRef<Weight> weights,
                                            DType activationType) {
  loc.getContext()->loadDialect<MoeDialect, func::FuncDialect>();
  OwningOpRef<ModuleOp> module = ModuleOp::create(loc);
  auto b = ImplicitLocOpBuilder::atBlockEnd(loc, module->getBody());
  MoeDialect::VersionAttrHelper(b.getContext())
      .setAttr(*module, b.getI64IntegerAttr(kIrVersion));
  for (const Weight &weight : weights)
    declareWeight(b, weight, activationType);
  LayerBuilder(b, settings, getFloatType(b, activationType)).buildFunction();
  return module;
}
