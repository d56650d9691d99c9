//===- MmaTypes.h - Operands as tensor cores take them ----------*- C++ -*-===//

#ifndef CODEGEN_GEMM_MMATYPES_H
#define CODEGEN_GEMM_MMATYPES_H

#include "Codegen/Gemm/FragmentLayout.h"

namespace mlir::moe {

/// A stage holds K in slices of this many bytes of each row, which is the span
/// of the swizzle.
constexpr int64_t kSliceBytes = 128;

/// The values of bf16 that add up to one of f32.
constexpr int64_t kNumTerms = 3;

/// What follows for MMA instructions from a GEMM's operand types.
struct MmaTypes : OperandTypes {
  explicit MmaTypes(const OperandTypes &types) : OperandTypes(types) {}

  /// What keeps tensor cores from multiplying them; empty if nothing does.
  std::string findObstacle() const;
  /// The same for weights that are in `layout`.
  std::string findViolation(const moert::WeightLayout &layout) const;

  int64_t getWeightBits() const {
    return format ? format->getCodec().bits
                  : weightType.getIntOrFloatBitWidth();
  }
  /// What a panel's values take in a stage, for `extent` values of K.
  int64_t getPanelBytes(int64_t extent) const;
  /// Whether the weights are dequantised to the rows' type in registers. If
  /// not, they are multiplied as they are.
  bool dequantises() const;
  /// Whether that is done by one FMA, on integers that are read as subnormals.
  bool takesIntegersAsSubnormals() const;
  /// Whether they are of f32, and meet rows of bf16 as `kNumTerms` terms.
  bool hasTerms() const {
    return !format && weightType.isF32() && rowType.isBF16();
  }
  /// Whether they are read in place, and N runs along memory in place of K.
  bool isTransposed() const;
  /// Whether they are also stored as pairs of both projections.
  bool isTransposedInPairs() const;
  /// Whether they reach the MMAs through registers.
  bool passesRegisters() const {
    return dequantises() || isTransposed() || isCompressed || hasTerms();
  }
  /// Whether a consumer's threads have work between its MMAs.
  bool occupiesThreads() const {
    return passesRegisters() || getPromotionDepth();
  }
  /// Whether the rows may be the A operand. A thread then has few rows to
  /// scale, but many weight rows.
  bool suitsRowsAsA() const {
    return !passesRegisters() && getPromotionDepth() &&
           (!hasScales() || format->rows % (2 * kInterleave) == 0);
  }
  /// Whether mma.sync can take the weights from registers.
  bool suitsMmaSync() const {
    return getFragment() == 2 && !getPromotionDepth();
  }
  /// The values in a register of weights.
  int64_t getFragment() const {
    return passesRegisters() ? 4 / getRowBytes() : 0;
  }
  /// Whether the weights' scales are powers of two that decoding applies,
  /// relative to the largest of their row.
  bool foldsExponents() const;
  /// The extent of K that tensor cores sum before the result is scaled and
  /// added in f32; 0 if they sum all. Their sums of e4m3 keep only about 14
  /// bits, and all their sums are truncated.
  int64_t getPromotionDepth() const;
  /// The extent of K in a slice.
  int64_t getSliceDepth() const { return kSliceBytes / getRowBytes(); }
  /// The same for weights that are neither quantised to 4 bits nor compressed.
  int64_t getWeightSliceDepth() const {
    return 8 * kSliceBytes / getWeightBits();
  }
  /// A stage holds whole slices of the rows, and of weights in place.
  int64_t getLeastStageDepth() const {
    return std::max(getSliceDepth(), inPlace ? getWeightSliceDepth() : 0);
  }
  /// It is the same for all schedules, so that they share one copy of the
  /// weights.
  moert::WeightLayout getLayout() const;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_MMATYPES_H
