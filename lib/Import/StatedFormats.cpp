//===- StatedFormats.cpp - The formats that a lone config.json gives ------===//
//
// A checkpoint's tensors tell which projections are quantised. Without them,
// the configuration's lists of modules have to.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Regex.h"

#include <fnmatch.h>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::Quantisation;
using moert::Result;
using moert::Status;

/// Python's regular expression as a POSIX one that matches from the start;
/// nothing if it uses more than the two share, `\d`, `\w` and `(?:`.
static std::optional<llvm::Regex> translate(StringRef pattern) {
  // Compiling recurses into groups, and copies what a count repeats.
  constexpr size_t kLongest = 4096;
  if (pattern.size() > kLongest || pattern.contains("){") ||
      pattern.contains("}{"))
    return std::nullopt;
  std::string text;
  bool isInClass = false;
  while (!pattern.empty()) {
    if (pattern.consume_front("(?:")) {
      text += '(';
    } else if (pattern.consume_front("*?")) {
      text += '*';
    } else if (pattern.consume_front("\\d")) {
      text += isInClass ? "0-9" : "[0-9]";
    } else if (pattern.consume_front("\\w")) {
      text += isInClass ? "[:alnum:]_" : "[[:alnum:]_]";
    } else if (pattern.consume_front("\\.")) {
      text += isInClass ? "." : "\\.";
    } else if (pattern.front() == '\\') {
      return std::nullopt;
    } else {
      isInClass =
          pattern.front() == '[' || (isInClass && pattern.front() != ']');
      text += pattern.front();
      pattern = pattern.drop_front();
    }
  }
  if (!llvm::Regex(text).isValid())
    return std::nullopt;
  return llvm::Regex("^(" + text + ")");
}

/// Whether the regular expression matches the module that has these `names`;
/// nothing if that is unknown.
static std::optional<bool> matchRegex(StringRef pattern,
                                      ArrayRef<std::string> names) {
  // POSIX cannot look ahead, but this idiom for "all except" needs no more than
  // the opposite answer.
  StringRef inner = pattern.ltrim('^');
  bool isNegated = inner.consume_front("(?!") &&
                   (inner.consume_back(").*") || inner.consume_back(").*$"));
  std::optional<llvm::Regex> regex = translate(isNegated ? inner : pattern);
  if (!regex)
    return std::nullopt;
  auto isMatch = [&](const std::string &name) { return regex->match(name); };
  return llvm::any_of(names, isMatch) != isNegated;
}

static bool matchPart(StringRef part, ArrayRef<std::string> names) {
  // Every projection is of this class.
  if (part == "Linear")
    return true;
  // Some writers spell "any text" as a regular expression does.
  std::string glob = "*." + llvm::join(llvm::split(part, ".*"), "*") + ".*";
  return llvm::any_of(names, [&](const std::string &name) {
    return fnmatch(glob.c_str(), ("." + name + ".").c_str(), 0) == 0;
  });
}

/// Whether any of the `patterns` matches any of the `names`.
static Result<bool> matches(const Quantisation::Names &patterns,
                            ArrayRef<std::string> names, const Config &config) {
  for (StringRef pattern : patterns) {
    std::optional<bool> found = pattern.consume_front("re:")
                                    ? matchRegex(pattern, names)
                                    : matchPart(pattern, names);
    if (!found)
      return config.fail("cannot tell which experts are quantised from the "
                         "pattern '",
                         pattern.str(),
                         "'; name a folder that has the weights too");
    if (*found)
      return true;
  }
  return false;
}

/// The module of the weight, under each prefix that the family has. The first
/// expert stands for all.
static std::vector<std::string> listModules(const Weight &weight,
                                            const Settings &settings) {
  std::vector<std::string> names = listBlocks(settings);
  StringRef own = StringRef(weight.source).substr(names.front().size());
  // Writers take stacked experts apart, and give them the usual names.
  std::string module = "experts.0." + weight.symbol + "_proj";
  if (own.consume_back(".weight"))
    module = llvm::join(llvm::split(own, "{e}"), "0");
  for (std::string &name : names)
    name += module;
  return names;
}

Status importer::assumeFormats(std::vector<Weight> &weights,
                               const Config &config, const Settings &settings,
                               const std::optional<Quantisation> &stated) {
  if (!stated)
    return config.has("expert_dtype")
               ? config.fail("'expert_dtype' needs a 'quantization_config'; "
                             "remove it if the experts are floats")
               : Status();
  for (Weight &weight : weights) {
    if (!weight.isExpert || weight.role != Role::Projection)
      continue;
    std::vector<std::string> names = listModules(weight, settings);
    MOE_ASSIGN(bool isTarget, matches(stated->targets, names, config));
    MOE_ASSIGN(bool isIgnored, matches(stated->ignored, names, config));
    if (isIgnored || (!isTarget && !stated->targets.empty()))
      continue;
    MOE_ASSIGN(bool isOverridden, matches(stated->overridden, names, config));
    if (isOverridden)
      return config.fail("unsupported 'quantization_config.dynamic', which "
                         "gives '",
                         names.front(), "' settings of its own");
    bool isRouted = weight.shape.size() == 3;
    int64_t depth = weight.shape.back();
    weight.format = isRouted && stated->hasFp4Experts
                        ? stated->asMx().getFormat(depth)
                        : stated->getFormat(depth);
    weight.isQuantised = true;
    weight.isTransposed = false;
  }
  return {};
}
