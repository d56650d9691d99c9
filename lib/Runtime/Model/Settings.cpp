//===- Settings.cpp - Reading and checking a configuration ----------------===//

#include "Settings.h"

#include <limits>

using namespace moert;
using namespace moert::model;

Spellings<Activation> model::listActivations() {
  return {{"gelu", Activation::Gelu},
          {"gelu_new", Activation::TanhGelu},
          {"gelu_pytorch_tanh", Activation::TanhGelu},
          {"quick_gelu", Activation::QuickGelu},
          {"relu", Activation::Relu},
          {"relu2", Activation::SquaredRelu},
          {"silu", Activation::Silu},
          {"situ", Activation::Situ},
          {"swish", Activation::Silu}};
}

static Spellings<Scoring> listScorings() {
  return {{"softmax", Scoring::Softmax},
          {"sigmoid", Scoring::Sigmoid},
          {"sqrtsoftplus", Scoring::SqrtSoftplus},
          {"sparsemixer", Scoring::SparseMixer}};
}

template <typename T>
static const char *findFirstName(const Spellings<T> &spellings, T value) {
  return std::find_if(spellings.begin(), spellings.end(),
                      [&](const auto &entry) { return entry.second == value; })
      ->first;
}

const char *model::nameOf(Activation activation) {
  return findFirstName(listActivations(), activation);
}

const char *model::nameOf(Scoring scoring) {
  return findFirstName(listScorings(), scoring);
}

template <typename T>
static Result<T> lookUp(const Config &config, const Key<std::string> &key,
                        const Spellings<T> &spellings) {
  MOE_ASSIGN(std::string given, config.get(key));
  Names known;
  for (const auto &[name, value] : spellings) {
    if (name == given)
      return value;
    known.emplace_back(name);
  }
  return config.fail("unsupported ", config.quote(key), " \"", given,
                     "\"; expected one of ", join(known));
}

static Result<float> readFloat(const Config &config, const Key<double> &key,
                               double least) {
  MOE_ASSIGN(double value, config.get(key));
  if ((!key.names.empty() || value != HUGE_VAL) &&
      !(value >= least && value <= std::numeric_limits<float>::max()))
    return config.fail("expected ", config.quote(key), " to be finite in f32",
                       least == 0 ? " and not negative" : "", ", found ",
                       value);
  return static_cast<float>(value);
}

static Result<std::optional<DType>> readDType(const Config &config) {
  // These are not aliases: the newer key overrides the older.
  Key<std::string> key{
      {config.has("dtype") ? "dtype" : "torch_dtype"}, "auto", "auto"};
  // Activations are never wider than f32.
  return lookUp<std::optional<DType>>(config, key,
                                      {{"auto", std::nullopt},
                                       {"bfloat16", DType::BF16},
                                       {"float16", DType::F16},
                                       {"float32", DType::F32},
                                       {"float64", DType::F32}});
}

static Status readLimits(const Config &config, Settings &settings) {
  const Family &family = *settings.family;
  MOE_ASSIGN(settings.limit, readFloat(config, family.experts.limit, 0));
  if (settings.limit == 0 && family.experts.isZeroNoLimit)
    settings.limit = HUGE_VALF;
  settings.sharedLimit = settings.limit;
  if (const Key<double> &own = family.shared.limit;
      own.fallback || !own.names.empty()) {
    MOE_ASSIGN(float limit, readFloat(config, own, 0));
    settings.sharedLimit = limit == 0 ? HUGE_VALF : limit;
  }
  if (settings.activation != Activation::Situ)
    return {};
  MOE_ASSIGN(settings.softLimit,
             readFloat(config, family.experts.softLimit, 0));
  settings.softLimit = settings.softLimit == 0 ? 1 : settings.softLimit;
  MOE_ASSIGN(settings.upSoftLimit,
             readFloat(config, family.experts.upSoftLimit, 0));
  return {};
}

