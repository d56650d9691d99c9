//===- Formats.cpp - How each quantised format stores a matrix ------------===//

#include "Formats.h"

#include "Opener.h"

#include <algorithm>

using namespace moert;
using namespace moert::quantised;
using Method = Scheme::Method;
using Rule = Quantisation::Rule;

const Format &quantised::getFormat(Method method) {
  constexpr Storage kAlongRows{Number::Quantised, Storage::OfColumns};
  constexpr Storage kAwq{Number::Quantised, Storage::OfRows, true, true};
  static constexpr Format kFormats[] = {
      {Method::Fp8, Naming::Plain, "F8_E4M3"},
      {Method::Int8, Naming::Plain, "I8"},
      {Method::Int4, Naming::Plain, "I8", kAlongRows},
      {Method::PackedInt, Naming::Packed, "I32", kAlongRows, true},
      {Method::Gptq,
       Naming::Qweight,
       "I32",
       {Number::Quantised, Storage::OfColumns, true},
       true,
       {Number::Quantised, Storage::OfRows, true}},
      {Method::Awq, Naming::Qweight, "I32", kAwq, true, kAwq},
      {Method::Fp4, Naming::Plain, "I8", kAlongRows},
      {Method::Mxfp4, Naming::Blocks, "U8", kAlongRows},
      {Method::PlainMxfp4, Naming::Plain, "U8", kAlongRows},
      {Method::PackedMxfp4, Naming::Packed, "U8", kAlongRows},
      {Method::Nvfp4, Naming::Plain, "U8", kAlongRows},
      {Method::PackedNvfp4, Naming::Packed, "U8", kAlongRows}};
  return *std::find_if(
      std::begin(kFormats), std::end(kFormats),
      [&](const Format &format) { return format.method == method; });
}

static Error refuseUnstated(const Checkpoint &checkpoint, const Parts &parts) {
  constexpr const char *kMethods[] = {"fp8", "compressed-tensors",
                                      "gptq or awq", "mxfp4"};
  const char *method = kMethods[static_cast<size_t>(parts.naming)];
  return fail(
      "'", checkpoint.getPath(), "' has the quantised tensor '", parts.values,
      parts.naming == Naming::Plain ? "" : "' in place of '" + parts.decoded,
      "'; it needs a 'quantization_config' in its folder's "
      "config.json, with the 'quant_method' ",
      method);
}

/// Of the rules that the tensors may follow, those that name the module. If
/// none can be seen to, the tensors alone have to tell.
static Result<std::vector<Scheme>> listSchemes(const Checkpoint &checkpoint,
                                               const Quantisation &stated,
                                               const Parts &parts) {
  MOE_ASSIGN(Checkpoint::RawTensor values,
             checkpoint.describeRaw(parts.values));
  const Format *named = nullptr;
  auto fits = [&](const Rule &rule) {
    if (!rule.scheme)
      return rule.refusal.has_value();
    const Format &format = getFormat(rule.scheme->method);
    named = named || format.naming != parts.naming ? named : &format;
    return format.naming == parts.naming &&
           format.valuesType == values.typeName;
  };
  std::vector<const Rule *> rules;
  if (auto found = stated.findRules(parts.listModules(), true, fits);
      found.ok())
    rules = *found;
  const bool areNamed = !rules.empty();
  for (const Rule &rule : stated.rules)
    if (!areNamed && fits(rule))
      rules.push_back(&rule);

  std::vector<Scheme> schemes;
  for (const Rule *rule : rules)
    if (rule->scheme && std::find(schemes.begin(), schemes.end(),
                                  *rule->scheme) == schemes.end())
      schemes.push_back(*rule->scheme);
  if (!schemes.empty())
    return schemes;
  if (!rules.empty())
    return *rules[0]->refusal;
  if (!named)
    return refuseUnstated(checkpoint, parts);
  return fail(checkpoint.getPath(), ": expected tensor '", parts.values,
              "' to be ", named->valuesType, ", found ", values.typeName);
}

static Result<Readings> openBothWays(const Checkpoint &checkpoint,
                                     const Scheme &scheme, const Parts &parts) {
  Result<Matrix> plain = openAs(checkpoint, scheme, parts, false);
  Result<Matrix> transposed = openAs(checkpoint, scheme, parts, true);
  if (!plain.ok() && !transposed.ok())
    return plain.error();
  if (!transposed.ok())
    return Readings{std::move(*plain), {}};
  if (!plain.ok())
    return Readings{{}, std::move(*transposed)};
  const bool isPacked = plain->values.getPack() > 1;
  if (plain->blockRows == scheme.blockDepth && !isPacked)
    return Readings{std::move(*plain), std::move(*transposed)};
  // A scale for each row of a square matrix: its dimension of size 1 tells.
  const Shape &scales = plain->scales.stored;
  if (!isPacked && scales.size() == 3 && scales[1] == 1 && scales[2] > 1)
    return Readings{{}, std::move(*transposed)};
  return Readings{std::move(*plain), {}};
}

Result<Readings>
quantised::openMatrix(const Checkpoint &checkpoint,
                      const std::optional<Quantisation> &quantisation,
                      const Parts &parts) {
  if (!quantisation)
    return refuseUnstated(checkpoint, parts);
  if (parts.values != parts.decoded && checkpoint.contains(parts.decoded))
    return fail("'", checkpoint.getPath(), "' has both '", parts.decoded,
                "' and '", parts.values, "'");
  MOE_ASSIGN(std::vector<Scheme> schemes,
             listSchemes(checkpoint, *quantisation, parts));
  Result<Readings> found = openBothWays(checkpoint, schemes[0], parts);
  for (size_t i = 1; i < schemes.size(); ++i) {
    Result<Readings> other = openBothWays(checkpoint, schemes[i], parts);
    if (!other.ok())
      continue;
    // A symmetric scheme has opened it only if its zero points change nothing.
    WeightFormat format = other->getAny().format;
    format.hasZeros = found.ok() && found->getAny().format.hasZeros;
    if (found.ok() && !(format == found->getAny().format))
      return fail(checkpoint.getPath(), ": tensor '", parts.values,
                  "' fits several schemes of 'quantization_config', which does "
                  "not tell whose it is");
    if (!found.ok() || other->getAny().format.hasZeros)
      found = std::move(other);
  }
  return found;
}
