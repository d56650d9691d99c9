//===- ReadFp8.cpp - The configurations of fp8 models ---------------------===//

#include "Readers.h"

using namespace moert;
using namespace moert::quantised;
using Json = nlohmann::json;

static Result<Scheme> readScheme(const Section &section) {
  for (const char *key : {"fmt", "format"})
    MOE_TRY(section.choose(key, {"e4m3", "float8_e4m3fn"}));
  MOE_TRY(section.choose("store_dtype", {"fp8"}));
  // GPTQModel writes this, for scales that divide under the same names.
  MOE_TRY(section.forbid({"weight_scale_semantics"}));
  MOE_ASSIGN(bool isStatic,
             section.choose("activation_scheme", {"dynamic", "static"}));
  MOE_ASSIGN(bool isPowerOfTwo,
             section.choose("scale_fmt", {"float", "ue8m0"}));
  MOE_ASSIGN(bool isDequantised, section.choose("dequantize", {false, true}));
  Scheme result{Method::Fp8, 8, Scheme::kWhole};
  Inputs inputs{Codec::E4M3, 0,
                isPowerOfTwo ? ScaleRule::PowerOfTwo : ScaleRule::Peak};
  bool hasBlocks = section.has("weight_block_size");
  if (hasBlocks) {
    MOE_TRY(section.choose("weight_per_tensor", {false}));
    MOE_TRY(readBlock(section, "weight_block_size", result));
    inputs.group = findInputGroup(result.blockDepth);
  }
  if (isStatic)
    inputs = {Codec::E4M3, 0, ScaleRule::Static};
  if (!isDequantised && (isStatic || !hasBlocks || inputs.group > 0))
    result.inputs = inputs;
  return result;
}

static Rule makeRoutedRule(Patterns targets, const Scheme &scheme) {
  return {std::move(targets), scheme, std::nullopt, /*isOnlyForRouted=*/true};
}

Result<Rules> quantised::readFp8(const Section &section, const Section &model) {
  MOE_ASSIGN(Scheme scheme, readScheme(section));
  const Section &level = section.has("expert_dtype") ? section : model;
  MOE_ASSIGN(bool hasFp4, level.choose("expert_dtype", {"fp8", "fp4"}));
  // DeepSeek V4's FP4 experts show in the tensors even if no key names them.
  Scheme fp4 = Scheme::mx(Method::Fp4);
  fp4.inputs = scheme.inputs;
  Rules rules{{getAll(), scheme}};
  rules.insert(hasFp4 ? rules.begin() : rules.end(),
               makeRoutedRule(hasFp4 ? getAll() : Patterns(), fp4));
  if (!section.has("moe_quant_algo")) {
    MOE_TRY(section.choose("quant_algo", {"FP8"}));
    return addIgnored(section, std::move(rules));
  }

  // ModelOpt has converted the routed experts. What it left out is as it was.
  MOE_TRY(section.choose("moe_quant_algo", {"NVFP4"}));
  MOE_TRY(section.choose("quant_algo", {"MIXED_PRECISION", "NVFP4"}));
  MOE_TRY(section.choose("group_size", {16}));
  Rule converted = makeRoutedRule({}, Scheme::nv(Method::Nvfp4));
  const Json listed = section.get("quantized_layers", {{"Linear", {}}});
  for (const auto &entry : listed.items())
    converted.targets.emplace_back(entry.key());
  MOE_ASSIGN(converted.exceptions, readIgnored(section));
  rules.insert(rules.begin(), std::move(converted));
  return rules;
}

Result<Rules> quantised::readMxfp8(const Section &section) {
  MOE_TRY(section.choose("activation_scheme", {"dynamic"}));
  MOE_TRY(section.choose("weight_block_size", {Json::array({1, 32})}));
  MOE_TRY(section.choose("scale_fmt", {"ue8m0"}));
  Section completed = section;
  completed.values["weight_block_size"] = {1U, 32U};
  MOE_ASSIGN(Scheme stated, readScheme(completed));
  Scheme scheme = getMxfp8();
  if (!stated.inputs)
    scheme.inputs.reset();
  return addIgnored(section, {{getAll(), scheme}});
}

/// The routed experts' tokens get dynamic scales, which are never coarser than
/// the static ones that such a checkpoint may have.
Result<Rules> quantised::readW4aFp8(const Section &section) {
  constexpr uint64_t kUsualSize = 128;
  Section completed = section;
  completed.values["weight_block_size"] =
      section.get("weight_block_size", {kUsualSize, kUsualSize});
  MOE_ASSIGN(Scheme dense, readScheme(completed));
  Scheme routed{Method::Int4, 4};
  MOE_ASSIGN(routed.blockDepth, readGroupSize(section, kUsualSize));
  if (dense.inputs)
    routed.inputs = Inputs{Codec::E4M3};
  return addIgnored(section,
                    {makeRoutedRule(getAll(), routed), {getAll(), dense}});
}
