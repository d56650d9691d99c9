//===- Weights.h - From a checkpoint to a device ----------------*- C++ -*-===//

#ifndef MOERUNTIME_WEIGHTS_H
#define MOERUNTIME_WEIGHTS_H

#include "MoeRuntime/Device.h"
#include "MoeRuntime/Placement.h"

namespace moert {

/// Told of each piece that has been loaded, from any thread.
using LoadWatcher = std::function<void(size_t bytes)>;

struct LoadOptions {
  /// For a module with slots. By default each expert has its own.
  const Placement *placement = nullptr;
  /// The caller's memory, in place of an allocation.
  void *memory = nullptr;
  LoadWatcher watch{};
};

/// The records of all compressed weights, which end a rank's memory. The first
/// record holds their number, as an `int64_t`. What follows the last is never
/// read.
struct Escapes {
  /// Null if no weight is compressed.
  std::byte *start = nullptr;
  int64_t numRecords = 1;
};

/// One rank's weights and state, on its device.
class Weights {
public:
  /// Of the experts' matrices, reads only the part of `rank`. Checks all that
  /// are not placed before it writes any, and holds only a few panels on the
  /// host at a time. A module's parameters get memory of their own, and must be
  /// dense tensors of the source.
  static Result<Weights> load(const Manifest &manifest, int rank,
                              const TensorSource &source, Device &device,
                              const LoadOptions &options = {});

  /// One for each recipe, or for each parameter.
  void *const *getPointers() const { return pointers.data(); }

  Result<size_t> countUsedBytes() const;

  /// Refills the slots that change. Addresses stay, and so do captured graphs.
  /// Every rank must call it with the same placement, while no forward runs.
  Status place(const Placement &placement, const TensorSource &source,
               const LoadWatcher &watch = {});

  /// This rank's choices of each expert since the last call. The sum over ranks
  /// counts each token once.
  Result<std::vector<int64_t>> takeLoads();

private:
  Status loadParameters(const Manifest &manifest, const TensorSource &source);
  Result<size_t> findState(std::string_view name) const;
  bool hasRoomFor(const Placement &placement) const;
  Status writeNumRecords();

  std::vector<WeightRecipe> recipes;
  Manifest::Mesh mesh;
  int rank = 0;
  Device *device = nullptr;
  Buffer memory;
  std::vector<Buffer> parameters;

  std::byte *start = nullptr;
  std::vector<void *> pointers;
  Escapes escapes;
  /// Those of the weights that are not placed, which come first.
  int64_t numFixedRecords = 1;
  /// What the slots hold now.
  Placement current;
};

/// The memory that the weights of one rank take, if none of them shrinks.
size_t getWeightBytes(const std::vector<WeightRecipe> &recipes);
/// Where each of them starts in that memory.
std::vector<size_t> getWeightOffsets(const std::vector<WeightRecipe> &recipes);
/// How much of it, from its start at `memory` on, the weights that were loaded
/// there use.
Result<size_t> countUsedBytes(const std::vector<WeightRecipe> &recipes,
                              Device &device, const void *memory);

} // namespace moert

#endif // MOERUNTIME_WEIGHTS_H
