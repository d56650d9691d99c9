//===- Matrix.h - The values of a quantised matrix --------------*- C++ -*-===//

#ifndef MOERUNTIME_HOST_QUANTISED_MATRIX_H
#define MOERUNTIME_HOST_QUANTISED_MATRIX_H

#include "MoeRuntime/Checkpoint.h"
#include "MoeRuntime/MatrixView.h"

namespace moert::quantised {

/// What a stored number is.
enum class Number { Float, E8M0, E4M3, Quantised };

/// How a tensor holds a grid of numbers, with the matrix's rows as its own.
struct Storage {
  /// Which neighbours share an element, lowest first.
  enum Packing { Unpacked, OfRows, OfColumns };

  Number number;
  Packing packing = Unpacked;
  bool isTransposed = false;
  /// The even neighbours fill the low half of an element, as in AWQ.
  bool isShuffled = false;
};

/// A grid of quantised values, scales or zero points, for each slot of a stack.
struct Plane {
  std::string tensor;
  Storage storage;
  /// The tensor's own shape, and the elements along the two sides of a grid.
  Shape stored;
  Shape shape;
  int64_t elementBytes;
  /// Of a number, if it is packed.
  int64_t bits;
  /// In elements; 0 if all slots have one grid.
  int64_t slotStride = 0;
  /// What the writer took from each element of 32 bits, modulo 2^32.
  uint32_t subtracted = 0;

  /// The numbers in one element.
  int64_t getPack() const {
    return storage.packing == Storage::Unpacked ? 1 : 8 * elementBytes / bits;
  }
  /// Each gives them row after row; the first takes every `step`-th.
  Status readBits(const Checkpoint &checkpoint, int64_t slot, Range rows,
                  int64_t step, Range columns, uint8_t *into) const;
  Status readScales(const Checkpoint &checkpoint, int64_t slot, Range rows,
                    Range columns, std::vector<float> &values) const;
};

/// A float for a whole stack, for each slot, or for each half of a slot's rows.
struct SlotNumbers {
  std::string tensor;
  Shape stored;
  int64_t count;
  bool isForEachSlot;

  Result<std::vector<float>> read(const Checkpoint &checkpoint,
                                  int64_t slot) const;
};

/// W[n, j] = (values[n, j] - zeros[b, g]) * scales[b, g], times any second
/// scale, for the block of rows b and the group g of the column j. It may be a
/// stack of such matrices.
struct Matrix {
  /// Of the floats that it stands for, whose last two dimensions are swapped if
  /// it `isTransposed`.
  Shape shape;
  bool isTransposed;
  int64_t numSlots, numRows, depth;
  /// The narrowest that holds it exactly.
  WeightFormat format;
  Plane values;
  Plane scales;
  std::optional<Plane> zeros;
  /// What turns its values and zero points into those of the codec.
  uint8_t offset, zerosOffset;
  std::optional<SlotNumbers> secondScales;
  bool divides;
  Result<std::optional<SlotNumbers>> inputScales = std::nullopt;
  /// Blocks of rows start anew after `partRows`.
  int64_t blockRows, partRows;
  /// For each slot and column; empty if they are in order.
  std::vector<int32_t> groups;

  /// Whether the halves of its rows have scales of their own.
  bool hasHalves() const {
    return partRows < numRows || (secondScales && secondScales->count > 1);
  }
  int64_t getSlot(const MatrixView &view) const {
    return view.origin / (numRows * depth);
  }
  /// The request's format must hold the matrix's own.
  Status read(const Checkpoint &checkpoint, const QuantisedRequest &request,
              QuantisedPart &result) const;
  /// `lines` count along all dimensions of `shape` but the last.
  Status decode(const Checkpoint &checkpoint, Range lines, Range inLine,
                std::vector<float> &weights) const;

private:
  Status readValues(const Checkpoint &checkpoint, int64_t slot, Range rows,
                    int64_t step, const QuantisedRequest &request,
                    QuantisedPart &result) const;
  Status readSecondScales(const Checkpoint &checkpoint, int64_t slot,
                          Range rows, int64_t step,
                          QuantisedPart &result) const;
};

} // namespace moert::quantised

#endif // MOERUNTIME_HOST_QUANTISED_MATRIX_H
