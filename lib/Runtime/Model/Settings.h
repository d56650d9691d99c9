//===- Settings.h - What a configuration says about a layer -----*- C++ -*-===//
//
// The importer builds a layer from these, and the library compares them with a
// module's. So nothing here may use LLVM.
//
//===----------------------------------------------------------------------===//

#ifndef RUNTIME_MODEL_SETTINGS_H
#define RUNTIME_MODEL_SETTINGS_H

#include "Family.h"
#include "MoeRuntime/DType.h"
#include "MoeRuntime/Formula.h"
#include "MoeRuntime/Quantisation.h"

namespace moert::model {

/// Those of the dialect.
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxExperts = 1 << 14;

enum class Scoring { Softmax, Sigmoid, SqrtSoftplus, SparseMixer };
enum class Activation {
  Gelu,
  TanhGelu,
  QuickGelu,
  Relu,
  SquaredRelu,
  Silu,
  Situ
};

/// What a configuration may write for each value of a setting.
template <typename T>
using Spellings = std::vector<std::pair<const char *, T>>;

/// The one table of activations' names.
Spellings<Activation> listActivations();

struct Groups {
  int64_t count, keep;
};

/// Checked for consistency.
struct Settings {
  std::shared_ptr<const Family> family;
  std::string modelType;
  int64_t layer = 0;
  int64_t numLayers = 0;
  /// The decoder layers that have experts, and the MTP layers that may.
  IntegerList moeLayers, mtpLayers;
  Activation activation = Activation::Silu;
  int64_t hiddenSize = 0;
  int64_t expertWidth = 0;
  int64_t numExperts = 0;
  int64_t firstExpert = 0;
  /// Each is 0 if the layer has no such thing.
  int64_t sharedWidth = 0;
  int64_t latentWidth = 0;
  int64_t hashTableRows = 0;
  int64_t routerWidth = 0;
  int64_t numIdentities = 0;
  int64_t numSkips = 0;
  /// Shared experts that are scored. `sharedWidth` is then that of each.
  int64_t numScored = 0;
  bool hasDenseBiases = false;
  bool hasCorrection = false;
  bool hasRouterBias = false;
  bool hasLatentNorm = false;
  /// Whether the router takes the state of the layer before.
  bool takesState = false;
  bool averagesShared = false;
  float softLimit = 1;
  float upSoftLimit = 0;
  /// Each is infinite if there is none.
  float limit = HUGE_VALF;
  float sharedLimit = HUGE_VALF;
  float normEpsilon = 0;
  Scoring scoring = Scoring::Softmax;
  int64_t topK = 0;
  bool normalize = false;
  float floor = 0;
  float jitter = 0;
  float scale = 1;
  std::optional<Groups> groups;
  std::optional<DType> dtype;

  /// What a token chooses from.
  int64_t getNumChoices() const {
    return numExperts + numIdentities + numSkips;
  }
};

/// Without a `layer`, takes the first MoE layer.
Result<Settings> readSettings(const Config &config,
                              std::optional<int64_t> layer);

/// Sets the family and the model's type. The user's families come first.
Status findFamily(const Config &config, Settings &settings);

/// Refuses a mistake in any of the user's `families`.
Result<std::shared_ptr<const UserFamilies>>
readUserFamilies(nlohmann::json families, const std::string &name);

/// A module keeps the user's families with its formula, under this name, so
/// that it can read their configurations too.
constexpr const char *kFamiliesSetting = "families";
Setting recordFamilies(const UserFamilies &families);

/// Sets the layer, and returns whether it is a hash layer.
Result<bool> chooseLayer(const Config &config, Settings &settings,
                         std::optional<int64_t> layer);

/// Of the names that a configuration may have for it, always the same.
const char *nameOf(Activation activation);
const char *nameOf(Scoring scoring);

/// `settings` must have been read from `config`.
Formula getFormula(const Config &config, const Settings &settings);

/// How the schemes of the layer's experts round their inputs.
Setting getRounding(const std::optional<Quantisation> &stated,
                    const Settings &settings);

/// The prefixes that the layer's tensors may have, the published one first.
Names listBlocks(const Settings &settings);

/// The layouts of the routed experts, numbered as the checkpoint has them.
std::vector<MlpNames> listExpertNames(const Settings &settings);

/// What a quantisation's configuration may call the module of a block's
/// `tensor`. The first expert stands for all, and `projection` is `gate`, `up`
/// or `down` for a routed one.
Names listModules(const Settings &settings, const std::string &tensor,
                  const std::string &projection);

/// Gives the layers that predict further tokens the numbers after the last
/// decoder layer, if the checkpoint counts them apart.
std::unique_ptr<TensorCatalog>
numberMtpLayers(std::unique_ptr<TensorCatalog> tensors,
                const std::string &configPath);

} // namespace moert::model

#endif // RUNTIME_MODEL_SETTINGS_H
