//===- Weights.cpp - Matching a layer to a checkpoint's tensors -----------===//

#include "Steps.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;
using moert::Result;
using moert::Shape;
using moert::Status;
using moert::TensorCatalog;
using Weights = std::vector<Weight>;

static constexpr llvm::StringLiteral kExpertMark = "{e}";

static std::vector<std::string> getTensorNames(const Weight &weight) {
  size_t mark = weight.source.find(kExpertMark);
  if (mark == std::string::npos)
    return {weight.source};
  std::vector<std::string> names(weight.shape.front(), weight.source);
  for (auto [expert, name] : llvm::enumerate(names))
    name.replace(mark, kExpertMark.size(), std::to_string(expert));
  return names;
}

Shape importer::getTensorShape(const Weight &weight) {
  Shape shape = weight.shape;
  if (StringRef(weight.source).contains(kExpertMark))
    shape.erase(shape.begin());
  if (weight.numParts > 1)
    shape[shape.size() - 2] *= weight.numParts;
  if (weight.isTransposed)
    std::swap(shape.back(), shape[shape.size() - 2]);
  return shape;
}

static int64_t countFound(const Weights &weights,
                          const TensorCatalog *checkpoint) {
  int64_t count = 0;
  for (const Weight &weight : weights)
    for (const std::string &name : getTensorNames(weight))
      count += checkpoint && checkpoint->contains(name);
  return count;
}

/// Unlike `countFound`, this opens shards.
static int64_t countFitting(const Weights &weights,
                            const TensorCatalog &checkpoint) {
  int64_t count = 0;
  for (const Weight &weight : weights)
    for (const std::string &name : getTensorNames(weight))
      count += checkpoint.check(name, getTensorShape(weight)).ok();
  return count;
}

/// Adds a projection, and after it any bias.
static void addProjection(Weights &weights, Weight weight, bool hasBias) {
  weights.push_back(weight);
  if (!hasBias)
    return;
  StringRef stem = weight.source;
  bool isModule = stem.consume_back("weight");
  weight.source = (stem + (isModule ? "bias" : "_bias")).str();
  weight.symbol += "_bias";
  weight.role = Role::Vector;
  weight.isTransposed = false;
  weight.shape.back() = 1;
  weight.shape.resize(weight.shape.size() == 3 ? 3 : 1);
  weights.push_back(weight);
}

Weights importer::listMlp(const std::string &symbolPrefix,
                          const std::string &block, const MlpNames &names,
                          const Shape &inward, bool hasBiases) {
  Shape outward = inward;
  std::swap(outward.back(), outward[outward.size() - 2]);
  int64_t numParts = names.gate == names.up ? 2 : 1;
  Weights weights;
  auto add = [&](const char *symbol, const std::string &name,
                 const Shape &shape, int64_t part, int64_t parts) {
    Weight weight{symbolPrefix + symbol,
                  Role::Projection,
                  shape,
                  block + name,
                  part,
                  parts,
                  names.isTransposed,
                  names.isInterleaved && parts > 1};
    weight.isExpert = true;
    addProjection(weights, weight, hasBiases);
  };
  if (!names.gate.empty())
    add("gate", names.gate, inward, 0, numParts);
  add("up", names.up, inward, numParts - 1, numParts);
  add("down", names.down, outward, 0, 1);
  return weights;
}

/// Of alternative names, takes those that match the most tensors, so that an
/// error in a damaged checkpoint is about the layout that it was meant to have.
/// Shapes only break ties, since different layouts can have the same ones.
template <typename Range, typename List>
static Weights listBest(const Range &alternatives,
                        const TensorCatalog *checkpoint, List list) {
  Weights best;
  int64_t mostFound = -1;
  for (const auto &alternative : alternatives) {
    Weights weights = list(alternative);
    int64_t found = countFound(weights, checkpoint);
    if (found > mostFound || (found == mostFound && found > 0 &&
                              countFitting(weights, *checkpoint) >
                                  countFitting(best, *checkpoint))) {
      best = std::move(weights);
      mostFound = found;
    }
  }
  return best;
}

static Weights listWeights(const Settings &s, const std::string &block,
                           const TensorCatalog *checkpoint) {
  const TensorNames &names = s.family->tensors;
  Weights weights;
  auto add = [&](const char *symbol, Role role, const Shape &shape,
                 const Names &alternatives, bool hasBias = false) {
    llvm::append_range(
        weights,
        listBest(alternatives, checkpoint, [&](const std::string &name) {
          Weights own;
          addProjection(own, {symbol, role, shape, block + name}, hasBias);
          return own;
        }));
  };
  auto addMlp = [&](const char *prefix, ArrayRef<MlpNames> alternatives,
                    const Shape &inward, bool hasBiases) {
    llvm::append_range(
        weights, listBest(alternatives, checkpoint, [&](const MlpNames &mlp) {
          return listMlp(prefix, block, mlp, inward, hasBiases);
        }));
  };
  add("router", Role::Router, {s.numExperts, s.hiddenSize}, names.router);
  add("router_bias", Role::Vector, {s.numExperts}, names.routerBias);
  add("router_norm", Role::Vector, {s.hiddenSize}, names.routerNorm);
  if (s.hashTableRows > 0)
    add("hash_table", Role::Table, {s.hashTableRows, s.topK}, names.hashTable);
  else
    add("correction", Role::Vector, {s.numExperts}, names.correction);
  add("expert_scale", Role::Vector, {s.numExperts}, names.expertScale);
  add("expert_norm", Role::Vector, {s.hiddenSize}, names.expertNorm);
  addMlp("", names.experts,
         {s.numExperts, s.expertWidth,
          s.latentWidth ? s.latentWidth : s.hiddenSize},
         s.family->experts.haveBiases);
  if (s.latentWidth > 0) {
    add("to_latent", Role::Projection, {s.latentWidth, s.hiddenSize},
        names.toLatent, s.hasDenseBiases);
    add("from_latent", Role::Projection, {s.hiddenSize, s.latentWidth},
        names.fromLatent, s.hasDenseBiases);
  }
  if (s.sharedWidth > 0) {
    addMlp("shared_", names.shared, {s.sharedWidth, s.hiddenSize},
           s.hasDenseBiases);
    add("shared_switch", Role::Projection, {1, s.hiddenSize}, names.sharedGate);
  }
  return weights;
}

