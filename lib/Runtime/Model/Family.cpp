//===- Family.cpp - Reading the description of a family -------------------===//

#include "Family.h"

#include "MoeTarget/ExpertNames.h"

#include "MoeRuntime/Json.h"

#include <cfloat>

using namespace moert;
using namespace moert::model;
using Json = nlohmann::json;

std::string model::join(const Names &names) {
  std::string text;
  for (const std::string &name : names)
    text += (text.empty() ? "" : ", ") + name;
  return text;
}

namespace {
/// One object of a description. Each method leaves its result as it is if the
/// field is absent, and keeps the first error for `finish`.
class Fields {
public:
  Fields(const Json &json, std::string name, Status &status)
      : json(json), name(std::move(name)), status(status) {
    if (!json.is_object() && !json.is_null())
      refuse("expected an object, found ", describeJson(json));
  }

  template <typename... Parts>
  void refuse(const Parts &...parts) {
    if (status.ok())
      status = fail(name, ": ", parts...);
  }

  /// Null if absent.
  const Json &find(const std::string &field) {
    known.push_back(field);
    auto found = json.find(field);
    return found == json.end() ? none : *found;
  }

  Fields enter(const std::string &field) {
    return {find(field), name + "." + field, status};
  }

  template <typename T>
  void read(const std::string &field, std::optional<T> &into) {
    const Json &value = find(field);
    if (value.is_null())
      return;
    if (const char *expected = findMismatch<T>(value))
      refuse("expected '", field, "' to be ", expected, ", found ",
             describeJson(value));
    else
      into = value.get<T>();
  }

  template <typename T>
  void read(const std::string &field, T &into) {
    std::optional<T> value;
    read(field, value);
    into = value.value_or(into);
  }

  /// One name needs no list.
  void read(const std::string &field, Names &into) {
    if (auto found = json.find(field); found == json.end() || found->is_array())
      read<Names>(field, into);
    else
      read(field, (into = Names(1))[0]);
  }

  void read(const std::string &field, std::vector<MlpNames> &into);
  void read(const std::string &field, std::vector<TensorName> &into);

  /// Refuses any field that has not been asked for.
  void finish() {
    for (const auto &entry : json.items())
      if (!contains(known, entry.key()))
        refuse("unknown field ", describeJson(entry.key()),
               "; expected one of ", join(known));
  }

  const Json &json;

private:
  MlpNames expand(const std::string &pattern);

  std::string name;
  Status &status;
  Names known;
  const Json none;
};

/// Reads the settings, which are constants or else lists of a configuration's
/// keys.
struct KeyReader {
  template <typename T>
  void operator()(const std::string &field, Key<T> &key) {
    if (const Json &value = fields.json.value(field, Json());
        value.is_array()) {
      key = {};
      fields.read(field, key.names);
      if (value.empty())
        fields.refuse("expected '", field, "' to name a key");
    } else {
      if (!value.is_null())
        key = {};
      fields.read(field, key.fallback);
    }
    if (key.names.empty())
      return;
    defaults.read(key.names[0], key.fallback);
    nulls.read(key.names[0], key.ifNull);
    key.isPerLayer = contains(perLayer, key.names[0]);
    keys.push_back(key.names);
  }

  Fields &fields;
  std::vector<Names> &keys;
  Fields defaults = fields.enter("defaults");
  Fields nulls = fields.enter("nulls");
  Names perLayer{};
};
} // namespace

/// The last braces hold the parts of the names of any gate, and of the up and
/// the down projection.
MlpNames Fields::expand(const std::string &pattern) {
  size_t open = pattern.rfind('{');
  size_t close = pattern.find('}', open);
  Names names;
  for (size_t at = open; close != std::string::npos && at < close;) {
    size_t next = pattern.find_first_of(",}", at + 1);
    names.push_back(pattern.substr(0, open) +
                    pattern.substr(at + 1, next - at - 1) +
                    pattern.substr(close + 1));
    at = next;
  }
  if (names.size() == 2)
    names.insert(names.begin(), "");
  if (names.size() == 3)
    return {names[0], names[1], names[2]};
  refuse("expected names such as experts.{e}.{gate,up,down}_proj.weight, with "
         "two or three in the last braces, found ",
         describeJson(pattern));
  return {};
}

