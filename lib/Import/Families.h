//===- Families.h - What differs between model families ---------*- C++ -*-===//

#ifndef MOE_IMPORT_FAMILIES_H
#define MOE_IMPORT_FAMILIES_H

#include "Config.h"
#include "MoeDialect/Moe/Moe.h"

namespace mlir::moe::importer {

/// The tensor names of one gated MLP, or of one for each expert if they hold
/// `{e}`. Where `gate` and `up` are one tensor, the gate's rows come first.
struct MlpNames {
  std::string gate, up, down;
};

/// Layer L is an MoE layer if it passes all of these.
struct LayerRules {
  /// L is at least this.
  Key<int64_t> first{{}, 0};
  /// This divides L + `stepOffset`.
  Key<int64_t> step{{}, 1};
  int64_t stepOffset = 0;
  /// L is not among these.
  Key<IntegerList> dense{{}, IntegerList()};
};

struct RoutingRules {
  Scoring scoring = Scoring::Softmax;
  Key<int64_t> topK;
  Key<bool> normalize{{}, true};
  Key<double> scale{{}, 1.0};
  /// A count of 0 means that the experts are not grouped.
  Key<int64_t> numGroups{{}, 0};
  Key<int64_t> numKeptGroups{{}, 0};
  GroupScore groupScore = GroupScore::Top2Sum;
};

/// A tensor's full name is a layer prefix, the layer's number and a dot, a
/// block, and one of the other names. Of several alternatives the checkpoint
/// decides; the first is the published one.
struct TensorNames {
  std::vector<std::string> layerPrefixes{"model.layers.", "layers."};
  std::vector<std::string> blocks{"mlp."};
  std::string router = "gate.weight";
  /// Empty if the family has no correction bias.
  std::string correction;
  std::vector<MlpNames> expertLayouts;
  MlpNames shared;
};

/// One `model_type`. The fallbacks of its keys are those of transformers.
struct Family {
  std::string modelType;
  Key<int64_t> numLayers;
  Key<int64_t> hiddenSize;
  Key<int64_t> expertWidth;
  Key<int64_t> numExperts;
  /// The shared expert is this many times as wide as a routed one.
  Key<int64_t> numSharedExperts{{}, 0};
  Key<std::string> activation{{"hidden_act"}, "silu"};
  /// Keys that must have their fallback value. Implementations disagree on
  /// what any other means, so it is refused.
  std::vector<Key<std::string>> pinned;
  LayerRules layers;
  RoutingRules routing;
  TensorNames tensors;
};

ArrayRef<Family> getFamilies();

} // namespace mlir::moe::importer

#endif // MOE_IMPORT_FAMILIES_H