/// A part without names, or one that a layout has no place for, would be left
/// out of the layer.
static Status checkIsDescribed(const Config &config, const Settings &s) {
  const TensorNames &names = s.family->tensors;
  const std::pair<const char *, bool> lacks[] = {
      {"shared", s.sharedWidth > 0 && names.shared.empty()},
      {"to_latent", s.latentWidth > 0 && names.toLatent.empty()},
      {"from_latent", s.latentWidth > 0 && names.fromLatent.empty()},
      {"router_input", s.routerWidth > 0 && names.routerInput.empty()},
      {"hash_table", s.hashTableRows > 0 && names.hashTable.empty()}};
  for (auto [field, isLacking] : lacks)
    if (isLacking)
      return config.fail("the layer needs 'tensors.", field,
                         "', which the description of ", s.modelType, " lacks");
  if (s.numScored > 0 &&
      (s.scoring != Scoring::Sigmoid || !s.normalize || s.floor > 0 ||
       s.hasRouterBias || s.routerWidth > 0 || s.hasDenseBiases ||
       s.family->routing.weighsInput || !names.expertScale.empty() ||
       !names.sharedGate.empty() ||
       std::any_of(names.shared.begin(), names.shared.end(), [](auto &mlp) {
         return mlp.gate == mlp.up || mlp.isTransposed || mlp.isDownTransposed;
       })))
    return config.fail("the description of ", s.modelType,
                       " has 'scores_shared', which needs plain normalised "
                       "sigmoid scores, and plain shared projections");
  bool hasOffset = s.family->experts.upOffset != 0;
  if ((names.experts[0].gate.empty() &&
       (hasOffset || std::isfinite(s.limit))) ||
      (s.sharedWidth > 0 && names.shared[0].gate.empty() &&
       (hasOffset || std::isfinite(s.sharedLimit))))
    return config.fail("the description of ", s.modelType,
                       " has a limit or an 'up_offset', which need a gate");
  return {};
}

static Status readSizes(const Config &config, Settings &settings) {
  const Family &family = *settings.family;
  MOE_ASSIGN(settings.hiddenSize, config.get(family.hiddenSize, 1, kMaxWidth));
  MOE_ASSIGN(int64_t width, config.get(family.expertWidth, 1, kMaxWidth));
  MOE_ASSIGN(settings.numExperts,
             config.get(family.numExperts, 1, kMaxExperts));
  MOE_ASSIGN(settings.firstExpert,
             config.get(family.firstExpert, 0, kMaxExperts));
  settings.expertWidth = width;
  MOE_ASSIGN(int64_t unit, config.get(family.shared.unitWidth, 0, kMaxWidth));
  unit = unit ? unit : width;
  // Each that is scored has ops of its own.
  constexpr int64_t kMostScored = 16;
  const bool areScored = family.shared.areScored;
  MOE_ASSIGN(int64_t numShared,
             config.get(family.shared.count, 0,
                        areScored ? kMostScored : kMaxWidth / unit));
  MOE_ASSIGN(int64_t sharedWidth,
             config.get(family.shared.width, 0, kMaxWidth));
  settings.numScored = areScored ? numShared : 0;
  settings.sharedWidth =
      sharedWidth + (settings.numScored ? 1 : numShared) * unit;
  MOE_ASSIGN(bool averages, lookUp<bool>(config, family.shared.combination,
                                         {{"sum", false}, {"average", true}}));
  settings.averagesShared = averages && settings.sharedWidth > 0;
  MOE_ASSIGN(settings.latentWidth,
             config.get(family.experts.latentWidth, 0, kMaxWidth));
  MOE_ASSIGN(settings.hasLatentNorm, config.get(family.experts.hasLatentNorm));
  settings.hasLatentNorm &=
      settings.latentWidth > 0 && !family.tensors.latentNorm.empty();
  MOE_ASSIGN(settings.hasDenseBiases, config.get(family.shared.hasBiases));
  // A norm that only some layers of the family have needs no epsilon in others.
  if (settings.hasLatentNorm || family.tensors.latentNorm.empty()) {
    MOE_ASSIGN(settings.normEpsilon, readFloat(config, family.normEpsilon, 0));
  }
  return {};
}

static Status readGroups(const Config &config, Settings &settings) {
  const RoutingRules &rules = settings.family->routing;
  MOE_ASSIGN(bool hasGroups,
             lookUp<bool>(config, rules.method,
                          {{"greedy", false}, {"group_limited_greedy", true}}));
  if (!hasGroups)
    return {};
  MOE_ASSIGN(int64_t count, config.get(rules.numGroups));
  if (count == 0 && !config.hasAny(rules.numGroups.names))
    return {};
  std::string countKey = config.quote(rules.numGroups);
  std::string keepKey = config.quote(rules.numKeptGroups);
  if (count < 1 || settings.numExperts % count != 0)
    return config.fail("expected ", countKey, " (", count,
                       ") to be a positive divisor of ",
                       config.quote(settings.family->numExperts), " (",
                       settings.numExperts, ")");
  MOE_ASSIGN(int64_t keep, config.get(rules.numKeptGroups));
  if (keep < 1 || keep > count)
    return config.fail("expected ", keepKey, " (", keep,
                       ") to be between 1 and ", countKey, " (", count, ")");
  // Keeping every group restricts nothing.
  if (keep == count)
    return {};
  int64_t size = settings.numExperts / count;
  if (rules.ranksGroupsByTwo && size < 2)
    return config.fail("expected ", countKey, " (", count,
                       ") to leave two experts in a group, which ranks by its "
                       "best two");
  if (settings.topK > keep * size)
    return config.fail("expected ", config.quote(rules.topK), " (",
                       settings.topK, ") to be at most the ", keep * size,
                       " experts that ", keepKey, " (", keep, ") keeps");
  settings.groups = Groups{count, keep};
  return {};
}

