//===- CompressedWeights.h - Reading single weights -------------*- C++ -*-===//

#ifndef CODEGEN_BUILDER_COMPRESSEDWEIGHTS_H
#define CODEGEN_BUILDER_COMPRESSEDWEIGHTS_H

#include "Codegen/Builder/TileBuilder.h"

namespace mlir::moe {

/// The planes of a weight in a compressed layout.
struct CompressedPlanes {
  Value values;
  Value escapes;
  /// If it is not null, `escapes` only holds the address of a buffer of this
  /// type.
  MemRefType indirectType{};

  /// Inside a kernel, the same without that indirection.
  CompressedPlanes resolve(TileBuilder &b) const;

  /// The indices in `escapes` of a word of a record. They are valid for any
  /// `number`, as a tile may reach into a slot that was never filled.
  Vals locateRecord(Val slot, Val number, Val word) const;
  /// The indices in `values` of a word of a block.
  static Vals locate(Val slot, Val panel, Val block, Val word);

  /// The bits of the weights at the depth `k` in a vector of a panel's rows, as
  /// the low half of an i32. They are 0 where `exists` does not hold.
  Val read(TileBuilder &b, Val slot, Val panel, Val row, Val k,
           Val exists) const;
};

} // namespace mlir::moe

#endif // CODEGEN_BUILDER_COMPRESSEDWEIGHTS_H