void Fields::read(const std::string &field, std::vector<MlpNames> &into) {
  const Json &value = find(field);
  if (value.is_null())
    return;
  into.clear();
  for (const Json &given : value.is_array() ? value : Json::array({value})) {
    const Json entry = given.is_object() ? given : Json{{"names", given}};
    Fields layout(entry, name + "." + field, status);
    std::string pattern;
    layout.read("names", pattern);
    MlpNames &names = into.emplace_back(layout.expand(pattern));
    layout.read("transposed", names.isTransposed);
    layout.read("down_transposed", names.isDownTransposed);
    layout.read("interleaved", names.isInterleaved);
    layout.finish();
    if (names.gate.empty() != into[0].gate.empty())
      layout.refuse("expected all layouts to have a gate, or none");
    if (names.isInterleaved && names.gate != names.up)
      layout.refuse("only a gate that is one tensor with the up projection "
                    "can be interleaved");
  }
}

void Fields::read(const std::string &field, std::vector<TensorName> &into) {
  constexpr int64_t kMostParts = 64;
  const Json &value = find(field);
  if (value.is_null())
    return;
  into.clear();
  for (const Json &given : value.is_array() ? value : Json::array({value})) {
    if (!given.is_object() && !given.is_string())
      refuse("expected '", field, "' to be a string, found ",
             describeJson(given));
    const Json entry = given.is_object() ? given : Json{{"name", given}};
    Fields form(entry, name + "." + field, status);
    TensorName &tensor = into.emplace_back();
    form.read("name", tensor.name);
    if (field == "router") {
      form.read("transposed", tensor.isTransposed);
    } else {
      form.read("part", tensor.part);
      form.read("parts", tensor.numParts);
    }
    form.finish();
    if (tensor.name.empty() || tensor.part < 0 ||
        tensor.part >= tensor.numParts || tensor.numParts > kMostParts)
      form.refuse("expected a 'name', any 'parts' from 1 to ", kMostParts,
                  ", and any 'part' from 0 to one less");
    if (hasExpertMark(tensor.name))
      refuse("only 'experts' can hold {e}, but '", field, "' does");
  }
}

static void readLayers(KeyReader &key, LayerRules &rules) {
  Fields &fields = key.fields;
  key("enabled", rules.enabled);
  key("first_moe_layer", rules.first);
  key("last_moe_layer", rules.last);
  key("layer_step", rules.step);
  fields.read("step_offset", rules.stepOffset);
  if (rules.stepOffset < 0 || rules.stepOffset > INT32_MAX)
    fields.refuse("expected 'step_offset' to be from 0 to ", INT32_MAX);
  key("step_remainder", rules.remainder);
  key("dense_layers", rules.dense);
  fields.read("layer_kinds", rules.kinds);
  fields.read("moe_kinds", rules.moeKinds);
  fields.read("moe_layers", rules.listed);
  key("layer_flags", rules.flags);
  fields.read("hash_kind", rules.hashKind);
  key("hash_layers", rules.numHashLayers);
  // Any model may have these, so they tell nothing about its family.
  const size_t numKeys = key.keys.size();
  key("mtp_layers", rules.numMtpLayers);
  key.keys.resize(numKeys);
  fields.read("mtp_kinds", rules.mtpKinds);
}

static void readRouting(KeyReader &key, RoutingRules &rules) {
  key("scoring", rules.scoring);
  key("top_k", rules.topK);
  key("normalize", rules.normalize);
  key.fields.read("normalizes_softmax", rules.normalizesSoftmax);
  key("norm_order", rules.normOrder);
  key("floor", rules.floor);
  key("jitter", rules.jitter);
  key("scale", rules.scale);
  key("group_method", rules.method);
  key("groups", rules.numGroups);
  key("kept_groups", rules.numKeptGroups);
  key.fields.read("ranks_groups_by_two", rules.ranksGroupsByTwo);
  key.fields.read("weighs_input", rules.weighsInput);
  key("has_correction", rules.hasCorrection);
  key("has_router_bias", rules.hasBias);
  key("identity_experts", rules.numIdentities);
  key("skipping_experts", rules.numSkips);
  key("router_width", rules.mlpWidth);
}

