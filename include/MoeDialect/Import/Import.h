//===- Import.h - From a Hugging Face model to the moe dialect --*- C++ -*-===//

#ifndef MOEDIALECT_IMPORT_IMPORT_H
#define MOEDIALECT_IMPORT_IMPORT_H

#include "MoeRuntime/Checkpoint.h"
#include "MoeRuntime/Formula.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

namespace mlir::moe {

/// The input of a router that takes the state of the layer before.
constexpr const char *kRouterStates = "router_states";

struct ImportOptions {
  /// The decoder layer, counted from 0. Default: the first MoE layer.
  std::optional<int64_t> layer;
  /// The type of the activations. Default: the configuration's, else that of
  /// the stored experts, else bf16.
  std::optional<moert::DType> dtype;
  /// What the experts of an unquantised model are converted to while loading.
  std::optional<moert::WeightFormat> quantize{};
  /// The content of config.json. With it no file is read, and the path only
  /// names the configuration in errors.
  std::shared_ptr<const nlohmann::json> config{};
  /// Whether the checkpoint's tensors become parameters, which are read in
  /// place.
  bool inPlace = false;
  /// Whether quantised experts get inputs of e4m3, if their format asks for
  /// none.
  bool fp8Activations = false;
  /// The path of a file that describes further families.
  std::optional<std::string> families{};
};

/// For a model that gives text and images to different layers.
struct Modality {
  /// The tensor that is not 0 for the tokens of images; empty for other models.
  std::string tokenTypes;
  bool takesImages = false;
};

struct ImportedLayer {
  OwningOpRef<ModuleOp> module;
  int64_t layer;
  std::string modelType;
  moert::Formula formula{};
  /// All that have experts. MTP layers count if the checkpoint has them.
  std::vector<int64_t> moeLayers{};
  Modality modality{};
};

/// Builds one MoE layer as `func.func @layer`, and checks it against the
/// names and shapes in `checkpoint`, whose data it does not read. With a null
/// `checkpoint` the layer comes from the configuration alone.
moert::Result<ImportedLayer> importLayer(MLIRContext &context,
                                         const std::string &configPath,
                                         const moert::TensorCatalog *checkpoint,
                                         const ImportOptions &options);

/// A function of f32 values. Its arguments are numbered from 0, and the values
/// of its steps after them.
struct ScalarFunction {
  struct Step {
    /// `constant`; `add`, `sub`, `mul`, `div`, `min` or `max`; or `neg`, `erf`,
    /// `tanh`, `sigmoid` or an activation's name.
    std::string op;
    /// The numbers of earlier values.
    std::vector<int64_t> operands;
    /// Of a constant.
    double value = 0;
  };
  int64_t numArguments = 2;
  std::vector<Step> steps;
  int64_t result = 0;
};

/// How the tensors of stacked experts hold quantised values. The fields mean
/// what they do in Python's `Format`.
struct StoredFormat {
  moert::Codec codec = moert::Codec::E4M3;
  int64_t blockRows = 1;
  int64_t blockColumns = 0;
  bool isAwq = false;
  bool hasZerosLessOne = false;
  std::optional<moert::WeightFormat::Inputs> inputs{};
};

/// The fields mean what they do in Python's `Routing`.
struct StackedRouting {
  std::string scoring = "softmax";
  bool normalize = true;
  double scale = 1;
  /// 0 without groups.
  int64_t numGroups = 0;
  int64_t numKeptGroups = 0;
  bool ranksGroupsByTwo = true;
};

/// Who owns the weights: the loader packs them, or they are parameters.
enum class Storage : uint8_t { Loaded, InPlace, Repacked, Compact };

/// What the shapes of stacked tensors leave open about a layer. The tensors are
///
///   gate_up  [experts, 2 * width, hidden], or half of that without a gate
///   down     [experts, hidden, width], whose type is the layer's
///
/// and any of the others that docs/experts.md lists. Without a `routing` the
/// layer takes `topk_ids` and `topk_weights`. With one it takes
/// `router_logits`, unless it has a `router`.
struct StackedExperts {
  int64_t topK = 1;
  /// As a configuration's `hidden_act` names it.
  std::string activation = "silu";
  /// In its place: the hidden value, from any gate and the up projection.
  std::optional<ScalarFunction> function{};
  /// Whether the gate's rows alternate with the others, or else come first.
  bool isInterleaved = false;
  /// Whether the experts' matrices are `[in, out]`.
  bool isTransposed = false;
  std::optional<StackedRouting> routing{};
  /// Whether a routing weight multiplies its expert's input.
  bool weighsInput = false;
  /// Of the output, and whether that is a sum over each token's choices.
  double scale = 1;
  bool combines = true;
  Storage storage = Storage::Loaded;
  /// Only parameters can have the first. The second converts floats.
  std::optional<StoredFormat> format{};
  std::optional<moert::WeightFormat> quantize{};
  /// Of the tokens, the ids, and the routing weights or logits.
  std::optional<moert::DType> dtype{};
  moert::DType idsType = moert::DType::I32;
  moert::DType routingType = moert::DType::F32;
};

/// Refuses a description that contradicts itself or the experts' shapes, as
/// `importExperts` does first. Builds nothing.
moert::Status checkExperts(const StackedExperts &experts,
                           const moert::TensorCatalog &tensors);

/// Builds `func.func @layer`, and reads no data of the `tensors`.
moert::Result<OwningOpRef<ModuleOp>>
importExperts(MLIRContext &context, const StackedExperts &experts,
              const moert::TensorCatalog &tensors);

} // namespace mlir::moe

#endif // MOEDIALECT_IMPORT_IMPORT_H
