//===- ModulePattern.h - Modules, as configurations name them ---*- C++ -*-===//

#ifndef MOERUNTIME_MODULEPATTERN_H
#define MOERUNTIME_MODULEPATTERN_H

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace moert {

/// A class; a part of a name between dots, in which `*` is any text; or `re:`
/// and a regular expression of Python's that matches from the start of a name.
class ModulePattern {
public:
  ModulePattern(std::string text);

  const std::string &getText() const { return text; }
  bool isRegex() const { return text.rfind("re:", 0) == 0; }
  bool isClass() const;

  /// Whether it matches the projection that has any of these `names`; nothing
  /// if it is an expression that we cannot evaluate.
  std::optional<bool> match(const std::vector<std::string> &names) const;

private:
  struct Regex;

  std::string text;
  std::shared_ptr<const Regex> regex;
};

} // namespace moert

#endif // MOERUNTIME_MODULEPATTERN_H
