//===- Parts.cpp - The tensors that stand for one matrix ------------------===//

#include "Parts.h"

using namespace moert;
using namespace moert::quantised;
using Names = std::vector<std::string>;

/// `name` without `suffix`; nothing if it ends otherwise.
static std::optional<std::string> getStem(const std::string &name,
                                          std::string_view suffix) {
  if (name.size() < suffix.size() ||
      name.compare(name.size() - suffix.size(), suffix.size(), suffix) != 0)
    return std::nullopt;
  return name.substr(0, name.size() - suffix.size());
}

/// A stack is a parameter of its block, and so has underscores for dots.
Names Parts::spell(const std::string &name) const {
  if (std::optional<std::string> module = getStem(decoded, ".weight"))
    return {*module + "." + name};
  constexpr std::string_view kWeight = "weight_";
  if (name.rfind(kWeight, 0) != 0)
    return {decoded + "_" + name};
  return {decoded + "_" + name.substr(kWeight.size()), decoded + "_" + name};
}

Names Parts::spellScales() const {
  Names kinds{"scales"}, names;
  if (naming == Naming::Plain)
    kinds = {"weight_scale_inv", "weight_scale"};
  else if (naming == Naming::Packed)
    kinds = {"weight_scale"};
  if (naming == Naming::Plain && getStem(decoded, ".weight"))
    kinds.emplace_back("scale");
  for (const std::string &kind : kinds)
    for (std::string &name : spell(kind))
      names.push_back(std::move(name));
  return names;
}

Names Parts::listModules() const {
  if (std::optional<std::string> module = getStem(decoded, ".weight"))
    return {*module};
  // Writers take stacked experts apart, and give them the usual names.
  const size_t start = decoded.rfind('.') + 1;
  std::string own = decoded.substr(start);
  return {decoded, decoded.substr(0, start) + "0." +
                       (own == "gate_up_proj" ? "up_proj" : own)};
}

static Parts nameValues(const std::string &name) {
  if (auto stem = getStem(name, "_packed"))
    return {*stem, Naming::Packed, name};
  if (auto stem = getStem(name, ".qweight"))
    return {*stem + ".weight", Naming::Qweight, name};
  if (auto stem = getStem(name, "_qweight"))
    return {*stem, Naming::Qweight, name};
  if (auto stem = getStem(name, "_blocks"))
    return {*stem, Naming::Blocks, name};
  return {name, Naming::Plain, name};
}

/// `w4afp8` has the input scales under Mixtral's names for the projections.
static Names spellSpareInputScale(const Parts &parts) {
  constexpr std::pair<const char *, const char *> kProjections[] = {
      {".gate_proj.weight", ".w1"},
      {".up_proj.weight", ".w3"},
      {".down_proj.weight", ".w2"}};
  Names names = parts.spell("input_global_scale");
  for (auto [usual, other] : kProjections)
    if (std::optional<std::string> expert = getStem(parts.decoded, usual))
      names.push_back(*expert + other + ".input_scale");
  return names;
}

std::vector<Parts> quantised::findMatrices(const Checkpoint &checkpoint,
                                           bool isQuantised) {
  auto find = [&](const Names &names) {
    for (const std::string &name : names)
      if (checkpoint.contains(name))
        return name;
    return std::string();
  };
  std::vector<Parts> found;
  for (const std::string &name : checkpoint.getNames("")) {
    Parts parts = nameValues(name);
    if (!isQuantised && checkpoint.contains(parts.decoded))
      continue;
    parts.scales = find(parts.spellScales());
    // A weight without scales is not quantised; any other values should have
    // had them.
    if (parts.naming == Naming::Plain && parts.scales.empty())
      continue;
    if (parts.scales.empty())
      parts.scales = parts.spellScales().front();
    const bool isGptq = parts.naming == Naming::Qweight;
    parts.factor = find(parts.spell("weight_scale_2"));
    parts.divisor = find(parts.spell("weight_global_scale"));
    parts.zeros = find(parts.spell(isGptq ? "qzeros" : "weight_zero_point"));
    parts.groups = find(parts.spell(isGptq ? "g_idx" : "weight_g_idx"));
    parts.shape = find(parts.spell("weight_shape"));
    parts.inputScale = find(parts.spell("input_scale"));
    parts.inputZero = find(parts.spell("input_zero_point"));
    parts.spareInputScale = find(spellSpareInputScale(parts));
    found.push_back(std::move(parts));
  }
  return found;
}

Status quantised::checkIsNotQuantised(const Checkpoint &checkpoint,
                                      const std::string &name) {
  MOE_ASSIGN(Checkpoint::RawTensor tensor, checkpoint.describeRaw(name));
  if (tensor.typeName != "F8_E4M3" && tensor.typeName != "I8" &&
      tensor.typeName != "U8")
    return {};
  std::string names;
  for (const std::string &scales : Parts{name}.spellScales())
    names += (names.empty() ? "'" : " or '") + scales + "'";
  return fail("'", checkpoint.getPath(), "' has no scales for the ",
              tensor.typeName, " tensor '", name, "'; expected ", names);
}
