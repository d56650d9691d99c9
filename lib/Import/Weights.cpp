//===- Weights.cpp - Matching a layer to a checkpoint's tensors -----------===//

#include "Layer.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::Checkpoint;
using moert::DType;
using moert::Result;
using moert::Shape;
using moert::Status;
using Weights = std::vector<Weight>;

static constexpr llvm::StringLiteral kExpertMark = "{e}";

/// Adds the three projections of an MLP whose gate has the shape `inward`.
static void addMlp(Weights &weights, const std::string &symbolPrefix,
                   const std::string &block, const MlpNames &names,
                   const Shape &inward) {
  Shape outward = inward;
  std::swap(outward.back(), outward[outward.size() - 2]);
  int64_t numParts = names.gate == names.up ? 2 : 1;
  weights.push_back({symbolPrefix + "gate", Role::Projection, inward,
                     block + names.gate, 0, numParts});
  weights.push_back({symbolPrefix + "up", Role::Projection, inward,
                     block + names.up, numParts - 1, numParts});
  weights.push_back(
      {symbolPrefix + "down", Role::Projection, outward, block + names.down});
}

static Weights listWeights(const Settings &settings, const std::string &block,
                           const MlpNames &experts) {
  const TensorNames &names = settings.family->tensors;
  int64_t numExperts = settings.numExperts;
  int64_t hidden = settings.hiddenSize;
  Weights weights;
  weights.push_back(
      {"router", Role::Router, {numExperts, hidden}, block + names.router});
  if (!names.correction.empty())
    weights.push_back({"correction", Role::Correction, Shape{numExperts},
                       block + names.correction});
  addMlp(weights, "", block, experts,
         {numExperts, settings.expertWidth, hidden});
  if (settings.sharedWidth > 0)
    addMlp(weights, "shared_", block, names.shared,
           {settings.sharedWidth, hidden});
  return weights;
}

/// The prefixes that the layer's tensors may have, the published one first.
static std::vector<std::string> listBlocks(const Settings &settings) {
  std::vector<std::string> blocks;
  for (const std::string &prefix : settings.family->tensors.layerPrefixes)
    for (const std::string &block : settings.family->tensors.blocks)
      blocks.push_back(prefix + std::to_string(settings.layer) + "." + block);
  return blocks;
}

static std::vector<std::string> getTensorNames(const Weight &weight) {
  size_t mark = weight.source.find(kExpertMark);
  if (mark == std::string::npos)
    return {weight.source};
  std::vector<std::string> names(weight.shape.front(), weight.source);
  for (auto [expert, name] : llvm::enumerate(names))
    name.replace(mark, kExpertMark.size(), std::to_string(expert));
  return names;
}

static Shape getTensorShape(const Weight &weight) {
  Shape shape = weight.shape;
  if (StringRef(weight.source).contains(kExpertMark))
    shape.erase(shape.begin());
  if (weight.numParts > 1)
    shape[shape.size() - 2] *= weight.numParts;
  return shape;
}

/// Picks the names that match the most tensors, so that an error in a damaged
/// checkpoint is about the layout that it was meant to have. Shapes play no
/// part, since different layouts can have the same ones.
static Result<Weights> detectLayout(const Settings &settings,
                                    const Checkpoint &checkpoint) {
  Weights best;
  int64_t mostFound = 0;
  std::vector<std::string> blocks = listBlocks(settings);
  for (const std::string &block : blocks) {
    for (const MlpNames &experts : settings.family->tensors.expertLayouts) {
      Weights weights = listWeights(settings, block, experts);
      int64_t numFound = 0;
      for (const Weight &weight : weights)
        for (const std::string &name : getTensorNames(weight))
          numFound += checkpoint.contains(name);
      if (numFound > mostFound) {
        mostFound = numFound;
        best = std::move(weights);
      }
    }
  }
  if (mostFound == 0)
    return moert::fail("'", checkpoint.getPath(),
                       "' has no MoE tensors for layer ", settings.layer,
                       ", such as '", blocks.front(),
                       settings.family->tensors.router, "'");
  return best;
}

static Result<DType> findStoredType(const Weight &weight,
                                    const Checkpoint &checkpoint) {
  std::optional<DType> common;
  for (const std::string &name : getTensorNames(weight)) {
    MOE_ASSIGN(moert::StoredTensor tensor, checkpoint.describe(name));
    bool differs = common && *common != tensor.type;
    common = differs || tensor.type == DType::F64 ? DType::F32 : tensor.type;
  }
  return *common;
}

/// A tensor left over, such as a bias or a scale, means that the layer computes
/// something other than what the configuration says.
static Status checkTensors(const Settings &settings, const Weights &weights,
                           const Checkpoint &checkpoint) {
  llvm::StringSet<> used;
  for (const Weight &weight : weights) {
    Shape shape = getTensorShape(weight);
    for (const std::string &name : getTensorNames(weight)) {
      MOE_TRY(checkpoint.check(name, shape));
      used.insert(name);
    }
  }
  for (const std::string &block : listBlocks(settings))
    for (const std::string &name : checkpoint.getNames(block))
      if (!used.contains(name))
        return moert::fail(
            "'", checkpoint.getPath(), "' has the unused tensor '", name,
            "', which is no part of the ", settings.family->modelType,
            " layer that the configuration describes");
  return {};
}

Result<Weights> importer::findWeights(const Settings &settings,
                                      const Checkpoint *checkpoint) {
  if (!checkpoint) {
    Weights weights =
        listWeights(settings, listBlocks(settings).front(),
                    settings.family->tensors.expertLayouts.front());
    for (Weight &weight : weights)
      weight.storedType = settings.dtype.value_or(DType::BF16);
    return weights;
  }
  MOE_ASSIGN(Weights weights, detectLayout(settings, *checkpoint));
  // This opens all of the layer's shards, which lets the checks that follow
  // see a tensor that is in two of them.
  for (Weight &weight : weights) {
    MOE_ASSIGN(weight.storedType, findStoredType(weight, *checkpoint));
  }
  MOE_TRY(checkTensors(settings, weights, *checkpoint));
  return weights;
}
