//===- TensorNames.cpp - Where a checkpoint has a layer -------------------===//

#include "MoeRuntime/MatrixView.h"
#include "MoeTarget/ExpertNames.h"
#include "Settings.h"

#include <charconv>

using namespace moert;
using namespace moert::model;

/// Under these, MTP layers count from 0.
static constexpr const char *kMtpPrefixes[] = {
    "mtp.layers.", "model.mtp.layers.", "language_model.mtp.layers.",
    "model.mtp_layers.", "mtp."};

Names model::listBlocks(const Settings &settings) {
  Names blocks;
  for (const std::string &prefix : settings.family->tensors.layerPrefixes)
    for (const std::string &block : settings.family->tensors.blocks)
      blocks.push_back(prefix + std::to_string(settings.layer) + "." + block);
  return blocks;
}

std::vector<MlpNames> model::listExpertNames(const Settings &settings) {
  std::vector<MlpNames> layouts = settings.family->tensors.experts;
  for (MlpNames &layout : layouts)
    for (std::string *name : {&layout.gate, &layout.up, &layout.down})
      *name = skipExperts(*name, settings.firstExpert);
  return layouts;
}

Names model::listModules(const Settings &settings, const std::string &tensor,
                         const std::string &projection) {
  Names own{tensor};
  constexpr std::string_view kWeight = ".weight";
  if (size_t at = tensor.rfind(kWeight); at + kWeight.size() == tensor.size())
    own[0].erase(at);
  // Writers take stacked experts apart, and give them the usual names.
  if (hasExpertMark(own[0]))
    own[0] = nameExpert(own[0], 0);
  else if (!projection.empty())
    own.insert(own.begin(), "experts.0." + projection + "_proj");
  Names blocks = listBlocks(settings), modules;
  if (int64_t index = settings.layer - settings.numLayers; index >= 0)
    for (const char *prefix : kMtpPrefixes)
      for (const std::string &block : settings.family->tensors.blocks)
        blocks.push_back(prefix + std::to_string(index) + "." + block);
  for (const std::string &block : blocks)
    for (const std::string &name : own)
      modules.push_back(block + name);
  return modules;
}

namespace {
/// A name whose first number is past the last decoder layer means that of an
/// MTP layer, whatever comes before the number.
class MtpCatalog : public TensorCatalog {
public:
  MtpCatalog(std::unique_ptr<TensorCatalog> stored, std::string mtpPrefix,
             int64_t numLayers)
      : stored(std::move(stored)), mtpPrefix(std::move(mtpPrefix)),
        numLayers(numLayers) {}

  const std::string &getPath() const override { return stored->getPath(); }
  bool contains(const std::string &name) const override {
    return stored->contains(resolve(name));
  }
  Names getNames(std::string_view prefix) const override {
    const std::string own = resolve(std::string(prefix));
    Names names = stored->getNames(own);
    for (std::string &name : names)
      name.replace(0, own.size(), prefix);
    return names;
  }
  Result<StoredTensor> describe(const std::string &name) const override {
    return stored->describe(resolve(name));
  }
  Status check(const std::string &name, const Shape &shape) const override {
    return stored->check(resolve(name), shape);
  }
  Status readRuns(const std::string &name, const Shape &shape, const Runs &runs,
                  DType type, void *into) const override {
    return stored->readRuns(resolve(name), shape, runs, type, into);
  }
  Status readQuantised(const QuantisedRequest &request,
                       QuantisedPart &result) const override {
    return stored->readQuantised({resolve(request.matrix), request.format,
                                  request.rows, request.columns,
                                  request.needsValues},
                                 result);
  }
  Result<float> readInputScale(const MatrixView &matrix) const override {
    return stored->readInputScale(resolve(matrix));
  }

private:
  std::string resolve(const std::string &name) const {
    for (size_t at = 0; (at = name.find('.', at)) != std::string::npos; ++at) {
      int64_t layer = 0;
      auto [end, error] =
          std::from_chars(&name[at + 1], name.data() + name.size(), layer);
      if (error == std::errc() && *end == '.')
        return layer < numLayers
                   ? name
                   : mtpPrefix + std::to_string(layer - numLayers) + end;
    }
    return name;
  }
  MatrixView resolve(MatrixView matrix) const {
    matrix.name = resolve(matrix.name);
    return matrix;
  }

  std::unique_ptr<TensorCatalog> stored;
  std::string mtpPrefix;
  int64_t numLayers;
};
} // namespace

/// A family that only the user describes may still have the usual key.
static Result<int64_t> countLayers(const std::string &configPath) {
  MOE_ASSIGN(Config config, Config::read(configPath));
  if (Result<Settings> settings = readSettings(config, std::nullopt);
      settings.ok())
    return settings->numLayers;
  return config.get(Family().numLayers, 1, INT32_MAX);
}

std::unique_ptr<TensorCatalog>
model::numberMtpLayers(std::unique_ptr<TensorCatalog> tensors,
                       const std::string &configPath) {
  for (std::string prefix : kMtpPrefixes) {
    if (tensors->getNames(prefix + "0.").empty() &&
        tensors->getNames(prefix + "1.").empty())
      continue;
    if (Result<int64_t> count = countLayers(configPath); count.ok())
      return std::make_unique<MtpCatalog>(std::move(tensors), prefix, *count);
  }
  return tensors;
}
