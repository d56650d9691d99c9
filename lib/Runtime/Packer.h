//===- Packer.h - From a checkpoint's tensors to a layout -------*- C++ -*-===//

#ifndef RUNTIME_PACKER_H
#define RUNTIME_PACKER_H

#include "MoeRuntime/Weights.h"
#include "Runtime/PlanePacker.h"

namespace moert {

/// Applies one recipe for one rank, a few panels at a time.
class Packer {
public:
  Packer(const WeightRecipe &recipe, const Manifest::Mesh &mesh, int rank);

  size_t getBytes() const { return totalBytes; }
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

  /// The whole matrices of all experts, on any rank.
  std::vector<MatrixView> listMatrices() const;

  /// Reads no data.
  Status check(const TensorSource &source,
               const std::vector<Filling> &fillings) const;
  /// Compressed values add their records to `escapes`.
  Status load(const TensorSource &source, const std::vector<Filling> &fillings,
              Device &device, void *into, Escapes &escapes,
              const LoadWatcher &watch) const;

private:
  /// The indices of one dimension that a rank holds; the rest is padding.
  struct Span {
    int64_t first = 0;
    int64_t count = 1;
    int64_t whole = 1;
  };
  /// A matrix, and the corner in it of one projection of one expert.
  struct Stored {
    MatrixView matrix;
    int64_t firstRow = 0;
    int64_t firstColumn = 0;
  };

  int64_t getPanelRows() const { return layout.rows / numProjections; }
  Stored locate(int64_t expert, int64_t projection) const;
  /// Fills in one projection's `rows`, the first of which starts a panel.
  Status fill(const TensorSource &source, int64_t expert, int64_t projection,
              Range rows, std::byte *panels) const;
  template <typename Element>
  void place(const MatrixView::Values &rows, int64_t numRead, int64_t count,
             int64_t projection, std::byte *panels) const;
  Result<float> chooseInputScale(const TensorSource &source,
                                 Range experts) const;
  Status loadInputScales(const TensorSource &source,
                         const std::vector<Filling> &fillings, Device &device,
                         float *into) const;

  const WeightRecipe &recipe;
  Span slots, rowSpan, depthSpan;
  int64_t numProjections;
  int64_t numSlots = 1;
  int64_t numRows;
  int64_t depth = 1;
  WeightLayout layout;
  /// Only for a quantised weight.
  std::optional<PlanePacker> planes;
  int64_t panelsPerSlot;
  /// Before any compression.
  size_t panelBytes;
  size_t totalBytes;
};

} // namespace moert

#endif // RUNTIME_PACKER_H
