//===- ReadGptq.cpp - The configurations of GPTQ, AWQ and AutoRound -------===//

#include "Readers.h"

using namespace moert;
using namespace moert::quantised;
using Json = nlohmann::json;

static Result<Scheme> readGrouped(const Section &section, Method method) {
  constexpr uint64_t kUsualGroupSize = 128;
  Scheme scheme{method};
  scheme.scales = ScaleType::F16;
  scheme.zeroPoints = ZeroPoints::Stored;
  std::vector<Json> widths{4, 8};
  widths.resize(method == Method::Awq ? 1 : 2);
  const char *key = section.has("bits") ? "bits" : "w_bit";
  MOE_ASSIGN(size_t width, section.choose(key, widths));
  scheme.bits = widths[width];
  MOE_TRY(section.choose("w_bit", {scheme.bits}));
  // Each adds a step to the GEMM.
  MOE_TRY(section.forbid(
      {"adapter", "rotation", "rotation_config", "hadamard_config"}));
  MOE_ASSIGN(
      scheme.blockDepth,
      readGroupSize(section, section.get("q_group_size", kUsualGroupSize)));
  return scheme;
}

/// The settings of the modules that the entry `name` of the object `key` is
/// for.
static Section amend(const Section &section, const char *key,
                     const std::string &name, const Json &changes) {
  Section own{section.path, section.prefix + key + "." + name + ".", {}};
  for (const auto &[field, value] : section.values.items())
    if (field != key && !value.is_array())
      own.values[field] = value;
  if (changes.is_object())
    own.values.update(changes);
  return own;
}

/// With GPTQModel's rules for single modules: a sign, and a regular expression.
static Result<Rules> readRules(const Section &section,
                               Result<Scheme> (*readScheme)(const Section &)) {
  const Json dynamic = section.get("dynamic", Json::object());
  if (!dynamic.is_object())
    return section.refuse("dynamic", "an object");
  Rules rules(1);
  for (const auto &[rule, changes] : dynamic.items()) {
    bool excludes = rule.rfind("-:", 0) == 0;
    bool hasSign = excludes || rule.rfind("+:", 0) == 0;
    ModulePattern pattern("re:" + rule.substr(hasSign ? 2 : 0));
    if (excludes) {
      rules[0].targets.push_back(pattern);
      continue;
    }
    rules.push_back(makeRule(
        {pattern}, readScheme(amend(section, "dynamic", rule, changes))));
    rules.back().isTied = rules.size() > 2;
  }
  Patterns targets;
  MOE_TRY(readPatterns(section, "modules_in_block_to_quantize", targets));
  rules.push_back(
      makeRule(targets.empty() ? getAll() : targets, readScheme(section)));
  return addIgnored(section, std::move(rules));
}

/// Newer writers use the second key, or both.
Result<bool> quantised::isGptqV1(const Section &section) {
  const char *key =
      section.has("checkpoint_format") ? "checkpoint_format" : "format";
  MOE_ASSIGN(size_t format, section.choose(key, {"gptq", "gptq_v2"}));
  MOE_TRY(section.choose("format", {section.get(key)}));
  return format == 0;
}

static Result<Scheme> readGptqScheme(const Section &section) {
  MOE_ASSIGN(Scheme scheme, readGrouped(section, Method::Gptq));
  MOE_TRY(section.choose("is_marlin_format", {false}));
  MOE_ASSIGN(bool isV1, isGptqV1(section));
  MOE_ASSIGN(bool isSymmetric, section.choose("sym", {false, true}));
  MOE_ASSIGN(bool isSorted, section.choose("desc_act", {false, true}));
  MOE_ASSIGN(bool keepsGroups, section.choose("static_groups", {false, true}));
  scheme.isReordered = isSorted && !keepsGroups;
  if (isSymmetric)
    scheme.zeroPoints = ZeroPoints::None;
  else if (isV1)
    scheme.zeroPoints = ZeroPoints::StoredLessOne;
  return scheme;
}

Result<Rules> quantised::readGptq(const Section &section) {
  return readRules(section, readGptqScheme);
}

static Result<Scheme> readAwqScheme(const Section &section) {
  for (const char *key : {"version", "format", "checkpoint_format"})
    MOE_TRY(section.choose(key, {"gemm", "GEMM"}));
  MOE_TRY(section.choose("zero_point", {true}));
  return readGrouped(section, Method::Awq);
}

Result<Rules> quantised::readAwq(const Section &section) {
  return readRules(section, readAwqScheme);
}

static Result<Scheme> readAutoRoundScheme(const Section &section) {
  MOE_TRY(section.choose("data_type", {"int", "int_sym", "int_asym"}));
  MOE_TRY(section.choose("act_bits", {16, 32}));
  MOE_TRY(section.forbid({"super_bits"}));
  // These rotate an expert's input as it runs. The others are in the weights.
  const Section rotations = section.enter("spinquant_config");
  MOE_TRY(rotations.choose("r4", {false}));
  if (rotations.get("r1") == true)
    MOE_TRY(
        rotations.choose("online_r1_rotation", {false}, /*isRequired=*/true));
  // Two names each for GPTQ's first version, for its second, and for AWQ.
  MOE_ASSIGN(size_t packing,
             section.choose(section.has("packing_format") ||
                                    !section.get("backend").is_string() ||
                                    section.get("backend") == "auto"
                                ? "packing_format"
                                : "backend",
                            {"auto_round:auto_gptq", "auto_round:gptq",
                             "auto_round", "auto_round:gptqmodel",
                             "auto_round:auto_awq", "auto_round:awq"}));
  if (packing >= 4)
    return readGrouped(section, Method::Awq);
  MOE_ASSIGN(Scheme scheme, readGrouped(section, Method::Gptq));
  MOE_ASSIGN(bool isSymmetric, section.choose("sym", {false, true}));
  if (isSymmetric)
    scheme.zeroPoints = ZeroPoints::None;
  else if (packing < 2)
    scheme.zeroPoints = ZeroPoints::StoredLessOne;
  return scheme;
}

Result<Rules> quantised::readAutoRound(const Section &section) {
  const Json extra = section.get("extra_config", Json::object());
  if (!extra.is_object())
    return section.refuse("extra_config", "an object");
  // Names come before regular expressions, which may match anywhere.
  Rules rules, expressions;
  for (const auto &[name, changes] : extra.items()) {
    const bool isRegex =
        name.find_first_of("*+?^$()[]{}|\\") != std::string::npos;
    Patterns targets{isRegex ? "re:.*(?:" + name + ")" : name};
    const Section own = amend(section, "extra_config", name, changes);
    Rules &into = isRegex ? expressions : rules;
    into.push_back(own.get("bits") == 16 || own.get("bits") == 32
                       ? Rule{targets}
                       : makeRule(targets, readAutoRoundScheme(own)));
    into.back().isTied = into.size() > 1;
  }
  rules.insert(rules.end(), expressions.begin(), expressions.end());
  Patterns given, blocks;
  MOE_TRY(readPatterns(section, "block_name_to_quantize", given));
  for (const ModulePattern &list : given) {
    std::istringstream names(list.getText());
    for (std::string name; std::getline(names >> std::ws, name, ',');)
      blocks.emplace_back(name);
  }
  rules.push_back(makeRule(blocks.empty() ? getAll() : blocks,
                           readAutoRoundScheme(section)));
  return addIgnored(section, std::move(rules));
}
