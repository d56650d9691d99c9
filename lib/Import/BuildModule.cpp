//===- BuildModule.cpp - Writing a layer in the moe dialect ---------------===//

#include "Steps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"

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

static Scoring toDialect(moert::model::Scoring scoring) {
  switch (scoring) {
  case moert::model::Scoring::Softmax:
    return Scoring::Softmax;
  case moert::model::Scoring::Sigmoid:
    return Scoring::Sigmoid;
  case moert::model::Scoring::SqrtSoftplus:
    return Scoring::SqrtSoftplus;
  case moert::model::Scoring::SparseMixer:
    return Scoring::SparseMixer;
  }
  llvm_unreachable("unknown scoring");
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
  op.setTransposed(weight.isTransposed);
  op.setInterleaved(weight.isInterleaved);
  declareFormat(op, weight);
}

namespace {

/// What a layer holds follows from the weights that have been declared.
class LayerBuilder {
public:
  LayerBuilder(ImplicitLocOpBuilder &b, ModuleOp module,
               const Settings &settings, Type element,
               const StackedExperts &stacked)
      : b(b), symbols(module), settings(settings), element(element),
        stacked(stacked) {}

  void buildFunction();

private:
  /// A GEMM's result, and what is still to be added to it.
  struct Projection {
    Value gemm;
    Value bias;
  };
  /// Gives the element of an input of the map under construction.
  using Read = function_ref<Value(Value)>;

  FlatSymbolRefAttr find(const Twine &name) {
    auto weight = symbols.lookup<WeightOp>(name.str());
    return weight ? FlatSymbolRefAttr::get(weight) : nullptr;
  }
  /// Rows if there is a `plan`.
  Type getType(int64_t width, Type of, Value plan = {}) {
    if (plan)
      return b.getType<RowsType>(settings.numExperts, width, of);
    return RankedTensorType::get({ShapedType::kDynamic, width}, of);
  }

  Value buildMap(Type type, function_ref<Value(Read)> body);
  Value broadcast(const Twine &name, int64_t width, Value plan = {});
  Projection project(const Twine &name, Value input, Value plan = {},
                     Type result = {});
  Value readSum(Read read, const Projection &projection, Value factor = {});
  Value finish(const Projection &projection);
  Value normalise(StringRef scales, double factor);
  Value buildHiddenValue(ValueRange sums, float limit);
  Projection buildMlp(const Twine &prefix, Value input, Value plan = {},
                      Value inputWeights = {});
  Value buildLogits();
  RouteOp buildRouting();
  Projection buildRoutedExperts(Value ids, Value weights);
  Value addArgument(StringRef name, Type type);

  ImplicitLocOpBuilder &b;
  SymbolTable symbols;
  const Settings &settings;
  Type element;
  const StackedExperts &stacked;
  Value tokens;
  Value meanSquare;
};

} // namespace

Value LayerBuilder::buildMap(Type type, function_ref<Value(Read)> body) {
  auto map = MapOp::create(b, type, ValueRange());
  OpBuilder::InsertionGuard guard(b);
  Block *block = b.createBlock(&map.getBody());
  auto read = [&](Value input) -> Value {
    auto found = llvm::find(map.getInputs(), input);
    if (found != map.getInputs().end())
      return block->getArgument(found - map.getInputs().begin());
    map.getInputsMutable().append(input);
    return block->addArgument(b.getF32Type(), b.getLoc());
  };
  YieldOp::create(b, body(read));
  return map;
}

/// Null if there is no such weight.
Value LayerBuilder::broadcast(const Twine &name, int64_t width, Value plan) {
  FlatSymbolRefAttr weight = find(name);
  if (!weight)
    return {};
  return BroadcastOp::create(b, getType(width, b.getF32Type(), plan), weight,
                             plan ? plan : tokens);
}

LayerBuilder::Projection LayerBuilder::project(const Twine &name, Value input,
                                               Value plan, Type result) {
  auto shape = cast<ShapedType>(symbols.lookup<WeightOp>(name.str()).getType())
                   .getShape();
  int64_t width = shape[shape.size() - 2];
  Type type = getType(width, result ? result : element, plan);
  Value gemm =
      plan ? ExpertGemmOp::create(b, type, input, find(name), plan).getResult()
           : Value(LinearOp::create(b, type, input, find(name)));
  return {gemm, broadcast(name + "_bias", width, plan)};
}

