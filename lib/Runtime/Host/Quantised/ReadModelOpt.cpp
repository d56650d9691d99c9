//===- ReadModelOpt.cpp - The configuration of NVIDIA's ModelOpt ----------===//

#include "Readers.h"

using namespace moert;
using namespace moert::quantised;
using Json = nlohmann::json;

static Scheme makeFp8(int64_t blockRows, int64_t blockDepth,
                      std::optional<Inputs> inputs = {}) {
  Scheme scheme{Method::Fp8, 8, blockRows, blockDepth};
  scheme.inputs = inputs;
  return scheme;
}

static Result<Scheme> readScheme(Section section) {
  constexpr int64_t kWhole = Scheme::kWhole;
  constexpr int64_t kBlock = 128;
  const std::pair<const char *, Scheme> algorithms[] = {
      {"NVFP4", Scheme::nv(Method::Nvfp4)},
      {"W4A16_NVFP4", Scheme::nv(Method::Nvfp4)},
      {"W4A8_NVFP4_FP8", Scheme::nv(Method::Nvfp4)},
      {"MXFP4", Scheme::mx(Method::PlainMxfp4)},
      {"W8A16", Scheme{Method::Int8}},
      {"FP8", makeFp8(kWhole, kWhole, {{Codec::E4M3, 0, ScaleRule::Static}})},
      {"W8A16_FP8", makeFp8(kWhole, kWhole)},
      {"FP8_PER_CHANNEL_PER_TOKEN", makeFp8(1, kWhole, {{Codec::E4M3}})},
      {"FP8_PB_WO", makeFp8(kBlock, kBlock)},
      {"FP8_BLOCK_SCALES", makeFp8(kBlock, kBlock, {{Codec::E4M3, kBlock}})},
      {"MXFP8", getMxfp8()}};
  if (section.get("quant_algo") == "fp8_pb_wo")
    section.values["quant_algo"] = "FP8_PB_WO";
  std::vector<Json> names;
  for (const auto &algorithm : algorithms)
    names.emplace_back(algorithm.first);
  MOE_ASSIGN(size_t index,
             section.choose("quant_algo", names, /*isRequired=*/true));
  for (const char *key : {"has_zero_point", "pre_quant_scale"})
    MOE_TRY(section.choose(key, {false}));
  Scheme scheme = algorithms[index].second;
  // It gives weights alone the name of those with activations.
  scheme.mayLackInputs =
      scheme.inputs && scheme.inputs->scale == ScaleRule::Static;
  if (scheme.scales == ScaleType::E8M0)
    MOE_TRY(section.choose("group_size", {scheme.blockDepth}));
  if (scheme.blockDepth == kWhole)
    return scheme;
  MOE_ASSIGN(scheme.blockDepth,
             readGroupSize(section, uint64_t(scheme.blockDepth)));
  if (scheme.blockRows > 1)
    scheme.blockRows = scheme.blockDepth;
  if (scheme.inputs)
    MOE_TRY(section.choose("group_size", {scheme.inputs->group}));
  return scheme;
}

Result<Rules> quantised::readModelOpt(const Section &section) {
  if (section.get("quant_algo") != "MIXED_PRECISION")
    return addIgnored(section, {makeRule(getAll(), readScheme(section))});
  const Section modules = section.enter("quantized_layers");
  if (!modules.values.is_object() || modules.values.empty())
    return section.refuse("quantized_layers", "an object");
  // A module's own entry comes before that of the block which holds it.
  Rules rules;
  for (const auto &entry : modules.values.items())
    rules.push_back(
        makeRule({entry.key()}, readScheme(modules.enter(entry.key()))));
  std::reverse(rules.begin(), rules.end());
  return addIgnored(section, std::move(rules));
}
