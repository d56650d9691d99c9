//===- Readers.cpp - What the writers' configurations share ---------------===//

#include "Readers.h"

using namespace moert;
using namespace moert::quantised;
using Json = nlohmann::json;

static bool isSize(const Json &value) {
  return value.is_number_unsigned() && value >= 1 && value <= INT32_MAX;
}

Result<int64_t> quantised::readGroupSize(const Section &section,
                                         const Json &fallback) {
  Json size = section.get("group_size", fallback);
  if (size == -1)
    return Scheme::kWhole;
  if (!isSize(size))
    return section.refuse("group_size", "a positive integer or -1");
  return size.get<int64_t>();
}

Status quantised::readBlock(const Section &section, const char *key,
                            Scheme &into) {
  Json block = section.get(key);
  if (!block.is_array() || block.size() != 2 || !isSize(block[0]) ||
      !isSize(block[1]))
    return section.refuse(key, "two positive integers");
  into.blockRows = block[0];
  into.blockDepth = block[1];
  return {};
}

int64_t quantised::findInputGroup(int64_t blockDepth) {
  constexpr int64_t kStep = 32;
  constexpr int64_t kLargest = 1024;
  int64_t group = kLargest;
  while (group > 0 && blockDepth % group != 0)
    group -= kStep;
  return group;
}

Scheme quantised::getMxfp8() {
  Scheme scheme = Scheme::mx(Method::Fp8);
  scheme.bits = 8;
  scheme.inputs = {Codec::E4M3, scheme.blockDepth, ScaleRule::PowerOfTwo};
  return scheme;
}

Rule quantised::makeRule(Patterns targets, Result<Scheme> scheme) {
  if (!scheme.ok())
    return {std::move(targets), std::nullopt, scheme.error()};
  return {std::move(targets), *scheme};
}

Status quantised::readPatterns(const Section &section, const char *key,
                               Patterns &into) {
  for (const Json &entry : section.get(key)) {
    // A string is a range of itself.
    for (const Json &name : entry) {
      if (!name.is_string())
        return section.refuse(key, "a list of names");
      into.emplace_back(name.get<std::string>());
    }
  }
  return {};
}

Result<Patterns> quantised::readIgnored(const Section &section) {
  Patterns ignored;
  for (const char *key : {"ignore", "ignored_layers", "modules_to_not_convert",
                          "exclude_modules"})
    MOE_TRY(readPatterns(section, key, ignored));
  return ignored;
}

Result<Rules> quantised::addIgnored(const Section &section, Rules others) {
  MOE_ASSIGN(Patterns ignored, readIgnored(section));
  others.insert(others.begin(), {std::move(ignored)});
  return others;
}