Value LayerBuilder::readSum(Read read, const Projection &projection,
                            Value factor) {
  Value value = read(projection.gemm);
  if (factor)
    value = arith::MulFOp::create(b, value, read(factor));
  if (projection.bias)
    value = arith::AddFOp::create(b, value, read(projection.bias));
  return value;
}

Value LayerBuilder::finish(const Projection &projection) {
  if (!projection.bias)
    return projection.gemm;
  return buildMap(projection.gemm.getType(),
                  [&](Read read) { return readSum(read, projection); });
}

/// The tokens themselves, unless the layer has the weight `scales`.
Value LayerBuilder::normalise(StringRef scales, double factor) {
  Value weights = broadcast(scales, settings.hiddenSize);
  if (!weights)
    return tokens;
  if (!meanSquare)
    meanSquare = MeanSquareOp::create(b, getType(1, b.getF32Type()), tokens);
  return buildMap(tokens.getType(), [&](Read read) {
    Value value = read(tokens);
    Value inverse = math::RsqrtOp::create(
        b, plus(b, read(meanSquare), settings.normEpsilon));
    value = arith::MulFOp::create(b, value, times(b, inverse, factor));
    return arith::MulFOp::create(b, value, read(weights));
  });
}

/// `sums` are a value of any gate, and one of the up projection.
Value LayerBuilder::buildHiddenValue(ValueRange sums, float limit) {
  if (stacked.function)
    return applyFunction(b, *stacked.function, sums);
  if (sums.size() == 1)
    return activate(b, settings.activation, sums[0]);
  Value g = sums[0];
  Value u = sums[1];
  const moert::model::ExpertRules &rules = settings.family->experts;
  Value most = std::isfinite(limit) ? constant(b, limit) : Value();
  if (most && !rules.limitsActivation)
    g = arith::MinimumFOp::create(b, g, most);
  if (most) {
    u = arith::MinimumFOp::create(b, u, most);
    u = arith::MaximumFOp::create(b, u, constant(b, -limit));
  }
  if (rules.upOffset != 0)
    u = plus(b, u, rules.upOffset);
  g = activate(b, settings.activation, g);
  if (most && rules.limitsActivation)
    g = arith::MinimumFOp::create(b, g, most);
  return arith::MulFOp::create(b, g, u);
}

/// A GEMM is linear, so a weight on its input can follow it, and costs no
/// copy of the rows there.
LayerBuilder::Projection LayerBuilder::buildMlp(const Twine &prefix,
                                                Value input, Value plan,
                                                Value inputWeights) {
  std::optional<Projection> gate;
  if (find(prefix + "gate"))
    gate = project(prefix + "gate", input, plan);
  Projection up = project(prefix + "up", input, plan);
  Value hidden = buildMap(up.gemm.getType(), [&](Read read) {
    SmallVector<Value> sums;
    if (gate)
      sums.push_back(readSum(read, *gate, inputWeights));
    sums.push_back(readSum(read, up, inputWeights));
    return buildHiddenValue(sums, plan ? settings.limit : settings.sharedLimit);
  });
  return project(prefix + "down", hidden, plan);
}

Value LayerBuilder::buildLogits() {
  if (find("router")) {
    Value input = normalise("router_norm", 1 / std::sqrt(settings.hiddenSize));
    return finish(project("router", input, {}, b.getF32Type()));
  }
  auto map = symbols.lookup<WeightOp>("expert_map");
  return addArgument("router_logits",
                     getType(map ? map.getWholeShape()[0] : settings.numExperts,
                             importer::getElementType(b, stacked.routingType)));
}

