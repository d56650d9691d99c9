//===- Quantisation.cpp - Reading quantization_config ---------------------===//

#include "MoeRuntime/Quantisation.h"

#include "Section.h"

#include <filesystem>

using namespace moert;
using quantised::Section;
using Json = nlohmann::json;
using Method = Quantisation::Method;
using Names = Quantisation::Names;
using ZeroPoints = Quantisation::ZeroPoints;
using Inputs = WeightFormat::Inputs;

/// The groups of activations that kernels take are multiples of the first, up
/// to the second.
static constexpr int64_t kInputGroupStep = 32;
static constexpr int64_t kLargestInputGroup = 1024;

static bool isSize(const Json &value) {
  return value.is_number_unsigned() && value >= 1 && value <= INT32_MAX;
}

static Result<int64_t> readGroupSize(const Section &section,
                                     const Json &fallback = {}) {
  Json size = section.get("group_size", fallback);
  if (size == -1)
    return Quantisation::kWhole;
  if (!isSize(size))
    return section.refuse("group_size", "a positive integer or -1");
  return size.get<int64_t>();
}

static Status readBlock(const Section &section, const char *key,
                        Quantisation &into) {
  Json block = section.get(key);
  if (!block.is_array() || block.size() != 2 || !isSize(block[0]) ||
      !isSize(block[1]))
    return section.refuse(key, "two positive integers");
  into.blockRows = block[0];
  into.blockDepth = block[1];
  return {};
}

/// Appends a list of modules' names, or of lists of them.
static Status readNames(const Section &section, const char *key, Names &into) {
  for (const Json &entry : section.get(key)) {
    // A string is a range of itself.
    for (const Json &name : entry) {
      if (!name.is_string())
        return section.refuse(key, "a list of names");
      into.push_back(name);
    }
  }
  return {};
}

//===----------------------------------------------------------------------===//
// fp8
//===----------------------------------------------------------------------===//

/// The coarsest group that kernels take and that spans no two blocks; 0 if
/// there is none.
static int64_t findInputGroup(int64_t blockDepth) {
  int64_t group = kLargestInputGroup;
  while (group > 0 && blockDepth % group != 0)
    group -= kInputGroupStep;
  return group;
}

