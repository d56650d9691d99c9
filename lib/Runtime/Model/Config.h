//===- Config.h - Typed access to config.json -------------------*- C++ -*-===//

#ifndef RUNTIME_MODEL_CONFIG_H
#define RUNTIME_MODEL_CONFIG_H

#include "MoeRuntime/Result.h"

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <vector>

namespace moert::model {

/// A setting that config.json may hold.
template <typename T>
struct Key {
  /// Its spellings, the published one first. With none it is a constant.
  std::vector<std::string> names;
  /// Its value when absent; without one it is required.
  std::optional<T> fallback = std::nullopt;
  /// Its value when `null`; without one, `null` is refused.
  std::optional<T> ifNull = std::nullopt;
  /// Whether it may be a list with a value for each layer.
  bool isPerLayer = false;
};

/// A key that is refused unless it is absent, null or has one of these values,
/// in JSON.
struct Pin {
  std::string name;
  std::vector<std::string> values;
};

using IntegerList = std::vector<int64_t>;
/// A string stands for the list of its characters.
using StringList = std::vector<std::string>;

/// What `value` would have to be to give a `T`; null if it is that already.
template <typename T>
const char *findMismatch(const nlohmann::json &value);

struct UserFamilies;

/// The settings of one model. Every error names the file and the key.
class Config {
public:
  /// The keys of a multimodal model's text model replace the outer ones.
  static Result<Config> read(const std::string &path);
  /// The same from a file's content. `path` only names it in errors.
  static Result<Config> create(const std::string &path, nlohmann::json values);

  /// Whether `name` is present and not `null`.
  bool has(const std::string &name) const;
  bool hasAny(const std::vector<std::string> &names) const;

  /// `T` is bool, int64_t, double, std::string or a list. Spellings that
  /// disagree are refused.
  template <typename T>
  Result<T> get(const Key<T> &key) const;

  /// Refuses a value outside `[least, most]`.
  Result<int64_t> get(const Key<int64_t> &key, int64_t least,
                      int64_t most) const;

  Status check(const Pin &pin) const;

  /// The `model_type`s that it names, the outermost first.
  StringList modelTypes;
  /// Whether they lie within those of a multimodal model.
  bool isNested = false;
  /// Those that the user has described; null if none.
  std::shared_ptr<const UserFamilies> families;
  /// What keys with a value for each layer are read for.
  int64_t layer = 0;

  /// The spelling of `key` that the file uses, in quotes.
  template <typename T>
  std::string quote(const Key<T> &key) const {
    return quote(key.names);
  }

  /// The same for several spellings, the published one first.
  std::string quote(const std::vector<std::string> &names) const;

  template <typename... Parts>
  Error fail(const Parts &...parts) const {
    return moert::fail(path, ": ", parts...);
  }

private:
  Config(std::string path, std::shared_ptr<const nlohmann::json> values)
      : path(std::move(path)), values(std::move(values)) {}

  std::string path;
  std::shared_ptr<const nlohmann::json> values;
};

} // namespace moert::model

#endif // RUNTIME_MODEL_CONFIG_H
