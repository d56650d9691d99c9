//===- Formula.cpp - The settings that change a result --------------------===//

#include "Settings.h"

#include <charconv>

using namespace moert;
using namespace moert::model;
using Part = Setting::Part;

static std::string spell(const std::string &text) { return text; }
static std::string spell(const char *text) { return text; }
static std::string spell(bool flag) { return flag ? "true" : "false"; }
static std::string spell(int64_t number) { return std::to_string(number); }

/// The fewest digits that tell it from every other f32.
static std::string spell(float number) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), number).ptr};
}

namespace {
struct Writer {
  /// Each of `keys` is the spellings of one key, and none if the family fixes
  /// its value.
  template <typename T>
  void add(const char *name, const T &value,
           const std::vector<Names> &keys = {}) {
    Names quoted;
    for (const Names &spellings : keys)
      if (!spellings.empty())
        quoted.push_back(config.quote(spellings));
    formula.push_back({name, spell(value), part,
                       quoted.empty() ? "'model_type'" : join(quoted)});
  }

  const Config &config;
  Part part = Part::Choice;
  Formula formula{};
};
} // namespace

static void addRouting(Writer &writer, const Settings &s) {
  const Family &family = *s.family;
  const RoutingRules &rules = family.routing;
  writer.part = Part::Choice;
  writer.add("hash_table_rows", s.hashTableRows,
             {family.layers.kinds, family.layers.numHashLayers.names,
              family.vocabulary.names});
  writer.add("top_k", s.topK, {rules.topK.names});
  std::string groups = "none";
  if (s.groups)
    groups = spell(s.groups->keep) + " of " + spell(s.groups->count) +
             (rules.ranksGroupsByTwo ? " by top2_sum" : " by max");
  writer.add(
      "groups", groups,
      {rules.method.names, rules.numKeptGroups.names, rules.numGroups.names});
  writer.add("correction", s.hasCorrection, {rules.hasCorrection.names});

  writer.part = Part::Weighting;
  writer.add("scoring", nameOf(s.scoring), {rules.scoring.names});
  writer.add("normalize", s.normalize, {rules.normalize.names});
  writer.add("scale", s.scale, {rules.scale.names});
  writer.add("floor", s.floor, {rules.floor.names});
  writer.add("jitter", s.jitter, {rules.jitter.names});
  writer.add("router_bias", s.hasRouterBias, {rules.hasBias.names});
  writer.add("router_width", s.routerWidth, {rules.mlpWidth.names});
  writer.add("router_state", s.takesState);
  writer.add("global_scale", !family.tensors.globalScale.empty());
  writer.add("expert_scale", !family.tensors.expertScale.empty());
}

static void addExperts(Writer &writer, const Settings &s) {
  const Family &family = *s.family;
  const ExpertRules &rules = family.experts;
  writer.part = Part::Experts;
  writer.add("experts", s.numExperts, {family.numExperts.names});
  writer.add("expert_width", s.expertWidth, {family.expertWidth.names});
  writer.add("gated", !family.tensors.experts[0].gate.empty());
  writer.add("activation", nameOf(s.activation), {rules.activation.names});
  writer.add("limit", s.limit, {rules.limit.names});
  writer.add("limits_activation",
             rules.limitsActivation && std::isfinite(s.limit));
  writer.add("up_offset", static_cast<float>(rules.upOffset));
  writer.add("soft_limit", s.softLimit, {rules.softLimit.names});
  writer.add("up_soft_limit", s.upSoftLimit, {rules.upSoftLimit.names});
  writer.add("expert_biases", rules.haveBiases);
  writer.add("weighs_input", family.routing.weighsInput);
}

static void addRest(Writer &writer, const Settings &s) {
  const Family &family = *s.family;
  writer.part = Part::Rest;
  writer.add("hidden_size", s.hiddenSize, {family.hiddenSize.names});
  writer.add("latent_width", s.latentWidth, {family.experts.latentWidth.names});
  writer.add("shared_width", s.sharedWidth,
             {family.shared.count.names, family.shared.width.names});
  writer.add("shared_gate",
             s.sharedWidth > 0 && !family.tensors.sharedGate.empty());
  const float sharedLimit = s.sharedWidth > 0 ? s.sharedLimit : HUGE_VALF;
  writer.add("shared_limit", sharedLimit,
             {family.shared.limit.names, family.experts.limit.names});
  writer.add("limits_shared_activation",
             family.experts.limitsActivation && std::isfinite(sharedLimit));
  writer.add("dense_biases",
             s.hasDenseBiases && s.sharedWidth + s.latentWidth > 0,
             {family.shared.hasBiases.names});
  writer.add("scored_shared", s.numScored, {family.shared.count.names});
  writer.add("averages_shared", s.averagesShared,
             {family.shared.combination.names});
  writer.add("identity_experts", s.numIdentities,
             {family.routing.numIdentities.names});
  writer.add("latent_norm", s.hasLatentNorm,
             {family.experts.hasLatentNorm.names});
  writer.add("output_bias", !family.tensors.outputBias.empty());
  writer.add("output_norm", !family.tensors.outputNorm.empty());
  writer.add("norms", !family.tensors.routerNorm.empty());
  writer.add("norm_epsilon", s.normEpsilon, {family.normEpsilon.names});
}

Formula model::getFormula(const Config &config, const Settings &settings) {
  Writer writer{config};
  addRouting(writer, settings);
  addExperts(writer, settings);
  addRest(writer, settings);
  return std::move(writer.formula);
}

static std::string spell(const std::optional<WeightFormat::Inputs> &inputs) {
  if (!inputs)
    return "none";
  constexpr const char *kRules[] = {"peak", "power_of_two", "static"};
  return std::string(getName(inputs->codec)) + " by " +
         kRules[size_t(inputs->scale)] + " scales" +
         (inputs->group ? " for each " + spell(inputs->group) : "");
}

/// Empty if the patterns do not tell.
static Names listOwnRoundings(const Quantisation &stated, const Settings &s) {
  Names roundings;
  auto add = [&](const std::string &tensor, const std::string &projection) {
    auto scheme = stated.findScheme(listModules(s, tensor, projection),
                                    !projection.empty());
    if (!tensor.empty() && scheme.ok() && *scheme)
      roundings.push_back(spell((*scheme)->inputs));
  };
  const TensorNames &names = s.family->tensors;
  const MlpNames experts = listExpertNames(s)[0];
  add(experts.gate, "gate");
  add(experts.up, "up");
  add(experts.down, "down");
  if (const MlpNames *mlp = names.shared.data(); s.sharedWidth > 0)
    for (const std::string &tensor : {mlp->gate, mlp->up, mlp->down})
      add(tensor, "");
  return roundings;
}

Setting model::getRounding(const std::optional<Quantisation> &stated,
                           const Settings &settings) {
  Names roundings =
      stated ? listOwnRoundings(*stated, settings) : Names{"none"};
  if (roundings.empty())
    for (const Quantisation::Rule &rule : stated->rules)
      if (rule.scheme)
        roundings.push_back(spell(rule.scheme->inputs));
  roundings.erase(std::unique(roundings.begin(), roundings.end()),
                  roundings.end());
  return {"input_rounding", join(roundings), Part::Experts,
          "'quantization_config'"};
}
