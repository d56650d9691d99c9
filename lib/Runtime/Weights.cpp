//===- Weights.cpp - From a checkpoint to a device ------------------------===//

#include "MoeRuntime/Weights.h"

#include "MoeRuntime/Rounding.h"
#include "MoeRuntime/ThreadPool.h"
#include "Runtime/Compressor.h"
#include "Runtime/Packer.h"

#include <array>

using namespace moert;

static size_t getAlignedBytes(const WeightRecipe &recipe) {
  constexpr size_t kAlignment = 1024;
  return roundUp(Packer(recipe, {}, 0).getBytes(), kAlignment);
}

static bool isEscapes(const WeightRecipe &recipe) {
  return recipe.plane == Plane::Escapes;
}

namespace {
/// The two parts of a rank's memory. The second is empty without compression.
struct Parts {
  size_t fixedBytes = 0;
  size_t escapeBytes = 0;

  explicit Parts(const std::vector<WeightRecipe> &recipes) {
    for (const WeightRecipe &recipe : recipes)
      (isEscapes(recipe) ? escapeBytes : fixedBytes) += getAlignedBytes(recipe);
    escapeBytes += escapeBytes ? kRecordBytes : 0;
  }
};
} // namespace

size_t moert::getWeightBytes(const std::vector<WeightRecipe> &recipes) {
  Parts parts(recipes);
  return parts.fixedBytes + parts.escapeBytes;
}

std::vector<size_t>
moert::getWeightOffsets(const std::vector<WeightRecipe> &recipes) {
  std::vector<size_t> offsets;
  offsets.reserve(recipes.size());
  const size_t escapes = Parts(recipes).fixedBytes;
  size_t end = 0;
  for (const WeightRecipe &recipe : recipes)
    offsets.push_back(isEscapes(recipe)
                          ? escapes
                          : std::exchange(end, end + getAlignedBytes(recipe)));
  return offsets;
}

Result<size_t> moert::countUsedBytes(const std::vector<WeightRecipe> &recipes,
                                     Device &device, const void *memory) {
  Parts parts(recipes);
  if (parts.escapeBytes == 0)
    return parts.fixedBytes;
  uint64_t count = 0;
  MOE_TRY(device.download(
      &count, static_cast<const std::byte *>(memory) + parts.fixedBytes,
      sizeof(count)));
  if (count < 1 || count > parts.escapeBytes / kRecordBytes)
    return fail("the memory holds no weights that were loaded for this module");
  return parts.fixedBytes + count * kRecordBytes;
}

Result<size_t> Weights::countUsedBytes() const {
  return moert::countUsedBytes(recipes, *device, start);
}

Status Weights::writeNumRecords() {
  std::array<int64_t, kRecordBytes / sizeof(int64_t)> record{
      escapes.numRecords};
  return escapes.start
             ? device->upload(escapes.start, record.data(), kRecordBytes)
             : Status();
}

static bool isPlaced(const WeightRecipe &recipe) {
  return recipe.placed && !isEscapes(recipe);
}

/// The slots that `next` fills with another expert than `current` does.
static std::vector<Packer::Filling> listChanges(const Packer &packer,
                                                const Placement &current,
                                                const Placement &next) {
  std::vector<Packer::Filling> changes;
  for (int64_t slot = 0; slot < packer.getNumSlots(); ++slot) {
    int64_t expert = next.getExpert(packer.getFirstSlot() + slot);
    if (expert >= 0 &&
        expert != current.getExpert(packer.getFirstSlot() + slot))
      changes.push_back({slot, expert});
  }
  return changes;
}

Status Weights::loadParameters(const Manifest &manifest,
                               const TensorSource &source) {
  for (const Manifest::Parameter &parameter : manifest.parameters) {
    const auto &[name, type, shape, strides, isInForward] = parameter;
    int64_t count = 1;
    for (size_t i = shape.size(); i-- > 0; count *= shape[i])
      if (!manifest.tasks.empty() || type == DType::I8 ||
          (shape[i] > 1 && strides[i] != count))
        return fail("only the C library runs a layer whose parameters are "
                    "strided, quantised or repacked");
    MOE_ASSIGN(
        parameters.emplace_back(),
        device->allocate(parameter.getBytes(), "the tensor '" + name + "'"));
    auto *into = static_cast<std::byte *>(
        pointers.emplace_back(parameters.back().get()));
    constexpr int64_t kElementsAtOnce = 1 << 20;
    MOE_TRY(parallelFor(divideUp(count, kElementsAtOnce), [&](int64_t index) {
      int64_t first = index * kElementsAtOnce;
      int64_t length = std::min(kElementsAtOnce, count - first);
      size_t size = sizeOf(parameter.type);
      std::vector<std::byte> part(length * size);
      Status read = source.read(parameter.name, parameter.shape, first, length,
                                parameter.type, part.data());
      return read.ok()
                 ? device->upload(into + first * size, part.data(), part.size())
                 : read;
    }));
  }
  return {};
}

