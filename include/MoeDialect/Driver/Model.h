//===- Model.h - A layer in logical ops, with its weights -------*- C++ -*-===//

#ifndef MOEDIALECT_DRIVER_MODEL_H
#define MOEDIALECT_DRIVER_MODEL_H

#include "MoeDialect/Import/Import.h"
#include "MoeDialect/Transforms/Passes.h"
#include "MoeRuntime/Manifest.h"
#include "MoeRuntime/WeightChecks.h"
#include "llvm/Support/SourceMgr.h"

#include <variant>

namespace mlir::moe::driver {

using moert::Result;
using moert::Status;

/// A layer that is written in the moe dialect.
struct IrFile {
  std::string path;
  /// A safetensors file or a checkpoint's folder; empty for none.
  std::string weights{};
};

/// A checkpoint's folder, or a lone config.json.
struct CheckpointFiles {
  std::string path;
  ImportOptions options{};
  /// Whether a folder must hold weights. If it has any, the layer follows their
  /// names and formats either way.
  bool needsWeights = false;
};

/// A checkpoint in the caller's memory, with `options.config` for its
/// config.json. Only the names, types and shapes of its tensors are read.
struct DescribedCheckpoint {
  std::shared_ptr<const moert::TensorCatalog> tensors;
  ImportOptions options{};
};

/// The same for experts that have no configuration.
struct DescribedExperts {
  std::shared_ptr<const moert::TensorCatalog> tensors;
  StackedExperts experts{};
};

using ModelSource = std::variant<IrFile, CheckpointFiles, DescribedCheckpoint,
                                 DescribedExperts>;

struct ModelRequest {
  ModelSource source;
  /// Whether to keep just the routed experts, which take ids and weights.
  bool expertsOnly = false;
  /// The routing that becomes further arguments or results.
  MoeExposeRoutingOptions routing;
  /// Of the random weights that a source without values gets.
  uint64_t seed = 0;
};

struct Model {
  OwningOpRef<ModuleOp> module;
  std::unique_ptr<moert::TensorSource> weights;
  bool hasRandomWeights = false;
  /// Whether the layer quantises weights that the model has as floats.
  bool isConverted = false;
  bool isExpertsOnly = false;

  std::vector<moert::Manifest::Tokens> inputs;
  /// For each input.
  std::vector<moert::IdRange> idRanges;
  std::vector<moert::Manifest::Tokens> outputs;
  /// The rest are the routing that the request has exposed.
  size_t numOwnInputs = 0;
  size_t numOwnOutputs = 0;

  /// Of the first `moe.dispatch`, and the groups that its routing keeps some
  /// of.
  int64_t numExperts = 1;
  int64_t numGroups = 1;
  /// The layer's own `moe.max_tokens`, or 0.
  int64_t maxTokens = 0;

  /// Only a layer that was imported from a configuration has these.
  std::optional<int64_t> decoderLayer;
  moert::Formula formula;
  std::vector<int64_t> moeLayers;
  Modality modality;
};

/// `sources` keeps the text of an `IrFile`, for diagnostics.
Result<Model> loadModel(MLIRContext &context, llvm::SourceMgr &sources,
                        const ModelRequest &request);

/// The layer as text, less the decoder layer's number in its tensors' names. A
/// module that is compiled for one model serves all that have the same text.
std::string describeCode(const Model &model);

} // namespace mlir::moe::driver

#endif // MOEDIALECT_DRIVER_MODEL_H
