//===- Weights.h - From a checkpoint to a device ----------------*- C++ -*-===//

#ifndef MOERUNTIME_WEIGHTS_H
#define MOERUNTIME_WEIGHTS_H

#include "MoeRuntime/Device.h"

namespace moert {

struct Weights {
  Buffer memory;

  /// One for each recipe.
  std::vector<void *> pointers;
};

/// The memory that `loadWeights` takes.
size_t getWeightBytes(const std::vector<WeightRecipe> &recipes);

/// Reads the part of `rank`, and no other. Checks each of its tensors before it
/// allocates, and holds only a few panels on the host at a time.
Result<Weights> loadWeights(const Manifest &manifest, int rank,
                            const TensorSource &source, Device &device);

} // namespace moert

#endif // MOERUNTIME_WEIGHTS_H
