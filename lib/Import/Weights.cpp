//===- Weights.cpp - Matching a layer to a checkpoint's tensors -----------===//

#include "Steps.h"

#include "llvm/ADT/StringSet.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;
using moert::Result;
using moert::Shape;
using moert::Status;
using moert::TensorCatalog;
using Weights = std::vector<Weight>;

/// Also settles whether a quantised weight is transposed.
static Result<std::optional<moert::WeightFormat>>
findFormat(Weight &weight, const moert::StoredTensor &tensor,
           const std::string &name, const TensorCatalog &checkpoint) {
  if (!tensor.quantised)
    return std::nullopt;
  const auto &[plain, transposed, isPacked, hasHalves] = *tensor.quantised;
  const size_t rank = getTensorShape(weight).size();
  if ((isPacked || rank == 2) && rank <= tensor.shape.size())
    weight.isTransposed = !plain;
  if (!(weight.isTransposed ? transposed : plain) ||
      (hasHalves && (weight.numParts != 2 || weight.isInterleaved))) {
    MOE_TRY(checkpoint.check(name, getTensorShape(weight)));
    return moert::fail("'", checkpoint.getPath(),
                       "': cannot tell which rows of tensor '", name,
                       "' its scales are for");
  }
  moert::WeightFormat format = *(weight.isTransposed ? transposed : plain);
  // Where experts are joined, their blocks do not start anew.
  if (rank > tensor.shape.size())
    format.rows = std::gcd(format.rows, weight.shape[1]);
  return format;
}

/// transformers gives identity experts matrices too, and never reads them.
static void findSpare(Weight &weight, const Settings &settings,
                      const TensorCatalog &checkpoint) {
  if (weight.shape.size() < 3 || settings.numIdentities == 0)
    return;
  if (auto stack = checkpoint.describe(weight.source);
      stack.ok() && stack->shape.size() == 3 &&
      stack->shape[0] == settings.getNumChoices())
    weight.spare = settings.numIdentities;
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
    if (weight.shape.size() == 3 && settings.numIdentities > 0) {
      Weight all = weight;
      all.shape[0] += settings.numIdentities;
      used.insert_range(getTensorNames(all));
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
  Weights weights = listWeights(settings, checkpoint);
  if (!checkpoint) {
    for (Weight &weight : weights)
      weight.storedType = settings.dtype.value_or(DType::BF16);
    return weights;
  }
  if (!hasTensors(settings, *checkpoint))
    return moert::fail("'", checkpoint->getPath(),
                       "' has no MoE tensors for layer ", settings.layer,
                       ", such as '", weights[0].source, "'");
  // This opens all of the layer's shards, which lets the checks that follow
  // see a tensor that is in two of them.
  for (Weight &weight : weights) {
    findSpare(weight, settings, *checkpoint);
    MOE_TRY(readStorage(weight, *checkpoint));
  }
  MOE_TRY(checkTensors(settings, weights, *checkpoint));
  return weights;
}
