//===- Quantisation.cpp - Where a model states its quantisation -----------===//

#include "Readers.h"

#include <filesystem>

using namespace moert;
using namespace moert::quantised;
using Json = nlohmann::json;

/// Null if the configuration has none.
static Result<Section> findSection(const Section &root, const Section &text) {
  Section found{root.path, "", {}};
  // Early versions of compressed-tensors wrote the second key.
  for (const char *key : {"quantization_config", "compression_config"})
    for (const Section *level : {&text, &root}) {
      Section section = level->enter(key);
      if (found.values.is_null())
        found = section;
      else if (section.has("quant_method"))
        MOE_TRY(section.choose("quant_method", {found.get("quant_method")}));
    }
  // MLX's key.
  if (found.values.is_null())
    MOE_TRY(root.forbid({"quantization"}));
  return found;
}

static bool isModelOpt(const Section &section) {
  const Json method = section.get("quant_method");
  if (method.is_null())
    return section.has("quant_algo") || section.has("quantization");
  return method.is_string() &&
         method.get<std::string>().rfind("modelopt", 0) == 0;
}

static Result<Rules> readSection(const Section &section, const Section &model) {
  using Reader = std::function<Result<Rules>(const Section &)>;
  const std::pair<const char *, Reader> readers[] = {
      {"fp8", [&](const Section &own) { return readFp8(own, model); }},
      {"compressed-tensors", readCompressedTensors},
      {"gptq", readGptq},
      {"awq", readAwq},
      {"mxfp4",
       [](const Section &own) {
         return addIgnored(own, {{getAll(), Scheme::mx(Method::Mxfp4)}});
       }},
      {"modelopt", readModelOpt},
      {"mxfp8", readMxfp8},
      {"w4afp8", readW4aFp8},
      {"auto-round", readAutoRound},
      {"auto_round", readAutoRound},
      {"intel/auto-round", readAutoRound}};
  std::vector<Json> methods;
  for (const auto &reader : readers)
    methods.emplace_back(reader.first);
  MOE_ASSIGN(size_t method,
             section.choose("quant_method", methods, /*isRequired=*/true));
  return readers[method].second(section);
}

/// The file `name` beside the configuration; null if there is none.
static Result<Section> readSideFile(const Section &section, const char *name) {
  namespace fs = std::filesystem;
  const fs::path path = fs::path(section.path).replace_filename(name);
  Section file{path, "", {}};
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(path, ignored))) {
    MOE_ASSIGN(file.values, readJsonFile(path));
  }
  return file;
}

/// GPTQ's and AWQ's writers may state the format in a file of their own.
static Status checkSideFiles(const Section &section, bool isStated) {
  for (const char *name : {"quantize_config.json", "quant_config.json",
                           "quantization_config.json"}) {
    MOE_ASSIGN(Section file, readSideFile(section, name));
    if (!isStated && !file.values.empty())
      return fail(file.path, " says that the model is quantised, but ",
                  section.path,
                  " has no 'quantization_config'; state the format there, "
                  "with its 'quant_method'");
    if (section.get("quant_method") != "gptq" ||
        !(file.has("checkpoint_format") || file.has("format")))
      continue;
    MOE_ASSIGN(bool isV1, isGptqV1(section));
    MOE_ASSIGN(bool isV1There, isGptqV1(file));
    if (isV1 != isV1There)
      return fail(file.path, " and ", section.path,
                  " disagree on whether 'checkpoint_format' is gptq or "
                  "gptq_v2");
  }
  return {};
}

static Section enterModelOpt(const Section &section) {
  return section.has("quantization") ? section.enter("quantization") : section;
}

/// `side` is hf_quant_config.json. Without an algorithm, ModelOpt has quantised
/// only the attention's cache.
static Result<Rules> readRules(const Section &section, const Section &side,
                               const Section &model) {
  const Json algorithm = side.get("quant_algo");
  if (section.values.is_null() || isModelOpt(section)) {
    const Section own = enterModelOpt(section);
    if (algorithm.is_null())
      return own.has("quant_algo") || own.has("config_groups")
                 ? readModelOpt(own)
                 : Rules();
    if (own.get("quant_algo", algorithm) != algorithm)
      return fail(side.path, " and ", section.path,
                  " disagree on 'quant_algo'");
    MOE_ASSIGN(Rules rules, readModelOpt(side));
    return addIgnored(own, std::move(rules));
  }
  const Json method = section.get("quant_method");
  const Json implied = method == "w4afp8"  ? "MIXED_PRECISION"
                       : method == "mxfp8" ? "MXFP8"
                                           : section.get("quant_algo", "FP8");
  MOE_ASSIGN(Rules rules, readSection(section, model));
  if (!algorithm.is_null() &&
      (algorithm != implied ||
       (method != "fp8" && method != "w4afp8" && method != "mxfp8")))
    return side.refuse("quant_algo", "none, as " + section.path +
                                         " states the 'quant_method' " +
                                         describeJson(method));
  return rules;
}

static Result<std::optional<Quantisation>> readRoot(const Section &root,
                                                    bool isFile) {
  Section text = root;
  for (const char *key : kTextConfigKeys)
    if (text.get(key).is_object())
      text = text.enter(key);
  MOE_ASSIGN(Section section, findSection(root, text));
  Section side;
  if (isFile) {
    MOE_ASSIGN(side, readSideFile(section, "hf_quant_config.json"));
  }
  MOE_ASSIGN(Rules rules, readRules(section, enterModelOpt(side),
                                    text.has("expert_dtype") ? text : root));
  if (isFile)
    MOE_TRY(checkSideFiles(section, !rules.empty()));
  if (rules.empty())
    return std::nullopt;
  if (std::none_of(rules.begin(), rules.end(),
                   [](const Rule &rule) { return rule.scheme; }))
    for (const Rule &rule : rules)
      if (rule.refusal)
        return *rule.refusal;
  return Quantisation{root.path, std::move(rules)};
}

Result<std::optional<Quantisation>>
Quantisation::read(const std::string &configPath) {
  MOE_ASSIGN(Json values, readJsonFile(configPath));
  return readRoot({configPath, "", std::move(values)}, /*isFile=*/true);
}

Result<std::optional<Quantisation>> Quantisation::parse(const std::string &name,
                                                        const Json &content) {
  return readRoot({name, "", content}, /*isFile=*/false);
}
