//===- BuildExperts.cpp - From a layer's routing to its result ------------===//

#include "LayerBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;

/// `sums` are a value of any gate, and one of the up projection.
Value LayerBuilder::buildHiddenValue(ValueRange sums, float limit) {
  if (stacked.function)
    return applyFunction(b, *stacked.function, sums);
  auto apply = [&](Value x) {
    return settings.activation == moert::model::Activation::Situ
               ? buildSitu(b, x, settings.softLimit)
               : activate(b, settings.activation, x);
  };
  if (sums.size() == 1)
    return apply(sums[0]);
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
  if (settings.upSoftLimit != 0)
    u = limitSoftly(b, u, settings.upSoftLimit);
  if (rules.upOffset != 0)
    u = plus(b, u, rules.upOffset);
  g = apply(g);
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

LayerBuilder::Projection
LayerBuilder::buildRoutedExperts(const Routing &routing) {
  Value ids = routing.ids;
  Value weights = routing.weights;
  if (find("expert_map"))
    ids = LookupOp::create(b, getType(settings.topK, b.getI32Type()), ids,
                           find("expert_map"));
  Value input = normalise(tokens, "expert_norm");
  if (find("to_latent"))
    input = finish(project("to_latent", input));
  Type rows = b.getType<RowsType>(settings.numExperts,
                                  getWidth(input.getType()), element);
  auto dispatch =
      DispatchOp::create(b, rows, b.getType<PlanType>(), input, ids, UnitAttr(),
                         settings.getNumChoices() > settings.numExperts
                             ? b.getI64IntegerAttr(settings.numExperts)
                             : nullptr);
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
  return find("from_latent")
             ? project("from_latent", normalise(sum, "latent_norm"))
             : Projection{sum, {}};
}

Value LayerBuilder::buildResult(const Routing &routing) {
  Projection routed = buildRoutedExperts(routing);
  // What is added to the routed experts, each with any weight.
  SmallVector<std::pair<Projection, Value>> terms;
  Value logit;
  if (find("shared_up"))
    terms.emplace_back(buildMlp("shared_", tokens), Value());
  if (find("shared_switch"))
    logit = project("shared_switch", tokens, {}, b.getF32Type()).gemm;
  for (auto [index, weight] : llvm::enumerate(routing.sharedWeights))
    terms.emplace_back(buildMlp("shared" + Twine(index) + "_", tokens), weight);
  if (settings.numIdentities > 0)
    terms.emplace_back(Projection{tokens, {}},
                       WeightSumOp::create(b, getType(1, b.getF32Type()),
                                           routing.weights, routing.ids,
                                           settings.numExperts));
  if (Value bias = broadcast("output_bias", settings.hiddenSize))
    terms.emplace_back(Projection{bias, {}}, Value());
  if (terms.empty())
    return normalise(finish(routed), "output_norm");

  Value result = buildMap(tokens.getType(), [&](Read read) {
    Value sum = readSum(read, routed);
    for (const auto &[projection, weight] : terms) {
      Value term = readSum(read, projection, weight);
      if (logit && projection.gemm == terms[0].first.gemm) {
        Value power =
            math::ExpOp::create(b, arith::NegFOp::create(b, read(logit)));
        term = arith::DivFOp::create(b, term, plus(b, power, 1));
      }
      sum = arith::AddFOp::create(b, sum, term);
    }
    return settings.averagesShared ? times(b, sum, 0.5) : sum;
  });
  return normalise(result, "output_norm");
}
