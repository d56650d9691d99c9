//===- Sums.h - A thread's accumulators -------------------------*- C++ -*-===//

#ifndef CODEGEN_GEMM_SUMS_H
#define CODEGEN_GEMM_SUMS_H

#include "Codegen/Gemm/MmaTypes.h"
#include "Codegen/Gpu/Isa.h"

namespace mlir::moe {

/// Named registers in the order of `FragmentLayout`.
class Sums : public AccumulatorView {
public:
  /// Declares the registers; `b` must be in the kernel's entry block.
  Sums(GpuBuilder &b, const FragmentLayout &fragments, const MmaTypes &types);

  void clear(int64_t numRows);
  /// A set's registers for B's rows from `8 j` on.
  ptx::Registers get(int64_t set, int64_t j) const {
    return sums + getIndex(set, j);
  }
  /// Adds to those of a panel, at once and for this warp alone. `rows` are two
  /// registers, as ldmatrix gives them.
  void multiplyInWarp(int64_t panel, int64_t j, ArrayRef<Val> weights,
                      ArrayRef<Val> rows) {
    ptx::multiplyInWarp(b, types.rowType, get(panel, j), weights, rows);
  }

  Val read(int64_t set, int64_t half, int64_t j, int64_t e) override;

protected:
  int64_t getIndex(int64_t set, int64_t j) const {
    return set * fragments.getSetWidth(fragments.rows) / 2 + 4 * j;
  }

  GpuBuilder &b;
  FragmentLayout fragments;
  MmaTypes types;

private:
  ptx::Registers sums;
};

/// Sums times the exponents that `loadPeaks` gave.
class WithPeaks : public AccumulatorView {
public:
  WithPeaks(AccumulatorView &sums, ArrayRef<Val> peaks)
      : sums(sums), peaks(peaks) {}

  Val read(int64_t set, int64_t half, int64_t j, int64_t e) override;

private:
  AccumulatorView &sums;
  ArrayRef<Val> peaks;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_SUMS_H
