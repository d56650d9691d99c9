//===- CheckConfig.cpp - A module against a checkpoint's configuration ----===//

#include "MoeRuntime/Json.h"
#include "MoeRuntime/WeightChecks.h"
#include "Runtime/Api/Api.h"
#include "Runtime/Model/Settings.h"

using namespace moert;
using namespace moert::api;
using Ports = std::vector<Manifest::Tokens>;

/// A checkpoint may have MTP layers that its configuration does not count.
static Result<Formula> readFormula(const model::Config &config, int64_t layer,
                                   const std::optional<Quantisation> &stated) {
  Result<model::Settings> settings = readSettings(config, layer);
  if (auto first = readSettings(config, std::nullopt);
      !settings.ok() && first.ok() && layer >= first->numLayers)
    settings = readSettings(config, first->moeLayers.back());
  MOE_TRY(settings);
  Formula formula = getFormula(config, *settings);
  formula.push_back(getRounding(stated, *settings));
  return formula;
}

template <typename T>
static const T *findNamed(const std::vector<T> &all, std::string_view name) {
  auto found = std::find_if(all.begin(), all.end(),
                            [&](const T &each) { return each.name == name; });
  return found == all.end() ? nullptr : &*found;
}

/// Whether the caller gives what the setting would decide.
static bool isGiven(const Setting &setting, const Ports &inputs) {
  if (setting.part == Setting::Part::Choice)
    return findNamed(inputs, "topk_ids");
  return setting.part == Setting::Part::Weighting &&
         findNamed(inputs, "topk_weights");
}

/// `whose` ends in the words before an expected value.
static Status compare(const Formula &found, const Formula &expected,
                      const Ports &inputs, const std::string &whose) {
  for (const Setting &wanted : expected) {
    if (wanted.name == model::kFamiliesSetting)
      continue;
    const Setting *setting = findNamed(found, wanted.name);
    if (!setting)
      return fail("cannot be compared with the module's unknown setting '",
                  wanted.name, "', which needs a newer runtime");
    if (setting->value != wanted.value && !isGiven(*setting, inputs))
      return fail("has ", setting->name, " = ", setting->value, " (from ",
                  setting->keys, "), but ", whose, " ", wanted.value,
                  "; compile a module for this layer");
  }
  return {};
}

/// A module without a formula is taken to be right for the layer that its
/// tensors are named for, as far as its outputs do not show otherwise.
static Status compareUnrecorded(const ModuleData &data, const Formula &found,
                                const Formula &own, int64_t ownLayer) {
  const Manifest &manifest = data.manifest;
  // In later versions such a layer was written by hand, and may differ on
  // purpose.
  for (const char *name : {"topk_ids", "topk_weights"})
    if (const auto *port = findNamed(manifest.outputs, name);
        port && data.image.version == 1)
      MOE_TRY(compare(found, {{"top_k", std::to_string(port->width)}},
                      manifest.inputs, "the module has"));
  return compare(found, own, manifest.inputs,
                 "the module's own layer " + std::to_string(ownLayer) + " has");
}

Status ModuleData::checkConfig(const Description &checkpoint,
                               std::optional<int64_t> given) const {
  model::Config config = checkpoint.config;
  if (const Setting *own = findNamed(image.formula, model::kFamiliesSetting)) {
    const std::string name = "the module's families";
    MOE_ASSIGN(nlohmann::json families,
               parseJson(own->value, name, JsonSyntax::Strict));
    MOE_ASSIGN(config.families,
               model::readUserFamilies(std::move(families), name));
  }
  std::optional<int64_t> ownLayer = image.findLayer();
  if (!ownLayer)
    return {};
  int64_t layer = given.value_or(*ownLayer);
  Result<Formula> own = readFormula(config, *ownLayer, checkpoint.quantisation);
  // A layer is often written by hand because its model is of no known family.
  if (image.formula.empty() && !own.ok())
    return {};
  MOE_ASSIGN(Formula found,
             readFormula(config, layer, checkpoint.quantisation));
  Status same =
      image.formula.empty()
          ? compareUnrecorded(*this, found, *own, *ownLayer)
          : compare(found, image.formula, manifest.inputs, "the module has");
  return same.ok() ? same
                   : config.fail("layer ", layer, " ", same.error().message);
}

Status ModuleData::checkTables(const Manifest &named,
                               const TensorSource &source) const {
  const Setting *experts = findNamed(image.formula, "experts");
  for (const WeightRecipe &recipe : named.weights)
    if (experts && isInteger(recipe.type) && !recipe.isState)
      MOE_TRY(
          checkTable(source, recipe.sources[0].name, recipe.shape,
                     {-1, std::strtoll(experts->value.c_str(), nullptr, 10)}));
  return {};
}
