//===- BuildRouting.cpp - From a layer's tokens to their choices ----------===//

#include "LayerBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;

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

/// It decides the choice of experts, so it stays in f32.
Value LayerBuilder::buildRouterMlp(Value input) {
  Type f32 = b.getF32Type();
  Type type = getType(settings.routerWidth, f32);
  Projection first = project("router_input", input, {}, f32);
  Value scales = broadcast("router_state_scale", settings.routerWidth);
  Value before = scales ? addArgument(kRouterStates, type) : Value();
  Value values = buildMap(type, [&](Read read) {
    Value sum = readSum(read, first);
    if (!before)
      return sum;
    Value term = readSum(read, {before, {}}, scales);
    return Value(arith::AddFOp::create(b, sum, term));
  });
  if (!settings.family->tensors.routerStateScale.empty())
    nextState = values;
  values = normalise(values, "router_mlp_norm");
  for (int index = 0; find("router_layer" + Twine(index)); ++index) {
    Projection layer = project("router_layer" + Twine(index), values, {}, f32);
    values = buildMap(type, [&](Read read) {
      return activate(b, moert::model::Activation::Gelu, readSum(read, layer));
    });
  }
  return values;
}

Value LayerBuilder::buildLogits() {
  if (find("router")) {
    Value input =
        normalise(tokens, "router_norm", 1 / std::sqrt(settings.hiddenSize));
    if (find("router_input"))
      input = buildRouterMlp(input);
    return finish(project("router", input, {}, b.getF32Type()));
  }
  auto map = symbols.lookup<WeightOp>("expert_map");
  return addArgument("router_logits",
                     getType(map ? map.getWholeShape()[0] : settings.numExperts,
                             importer::getElementType(b, stacked.routingType)));
}

RouteOp LayerBuilder::buildRoute() {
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
      settings.normalize && settings.numScored == 0,
      optional(settings.scale != 1 && settings.numScored == 0, settings.scale),
      given, optional(settings.floor > 0, settings.floor),
      optional(scoring == Scoring::SparseMixer, 2 * settings.jitter),
      find("expert_scale"));
}

/// Normalises the scores of a token's choices together with those of the shared
/// experts.
void LayerBuilder::scoreShared(Routing &routing) {
  Type one = getType(1, b.getF32Type());
  SmallVector<Value> logits;
  for (int64_t index = 0; index < settings.numScored; ++index)
    logits.push_back(
        project("shared" + Twine(index) + "_router", tokens, {}, b.getF32Type())
            .gemm);
  Value chosen = WeightSumOp::create(b, one, routing.weights, routing.ids, 0);
  Value global = broadcast("global_scale", 1);
  auto normalised = [&](Read read, Value score) {
    Value sum = plus(b, read(chosen), 1e-20);
    for (Value logit : logits)
      sum = arith::AddFOp::create(b, sum, sigmoid(b, read(logit)));
    Value weight =
        times(b, arith::DivFOp::create(b, score, sum), settings.scale);
    return global ? arith::MulFOp::create(b, weight, read(global)) : weight;
  };
  for (Value logit : logits)
    routing.sharedWeights.push_back(buildMap(one, [&](Read read) {
      return normalised(read, sigmoid(b, read(logit)));
    }));
  routing.weights = buildMap(routing.weights.getType(), [&](Read read) {
    return normalised(read, read(routing.weights));
  });
}

LayerBuilder::Routing LayerBuilder::buildRouting() {
  if (!find("router") && !stacked.routing)
    return {addArgument("topk_ids",
                        getType(settings.topK,
                                importer::getElementType(b, stacked.idsType))),
            addArgument("topk_weights",
                        getType(settings.topK, importer::getElementType(
                                                   b, stacked.routingType)))};
  RouteOp route = buildRoute();
  Routing routing{route.getIds(), route.getWeights()};
  if (settings.numScored > 0) {
    scoreShared(routing);
  } else if (Value global = broadcast("global_scale", 1)) {
    routing.weights = buildMap(routing.weights.getType(), [&](Read read) {
      return readSum(read, {route.getWeights(), {}}, global);
    });
  }
  return routing;
}
