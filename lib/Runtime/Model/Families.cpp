//===- Families.cpp - Finding a model's family ----------------------------===//

#include "MoeRuntime/Json.h"
#include "Settings.h"

#include <tuple>

using namespace moert;
using namespace moert::model;
using Json = nlohmann::json;

/// Descriptions by model type, and what errors call them.
struct model::UserFamilies {
  Json descriptions;
  std::string name;
};

/// Parsed anew each time, which is quick, and leaves a fork nothing to finish.
static Json readBuiltIn() {
  return Json::parse(
#include "Families.json.inc"
  );
}

namespace {
/// The built-in families, and any of the user's in front of them.
class Table {
public:
  explicit Table(const UserFamilies *user) : user(user) {}

  bool isUsers(const std::string &type) const {
    return user && user->descriptions.contains(type);
  }

  /// `type` must be in the table.
  Result<Family> read(const std::string &type) const {
    MOE_ASSIGN(std::vector<const Json *> lineage, listLineage(type));
    Json description = Json::object();
    for (auto entry = lineage.rbegin(); entry != lineage.rend(); ++entry)
      description.merge_patch(**entry);
    return readFamily(description, getName(type, isUsers(type)));
  }

  /// The description of `type`, that of the type which it is like, and so on.
  Result<std::vector<const Json *>> listLineage(std::string type) const;

  const Json builtIn = readBuiltIn();

private:
  std::string getName(const std::string &type, bool isOwn) const {
    return (isOwn ? user->name : "Families.json") + ": " + type;
  }

  const UserFamilies *user;
};
} // namespace

Result<std::vector<const Json *>> Table::listLineage(std::string type) const {
  constexpr size_t kMaxLineage = 64;
  std::vector<const Json *> lineage;
  for (bool isOwn = isUsers(type);;) {
    const Json &entry = (isOwn ? user->descriptions : builtIn)[type];
    std::string name = getName(type, isOwn);
    if (!entry.is_object())
      return fail(name, ": expected an object, found ", describeJson(entry));
    if (contains(lineage, &entry) || lineage.size() == kMaxLineage)
      return fail(name, ": 'like' leads in a circle, or through more than ",
                  kMaxLineage, " types");
    lineage.push_back(&entry);
    if (!entry.contains("like"))
      return lineage;
    const Json &like = entry["like"];
    std::string parent = like.is_string() ? like.get<std::string>() : "";
    // A type that is like itself amends the built-in one.
    isOwn = isOwn && parent != type && isUsers(parent);
    if (!isOwn && !builtIn.contains(parent))
      return fail(name, ": expected 'like' to be a known model type, found ",
                  describeJson(like));
    type = parent;
  }
}

Result<std::shared_ptr<const UserFamilies>>
model::readUserFamilies(Json families, const std::string &name) {
  constexpr size_t kMaxBytes = 1 << 16;
  if (!families.is_object() || families.empty())
    return fail(name, ": expected an object with a description for each model ",
                "type, found ", describeJson(families));
  if (families.dump().size() > kMaxBytes)
    return fail(name, ": expected at most ", kMaxBytes, " bytes of families");
  auto user = std::make_shared<const UserFamilies>(
      UserFamilies{std::move(families), name});
  const Table table(user.get());
  for (const auto &entry : user->descriptions.items())
    MOE_TRY(table.read(entry.key()));
  return user;
}

Setting model::recordFamilies(const UserFamilies &families) {
  return {kFamiliesSetting, families.descriptions.dump()};
}

/// How well the keys of `config` fit `family`; nothing if they rule it out.
static std::optional<int64_t> measureFit(const Config &config,
                                         const Family &family) {
  if (!family.refusal.empty() || family.takesImages ||
      !config.hasAny(family.numExperts.names))
    return std::nullopt;
  int64_t fit = 0;
  for (const Pin &pin : family.pins) {
    if (!config.check(pin).ok())
      return std::nullopt;
    // A key that it reads is counted below.
    fit +=
        config.has(pin.name) && !contains(family.keys, Names{pin.name}) ? 1 : 0;
  }
  for (const Names &spellings : family.keys) {
    // A value of 0 turns its setting off, which fits a family without it too.
    if (auto number = config.get(Key<double>{spellings});
        number.ok() && *number == 0)
      continue;
    fit += config.hasAny(spellings) ? 2 : -1;
    fit += config.has(spellings[0]) ? 1 : 0;
  }
  return fit;
}

/// Among equals, the one whose name starts alike, and then the one that others
/// are like.
static Result<std::string> findNearest(const Config &config,
                                       const Table &table) {
  const std::string &own = config.modelTypes.back();
  std::string nearest;
  std::tuple<int64_t, int64_t, int64_t> best;
  for (const auto &entry : table.builtIn.items()) {
    const std::string &type = entry.key();
    MOE_ASSIGN(Family family, table.read(type));
    MOE_ASSIGN(std::vector<const Json *> lineage, table.listLineage(type));
    std::optional<int64_t> fit = measureFit(config, family);
    if (!fit)
      continue;
    auto end = std::mismatch(own.begin(), own.end(), type.begin(), type.end());
    constexpr int64_t kTellingLetters = 3;
    decltype(best) rank{*fit, (end.first - own.begin()) / kTellingLetters,
                        -static_cast<int64_t>(lineage.size())};
    if (nearest.empty() || rank > best)
      std::tie(nearest, best) = std::tie(type, rank);
  }
  return nearest;
}

static Status refuseUnknown(const Config &config, const Table &table) {
  MOE_ASSIGN(std::string nearest, findNearest(config, table));
  std::string type = describeJson(config.modelTypes[0]);
  if (nearest.empty())
    return config.fail("unsupported 'model_type' ", type,
                       ", and its keys fit no known family. If it has experts, "
                       "describe it in a file for --families");
  return config.fail(
      "unsupported 'model_type' ", type, "; its keys are nearest to those of ",
      nearest, ". If its layer has a known formula, describe it in a file for ",
      "--families, starting from {", type, R"(: {"like": ")", nearest, "\"}}");
}

Status model::findFamily(const Config &config, Settings &settings) {
  MOE_TRY(config.get(Key<std::string>{{"model_type"}}));
  const Table table(config.families.get());
  // A multimodal model of any type may hold a text model that we know.
  const Names &types = config.modelTypes;
  auto type = std::find_if(types.begin(), types.end(),
                           [&](auto &each) { return table.isUsers(each); });
  if (type == types.end())
    type = std::find_if(types.begin(), types.end(), [&](auto &each) {
      return table.builtIn.contains(each);
    });
  if (type == types.end())
    return refuseUnknown(config, table);
  MOE_ASSIGN(Family family, table.read(*type));
  if (!family.refusal.empty())
    return config.fail("unsupported 'model_type' ", describeJson(*type), ": ",
                       family.refusal);
  Names &prefixes = family.tensors.layerPrefixes;
  if (family.tensors.isMultimodal || config.isNested)
    prefixes.insert(prefixes.end(),
                    {"language_model.model.layers.",
                     "model.language_model.layers.", "language_model.layers.",
                     "thinker.model.layers."});
  settings.family = std::make_shared<const Family>(std::move(family));
  settings.modelType = *type;
  return {};
}
