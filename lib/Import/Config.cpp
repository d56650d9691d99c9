//===- Config.cpp - Typed access to config.json ---------------------------===//

#include "Config.h"

#include "MoeRuntime/Json.h"

#include <algorithm>
#include <type_traits>

using namespace mlir::moe::importer;
using moert::describeJson;
using moert::Result;
using Json = nlohmann::json;

static bool isInteger(const Json &value) {
  if (value.is_number_unsigned())
    return value.get<uint64_t>() <= INT64_MAX;
  return value.is_number_integer();
}

/// What `value` would have to be to give a `T`; null if it is that already.
template <typename T>
static const char *findMismatch(const Json &value) {
  if constexpr (std::is_same_v<T, bool>)
    return value.is_boolean() ? nullptr : "true or false";
  else if constexpr (std::is_same_v<T, int64_t>)
    return isInteger(value) ? nullptr : "an integer";
  else if constexpr (std::is_same_v<T, double>)
    return value.is_number() ? nullptr : "a number";
  else if constexpr (std::is_same_v<T, std::string>)
    return value.is_string() ? nullptr : "a string";
  else
    return value.is_array() &&
                   std::all_of(value.begin(), value.end(), isInteger)
               ? nullptr
               : "a list of integers";
}

Result<Config> Config::read(const std::string &path) {
  MOE_ASSIGN(Json values, moert::readJsonFile(path));
  if (!values.is_object())
    return moert::fail(path, ": expected an object, found ",
                       describeJson(values));
  return Config(path, std::make_shared<const Json>(std::move(values)));
}

bool Config::has(const std::string &name) const {
  auto found = values->find(name);
  return found != values->end() && !found->is_null();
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
    auto found = values->find(name);
    if (found == values->end())
      continue;
    if (!value || value->is_null())
      value = &*found;
    else if (!found->is_null() && *found != *value)
      return fail("expected ", quote(key), " (", describeJson(*value),
                  ") and its alias '", name, "' (", describeJson(*found),
                  ") to be equal");
  }
  if (!value && key.fallback)
    return *key.fallback;
  if (!value)
    return fail("the key ", quote(key), " is missing");
  if (value->is_null() && key.ifNull)
    return *key.ifNull;
  if (const char *expected = findMismatch<T>(*value))
    return fail("expected ", quote(key), " to be ", expected, ", found ",
                describeJson(*value));
  return value->get<T>();
}

template Result<bool> Config::get(const Key<bool> &) const;
template Result<int64_t> Config::get(const Key<int64_t> &) const;
template Result<double> Config::get(const Key<double> &) const;
template Result<std::string> Config::get(const Key<std::string> &) const;
template Result<IntegerList> Config::get(const Key<IntegerList> &) const;

Result<int64_t> Config::get(const Key<int64_t> &key, int64_t least,
                            int64_t most) const {
  MOE_ASSIGN(int64_t value, get(key));
  if (value < least || value > most)
    return fail("expected ", quote(key), " to be between ", least, " and ",
                most, ", found ", value);
  return value;
}
