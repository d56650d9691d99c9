//===- Parts.h - The tensors that stand for one matrix ----------*- C++ -*-===//

#ifndef RUNTIME_HOST_QUANTISED_PARTS_H
#define RUNTIME_HOST_QUANTISED_PARTS_H

#include "MoeRuntime/Checkpoint.h"

namespace moert::quantised {

/// What follows a weight's name in that of its quantised values.
enum class Naming { Plain, Packed, Qweight, Blocks };

/// The names of the tensors of one matrix, or of a stack of them; empty for
/// those that it lacks.
struct Parts {
  /// The tensor of floats that they stand for.
  std::string decoded;
  Naming naming = Naming::Plain;
  std::string values{};
  std::string scales{};
  /// Of NVFP4: the first multiplies the scales, and the second divides them.
  std::string factor{}, divisor{};
  std::string zeros{};
  std::string groups{};
  std::string shape{};
  std::string inputScale{};
  std::string inputZero{};
  /// A static scale for activations that get a dynamic one, or none.
  std::string spareInputScale{};

  /// What a part that modules call `name` may be called here, the usual first.
  std::vector<std::string> spell(const std::string &name) const;
  /// The same for its scales.
  std::vector<std::string> spellScales() const;
  /// As a configuration may name it.
  std::vector<std::string> listModules() const;
};

/// Goes by names alone, since any projection may have been left as it was.
/// Values under a weight's own name count only if the model `isQuantised`.
std::vector<Parts> findMatrices(const Checkpoint &checkpoint, bool isQuantised);

/// Fails, naming what is missing, if the tensor `name`, which is no part of a
/// matrix, holds quantised values.
Status checkIsNotQuantised(const Checkpoint &checkpoint,
                           const std::string &name);

} // namespace moert::quantised

#endif // RUNTIME_HOST_QUANTISED_PARTS_H
