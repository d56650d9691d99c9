//===- Packer.h - From a checkpoint's tensors to a layout -------*- C++ -*-===//

#ifndef RUNTIME_PACKER_H
#define RUNTIME_PACKER_H

#include "MoeRuntime/Device.h"

namespace moert {

/// Applies one recipe for one rank, a few panels at a time.
class Packer {
public:
  Packer(const WeightRecipe &recipe, const Manifest::Mesh &mesh, int rank);

  size_t getBytes() const { return numSlots * panelsPerSlot * panelBytes; }
  int64_t getNumSlots() const { return numSlots; }
  /// The number of this rank's first slot, among those of all ranks.
  int64_t getFirstSlot() const { return slots.first; }

  /// One of this rank's slots, and the expert that it is to hold.
  struct Filling {
    int64_t slot;
    int64_t expert;
  };
  /// Those of a weight that is not placed.
  std::vector<Filling> listOwnSlots() const;

  /// Reads no data.
  Status check(const TensorSource &source,
               const std::vector<Filling> &fillings) const;
  Status load(const TensorSource &source, const std::vector<Filling> &fillings,
              Device &device, void *into) const;

private:
  /// The indices of one dimension that a rank holds; the rest is padding.
  struct Span {
    int64_t first = 0;
    int64_t count = 1;
    int64_t whole = 1;
  };
  struct Stored;
  struct Rows;

  Stored locate(int64_t expert, int64_t projection) const;
  Status read(const TensorSource &source, const Stored &stored, int64_t first,
              int64_t count, Rows &rows) const;
  template <typename Element>
  void place(const Rows &rows, int64_t count, int64_t projection,
             std::byte *panels) const;

  const WeightRecipe &recipe;
  Span slots, rowSpan, depthSpan;
  int64_t numProjections;
  int64_t numSlots = 1;
  int64_t numRows;
  int64_t depth = 1;
  WeightRecipe::Layout layout;
  /// The rows of each projection in one panel.
  int64_t rowsOfEach;
  int64_t panelsPerSlot;
  size_t panelBytes;
};

} // namespace moert

#endif // RUNTIME_PACKER_H