static Status readRouter(const Config &config, Settings &settings) {
  const RoutingRules &rules = settings.family->routing;
  const TensorNames &names = settings.family->tensors;
  MOE_ASSIGN(
      settings.numIdentities,
      config.get(rules.numIdentities, 0, kMaxExperts - settings.numExperts));
  // Those that skip would count as identities, so a layer has only one kind.
  MOE_ASSIGN(settings.numSkips,
             config.get(rules.numSkips, 0,
                        settings.numIdentities
                            ? 0
                            : kMaxExperts - settings.numExperts));
  MOE_ASSIGN(settings.routerWidth, config.get(rules.mlpWidth, 0, kMaxWidth));
  settings.takesState = settings.routerWidth > 0 &&
                        !names.routerStateScale.empty() &&
                        settings.layer != settings.moeLayers.front();
  MOE_ASSIGN(settings.hasCorrection, config.get(rules.hasCorrection));
  settings.hasCorrection &=
      !names.correction.empty() && settings.hashTableRows == 0;
  MOE_ASSIGN(settings.hasRouterBias, config.get(rules.hasBias));
  settings.hasRouterBias &= !names.routerBias.empty();
  return {};
}

static Status readRouting(const Config &config, Settings &settings) {
  const RoutingRules &rules = settings.family->routing;
  MOE_ASSIGN(settings.topK, config.get(rules.topK));
  if (settings.topK < 1 || settings.topK > settings.getNumChoices())
    return config.fail("expected ", config.quote(rules.topK), " (",
                       settings.topK, ") to be between 1 and ",
                       config.quote(settings.family->numExperts), " (",
                       settings.numExperts, ")");
  MOE_ASSIGN(settings.normalize, config.get(rules.normalize));
  Spellings<Scoring> scorings = listScorings();
  // Phi's rule is no function that a configuration could name.
  if (!rules.scoring.names.empty())
    scorings.pop_back();
  MOE_ASSIGN(settings.scoring, lookUp(config, rules.scoring, scorings));
  MOE_ASSIGN(double order, config.get(rules.normOrder));
  if (order != 0 && order != 1)
    return config.fail("unsupported ", config.quote(rules.normOrder), " ",
                       order, "; expected 1 or null");
  settings.normalize =
      (settings.normalize && order == 1) ||
      (rules.normalizesSoftmax && settings.scoring == Scoring::Softmax);
  MOE_ASSIGN(settings.scale, readFloat(config, rules.scale,
                                       std::numeric_limits<float>::lowest()));
  MOE_ASSIGN(settings.floor, readFloat(config, rules.floor, 0));
  MOE_ASSIGN(settings.jitter, readFloat(config, rules.jitter, 0));
  return readGroups(config, settings);
}

Result<Settings> model::readSettings(const Config &given,
                                     std::optional<int64_t> layer) {
  Config config = given;
  Settings settings;
  MOE_TRY(findFamily(config, settings));
  const Family &family = *settings.family;
  MOE_ASSIGN(bool isHashed, chooseLayer(config, settings, layer));
  // An MTP layer has the settings of the last layer with experts.
  config.layer = std::min(settings.layer, settings.moeLayers.back());
  for (const Pin &pin : family.pins)
    MOE_TRY(config.check(pin));
  if (isHashed) {
    MOE_ASSIGN(settings.hashTableRows,
               config.get(family.vocabulary, 1, kMaxWidth));
  }
  MOE_TRY(readSizes(config, settings));
  MOE_ASSIGN(settings.activation,
             lookUp(config, family.experts.activation, listActivations()));
  MOE_TRY(readLimits(config, settings));
  MOE_TRY(readRouter(config, settings));
  MOE_TRY(readRouting(config, settings));
  MOE_TRY(checkIsDescribed(config, settings));
  MOE_ASSIGN(settings.dtype, readDType(config));
  return settings;
}
