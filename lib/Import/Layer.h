//===- Layer.h - The steps of an import -------------------------*- C++ -*-===//
//
//   config.json -> readSettings -> findWeights -> buildModule
//
//===----------------------------------------------------------------------===//

#ifndef MOE_IMPORT_LAYER_H
#define MOE_IMPORT_LAYER_H

#include "Activations.h"
#include "Families.h"
#include "MoeRuntime/Checkpoint.h"

namespace mlir::moe::importer {

struct Groups {
  int64_t count, keep;
};

/// What the configuration says about one layer, checked for consistency.
struct Settings {
  const Family *family = nullptr;
  const Activation *activation = nullptr;
  int64_t layer = 0;
  int64_t hiddenSize = 0;
  int64_t expertWidth = 0;
  int64_t numExperts = 0;
  /// 0 without a shared expert.
  int64_t sharedWidth = 0;
  int64_t topK = 0;
  bool normalize = false;
  float scale = 1;
  std::optional<Groups> groups;
  std::optional<moert::DType> dtype;
};

/// Without a `layer`, takes the first MoE layer.
moert::Result<Settings> readSettings(const Config &config,
                                     std::optional<int64_t> layer);

enum class Role { Router, Correction, Projection };

/// The makings of a `moe.weight`.
struct Weight {
  std::string symbol;
  Role role;
  moert::Shape shape;
  std::string source;
  int64_t part = 0;
  int64_t numParts = 1;
  /// The narrowest type, up to f32, that holds all of its stored values.
  moert::DType storedType = moert::DType::BF16;
};

/// Lists the layer's weights, and checks that they account for exactly the
/// tensors of its block. Without a checkpoint they get the published names.
moert::Result<std::vector<Weight>>
findWeights(const Settings &settings, const moert::Checkpoint *checkpoint);

OwningOpRef<ModuleOp> buildModule(Location loc, const Settings &settings,
                                  ArrayRef<Weight> weights,
                                  moert::DType activationType);

} // namespace mlir::moe::importer

#endif // MOE_IMPORT_LAYER_H