static Result<Quantisation> readFp8(const Section &section) {
  for (const char *key : {"fmt", "format"})
    MOE_TRY(section.choose(key, {"e4m3", "float8_e4m3fn"}));
  MOE_TRY(section.choose("store_dtype", {"fp8"}));
  MOE_TRY(section.choose("quant_algo", {"FP8"}));
  // GPTQModel writes the second, for scales that divide under the same names.
  MOE_TRY(section.forbid({"moe_quant_algo", "weight_scale_semantics"}));
  MOE_ASSIGN(bool isStatic,
             section.choose("activation_scheme", {"dynamic", "static"}));
  MOE_ASSIGN(bool isPowerOfTwo,
             section.choose("scale_fmt", {"float", "ue8m0"}));
  MOE_ASSIGN(bool isDequantised, section.choose("dequantize", {false, true}));
  Quantisation result{Method::Fp8, Quantisation::kWhole};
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

//===----------------------------------------------------------------------===//
// compressed-tensors
//===----------------------------------------------------------------------===//

static Result<Inputs> readInputs(const Section &inputs) {
  MOE_TRY(inputs.choose("num_bits", {8}));
  MOE_TRY(inputs.choose("symmetric", {true}));
  MOE_TRY(inputs.choose("scale_dtype",
                        {"torch.float32", "torch.bfloat16", "torch.float16"}));
  MOE_ASSIGN(bool isFloat, inputs.choose("type", {"int", "float"}));
  MOE_ASSIGN(bool isDynamic, inputs.choose("dynamic", {false, true}));
  Inputs result{isFloat ? Codec::E4M3 : Codec::Int8};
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

static Result<Quantisation> readWeights(const Section &weights, Method method) {
  Quantisation result{method};
  MOE_TRY(weights.choose("type", {method == Method::Fp8 ? "float" : "int"}));
  // Narrower integers that are not packed take a byte each.
  MOE_TRY(method == Method::Int8
              ? weights.choose("num_bits", {8, 7, 6, 5, 4, 3, 2})
              : weights.choose("num_bits", {method == Method::Fp8 ? 8 : 4}));
  MOE_TRY(weights.choose("dynamic", {false}));
  MOE_ASSIGN(bool hasZeroPoints, weights.choose("symmetric", {true, false}));
  if (hasZeroPoints && method != Method::PackedInt4)
    return weights.refuse("symmetric", "true, except for packed weights");
  result.zeroPoints = hasZeroPoints ? ZeroPoints::Stored : ZeroPoints::None;
  MOE_TRY(weights.choose("strategy", {"tensor", "channel", "group", "block"},
                         /*isRequired=*/true));
  Json strategy = weights.get("strategy");
  if (strategy == "tensor")
    result.blockRows = Quantisation::kWhole;
  if (strategy == "block")
    MOE_TRY(readBlock(weights, "block_structure", result));
  if (strategy == "group") {
    MOE_ASSIGN(result.blockDepth, readGroupSize(weights));
  }
  // The first three mean the plain order of groups, and the others are one.
  MOE_ASSIGN(size_t order,
             weights.choose("actorder", {false, "weight", "static", "group",
                                         "dynamic", true}));
  result.isReordered = order >= 3;
  return result;
}

static Result<Quantisation> readGroup(const Section &group, Method method) {
  MOE_TRY(group.forbid({"output_activations"}));
  MOE_ASSIGN(Quantisation result, readWeights(group.enter("weights"), method));
  if (group.has("input_activations")) {
    MOE_ASSIGN(result.inputs, readInputs(group.enter("input_activations")));
  }
  return result;
}

static auto getWeightFields(const Quantisation &group) {
  return std::tie(group.blockRows, group.blockDepth, group.zeroPoints,
                  group.isReordered);
}

static Result<Quantisation> readCompressedTensors(const Section &section) {
  constexpr Method kMethods[] = {Method::Fp8, Method::Int8, Method::PackedInt4};
  MOE_ASSIGN(size_t format, section.choose("format",
                                           {"float-quantized", "int-quantized",
                                            "pack-quantized"},
                                           /*isRequired=*/true));
  MOE_TRY(section.enter("sparsity_config").choose("format", {"dense"}));
  MOE_TRY(section.forbid({"transform_config", "moe_sparsity_config"}));
  Section groups = section.enter("config_groups");
  if (!groups.values.is_object() || groups.values.empty())
    return section.refuse("config_groups", "an object");
  const std::string first = groups.values.begin().key();
  MOE_ASSIGN(Quantisation result,
             readGroup(groups.enter(first), kMethods[format]));
  for (const auto &entry : groups.values.items()) {
    Section group = groups.enter(entry.key());
    MOE_TRY(group.choose("format", {section.get("format")}));
    MOE_ASSIGN(Quantisation own, readGroup(group, kMethods[format]));
    if (getWeightFields(own) != getWeightFields(result))
      return group.refuse("weights", "the scheme of " + first);
    if (!(own.inputs == result.inputs))
      return group.refuse("input_activations", "the scheme of " + first);
    MOE_TRY(readNames(group, "targets", result.targets));
  }
  return result;
}

//===----------------------------------------------------------------------===//
// GPTQ, AWQ and MXFP4
//===----------------------------------------------------------------------===//

static Result<Quantisation> readGroupedInt4(const Section &section,
                                            Method method) {
  constexpr uint64_t kUsualGroupSize = 128;
  Quantisation result{method};
  result.zeroPoints = ZeroPoints::Stored;
  for (const char *key : {"bits", "w_bit"})
    MOE_TRY(section.choose(key, {4}));
  // Each adds a step to the GEMM.
  MOE_TRY(section.forbid({"adapter", "rotation"}));
  MOE_ASSIGN(
      result.blockDepth,
      readGroupSize(section, section.get("q_group_size", kUsualGroupSize)));

  // GPTQModel's rules for single modules: a sign, and a regular expression.
  const Json rules = section.get("dynamic", Json::object());
  if (!rules.is_object())
    return section.refuse("dynamic", "an object");
  for (const auto &[rule, changes] : rules.items()) {
    bool excludes = rule.rfind("-:", 0) == 0;
    bool hasSign = excludes || rule.rfind("+:", 0) == 0;
    std::string pattern = "re:" + rule.substr(hasSign ? 2 : 0);
    auto differs = [&, own = Section{"", "", changes}](const char *key) {
      return own.has(key) && own.get(key) != section.get(key);
    };
    if (excludes)
      result.ignored.push_back(pattern);
    else if (differs("bits") || differs("group_size") || differs("sym") ||
             differs("desc_act"))
      result.overridden.push_back(pattern);
  }
  return result;
}

/// Whether the zero points have the form of version 1. Newer writers use the
/// second key, or both.
static Result<bool> isGptqV1(const Section &section) {
  const char *key =
      section.has("checkpoint_format") ? "checkpoint_format" : "format";
  MOE_ASSIGN(size_t format, section.choose(key, {"gptq", "gptq_v2"}));
  MOE_TRY(section.choose("format", {section.get(key)}));
  return format == 0;
}

static Result<Quantisation> readGptq(const Section &section) {
  MOE_ASSIGN(Quantisation result, readGroupedInt4(section, Method::Gptq));
  MOE_TRY(section.choose("is_marlin_format", {false}));
  MOE_ASSIGN(bool isV1, isGptqV1(section));
  MOE_ASSIGN(bool isSymmetric, section.choose("sym", {false, true}));
  MOE_ASSIGN(bool isSorted, section.choose("desc_act", {false, true}));
  MOE_ASSIGN(bool keepsGroups, section.choose("static_groups", {false, true}));
  result.isReordered = isSorted && !keepsGroups;
  for (const Json &changes : section.get("dynamic"))
    isSymmetric &= Section{"", "", changes}.get("sym", true) == true;
  if (isSymmetric)
    result.zeroPoints = ZeroPoints::None;
  else if (isV1)
    result.zeroPoints = ZeroPoints::StoredLessOne;
  MOE_TRY(readNames(section, "modules_in_block_to_quantize", result.targets));
  return result;
}

static Result<Quantisation> readAwq(const Section &section) {
  for (const char *key : {"version", "format", "checkpoint_format"})
    MOE_TRY(section.choose(key, {"gemm", "GEMM"}));
  MOE_TRY(section.choose("zero_point", {true}));
  return readGroupedInt4(section, Method::Awq);
}

static Result<Quantisation> readMxfp4(const Section &) {
  return Quantisation::mx();
}

//===----------------------------------------------------------------------===//
// Where a format is stated
//===----------------------------------------------------------------------===//

/// Null if the configuration has none.
static Result<Section> findSection(const Section &root, const Section &text) {
  Section found{root.path, "", {}};
  // Early versions of compressed-tensors wrote the second key.
  for (const char *key : {"quantization_config", "compression_config"})
    for (const Section *level : {&text, &root}) {
      Section section = level->enter(key);
      if (found.values.is_null())
        found = section;
      else if (section.has("quant_method"))
        MOE_TRY(section.choose("quant_method", {found.get("quant_method")}));
    }
  // MLX's key.
  if (found.values.is_null())
    MOE_TRY(root.forbid({"quantization"}));
  return found;
}

static Result<Quantisation> readSection(const Section &section,
                                        const Section &text) {
  constexpr decltype(&readFp8) kReaders[] = {readFp8, readCompressedTensors,
                                             readGptq, readAwq, readMxfp4};
  MOE_ASSIGN(size_t method, section.choose("quant_method",
                                           {"fp8", "compressed-tensors", "gptq",
                                            "awq", "mxfp4"},
                                           /*isRequired=*/true));
  MOE_ASSIGN(Quantisation result, kReaders[method](section));
  for (const char *key : {"ignore", "ignored_layers", "modules_to_not_convert"})
    MOE_TRY(readNames(section, key, result.ignored));
  if (section.get("quant_method") == "fp8") {
    const Section &level = section.has("expert_dtype") ? section : text;
    MOE_ASSIGN(result.hasFp4Experts,
               level.choose("expert_dtype", {"fp8", "fp4"}));
  }
  return result;
}

/// The file `name` beside the configuration; null if there is none.
static Result<Section> readSideFile(const Section &section, const char *name) {
  namespace fs = std::filesystem;
  const fs::path path = fs::path(section.path).replace_filename(name);
  Section file{path, "", {}};
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(path, ignored))) {
    MOE_ASSIGN(file.values, readJsonFile(path));
  }
  return file;
}

