//===- Steps.h - The steps of an import -------------------------*- C++ -*-===//
//
//   config.json -> readSettings -> findWeights -> chooseFormats -> buildModule
//
// Stacked experts have no configuration, and go straight to the last step.
//
//===----------------------------------------------------------------------===//

#ifndef MOE_IMPORT_STEPS_H
#define MOE_IMPORT_STEPS_H

#include "Activations.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeRuntime/Quantisation.h"
#include "Runtime/Model/Settings.h"

namespace mlir::moe::importer {

using moert::model::Config;
using moert::model::MlpNames;
using moert::model::Names;
using moert::model::Settings;
using moert::model::TensorNames;

static_assert(kMaxWidth == moert::model::kMaxWidth &&
              kMaxExperts == moert::model::kMaxExperts);

enum class Role { Router, Vector, Projection, Table };

/// The makings of a `#moe.view`.
struct View {
  std::string tensor;
  Plane plane = Plane::Values;
  /// For experts, rows and columns.
  std::array<int64_t, 3> strides{};
  int64_t firstRow = 0;
  int64_t rowStep = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t width = 0;
  bool isShuffled = false;
  int64_t addend = 0;
};

/// The makings of a `moe.weight`.
struct Weight {
  std::string symbol;
  Role role;
  moert::Shape shape;
  std::string source;
  int64_t part = 0;
  int64_t numParts = 1;
  bool isTransposed = false;
  bool isInterleaved = false;
  /// The narrowest type, up to f32, that holds all of its stored values.
  moert::DType storedType = moert::DType::BF16;
  /// Whether the checkpoint has it quantised, and the format that it is kept
  /// in, if any.
  bool isQuantised = false;
  std::optional<moert::WeightFormat> format{};
  bool isExpert = false;
  /// Empty unless it is in parameters.
  std::vector<View> views{};
  bool isRepacked = false;
  bool isCompact = false;
  /// The parts that it takes.
  int64_t span = 1;
  /// The matrices after its own in a stack.
  int64_t spare = 0;

  /// Of one part.
  int64_t getPartRows() const { return shape[shape.size() == 3] / span; }
};

/// Lists the layer's weights, and checks that they account for exactly the
/// tensors of its block. Without a checkpoint they get the published names.
moert::Result<std::vector<Weight>>
findWeights(const Settings &settings, const moert::TensorCatalog *checkpoint);

/// Under the names that match the most of the checkpoint's tensors.
std::vector<Weight> listWeights(const Settings &settings,
                                const moert::TensorCatalog *checkpoint);
bool hasTensors(const Settings &settings,
                const moert::TensorCatalog &checkpoint);
std::vector<std::string> getTensorNames(const Weight &weight);

/// The projections of an MLP whose `up` has the shape `inward`, each followed
/// by its bias if it `hasBiases`.
std::vector<Weight> listMlp(const std::string &symbolPrefix,
                            const std::string &block, const MlpNames &names,
                            const moert::Shape &inward, bool hasBiases);

/// The shape of each tensor that the weight is read from.
moert::Shape getTensorShape(const Weight &weight);

/// Without a checkpoint: gives the experts the formats that the configuration
/// states for their tensors.
moert::Status assumeFormats(std::vector<Weight> &weights, const Config &config,
                            const Settings &settings,
                            const std::optional<moert::Quantisation> &stated);

/// The one format that holds tensors of both; nothing if there is none.
std::optional<moert::WeightFormat> mergeFormats(const moert::WeightFormat &a,
                                                const moert::WeightFormat &b);

/// Settles how each weight is kept, and how its inputs are rounded.
void chooseFormats(std::vector<Weight> &weights,
                   const std::optional<moert::WeightFormat> &conversion,
                   moert::DType activationType);
/// Gives quantised experts inputs of e4m3, with a dynamic scale for each token.
moert::Status addFp8Inputs(std::vector<Weight> &weights,
                           moert::DType activationType);

/// Adds the weight's format, if it has one, to its op.
void declareFormat(WeightOp op, const Weight &weight);

/// Those of a tensor that is dense, unless it has its own.
moert::Shape getStrides(const moert::StoredTensor &tensor);

/// Puts a weight of floats, or a table, in the parameter that is its source.
moert::Status viewFloats(Weight &weight, const moert::TensorCatalog &tensors);

/// The shape of the values in a tensor of that format.
moert::Result<moert::Shape> getUnpackedShape(const StoredFormat &format,
                                             const std::string &name,
                                             const moert::StoredTensor &tensor);

/// Gives an expert's matrix that format, and a view of each of its planes.
moert::Status viewQuantised(Weight &weight, const StoredFormat &format,
                            const moert::TensorCatalog &tensors);

/// Declares the parameters that the weights' views name, and adds the views to
/// the module's weights.
moert::Status declareParameters(ModuleOp module, ArrayRef<Weight> weights,
                                const moert::TensorCatalog &tensors);

Type getElementType(Builder &b, moert::DType type);

/// For `stacked` experts, also what they say beyond the `settings`.
OwningOpRef<ModuleOp> buildModule(Location loc, const Settings &settings,
                                  ArrayRef<Weight> weights,
                                  moert::DType activationType,
                                  const StackedExperts *stacked = nullptr);

/// The dialect may have limits that the importer does not repeat.
moert::Status verifyLayer(ModuleOp module, const std::string &name);

} // namespace mlir::moe::importer

#endif // MOE_IMPORT_STEPS_H
