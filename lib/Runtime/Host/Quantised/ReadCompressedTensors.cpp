//===- ReadCompressedTensors.cpp - Its configuration ----------------------===//

#include "Readers.h"

using namespace moert;
using namespace moert::quantised;
using Json = nlohmann::json;

/// Nothing for FP4, which no tensor cores of ours take: such activations keep
/// their 16 bits.
static Result<std::optional<Inputs>> readInputs(const Section &inputs) {
  if (inputs.values.is_null() ||
      (inputs.get("num_bits") == 4 && inputs.get("type") == "float"))
    return std::nullopt;
  MOE_TRY(inputs.choose("num_bits", {8}));
  MOE_TRY(inputs.choose("symmetric", {true}));
  MOE_TRY(inputs.choose("scale_dtype", {"torch.float32", "torch.bfloat16",
                                        "torch.float16", "torch.uint8"}));
  MOE_ASSIGN(bool isFloat, inputs.choose("type", {"int", "float"}));
  MOE_ASSIGN(bool isDynamic, inputs.choose("dynamic", {false, true}));
  Inputs result{isFloat ? Codec::E4M3 : Codec::Int8};
  if (inputs.get("scale_dtype") == "torch.uint8") {
    MOE_TRY(inputs.choose("dynamic", {true}, /*isRequired=*/true));
    result.scale = ScaleRule::PowerOfTwo;
  }
  // A size implies the strategy.
  bool hasGroups =
      inputs.get("strategy") == "group" || inputs.get("group_size", -1) != -1;
  if (!isDynamic) {
    MOE_TRY(inputs.choose("strategy", {"tensor"}));
    if (hasGroups)
      return inputs.refuse("group_size", "none for static scales");
    result.scale = ScaleRule::Static;
    return result;
  }
  // A scale for the whole tensor would tie a token's result to its batch.
  MOE_TRY(inputs.choose("strategy", {"token", "tensor", "group"}));
  if (!hasGroups)
    return result;
  MOE_ASSIGN(result.group, readGroupSize(inputs));
  if (findInputGroup(result.group) != result.group)
    return inputs.refuse("group_size", "a multiple of 32 up to 1024");
  return result;
}

static Status readBlocks(const Section &weights, Scheme &scheme) {
  MOE_TRY(weights.choose("strategy", {"tensor", "channel", "group", "block"},
                         /*isRequired=*/true));
  Json strategy = weights.get("strategy");
  if (strategy == "tensor")
    scheme.blockRows = Scheme::kWhole;
  if (strategy == "block")
    MOE_TRY(readBlock(weights, "block_structure", scheme));
  if (strategy == "group") {
    MOE_ASSIGN(scheme.blockDepth, readGroupSize(weights));
  }
  return {};
}

/// Of a format that fixes its groups and the type of their scales.
static Result<Scheme> checkFixed(const Section &weights, const Scheme &scheme) {
  const bool isNv = scheme.scales == ScaleType::E4M3;
  MOE_TRY(weights.choose("type", {"float"}));
  MOE_TRY(weights.choose("num_bits", {scheme.bits}));
  MOE_TRY(weights.choose("strategy", {isNv ? "tensor_group" : "group"}));
  MOE_TRY(weights.choose("group_size", {scheme.blockDepth}));
  return scheme;
}

static Result<Scheme> readValues(const Section &weights, const Json &format) {
  if (format == "nvfp4-pack-quantized")
    return checkFixed(weights, Scheme::nv(Method::PackedNvfp4));
  if (format == "mxfp4-pack-quantized")
    return checkFixed(weights, Scheme::mx(Method::PackedMxfp4));
  if (format == "mxfp8-quantized" ||
      (format != "pack-quantized" && weights.get("type") == "float" &&
       weights.get("scale_dtype") == "torch.uint8"))
    return checkFixed(weights, getMxfp8());
  const bool isFloat =
      format == "float-quantized" ||
      (format == "naive-quantized" && weights.get("type") == "float");
  MOE_TRY(weights.choose("type", {isFloat ? "float" : "int"}));
  Scheme scheme{isFloat ? Method::Fp8 : Method::Int8};
  // They have the model's type.
  scheme.scales.reset();
  // Narrower integers that are not packed take a byte each.
  std::vector<Json> widths{8, 7, 6, 5, 4, 3, 2};
  if (format == "pack-quantized") {
    scheme.method = Method::PackedInt;
    widths = {4, 8};
  }
  widths.resize(isFloat ? 1 : widths.size());
  MOE_ASSIGN(size_t width, weights.choose("num_bits", widths));
  scheme.bits = widths[width];
  MOE_TRY(readBlocks(weights, scheme));
  return scheme;
}

static Result<Scheme> readGroup(const Section &group, const Section &section) {
  std::vector<Json> formats{"float-quantized",      "int-quantized",
                            "pack-quantized",       "naive-quantized",
                            "nvfp4-pack-quantized", "mxfp4-pack-quantized",
                            "mxfp8-quantized"};
  const Section &level =
      group.has("format") || section.get("format") == "mixed-precision"
          ? group
          : section;
  MOE_TRY(level.choose("format", formats, /*isRequired=*/true));
  MOE_TRY(group.forbid({"output_activations"}));
  const Section weights = group.enter("weights");
  MOE_ASSIGN(Scheme scheme, readValues(weights, level.get("format")));
  MOE_ASSIGN(scheme.inputs, readInputs(group.enter("input_activations")));
  MOE_TRY(weights.choose("dynamic", {false}));
  MOE_ASSIGN(bool hasZeroPoints, weights.choose("symmetric", {true, false}));
  if (hasZeroPoints && scheme.method != Method::PackedInt)
    return weights.refuse("symmetric", "true, except for packed integers");
  if (hasZeroPoints && scheme.bits == 8 && scheme.inputs)
    return weights.refuse("symmetric",
                          "true for 8 bits with quantised activations");
  scheme.zeroPoints = hasZeroPoints ? ZeroPoints::Stored : ZeroPoints::None;
  // The first three mean the plain order of groups, and the others are one.
  MOE_ASSIGN(size_t order,
             weights.choose("actorder", {false, "weight", "static", "group",
                                         "dynamic", true}));
  scheme.isReordered = order >= 3;
  return scheme;
}

Result<Rules> quantised::readCompressedTensors(const Section &section) {
  MOE_TRY(section.enter("sparsity_config").choose("format", {"dense"}));
  MOE_TRY(section.forbid({"transform_config", "moe_sparsity_config"}));
  const Section groups = section.enter("config_groups");
  if (!groups.values.is_object() || groups.values.empty())
    return section.refuse("config_groups", "an object");
  Rules rules;
  for (const auto &entry : groups.values.items()) {
    const Section group = groups.enter(entry.key());
    const Result<Scheme> scheme = readGroup(group, section);
    Patterns targets;
    MOE_TRY(readPatterns(group, "targets", targets));
    for (ModulePattern &target : targets.empty() ? getAll() : targets)
      rules.push_back(makeRule({std::move(target)}, scheme));
  }
  // The library takes names, then expressions, then classes, each in order.
  auto getRank = [](const Rule &rule) {
    const ModulePattern &target = rule.targets[0];
    return std::tuple<bool, bool, const std::string &>(
        target.isClass(), target.isRegex(), target.getText());
  };
  std::sort(rules.begin(), rules.end(),
            [&](auto &a, auto &b) { return getRank(a) < getRank(b); });
  for (size_t i = 1; i < rules.size(); ++i)
    rules[i].isTied = getRank(rules[i]) == getRank(rules[i - 1]);
  return addIgnored(section, std::move(rules));
}
