//===- ListWeights.cpp - The weights of a layer, by their names -----------===//

#include "Steps.h"

#include "MoeTarget/ExpertNames.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::Shape;
using moert::TensorCatalog;
using Weights = std::vector<Weight>;

std::vector<std::string> importer::getTensorNames(const Weight &weight) {
  if (!moert::hasExpertMark(weight.source))
    return {weight.source};
  std::vector<std::string> names(weight.shape.front(), weight.source);
  for (auto [expert, name] : llvm::enumerate(names))
    name = moert::nameExpert(name, static_cast<int64_t>(expert));
  return names;
}

Shape importer::getTensorShape(const Weight &weight) {
  Shape shape = weight.shape;
  if (moert::hasExpertMark(weight.source))
    shape.erase(shape.begin());
  shape[shape.size() == 3] = weight.getPartRows() * weight.numParts;
  shape[0] += weight.spare;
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
                  names.isTransposed ||
                      (names.isDownTransposed && &shape == &outward),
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

namespace {
/// Lists the weights of a layer whose tensors are in one `block`.
struct Lister {
  Weights list();

  void add(const std::string &symbol, Role role, const Shape &shape,
           ArrayRef<moert::model::TensorName> alternatives,
           bool hasBias = false);
  void add(const std::string &symbol, Role role, const Shape &shape,
           const Names &alternatives, bool hasBias = false);
  void addMlp(const std::string &prefix, ArrayRef<MlpNames> alternatives,
              const Shape &inward, bool hasBiases, int64_t part = 0,
              int64_t numParts = 1);
  void addRouter();
  void addShared();

  const Settings &s;
  const std::string &block;
  const TensorCatalog *checkpoint;
  const TensorNames &names = s.family->tensors;
  Weights weights{};
};
} // namespace

void Lister::add(const std::string &symbol, Role role, const Shape &shape,
                 ArrayRef<moert::model::TensorName> alternatives,
                 bool hasBias) {
  llvm::append_range(
      weights, listBest(alternatives, checkpoint, [&](const auto &tensor) {
        Weights own;
        addProjection(own,
                      {symbol, role, shape, block + tensor.name, tensor.part,
                       tensor.numParts, tensor.isTransposed},
                      hasBias);
        return own;
      }));
}

void Lister::add(const std::string &symbol, Role role, const Shape &shape,
                 const Names &alternatives, bool hasBias) {
  std::vector<moert::model::TensorName> tensors;
  for (const std::string &name : alternatives)
    tensors.push_back({name});
  add(symbol, role, shape, tensors, hasBias);
}

void Lister::addMlp(const std::string &prefix, ArrayRef<MlpNames> alternatives,
                    const Shape &inward, bool hasBiases, int64_t part,
                    int64_t numParts) {
  llvm::append_range(
      weights, listBest(alternatives, checkpoint, [&](const MlpNames &mlp) {
        Weights own = listMlp(prefix, block, mlp, inward, hasBiases);
        for (Weight &weight : own)
          if (numParts > 1)
            std::tie(weight.part, weight.numParts) = std::pair(part, numParts);
        return own;
      }));
}

void Lister::addRouter() {
  const int64_t count = s.getNumChoices();
  const int64_t width = s.routerWidth;
  if (width > 0) {
    add("router_input", Role::Router, {width, s.hiddenSize}, names.routerInput,
        /*hasBias=*/true);
    if (s.takesState)
      add("router_state_scale", Role::Vector, {width}, names.routerStateScale);
    add("router_mlp_norm", Role::Vector, {width}, names.routerMlpNorm);
    for (auto [index, name] : llvm::enumerate(names.routerLayers))
      add("router_layer" + std::to_string(index), Role::Router, {width, width},
          Names{name}, /*hasBias=*/true);
  }
  add("router", Role::Router, {count, width ? width : s.hiddenSize},
      names.router);
  // The rows of the shared experts follow those of the routed ones.
  if (s.numScored > 0) {
    weights.back().numParts = count + s.numScored;
    Weight row = weights.back();
    weights.back().span = count;
    row.shape[0] = 1;
    for (int64_t index = 0; index < s.numScored; ++index) {
      row.symbol = "shared" + std::to_string(index) + "_router";
      row.part = count + index;
      weights.push_back(row);
    }
  }
  if (s.hasRouterBias)
    add("router_bias", Role::Vector, {count}, names.routerBias);
  add("router_norm", Role::Vector, {s.hiddenSize}, names.routerNorm);
  if (s.hashTableRows > 0)
    add("hash_table", Role::Table, {s.hashTableRows, s.topK}, names.hashTable);
  if (s.hasCorrection)
    add("correction", Role::Vector, {count}, names.correction);
  add("expert_scale", Role::Vector, {count}, names.expertScale);
  add("global_scale", Role::Vector, {1}, names.globalScale);
}

void Lister::addShared() {
  const Shape inward{s.sharedWidth, s.hiddenSize};
  for (int64_t index = 0; index < s.numScored; ++index)
    addMlp("shared" + std::to_string(index) + "_", names.shared, inward,
           /*hasBiases=*/false, index, s.numScored);
  if (s.sharedWidth == 0 || s.numScored > 0)
    return;
  addMlp("shared_", names.shared, inward, s.hasDenseBiases);
  add("shared_switch", Role::Projection, {1, s.hiddenSize}, names.sharedGate);
}

Weights Lister::list() {
  addRouter();
  add("expert_norm", Role::Vector, {s.hiddenSize}, names.expertNorm);
  addMlp("", listExpertNames(s),
         {s.numExperts, s.expertWidth,
          s.latentWidth ? s.latentWidth : s.hiddenSize},
         s.family->experts.haveBiases);
  if (s.latentWidth > 0) {
    add("to_latent", Role::Projection, {s.latentWidth, s.hiddenSize},
        names.toLatent, s.hasDenseBiases);
    add("from_latent", Role::Projection, {s.hiddenSize, s.latentWidth},
        names.fromLatent, s.hasDenseBiases);
  }
  if (s.hasLatentNorm)
    add("latent_norm", Role::Vector, {s.latentWidth}, names.latentNorm);
  addShared();
  add("output_bias", Role::Vector, {s.hiddenSize}, names.outputBias);
  add("output_norm", Role::Vector, {s.hiddenSize}, names.outputNorm);
  return std::move(weights);
}

Weights importer::listWeights(const Settings &settings,
                              const TensorCatalog *checkpoint) {
  return listBest(listBlocks(settings), checkpoint,
                  [&](const std::string &block) {
                    return Lister{settings, block, checkpoint}.list();
                  });
}

bool importer::hasTensors(const Settings &settings,
                          const TensorCatalog &checkpoint) {
  return countFound(listWeights(settings, &checkpoint), &checkpoint) > 0;
}
