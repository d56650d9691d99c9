//===- Families.cpp - The table of model families -------------------------===//

#include "Families.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;

static MlpNames named(const std::string &prefix) {
  return {prefix + "gate_proj.weight", prefix + "up_proj.weight",
          prefix + "down_proj.weight"};
}

static MlpNames numbered(const std::string &prefix) {
  return {prefix + "w1.weight", prefix + "w3.weight", prefix + "w2.weight"};
}

/// The form that transformers 5 keeps in memory, and saves on request.
static MlpNames fused() {
  return {"experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"};
}

static Family mixtral() {
  Family family;
  family.modelType = "mixtral";
  family.numLayers = {{"num_hidden_layers"}, 32};
  family.hiddenSize = {{"hidden_size"}, 4096};
  family.expertWidth = {{"intermediate_size"}, 14336};
  family.numExperts = {{"num_local_experts", "num_experts"}, 8};
  family.routing.topK = {{"num_experts_per_tok"}, 2};
  family.tensors.blocks = {"block_sparse_moe.", "mlp."};
  family.tensors.expertLayouts = {numbered("experts.{e}."), fused()};
  return family;
}

static Family qwen3Moe() {
  Family family;
  family.modelType = "qwen3_moe";
  family.numLayers = {{"num_hidden_layers"}, 24};
  family.hiddenSize = {{"hidden_size"}, 2048};
  family.expertWidth = {{"moe_intermediate_size"}, 768};
  family.numExperts = {{"num_experts", "num_local_experts"}, 128};
  family.layers.step = {{"decoder_sparse_step"}, 1};
  family.layers.stepOffset = 1;
  family.layers.dense = {{"mlp_only_layers"}, IntegerList(), IntegerList()};
  family.routing.topK = {{"num_experts_per_tok"}, 8};
  family.routing.normalize = {{"norm_topk_prob"}, false, /*ifNull=*/false};
  family.tensors.expertLayouts = {named("experts.{e}."), fused()};
  return family;
}

static Family deepseekV3() {
  Family family;
  family.modelType = "deepseek_v3";
  family.numLayers = {{"num_hidden_layers"}, 61};
  family.hiddenSize = {{"hidden_size"}, 7168};
  family.expertWidth = {{"moe_intermediate_size"}, 2048};
  family.numExperts = {{"n_routed_experts", "num_local_experts"}, 256};
  family.numSharedExperts = {{"n_shared_experts"}, 1, /*ifNull=*/0};
  family.pinned = {{{"scoring_func"}, "sigmoid", "sigmoid"},
                   {{"topk_method"}, "noaux_tc", "noaux_tc"}};
  family.layers.first = {{"first_k_dense_replace"}, 3};
  family.layers.step = {{"moe_layer_freq"}, 1, /*ifNull=*/1};
  family.routing.scoring = Scoring::Sigmoid;
  family.routing.topK = {{"num_experts_per_tok"}, 8};
  family.routing.normalize = {{"norm_topk_prob"}, true, /*ifNull=*/false};
  family.routing.scale = {{"routed_scaling_factor"}, 2.5};
  family.routing.numGroups = {{"n_group"}, 8, /*ifNull=*/0};
  family.routing.numKeptGroups = {{"topk_group"}, 4};
  family.tensors.correction = "gate.e_score_correction_bias";
  family.tensors.expertLayouts = {named("experts.{e}."), fused()};
  family.tensors.shared = named("shared_experts.");
  return family;
}

ArrayRef<Family> importer::getFamilies() {
  static const Family families[] = {deepseekV3(), mixtral(), qwen3Moe()};
  return families;
}
