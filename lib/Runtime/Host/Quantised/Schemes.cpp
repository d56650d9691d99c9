//===- Schemes.cpp - The scheme of a module -------------------------------===//

#include "MoeRuntime/Json.h"
#include "MoeRuntime/Quantisation.h"

using namespace moert;
using Rule = Quantisation::Rule;
using Names = std::vector<std::string>;

WeightFormat Scheme::getFormat(int64_t depth, ScaleType scaleType) const {
  WeightFormat format{bits > 4 ? Codec::Int8 : Codec::Int4};
  if (method == Method::Fp8)
    format.codec = Codec::E4M3;
  else if (scales == ScaleType::E8M0 || scales == ScaleType::E4M3)
    format.codec = Codec::E2M1;
  if (blockDepth < depth) {
    format.group = blockDepth;
    format.rows = blockRows <= 1024 ? blockRows : 1;
    format.isActOrder = isReordered;
  }
  // A block's scale takes little room in any type.
  format.scales = blockRows > 1 ? ScaleType::F32 : scaleType;
  format.hasZeros = zeroPoints != ZeroPoints::None;
  format.inputs = inputs;
  return format;
}

static Result<bool> matchAny(const Quantisation::Patterns &patterns,
                             const Names &names, const std::string &path) {
  for (const ModulePattern &pattern : patterns) {
    std::optional<bool> isMatch = pattern.match(names);
    if (!isMatch)
      return fail(
          path, ": cannot tell which experts are quantised from the pattern '",
          pattern.getText().substr(3, 200),
          "'; name a folder that has the weights too");
    if (*isMatch)
      return true;
  }
  return false;
}

Result<std::vector<const Rule *>> Quantisation::findRules(
    const Names &names, bool isRouted,
    const std::function<bool(const Rule &)> &isEligible) const {
  std::vector<const Rule *> found;
  for (const Rule &rule : rules) {
    if (!found.empty() && !rule.isTied)
      break;
    if ((rule.isOnlyForRouted && !isRouted) || !isEligible(rule))
      continue;
    MOE_ASSIGN(bool isTarget, matchAny(rule.targets, names, path));
    MOE_ASSIGN(bool isException, matchAny(rule.exceptions, names, path));
    if (isTarget && !isException)
      found.push_back(&rule);
  }
  return found;
}

Result<std::optional<Scheme>> Quantisation::findScheme(const Names &names,
                                                       bool isRouted) const {
  MOE_ASSIGN(std::vector<const Rule *> found,
             findRules(names, isRouted, [](const Rule &) { return true; }));
  for (const Rule *rule : found) {
    if (rule->refusal)
      return *rule->refusal;
    if (!(rule->scheme == found[0]->scheme))
      return fail(path, ": the rules ",
                  describeJson(found[0]->targets[0].getText()), " and ",
                  describeJson(rule->targets[0].getText()), " give '", names[0],
                  "' different schemes; name a folder that has the weights "
                  "too");
  }
  return found.empty() ? std::nullopt : found[0]->scheme;
}