static void readExperts(KeyReader &key, Family &family) {
  Fields &fields = key.fields;
  ExpertRules &rules = family.experts;
  key("activation", rules.activation);
  key("limit", rules.limit);
  fields.read("limits_activation", rules.limitsActivation);
  fields.read("zero_is_no_limit", rules.isZeroNoLimit);
  fields.read("up_offset", rules.upOffset);
  if (!(std::abs(rules.upOffset) <= FLT_MAX))
    fields.refuse("expected 'up_offset' to be finite in f32");
  fields.read("expert_biases", rules.haveBiases);
  key("soft_limit", rules.softLimit);
  key("up_soft_limit", rules.upSoftLimit);
  key("latent_width", rules.latentWidth);
  key("has_latent_norm", rules.hasLatentNorm);
  key("shared_expert_width", family.shared.unitWidth);
  key("shared_combination", family.shared.combination);
  fields.read("scores_shared", family.shared.areScored);
  key("shared_experts", family.shared.count);
  key("shared_width", family.shared.width);
  key("shared_limit", family.shared.limit);
  key("dense_biases", family.shared.hasBiases);
}

/// Whether it is words that each end in a dot, and of which none is a number.
static bool isPrefix(const std::string &text) {
  for (size_t at = 0; at < text.size(); ++at) {
    size_t end = text.find('.', at);
    if (end == std::string::npos ||
        text.find_first_not_of("0123456789", at) == end)
      return false;
    at = end;
  }
  return true;
}

static void readTensors(Fields fields, TensorNames &names) {
  auto read = [&](const char *field, Names &into, bool isNeeded = false) {
    fields.read(field, into);
    if (isNeeded && into.empty())
      fields.refuse("expected '", field, "' to hold a name");
    for (const std::string &name : into)
      if (hasExpertMark(name))
        fields.refuse("only 'experts' can hold {e}, but '", field, "' does");
  };
  read("layer_prefixes", names.layerPrefixes, /*isNeeded=*/true);
  // A module finds a layer's tensors by the first number in their names.
  for (const std::string &prefix : names.layerPrefixes)
    if (!isPrefix(prefix))
      fields.refuse("expected 'layer_prefixes' to end in a dot and hold no "
                    "number, found ",
                    describeJson(prefix));
  fields.read("multimodal", names.isMultimodal);
  read("blocks", names.blocks, /*isNeeded=*/true);
  read("owned", names.owned, /*isNeeded=*/true);
  fields.read("router", names.router);
  if (names.router.empty())
    fields.refuse("expected 'router' to hold a name");
  read("router_input", names.routerInput);
  read("router_state_scale", names.routerStateScale);
  read("router_mlp_norm", names.routerMlpNorm);
  read("router_layers", names.routerLayers);
  read("global_scale", names.globalScale);
  read("router_bias", names.routerBias);
  fields.read("correction", names.correction);
  read("expert_scale", names.expertScale);
  read("hash_table", names.hashTable);
  fields.read("experts", names.experts);
  if (names.experts.empty())
    fields.refuse("expected 'experts' to hold a layout");
  fields.read("shared", names.shared);
  for (const MlpNames &shared : names.shared)
    if (hasExpertMark(shared.up))
      fields.refuse("only 'experts' can hold {e}, but 'shared' does");
  read("shared_gate", names.sharedGate);
  read("to_latent", names.toLatent);
  read("latent_norm", names.latentNorm);
  read("from_latent", names.fromLatent);
  read("output_bias", names.outputBias);
  read("output_norm", names.outputNorm);
  read("router_norm", names.routerNorm);
  read("expert_norm", names.expertNorm);
  fields.finish();
}

static std::vector<Pin> readPins(const Fields &fields) {
  std::vector<Pin> pins;
  for (const auto &[name, given] : fields.json.items()) {
    Pin &pin = pins.emplace_back(Pin{name, {}});
    for (const Json &value : given.is_array() ? given : Json::array({given}))
      pin.values.push_back(value.dump());
  }
  return pins;
}

Result<Family> model::readFamily(const Json &description,
                                 const std::string &name) {
  Status status;
  Family family;
  Fields fields(description, name, status);
  fields.find("like");
  fields.find("note");
  fields.read("refused", family.refusal);
  KeyReader key{fields, family.keys};
  fields.read("per_layer", key.perLayer);
  key("layers", family.numLayers);
  key("hidden_size", family.hiddenSize);
  key("expert_width", family.expertWidth);
  key("experts", family.numExperts);
  key("first_expert", family.firstExpert);
  fields.read("token_types", family.tokenTypes);
  fields.read("takes_images", family.takesImages);
  key("vocabulary", family.vocabulary);
  key("norm_epsilon", family.normEpsilon);
  readLayers(key, family.layers);
  readRouting(key, family.routing);
  readExperts(key, family);
  readTensors(fields.enter("tensors"), family.tensors);
  family.pins = readPins(fields.enter("pins"));
  fields.finish();
  MOE_TRY(status);
  return family;
}