/// Also settles whether a quantised weight is transposed.
static Result<std::optional<moert::WeightFormat>>
findFormat(Weight &weight, const moert::StoredTensor &tensor,
           const std::string &name, const TensorCatalog &checkpoint) {
  if (!tensor.quantised)
    return std::nullopt;
  const auto &[plain, transposed, isPacked, hasHalves] = *tensor.quantised;
  if (isPacked || tensor.shape.size() == 2)
    weight.isTransposed = !plain;
  if (!(weight.isTransposed ? transposed : plain) ||
      (hasHalves && (weight.numParts != 2 || weight.isInterleaved))) {
    MOE_TRY(checkpoint.check(name, getTensorShape(weight)));
    return moert::fail("'", checkpoint.getPath(),
                       "': cannot tell which rows of tensor '", name,
                       "' its scales are for");
  }
  return weight.isTransposed ? transposed : plain;
}

static Status readStorage(Weight &weight, const TensorCatalog &checkpoint) {
  std::optional<DType> common;
  for (const std::string &name : getTensorNames(weight)) {
    MOE_ASSIGN(moert::StoredTensor tensor, checkpoint.describe(name));
    if (isInteger(tensor.type) != (weight.role == Role::Table))
      return moert::fail("'", checkpoint.getPath(), "': expected tensor '",
                         name, "' to hold ",
                         weight.role == Role::Table ? "integers" : "floats",
                         ", found ", moert::nameOf(tensor.type));
    MOE_ASSIGN(std::optional<moert::WeightFormat> format,
               findFormat(weight, tensor, name, checkpoint));
    if (!common)
      weight.format = format;
    else if (weight.format)
      weight.format = format ? mergeFormats(*weight.format, *format) : format;
    bool differs = common && *common != tensor.type;
    common = differs || tensor.type == DType::F64 ? DType::F32 : tensor.type;
    weight.isQuantised |= format.has_value();
  }
  weight.storedType = *common;
  return {};
}

/// Whether `name` is a bias of zeros for one of the quantised `matrices`.
/// AutoGPTQ writes those where the model has none. Floats do not count: their
/// catalog may have no values to read.
static Result<bool> isIdleBias(StringRef name,
                               const llvm::StringSet<> &matrices,
                               const TensorCatalog &checkpoint) {
  auto [stem, kind] = name.rsplit('.');
  std::string matrix = stem.str() + ".weight";
  if (kind != "bias" || !matrices.contains(matrix))
    return false;
  MOE_ASSIGN(moert::StoredTensor stored, checkpoint.describe(matrix));
  if (!stored.quantised)
    return false;
  const int64_t numRows = stored.shape.front();
  std::vector<double> bias(numRows);
  MOE_TRY(checkpoint.read(name.str(), {numRows}, 0, numRows, DType::F64,
                          bias.data()));
  return llvm::count(bias, 0.0) == numRows;
}

/// A tensor left over, such as a bias or a scale, means that the layer computes
/// something other than what the configuration says.
static Status checkTensors(const Settings &settings, const Weights &weights,
                           const TensorCatalog &checkpoint) {
  llvm::StringSet<> used;
  for (const Weight &weight : weights) {
    Shape shape = getTensorShape(weight);
    for (const std::string &name : getTensorNames(weight)) {
      MOE_TRY(checkpoint.check(name, shape));
      used.insert(name);
    }
  }
  // All prefixes lead to an MTP layer's tensors, so only its own counts.
  std::vector<std::string> blocks = listBlocks(settings);
  if (settings.layer >= settings.numLayers)
    llvm::erase_if(blocks, [&](const std::string &block) {
      return !StringRef(weights[0].source).starts_with(block);
    });
  for (const std::string &block : blocks)
    for (const std::string &owned : settings.family->tensors.owned)
      for (const std::string &name : checkpoint.getNames(block + owned)) {
        if (used.contains(name))
          continue;
        MOE_ASSIGN(bool isIdle, isIdleBias(name, used, checkpoint));
        if (!isIdle)
          return moert::fail("'", checkpoint.getPath(),
                             "' has the unused tensor '", name,
                             "', which is no part of the ", settings.modelType,
                             " layer that the configuration describes");
      }
  return {};
}

Result<Weights> importer::findWeights(const Settings &settings,
                                      const TensorCatalog *checkpoint) {
  Weights weights =
      listBest(listBlocks(settings), checkpoint, [&](const std::string &block) {
        return listWeights(settings, block, checkpoint);
      });
  if (!checkpoint) {
    for (Weight &weight : weights)
      weight.storedType = settings.dtype.value_or(DType::BF16);
    return weights;
  }
  if (countFound(weights, checkpoint) == 0)
    return moert::fail("'", checkpoint->getPath(),
                       "' has no MoE tensors for layer ", settings.layer,
                       ", such as '", weights[0].source, "'");
  // This opens all of the layer's shards, which lets the checks that follow
  // see a tensor that is in two of them.
  for (Weight &weight : weights)
    MOE_TRY(readStorage(weight, *checkpoint));
  MOE_TRY(checkTensors(settings, weights, *checkpoint));
  return weights;
}