Result<Weights> Weights::load(const Manifest &manifest, int rank,
                              const TensorSource &source, Device &device,
                              const LoadOptions &options) {
  const auto &[placement, given, watch] = options;
  Weights weights;
  weights.recipes = manifest.weights;
  weights.mesh = manifest.mesh;
  weights.rank = rank;
  weights.device = &device;
  MOE_TRY(weights.loadParameters(manifest, source));
  auto isLoadedOnce = [](const WeightRecipe &recipe) {
    return !recipe.isState && !recipe.placed && !isEscapes(recipe);
  };
  for (const WeightRecipe &recipe : weights.recipes)
    if (Packer packer(recipe, manifest.mesh, rank); isLoadedOnce(recipe))
      MOE_TRY(packer.check(source, packer.listOwnSlots()));

  size_t bytes = getWeightBytes(weights.recipes);
  if (!given) {
    MOE_ASSIGN(weights.memory, device.allocate(bytes, "the weights"));
  }
  weights.start =
      static_cast<std::byte *>(given ? given : weights.memory.get());
  if (Parts parts(weights.recipes); parts.escapeBytes) {
    weights.escapes.start = weights.start + parts.fixedBytes;
    // A program may store all of the memory, which must not keep what it held
    // before.
    MOE_TRY(device.fill(weights.start, 0, bytes));
  }
  for (size_t offset : getWeightOffsets(weights.recipes)) {
    const WeightRecipe &recipe = weights.recipes[weights.pointers.size()];
    void *into = weights.pointers.emplace_back(weights.start + offset);
    Packer packer(recipe, manifest.mesh, rank);
    if (recipe.isState)
      MOE_TRY(device.fill(into, 0, packer.getBytes()));
    if (isLoadedOnce(recipe))
      MOE_TRY(packer.load(source, packer.listOwnSlots(), device, into,
                          weights.escapes, watch));
  }
  weights.numFixedRecords = weights.escapes.numRecords;
  MOE_TRY(weights.writeNumRecords());
  if (auto table = weights.findState(kReplicasState); table.ok() || placement) {
    MOE_TRY(table);
    MOE_TRY(weights.place(
        placement ? *placement
                  : Placement::inOrder(weights.recipes[*table].shape[0]),
        source, watch));
  }
  return weights;
}

Result<size_t> Weights::findState(std::string_view name) const {
  for (size_t index = 0; index < recipes.size(); ++index)
    if (recipes[index].isState && recipes[index].sources[0].name == name)
      return index;
  return fail("the layer was compiled without slots for its experts");
}

/// Whether the records fit, however little the experts of the slots that change
/// shrink.
bool Weights::hasRoomFor(const Placement &placement) const {
  size_t bytes = escapes.numRecords * kRecordBytes;
  for (const WeightRecipe &recipe : recipes)
    if (Packer packer(recipe, mesh, rank); recipe.placed && isEscapes(recipe))
      bytes += listChanges(packer, current, placement).size() *
               (packer.getBytes() / packer.getNumSlots());
  return !escapes.start || bytes <= Parts(recipes).escapeBytes;
}

Status Weights::place(const Placement &placement, const TensorSource &source,
                      const LoadWatcher &watch) {
  MOE_ASSIGN(size_t table, findState(kReplicasState));
  int64_t numExperts = recipes[table].shape[0];
  int64_t width = recipes[table].shape[1];
  MOE_TRY(placement.check());
  if (int64_t room = numExperts + width - 2;
      placement.numExperts != numExperts || placement.getNumSlots() > room)
    return fail("the placement has ", placement.numExperts, " experts in ",
                placement.getNumSlots(), " slots, and the layer ", numExperts,
                " in ", room);
  // The records of experts that leave stay behind, until all slots are filled
  // anew.
  const bool keepsSlots = hasRoomFor(placement);
  const Placement before = keepsSlots ? current : Placement();
  for (const WeightRecipe &recipe : recipes)
    if (Packer packer(recipe, mesh, rank); isPlaced(recipe))
      MOE_TRY(packer.check(source, listChanges(packer, before, placement)));

  // If a read fails, nothing is known of the slots.
  current = {};
  if (!keepsSlots)
    escapes.numRecords = numFixedRecords;
  for (size_t index = 0; index < recipes.size(); ++index)
    if (Packer packer(recipes[index], mesh, rank); isPlaced(recipes[index]))
      MOE_TRY(packer.load(source, listChanges(packer, before, placement),
                          *device, pointers[index], escapes, watch));
  MOE_TRY(writeNumRecords());
  current = placement;

  std::vector<int32_t> replicas(numExperts * width);
  for (int64_t slot = 0; slot < placement.getNumSlots(); ++slot)
    if (int64_t expert = placement.getExpert(slot); expert >= 0) {
      int32_t *row = &replicas[expert * width];
      row[++row[0]] = static_cast<int32_t>(slot);
    }
  return device->upload(pointers[table], replicas.data(),
                        replicas.size() * sizeof(int32_t));
}

Result<std::vector<int64_t>> Weights::takeLoads() {
  MOE_ASSIGN(size_t index, findState(kLoadsState));
  std::vector<uint32_t> counters(recipes[index].shape[0]);
  size_t bytes = counters.size() * sizeof(uint32_t);
  MOE_TRY(device->download(counters.data(), pointers[index], bytes));
  MOE_TRY(device->fill(pointers[index], 0, bytes));
  return std::vector<int64_t>(counters.begin(), counters.end());
}
