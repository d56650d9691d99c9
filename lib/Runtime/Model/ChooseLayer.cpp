//===- ChooseLayer.cpp - Which layers have experts ------------------------===//

#include "MoeRuntime/Json.h"
#include "Settings.h"

using namespace moert;
using namespace moert::model;

static constexpr int64_t kMaxLayers = 1 << 16;

/// Writes increasing numbers with their runs shortened: `1, 3-60`.
static std::string formatRuns(const IntegerList &numbers) {
  constexpr size_t kMaxRuns = 12;
  Names runs;
  size_t first = 0;
  while (first < numbers.size() && runs.size() < kMaxRuns) {
    size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1)
      ++last;
    runs.push_back(std::to_string(numbers[first]));
    if (last > first)
      runs.back() += "-" + std::to_string(numbers[last]);
    first = last + 1;
  }
  return join(runs) + (first == numbers.size() ? "" : ", ...");
}

static Result<IntegerList>
listByRules(const Config &config, const LayerRules &rules, int64_t numLayers) {
  MOE_ASSIGN(bool isEnabled, config.get(rules.enabled));
  MOE_ASSIGN(int64_t first, config.get(rules.first, 0, kMaxLayers));
  MOE_ASSIGN(int64_t last, config.get(rules.last, -1, kMaxLayers));
  MOE_ASSIGN(int64_t step, config.get(rules.step, 1, kMaxLayers));
  MOE_ASSIGN(int64_t remainder, config.get(rules.remainder, 0, step - 1));
  MOE_ASSIGN(IntegerList dense, config.get(rules.dense));
  std::sort(dense.begin(), dense.end());
  IntegerList layers;
  for (int64_t layer = first; isEnabled && layer < numLayers; ++layer)
    if ((layer + rules.stepOffset) % step == remainder &&
        (last < 0 || layer <= last) &&
        !std::binary_search(dense.begin(), dense.end(), layer))
      layers.push_back(layer);
  return layers;
}

/// Step writes them in a string, with commas between them.
static Result<IntegerList> readListed(const Config &config,
                                      const std::string &name) {
  if (auto text = config.get(Key<std::string>{{name}}); text.ok())
    if (auto list = parseJson("[" + *text + "]", name);
        list.ok() && !findMismatch<IntegerList>(*list))
      return list->get<IntegerList>();
  return config.get(Key<IntegerList>{{name}});
}

static Result<IntegerList> listMoeLayers(const Config &config,
                                         const LayerRules &rules,
                                         const StringList &kinds,
                                         int64_t numLayers) {
  auto select = [&](auto hasExperts) {
    IntegerList layers;
    for (int64_t layer = 0; layer < numLayers; ++layer)
      if (hasExperts(layer))
        layers.push_back(layer);
    return layers;
  };
  if (!kinds.empty())
    return select(
        [&](int64_t layer) { return contains(rules.moeKinds, kinds[layer]); });
  if (!rules.listed.empty() && config.has(rules.listed)) {
    MOE_ASSIGN(IntegerList listed, readListed(config, rules.listed));
    std::sort(listed.begin(), listed.end());
    return select([&](int64_t layer) {
      return std::binary_search(listed.begin(), listed.end(), layer);
    });
  }
  MOE_ASSIGN(IntegerList flags, config.get(rules.flags));
  if (flags.empty())
    return listByRules(config, rules, numLayers);
  if (static_cast<int64_t>(flags.size()) < numLayers)
    return config.fail("expected ", config.quote(rules.flags),
                       " to have an entry for each layer, found ",
                       flags.size());
  return select([&](int64_t layer) { return flags[layer] != 0; });
}

static Result<IntegerList> listMtpLayers(const Config &config,
                                         const LayerRules &rules,
                                         int64_t numLayers) {
  constexpr int64_t kMaxModules = 64;
  MOE_ASSIGN(int64_t count, config.get(rules.numMtpLayers, 0, kMaxModules));
  StringList kinds{""};
  if (config.hasAny(rules.mtpKinds)) {
    auto name = std::find_if(rules.mtpKinds.begin(), rules.mtpKinds.end(),
                             [&](auto &each) { return config.has(each); });
    MOE_ASSIGN(kinds, config.get(Key<StringList>{{*name}}));
  }
  IntegerList layers;
  for (int64_t layer = numLayers; count-- > 0;)
    for (const std::string &kind : kinds)
      if (++layer; kind.empty() || contains(rules.moeKinds, kind))
        layers.push_back(layer - 1);
  return layers;
}

Result<bool> model::chooseLayer(const Config &config, Settings &settings,
                                std::optional<int64_t> layer) {
  const Family &family = *settings.family;
  const LayerRules &rules = family.layers;
  // A family without a usual number of layers has as many as kinds.
  const bool countsKinds = !family.numLayers.fallback && !rules.kinds.empty();
  StringList kinds;
  auto kindsKey =
      std::find_if(rules.kinds.begin(), rules.kinds.end(),
                   [&](const std::string &name) { return config.has(name); });
  if (kindsKey != rules.kinds.end()) {
    MOE_ASSIGN(kinds, config.get(Key<StringList>{{*kindsKey}}));
  } else if (countsKinds) {
    return config.fail("the key '", rules.kinds.back(), "' is missing");
  }
  auto numLayers = static_cast<int64_t>(kinds.size());
  if (!countsKinds) {
    MOE_ASSIGN(numLayers, config.get(family.numLayers, 1, kMaxLayers));
  }
  if (kindsKey != rules.kinds.end() &&
      static_cast<int64_t>(kinds.size()) < std::max<int64_t>(numLayers, 1))
    return config.fail("expected '", *kindsKey,
                       "' to have an entry for each layer, found ",
                       kinds.size());
  // A fault in these keys matters only to such a layer.
  Result<IntegerList> mtp = listMtpLayers(config, rules, numLayers);
  if (layer && *layer >= numLayers)
    MOE_TRY(mtp);
  settings.mtpLayers = mtp.ok() ? *mtp : IntegerList();
  const bool isMtp = layer && contains(settings.mtpLayers, *layer);
  if (layer && (*layer < 0 || *layer >= numLayers) && !isMtp)
    return config.fail(
        "layer ", *layer, " is out of range: ", config.quote(family.numLayers),
        " is ", numLayers, ", so the last layer is ", numLayers - 1,
        settings.mtpLayers.empty()
            ? ""
            : ", and the MTP layers with experts are " + formatRuns(*mtp));
  MOE_ASSIGN(IntegerList layers,
             listMoeLayers(config, rules, kinds, numLayers));
  if (layers.empty())
    return config.fail("the model has no MoE layer: all ", numLayers,
                       " layers are dense");
  if (layer && !contains(layers, *layer) && !isMtp)
    return config.fail("layer ", *layer, " is dense; the MoE layers are ",
                       formatRuns(layers));
  settings.layer = layer.value_or(layers.front());
  settings.numLayers = numLayers;
  settings.moeLayers = std::move(layers);
  if (isMtp)
    return false;
  if (!kinds.empty())
    return !rules.hashKind.empty() && kinds[settings.layer] == rules.hashKind;
  MOE_ASSIGN(int64_t numHashLayers,
             config.get(rules.numHashLayers, 0, kMaxLayers));
  return settings.layer < numHashLayers;
}
