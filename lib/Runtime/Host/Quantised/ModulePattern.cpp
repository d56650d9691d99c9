//===- ModulePattern.cpp - Modules, as configurations name them -----------===//

// Matching recurses through the states of an expression.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
#define _GLIBCXX_REGEX_STATE_LIMIT 8192

#include "MoeRuntime/ModulePattern.h"

#include <cctype>
#include <fnmatch.h>
#include <regex>

using namespace moert;

struct ModulePattern::Regex {
  std::regex compiled;
};

/// Whether it means the same in ECMAScript, and takes little time and stack.
static bool isPlain(std::string_view pattern) {
  constexpr size_t kLongest = 4096;
  constexpr size_t kDeepest = 32;
  if (pattern.size() > kLongest)
    return false;
  // For each open group, whether it looks ahead or lies in one that does.
  std::vector<bool> open{false};
  bool isInClass = false;
  for (size_t at = 0; at < pattern.size(); ++at) {
    auto has = [&](std::string_view text) {
      return pattern.substr(at, text.size()) == text;
    };
    if (has("\\")) {
      ++at;
      if (at < pattern.size() && std::isalnum(uint8_t(pattern[at])) &&
          std::string_view("dDwWsSbB").find(pattern[at]) == std::string::npos)
        return false;
    } else if (isInClass) {
      isInClass = !has("]");
    } else if (has("[]") || has("[^]") || has("*+") || has("++") || has("?+")) {
      return false;
    } else if (has("(")) {
      bool looksAhead = has("(?!") || has("(?=");
      if ((looksAhead && open.back()) || open.size() > kDeepest)
        return false;
      open.push_back(looksAhead || open.back());
    } else if (has(")") && open.size() > 1) {
      open.pop_back();
    } else {
      isInClass = has("[");
    }
  }
  return true;
}

ModulePattern::ModulePattern(std::string given) : text(std::move(given)) {
  // Some writers spell "any text" in a name as a regular expression does.
  if (!isRegex())
    for (size_t at = 0; (at = text.find(".*", at)) != std::string::npos; ++at)
      if (at == 0 || !std::isdigit(uint8_t(text[at - 1])))
        text.erase(at, 1);
  if (!isRegex() || !isPlain(text.substr(3)))
    return;
  try {
    regex = std::make_shared<Regex>(Regex{
        std::regex(text.substr(3), std::regex::ECMAScript | std::regex::nosubs |
                                       std::regex_constants::__polynomial)});
  } catch (const std::regex_error &) {
    regex = nullptr;
  }
}

bool ModulePattern::isClass() const {
  return !text.empty() && std::isupper(uint8_t(text[0])) &&
         text.find('.') == std::string::npos;
}

std::optional<bool>
ModulePattern::match(const std::vector<std::string> &names) const {
  if (isRegex() && !regex)
    return std::nullopt;
  auto isMatch = [&](const std::string &name) {
    if (regex)
      return std::regex_search(name, regex->compiled,
                               std::regex_constants::match_continuous);
    const std::string dotted = "." + name + ".";
    if (isClass())
      return text == "Linear" ||
             ((text == "FusedMoE" ||
               fnmatch("*Experts", text.c_str(), 0) == 0) &&
              dotted.find(".experts.") != std::string::npos);
    if (text.find_first_of("*?[") == std::string::npos)
      return dotted.find("." + text + ".") != std::string::npos;
    return fnmatch(("*." + text + ".*").c_str(), dotted.c_str(), 0) == 0;
  };
  // "All except" leaves a module out if it does so under any of its names.
  if (text.rfind("re:(?!", 0) == 0 || text.rfind("re:^(?!", 0) == 0)
    return std::all_of(names.begin(), names.end(), isMatch);
  return std::any_of(names.begin(), names.end(), isMatch);
}