RouteOp LayerBuilder::buildRouting() {
  Value logits = buildLogits();
  Value given;
  if (find("hash_table"))
    given =
        LookupOp::create(b, getType(settings.topK, b.getI32Type()),
                         addArgument("input_ids", getType(1, b.getI32Type())),
                         find("hash_table"));
  GroupsAttr groups;
  if (settings.groups)
    groups = GroupsAttr::get(
        b.getContext(), settings.groups->count, settings.groups->keep,
        settings.family->routing.ranksGroupsByTwo ? GroupScore::Top2Sum
                                                  : GroupScore::Max);
  auto optional = [&](bool isPresent, float value) {
    return isPresent ? b.getF32FloatAttr(value) : FloatAttr();
  };
  Scoring scoring = toDialect(settings.scoring);
  return RouteOp::create(
      b, scoring, logits, settings.topK, find("correction"), groups,
      settings.normalize, optional(settings.scale != 1, settings.scale), given,
      optional(settings.floor > 0, settings.floor),
      optional(scoring == Scoring::SparseMixer, 2 * settings.jitter),
      find("expert_scale"));
}

LayerBuilder::Projection LayerBuilder::buildRoutedExperts(Value ids,
                                                          Value weights) {
  if (find("expert_map"))
    ids = LookupOp::create(b, getType(settings.topK, b.getI32Type()), ids,
                           find("expert_map"));
  Value input = normalise("expert_norm", 1);
  if (find("to_latent"))
    input = finish(project("to_latent", input));
  Type rows = b.getType<RowsType>(settings.numExperts,
                                  getWidth(input.getType()), element);
  auto dispatch = DispatchOp::create(b, rows, b.getType<PlanType>(), input, ids,
                                     UnitAttr(), IntegerAttr());
  Value plan = dispatch.getPlan();
  Value inputWeights;
  if (settings.family->routing.weighsInput)
    inputWeights = SpreadOp::create(b, getType(1, b.getF32Type(), plan),
                                    std::exchange(weights, Value()), plan);
  Value outputs = finish(buildMlp("", dispatch.getRows(), plan, inputWeights));
  Type type = stacked.combines
                  ? input.getType()
                  : getType(settings.topK * getWidth(input.getType()), element);
  Value sum = CombineOp::create(b, type, outputs, weights, plan,
                                /*apart=*/!stacked.combines);
  if (stacked.scale != 1)
    sum = buildMap(
        type, [&](Read read) { return times(b, read(sum), stacked.scale); });
  return find("from_latent") ? project("from_latent", sum)
                             : Projection{sum, {}};
}

Value LayerBuilder::addArgument(StringRef name, Type type) {
  auto function = cast<func::FuncOp>(b.getBlock()->getParentOp());
  unsigned index = function.getNumArguments();
  (void)function.insertArgument(index, type, {}, b.getLoc());
  function.setArgAttr(index, kNameAttrName, b.getStringAttr(name));
  return function.getArgument(index);
}

void LayerBuilder::buildFunction() {
  Type type = getType(settings.hiddenSize, element);
  auto function =
      func::FuncOp::create(b, "layer", b.getFunctionType(type, type));
  b.setInsertionPointToStart(function.addEntryBlock());
  tokens = function.getArgument(0);
  Value ids, weights;
  if (find("router") || stacked.routing) {
    RouteOp route = buildRouting();
    ids = route.getIds();
    weights = route.getWeights();
  } else {
    ids = addArgument(
        "topk_ids",
        getType(settings.topK, importer::getElementType(b, stacked.idsType)));
    weights =
        addArgument("topk_weights",
                    getType(settings.topK,
                            importer::getElementType(b, stacked.routingType)));
  }

  Projection routed = buildRoutedExperts(ids, weights);
  if (!find("shared_up")) {
    Value result = finish(routed);
    function.setType(
        b.getFunctionType(function.getArgumentTypes(), result.getType()));
    func::ReturnOp::create(b, result);
    return;
  }
  Projection shared = buildMlp("shared_", tokens);
  Value logit;
  if (find("shared_switch"))
    logit = project("shared_switch", tokens, {}, b.getF32Type()).gemm;
  Value result = buildMap(type, [&](Read read) {
    Value first = readSum(read, routed);
    Value second = readSum(read, shared);
    if (logit) {
      Value power =
          math::ExpOp::create(b, arith::NegFOp::create(b, read(logit)));
      second = arith::DivFOp::create(b, second, plus(b, power, 1));
    }
    return arith::AddFOp::create(b, first, second);
  });
  func::ReturnOp::create(b, result);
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