/// Some writers state the format in a file of their own, and only there.
static Status checkSideFiles(const Section &section,
                             const std::optional<Quantisation> &stated) {
  MOE_ASSIGN(Section modelOpt, readSideFile(section, "hf_quant_config.json"));
  if (modelOpt.has("quantization"))
    modelOpt = modelOpt.enter("quantization");
  // Without an algorithm, only the attention's cache is quantised.
  bool agrees = stated && stated->method == Method::Fp8 &&
                modelOpt.get("quant_algo") == "FP8";
  if (modelOpt.has("quant_algo") && !agrees)
    return modelOpt.refuse("quant_algo",
                           "none, as ModelOpt's formats are not read");

  for (const char *name : {"quantize_config.json", "quant_config.json",
                           "quantization_config.json"}) {
    MOE_ASSIGN(Section file, readSideFile(section, name));
    if (!stated && !file.values.empty())
      return fail(file.path, " says that the model is quantised, but ",
                  section.path,
                  " has no 'quantization_config'; state the format there, "
                  "with its 'quant_method'");
    if (!stated || stated->method != Method::Gptq ||
        !(file.has("checkpoint_format") || file.has("format")))
      continue;
    MOE_ASSIGN(bool isV1, isGptqV1(section));
    MOE_ASSIGN(bool isV1There, isGptqV1(file));
    if (isV1 != isV1There)
      return fail(file.path, " and ", section.path,
                  " disagree on whether 'checkpoint_format' is gptq or "
                  "gptq_v2");
  }
  return {};
}

