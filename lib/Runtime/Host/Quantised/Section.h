//===- Section.h - One object of a configuration ----------------*- C++ -*-===//

#ifndef MOERUNTIME_HOST_QUANTISED_SECTION_H
#define MOERUNTIME_HOST_QUANTISED_SECTION_H

#include "MoeRuntime/Json.h"

#include <algorithm>

namespace moert::quantised {

/// A null value counts as absent. Every error names the file and the key.
struct Section {
  using Json = nlohmann::json;

  std::string path;
  /// The keys that lead to it, each followed by a dot.
  std::string prefix;
  Json values;

  Json get(const std::string &key, const Json &fallback = {}) const {
    auto found = values.find(key);
    return found == values.end() || found->is_null() ? fallback : *found;
  }
  bool has(const std::string &key) const { return !get(key).is_null(); }
  Section enter(const std::string &key) const {
    return {path, prefix + key + ".", get(key)};
  }
  Error refuse(const std::string &key, const std::string &wanted) const {
    return fail(path, ": unsupported '", prefix, key, "' ",
                describeJson(get(key)), "; expected ", wanted);
  }

  /// The index of the key's value. Unless `isRequired`, an absent key has the
  /// first.
  Result<size_t> choose(const char *key, const std::vector<Json> &choices,
                        bool isRequired = false) const {
    Json value = get(key, isRequired ? Json() : choices.front());
    auto found = std::find(choices.begin(), choices.end(), value);
    if (found != choices.end())
      return found - choices.begin();
    return refuse(key, (choices.size() > 1 ? "one of " + Json(choices).dump()
                                           : choices.front().dump()));
  }

  /// Refuses each of the keys unless it is absent or empty.
  Status forbid(std::initializer_list<const char *> keys) const {
    for (const char *key : keys)
      if (!get(key).empty())
        return refuse(key, "none");
    return {};
  }
};

} // namespace moert::quantised

#endif // MOERUNTIME_HOST_QUANTISED_SECTION_H
