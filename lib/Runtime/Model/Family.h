//===- Family.h - What differs between model families -----------*- C++ -*-===//

#ifndef RUNTIME_MODEL_FAMILY_H
#define RUNTIME_MODEL_FAMILY_H

#include "Config.h"

#include <algorithm>
#include <cmath>

namespace moert::model {

/// Alternatives, the published one first. The checkpoint decides.
using Names = std::vector<std::string>;

/// The tensor names of one MLP, or of one for each expert if they hold `{e}`.
/// Where `gate` and `up` are one tensor, the gate's rows come first, unless
/// they are interleaved. A bias has its weight's name, with `.bias` for
/// `.weight` or else with `_bias` added.
struct MlpNames {
  /// Empty if the MLP is not gated.
  std::string gate;
  std::string up, down;
  bool isTransposed = false;
  bool isInterleaved = false;
  /// Whether the down projection is `[in, out]`, whatever the others are.
  bool isDownTransposed = false;
};

/// A tensor that may hold its matrix as `[in, out]`, or of which only one
/// part is wanted.
struct TensorName {
  std::string name;
  bool isTransposed = false;
  int64_t part = 0;
  int64_t numParts = 1;
};

/// Layer L is an MoE layer if it passes all of these.
struct LayerRules {
  Key<bool> enabled{{}, true};
  /// L is at least `first`, and at most `last` unless that is -1.
  Key<int64_t> first{{}, 0};
  Key<int64_t> last{{}, -1};
  /// Dividing L + `stepOffset` by this leaves `remainder`.
  Key<int64_t> step{{}, 1};
  int64_t stepOffset = 0;
  Key<int64_t> remainder{{}, 0};
  /// L is not among these.
  Key<IntegerList> dense{{}, IntegerList()};
  /// The first of these that is present replaces the rules above: each layer's
  /// kind, the MoE layers, or for each layer whether it is one.
  Names kinds;
  Names moeKinds{"sparse"};
  std::string listed;
  Key<IntegerList> flags{{}, IntegerList()};
  /// Such layers take their experts from a table: by kind, or else the first.
  std::string hashKind;
  Key<int64_t> numHashLayers{{}, 0};
  /// The modules that predict further tokens. Each is one layer with experts,
  /// unless the first of `mtpKinds` that is present lists its layers.
  Key<int64_t> numMtpLayers{
      {"num_nextn_predict_layers", "mtp_num_hidden_layers"}, 0, 0};
  Names mtpKinds;
};

struct RoutingRules {
  /// `softmax`, `sigmoid`, `sqrtsoftplus` or `sparsemixer`.
  Key<std::string> scoring{{}, "softmax"};
  Key<int64_t> topK{{"num_experts_per_tok"}};
  Key<bool> normalize{{}, true};
  /// Whether a softmax is normalised, whatever `normalize` says.
  bool normalizesSoftmax = false;
  /// Of the norm that normalises: 1, or 0 for none.
  Key<double> normOrder{{}, 1.0};
  /// Of the sum that normalises; 0 for none.
  Key<double> floor{{}, 0.0};
  /// Half of the margin of `sparsemixer`.
  Key<double> jitter{{}, 0.0};
  Key<double> scale{{}, 1.0};
  /// Experts are grouped if this is `group_limited_greedy`, and not if `greedy`
  /// or if there are 0 groups.
  Key<std::string> method{{}, "group_limited_greedy"};
  Key<int64_t> numGroups{{}, 0};
  Key<int64_t> numKeptGroups{{}, 0};
  /// Whether a group ranks by the sum of its best two, and not by its best.
  bool ranksGroupsByTwo = true;
  /// Whether a weight multiplies its expert's input, and not its output.
  bool weighsInput = false;
  /// Whether the biases that the family names are there.
  Key<bool> hasCorrection{{}, true};
  Key<bool> hasBias{{}, true};
  /// The choices after the experts, which give the token itself, or nothing.
  Key<int64_t> numIdentities{{}, 0};
  Key<int64_t> numSkips{{}, 0};
  /// The width of a router that is an MLP; 0 for one matrix.
  Key<int64_t> mlpWidth{{}, 0};
};

/// The hidden value is `act(min(gate, limit)) * (clamp(up, limit) + upOffset)`,
/// or `act(up)` without a gate.
struct ExpertRules {
  Key<std::string> activation{{"hidden_act"}, "silu"};
  Key<double> limit{{}, HUGE_VAL};
  /// Whether the gate is limited after the activation instead.
  bool limitsActivation = false;
  bool isZeroNoLimit = false;
  double upOffset = 0;
  /// For `situ`: x becomes `limit * tanh(x / limit)`, unless that is 0.
  Key<double> softLimit{{}, 1.0};
  Key<double> upSoftLimit{{}, 0.0};
  bool haveBiases = false;
  /// The width that they work in, between two projections; 0 for none.
  Key<int64_t> latentWidth{{}, 0};
  Key<bool> hasLatentNorm{{}, true};
};

struct SharedRules {
  /// Its width is `width`, plus `count` times `unitWidth` or, if that is 0, the
  /// width of a routed expert.
  Key<int64_t> count{{}, 0};
  Key<int64_t> unitWidth{{}, 0};
  Key<int64_t> width{{}, 0};
  /// 0 for none. Without a value it has the limit of the routed experts.
  Key<double> limit;
  /// Also for the latent projections.
  Key<bool> hasBiases{{}, false};
  /// `sum`, or `average` for half of that.
  Key<std::string> combination{{}, "sum"};
  /// Whether they are `count` experts, with the router's last rows, whose
  /// scores are normalised together with those of a token's choices.
  bool areScored = false;
};

/// A tensor's full name is a layer prefix, the layer's number and a dot, a
/// block, and one of the other names. A family lacks those that are empty.
struct TensorNames {
  Names layerPrefixes{"model.layers.", "layers."};
  /// Whether its layers may also lie within a multimodal model.
  bool isMultimodal = false;
  Names blocks{"mlp."};
  /// Within the block, a tensor with one of these prefixes must be used.
  Names owned{""};
  std::vector<TensorName> router{{"gate.weight"}};
  std::vector<TensorName> correction;
  Names routerBias, expertScale, globalScale, hashTable;
  /// Before the `router` of an MLP: a projection, to which the state times its
  /// scale is added, an RMS norm, and layers with GELU. All have biases.
  Names routerInput, routerStateScale, routerMlpNorm;
  /// Not alternatives, but each in turn.
  Names routerLayers;
  std::vector<MlpNames> experts{
      {"experts.{e}.gate_proj.weight", "experts.{e}.up_proj.weight",
       "experts.{e}.down_proj.weight"},
      {"experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"}};
  std::vector<MlpNames> shared;
  /// A row whose sigmoid multiplies the shared expert.
  Names sharedGate;
  Names toLatent, latentNorm, fromLatent;
  /// Of the whole result.
  Names outputBias, outputNorm;
  /// With these the layer starts with an RMS norm. The router sees it times the
  /// first and over the root of the width; the experts, times the second.
  Names routerNorm, expertNorm;
};

struct Family {
  /// Why its layer cannot be built; empty if it can.
  std::string refusal;
  /// The spellings of each key that it reads.
  std::vector<Names> keys;
  Key<int64_t> numLayers{{"num_hidden_layers"}};
  Key<int64_t> hiddenSize{{"hidden_size"}};
  Key<int64_t> expertWidth{{"moe_intermediate_size"}};
  Key<int64_t> numExperts{{"num_experts", "num_local_experts"}};
  /// Its number in the names of the tensors.
  Key<int64_t> firstExpert{{}, 0};
  Key<int64_t> vocabulary{{}, 1};
  Key<double> normEpsilon{{}, 0.0};
  /// Implementations disagree on what any other value means.
  std::vector<Pin> pins;
  /// The input that is not 0 for the tokens of images, if they have a layer of
  /// their own, and whether this is that layer.
  std::string tokenTypes;
  bool takesImages = false;
  LayerRules layers;
  RoutingRules routing;
  ExpertRules experts;
  SharedRules shared;
  TensorNames tensors;
};

/// Reads a description, as docs/families.md defines them, that has all that it
/// inherits. Errors start with `name`.
Result<Family> readFamily(const nlohmann::json &description,
                          const std::string &name);

/// With commas between them.
std::string join(const Names &names);

template <typename Range, typename T>
bool contains(const Range &range, const T &value) {
  return std::find(range.begin(), range.end(), value) != range.end();
}

} // namespace moert::model

#endif // RUNTIME_MODEL_FAMILY_H
