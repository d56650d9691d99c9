//===- Digits.h - Rows as integers, for dot products of bytes ---*- C++ -*-===//

#ifndef CODEGEN_CPU_DIGITS_H
#define CODEGEN_CPU_DIGITS_H

#include "Codegen/Cpu/Rows.h"

namespace mlir::moe::cpu {

/// `sums` plus the dot products of each lane's four unsigned and four signed
/// bytes. The lanes of `unsignedBytes` and `signedBytes` are i32, and a scalar
/// stands for all. Without VNNI there are at most two of each, and unsigned
/// bytes are below 32.
Val addDotProducts(TileBuilder &b, tile::MatmulOp op, Val sums,
                   ArrayRef<Val> unsignedBytes, ArrayRef<Val> signedBytes);

/// A GEMV kernel's rows, in groups of integers that share a scale. Rows of int8
/// are that already. Floats become three signed bytes each, which keep 22 bits
/// below their group's largest value, so that even an outlier leaves its
/// neighbours their precision.
class Digits {
public:
  static bool apply(tile::MatmulOp op);

  /// Takes stack for `span` values of each row.
  Digits(TileBuilder &b, tile::MatmulOp op, int64_t span);

  int64_t getGroup() const { return group; }
  int64_t getCount() const { return count; }

  /// Fills the span.
  void write(Val begin, Val end);

  /// The group of a row from `inSpan` on, which is an i64.
  Value locate(int64_t row, Val inSpan);
  /// One digit of the values that meet a word of weights, four to an i32 and in
  /// the order of `Decoder::toUnsigned`.
  Vals load(Value own, Val inGroup, int64_t digit);
  /// A group's sum as f32, from those of its digits with weights that are too
  /// large by `zeros`.
  Val join(Value own, ArrayRef<Val> sums, Val zeros);

private:
  void writeGroup(Val row, Val k, Val end, Value into);
  int64_t getGroupBytes() const { return count * group + 2 * sizeof(float); }

  TileBuilder &b;
  tile::MatmulOp op;
  int64_t group;
  int64_t count;
  /// Each group has its digits, the lowest first, then its scale and the sum of
  /// its integers.
  LocalRows rows;
};

} // namespace mlir::moe::cpu

#endif // CODEGEN_CPU_DIGITS_H