static Result<std::optional<Quantisation>> readRoot(const Section &root,
                                                    bool isFile) {
  Section text = root;
  for (const char *key : kTextConfigKeys)
    if (text.get(key).is_object())
      text = text.enter(key);
  MOE_ASSIGN(Section section, findSection(root, text));
  std::optional<Quantisation> result;
  if (!section.values.is_null()) {
    MOE_ASSIGN(result,
               readSection(section, text.has("expert_dtype") ? text : root));
  }
  if (isFile)
    MOE_TRY(checkSideFiles(section, result));
  return result;
}

Result<std::optional<Quantisation>>
Quantisation::read(const std::string &configPath) {
  MOE_ASSIGN(Json values, readJsonFile(configPath));
  return readRoot({configPath, "", std::move(values)}, /*isFile=*/true);
}

Result<std::optional<Quantisation>> Quantisation::parse(const std::string &name,
                                                        const Json &content) {
  return readRoot({name, "", content}, /*isFile=*/false);
}

WeightFormat Quantisation::getFormat(int64_t depth,
                                     std::optional<ScaleType> scales) const {
  WeightFormat format{Codec::Int4, ScaleType::F16};
  if (method == Method::Fp8 || method == Method::Int8)
    format = {method == Method::Fp8 ? Codec::E4M3 : Codec::Int8};
  else if (method == Method::Mxfp4)
    format = {Codec::E2M1, ScaleType::E8M0};
  if (blockDepth < depth) {
    format.group = blockDepth;
    format.rows = blockRows <= 1024 ? blockRows : 1;
    format.isActOrder = isReordered;
  }
  // A block's scale takes little room in any type.
  format.scales =
      blockRows > 1 ? ScaleType::F32 : scales.value_or(format.scales);
  format.hasZeros = zeroPoints == ZeroPoints::Stored ||
                    zeroPoints == ZeroPoints::StoredLessOne;
  format.inputs = inputs;
  return format;
}
