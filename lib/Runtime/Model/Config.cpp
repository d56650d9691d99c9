//===- Config.cpp - Typed access to config.json ---------------------------===//

#include "Config.h"

#include "MoeRuntime/Json.h"
#include "MoeRuntime/Quantisation.h"

#include <algorithm>
#include <functional>
#include <type_traits>

using namespace moert;
using namespace moert::model;
using Json = nlohmann::json;

static bool isInt64(const Json &value) {
  if (value.is_number_unsigned())
    return value.get<uint64_t>() <= INT64_MAX;
  return value.is_number_integer();
}

template <typename T>
const char *model::findMismatch(const Json &value) {
  if constexpr (std::is_same_v<T, bool>)
    return value.is_boolean() ? nullptr : "true or false";
  else if constexpr (std::is_same_v<T, int64_t>)
    return isInt64(value) ? nullptr : "an integer";
  else if constexpr (std::is_same_v<T, double>)
    return value.is_number() ? nullptr : "a number";
  else if constexpr (std::is_same_v<T, std::string>)
    return value.is_string() ? nullptr : "a string";
  else if constexpr (std::is_same_v<T, StringList>)
    return value.is_array() && std::all_of(value.begin(), value.end(),
                                           std::mem_fn(&Json::is_string))
               ? nullptr
               : "a list of strings";
  else
    return value.is_array() && std::all_of(value.begin(), value.end(), isInt64)
               ? nullptr
               : "a list of integers";
}

template const char *model::findMismatch<bool>(const Json &);
template const char *model::findMismatch<int64_t>(const Json &);
template const char *model::findMismatch<double>(const Json &);
template const char *model::findMismatch<std::string>(const Json &);
template const char *model::findMismatch<StringList>(const Json &);
template const char *model::findMismatch<IntegerList>(const Json &);

Result<Config> Config::read(const std::string &path) {
  MOE_ASSIGN(Json values, readJsonFile(path));
  return create(path, std::move(values));
}

Result<Config> Config::create(const std::string &path, Json values) {
  if (!values.is_object())
    return moert::fail(path, ": expected an object, found ",
                       describeJson(values));
  StringList types;
  auto noteType = [&](const Json &level) {
    if (Json type = level.value("model_type", Json()); type.is_string())
      types.push_back(type);
  };
  noteType(values);
  bool isNested = false;
  for (const char *key : kTextConfigKeys) {
    Json text = values.value(key, Json());
    if (!text.is_object())
      continue;
    isNested = true;
    noteType(text);
    for (const auto &[name, value] : text.items())
      if (!value.is_null() || !values.contains(name))
        values[name] = value;
  }
  Config config(path, std::make_shared<const Json>(std::move(values)));
  config.isNested = isNested;
  config.modelTypes = std::move(types);
  return config;
}

/// A dot leads into an object or a list. Null if there is no such key.
static const Json *findKey(const Json &values, const std::string &name) {
  const Json *found = &values;
  for (size_t at = 0; found && at <= name.size();) {
    const size_t end = std::min(name.find('.', at), name.size());
    const std::string step = name.substr(at, end - at);
    if (size_t index = std::strtoull(step.c_str(), nullptr, 10);
        found->is_array() && step == std::to_string(index))
      found = index < found->size() ? &(*found)[index] : nullptr;
    else
      found = found->contains(step) ? &(*found)[step] : nullptr;
    at = end + 1;
  }
  return found;
}

/// `value`, or its entry for `layer` if it is a list that has one.
static const Json &getForLayer(const Json *value, size_t layer) {
  return value->is_array() && layer < value->size() ? (*value)[layer] : *value;
}

Status Config::check(const Pin &pin) const {
  if (!has(pin.name))
    return {};
  const Json &value = getForLayer(findKey(*values, pin.name), layer);
  std::string allowed;
  for (const std::string &text : pin.values) {
    if (value == Json::parse(text))
      return {};
    allowed += (allowed.empty() ? "" : " or ") + text;
  }
  return fail("unsupported '", pin.name, "' ", describeJson(value), "; ",
              modelTypes[0], " needs ", allowed.empty() ? "null" : allowed);
}

bool Config::hasAny(const std::vector<std::string> &names) const {
  return std::any_of(names.begin(), names.end(),
                     [&](const std::string &name) { return has(name); });
}

bool Config::has(const std::string &name) const {
  const Json *found = findKey(*values, name);
  return found && !found->is_null();
}

std::string Config::quote(const std::vector<std::string> &names) const {
  for (const std::string &name : names)
    if (has(name))
      return "'" + name + "'";
  return names.empty() ? "a fixed setting" : "'" + names.front() + "'";
}

template <typename T>
Result<T> Config::get(const Key<T> &key) const {
  const Json *value = nullptr;
  for (const std::string &name : key.names) {
    const Json *found = findKey(*values, name);
    // An object may give a setting by its name, as DBRX's activation does.
    if (found && found->contains("name"))
      found = &(*found)["name"];
    if (!found)
      continue;
    const Json &own = key.isPerLayer ? getForLayer(found, layer) : *found;
    if (!value || value->is_null())
      value = &own;
    else if (!own.is_null() && own != *value)
      return fail("expected ", quote(key), " (", describeJson(*value),
                  ") and its alias '", name, "' (", describeJson(own),
                  ") to be equal");
  }
  if (!value && key.fallback)
    return *key.fallback;
  if (!value)
    return fail("the key ", quote(key), " is missing");
  if (value->is_null() && key.ifNull)
    return *key.ifNull;
  if constexpr (std::is_same_v<T, StringList>) {
    if (value->is_string()) {
      StringList characters;
      for (char character : value->get<std::string>())
        characters.emplace_back(1, character);
      return characters;
    }
  }
  if (const char *expected = findMismatch<T>(*value))
    return fail("expected ", quote(key), " to be ", expected, ", found ",
                describeJson(*value));
  return value->get<T>();
}

template Result<bool> Config::get(const Key<bool> &) const;
template Result<int64_t> Config::get(const Key<int64_t> &) const;
template Result<double> Config::get(const Key<double> &) const;
template Result<std::string> Config::get(const Key<std::string> &) const;
template Result<StringList> Config::get(const Key<StringList> &) const;
template Result<IntegerList> Config::get(const Key<IntegerList> &) const;

Result<int64_t> Config::get(const Key<int64_t> &key, int64_t least,
                            int64_t most) const {
  MOE_ASSIGN(int64_t value, get(key));
  if (value < least || value > most)
    return fail("expected ", quote(key), " to be between ", least, " and ",
                most, ", found ", value);
  return value;
}
