//===- Planes.h - A plane, stored and packed --------------------*- C++ -*-===//
//
// Each side can read any of its numbers, and can fill itself from a reader. So
// packing and unpacking are the same two parts, with their roles swapped.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_PACKING_PLANES_H
#define CODEGEN_PACKING_PLANES_H

#include "Codegen/Builder/CompressedWeights.h"

namespace mlir::moe::packing {

/// One number of a plane, or a vector of them. The columns of scales and zero
/// points are groups.
struct Number {
  Val slot;
  Val projection;
  Val row;
  Val column;
};

/// Gives a number's bits as the lowest of an i32, with no others. Where
/// `exists` does not hold, it reads nothing and gives 0.
using Reader = function_ref<Val(const Number &, Val exists)>;

/// Those of `op` in the parameter that it goes into, from outside any kernel.
CompressedPlanes getCompressedPlanes(TileBuilder &b, PackedWeightOp op);

/// A plane of a `moe.packed_weight`, in the parameter that it goes into. It is
/// made outside any kernel.
class PackedPlane {
public:
  PackedPlane(TileBuilder &b, PackedWeightOp op, Plane plane);

  /// Emits the kernel that writes all of it, unless it is compressed.
  void fill(Reader read);
  /// Emits the kernel that then adds the rows' peaks to a plane of scales.
  void addPeaks(Reader readValue);
  Val read(const Number &number, Val exists);

  /// For a plane of scales, as floats.
  Val loadScale(const Number &number, Val exists);
  void storeScale(Val scale, const Number &number, Val exists);

  const moert::PackedWeight weight;
  const Plane plane;
  /// The extent of a number's `column`.
  const int64_t numColumns;

private:
  struct Place {
    Vals indices;
    Val shift;
  };
  const CodecSpec *getCodec() const;
  int64_t getRowElements() const;
  Place locate(const Number &number);
  Number find(Val slot, Val panel, Val element, int64_t shift);

  TileBuilder &b;
  std::string label;
  /// `[slot, panel, element]`, as raw bits and, for scales, as floats.
  Value bits;
  Value floats;
  /// In their place, for a compressed layout.
  CompressedPlanes compressed;
};

/// A plane of weights, where the caller's parameter has it. It is made outside
/// any kernel.
class StoredPlane {
public:
  /// The views of `weights` differ only in their first rows. To be read, they
  /// are the projections in order.
  StoredPlane(TileBuilder &b, ArrayRef<WeightOp> weights, Plane plane,
              int64_t numColumns);

  Val read(const Number &number, Val exists);
  /// For values that are floats.
  Val loadFloat(const Number &number, Val exists);

  /// Emits the kernel that writes all that the weights have of the parameter.
  /// `read` is given the weight's position, in place of a `projection`.
  void fill(function_ref<Val(int64_t weight, const Number &, Val exists)> read);

private:
  Vals locate(const Number &number, Val &inElement);

  TileBuilder &b;
  SmallVector<ViewAttr> views;
  std::string label;
  int64_t numRows;
  int64_t numColumns;
  /// `[slot, row, column]` of elements, as raw bits and as they are.
  Value bits;
  Value floats;
};

} // namespace mlir::moe::packing

#endif // CODEGEN_PACKING_PLANES_H
