//===- Settings.cpp - Reading and checking a configuration ----------------===//

#include "Layer.h"

#include "llvm/ADT/StringExtras.h"

#include <cmath>
#include <limits>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;
using moert::Result;
using moert::Status;

static constexpr int64_t kMaxLayers = 1 << 16;

/// Finds the entry of `table` whose `name` is the value of `key`.
template <typename Entry, typename Name>
static Result<const Entry *> lookUp(const Config &config,
                                    const Key<std::string> &key,
                                    ArrayRef<Entry> table, Name Entry::*name) {
  MOE_ASSIGN(std::string value, config.get(key));
  SmallVector<StringRef> known;
  for (const Entry &entry : table) {
    if (entry.*name == value)
      return &entry;
    known.push_back(entry.*name);
  }
  return config.fail("unsupported ", config.quote(key), " \"", value,
                     "\"; expected one of ", llvm::join(known, ", "));
}

static Status refuseUnsupported(const Config &config, const Family &family) {
  if (config.has("quantization_config"))
    return config.fail("'quantization_config' is set, but quantised weights "
                       "are not supported; use a bf16, f16 or f32 model");
  for (const Key<std::string> &key : family.pinned) {
    MOE_ASSIGN(std::string value, config.get(key));
    if (value != *key.fallback)
      return config.fail("unsupported ", config.quote(key), " \"", value,
                         "\"; ", family.modelType, " needs \"", *key.fallback,
                         "\"");
  }
  return {};
}

static Result<std::optional<DType>> readDType(const Config &config) {
  struct Spelling {
    StringRef name;
    std::optional<DType> type;
  };
  // Activations are never wider than f32.
  static constexpr Spelling kSpellings[] = {{"auto", std::nullopt},
                                            {"bfloat16", DType::BF16},
                                            {"float16", DType::F16},
                                            {"float32", DType::F32},
                                            {"float64", DType::F32}};
  // These are not aliases: the newer key overrides the older.
  Key<std::string> key{
      {config.has("dtype") ? "dtype" : "torch_dtype"}, "auto", "auto"};
  MOE_ASSIGN(const Spelling *spelling,
             lookUp(config, key, ArrayRef(kSpellings), &Spelling::name));
  return spelling->type;
}

/// Writes increasing numbers with their runs shortened: `1, 3-60`.
static std::string formatRuns(ArrayRef<int64_t> numbers) {
  constexpr size_t kMaxRuns = 12;
  SmallVector<std::string> runs;
  while (!numbers.empty() && runs.size() < kMaxRuns) {
    size_t length = 1;
    while (length < numbers.size() &&
           numbers[length] == numbers[length - 1] + 1)
      ++length;
    runs.push_back(std::to_string(numbers.front()));
    if (length > 1)
      runs.back() += "-" + std::to_string(numbers[length - 1]);
    numbers = numbers.drop_front(length);
  }
  return llvm::join(runs, ", ") + (numbers.empty() ? "" : ", ...");
}

static Result<IntegerList> listMoeLayers(const Config &config,
                                         const LayerRules &rules,
                                         int64_t numLayers) {
  MOE_ASSIGN(int64_t first, config.get(rules.first, 0, kMaxLayers));
  MOE_ASSIGN(int64_t step, config.get(rules.step, 1, kMaxLayers));
  MOE_ASSIGN(IntegerList dense, config.get(rules.dense));
  llvm::sort(dense);
  IntegerList layers;
  for (int64_t layer = first; layer < numLayers; ++layer)
    if ((layer + rules.stepOffset) % step == 0 &&
        !llvm::binary_search(dense, layer))
      layers.push_back(layer);
  return layers;
}

static Result<int64_t> chooseLayer(const Config &config, const Family &family,
                                   std::optional<int64_t> layer) {
  MOE_ASSIGN(int64_t numLayers, config.get(family.numLayers, 1, kMaxLayers));
  if (layer && (*layer < 0 || *layer >= numLayers))
    return config.fail(
        "layer ", *layer, " is out of range: ", config.quote(family.numLayers),
        " is ", numLayers, ", so the last layer is ", numLayers - 1);
  MOE_ASSIGN(IntegerList layers,
             listMoeLayers(config, family.layers, numLayers));
  if (layers.empty())
    return config.fail("the model has no MoE layer: all ", numLayers,
                       " layers are dense");
  if (layer && !llvm::is_contained(layers, *layer))
    return config.fail("layer ", *layer, " is dense; the MoE layers are ",
                       formatRuns(layers));
  return layer.value_or(layers.front());
}

static Status readSizes(const Config &config, Settings &settings) {
  const Family &family = *settings.family;
  MOE_ASSIGN(settings.hiddenSize, config.get(family.hiddenSize, 1, kMaxWidth));
  MOE_ASSIGN(int64_t width, config.get(family.expertWidth, 1, kMaxWidth));
  MOE_ASSIGN(settings.numExperts,
             config.get(family.numExperts, 1, kMaxExperts));
  MOE_ASSIGN(int64_t numShared,
             config.get(family.numSharedExperts, 0, kMaxWidth / width));
  settings.expertWidth = width;
  settings.sharedWidth = numShared * width;
  return {};
}

static Status readGroups(const Config &config, Settings &settings) {
  const RoutingRules &rules = settings.family->routing;
  MOE_ASSIGN(int64_t count, config.get(rules.numGroups));
  if (count == 0 && llvm::none_of(rules.numGroups.names,
                                  [&](auto &name) { return config.has(name); }))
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
  if (rules.groupScore == GroupScore::Top2Sum && size < 2)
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

static Status readRouting(const Config &config, Settings &settings) {
  const RoutingRules &rules = settings.family->routing;
  MOE_ASSIGN(settings.topK, config.get(rules.topK));
  if (settings.topK < 1 || settings.topK > settings.numExperts)
    return config.fail("expected ", config.quote(rules.topK), " (",
                       settings.topK, ") to be between 1 and ",
                       config.quote(settings.family->numExperts), " (",
                       settings.numExperts, ")");
  MOE_ASSIGN(settings.normalize, config.get(rules.normalize));
  MOE_ASSIGN(double scale, config.get(rules.scale));
  if (!(std::abs(scale) <= std::numeric_limits<float>::max()))
    return config.fail("expected ", config.quote(rules.scale),
                       " to be finite in f32, found ", scale);
  settings.scale = static_cast<float>(scale);
  return readGroups(config, settings);
}

Result<Settings> importer::readSettings(const Config &config,
                                        std::optional<int64_t> layer) {
  Settings settings;
  MOE_ASSIGN(settings.family, lookUp(config, {{"model_type"}}, getFamilies(),
                                     &Family::modelType));
  const Family &family = *settings.family;
  MOE_TRY(refuseUnsupported(config, family));
  MOE_ASSIGN(settings.layer, chooseLayer(config, family, layer));
  MOE_TRY(readSizes(config, settings));
  MOE_TRY(readRouting(config, settings));
  MOE_ASSIGN(settings.activation, lookUp(config, family.activation,
                                         getActivations(), &Activation::name));
  MOE_ASSIGN(settings.dtype, readDType(config));
  return settings;
}
