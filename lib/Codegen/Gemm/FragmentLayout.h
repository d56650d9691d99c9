//===- FragmentLayout.h - A tile in its threads' registers ------*- C++ -*-===//

#ifndef CODEGEN_GEMM_FRAGMENTLAYOUT_H
#define CODEGEN_GEMM_FRAGMENTLAYOUT_H

#include "Codegen/Builder/TileBuilder.h"

namespace mlir::moe {

constexpr int64_t kWarpsPerGroup = 4;
constexpr int64_t kWarpgroupSize = kWarpsPerGroup * kWarpSize;
/// The weight rows that a warpgroup multiplies at a time.
constexpr int64_t kPanelRows = moert::kFragmentBlockRows;
/// A thread holds the weight rows r and r + 8, so projections that alternate in
/// runs of 8 rows meet in one thread.
constexpr int64_t kInterleave = 8;
/// What one thread moves at a time, and a swizzle moves as one.
constexpr int64_t kChunkBytes = 16;

/// Sums come in *sets*, each for 64 rows of the MMA's A operand. In a set,
/// thread `32 w + 4 g + c` of a warpgroup holds the sums of A's rows `16 w + 8
/// half + g` with B's rows `8 j + 2 c + e`, for half and e in {0, 1}. That is
/// so for wgmma and for mma.m16n8 (PTX ISA, "Register Fragments").
///
/// A is usually a panel of weights, as B's rows go down to 8 and can follow the
/// tokens that a tile really has.
struct FragmentLayout {
  /// One block's part of a tile.
  int64_t rows;
  int64_t columns;
  /// The warpgroups that share its columns out.
  int64_t numWarpgroups;
  /// Whether A is 64 of the tile's rows instead, and B a warpgroup's panels.
  bool hasRowsAsA = false;

  /// Of one warpgroup, and of one thread.
  int64_t getNumPanels() const { return columns / kPanelRows / numWarpgroups; }
  int64_t getNumAccumulators() const { return getNumPanels() * rows / 2; }
  /// The sets that `numRows` of the tile take, and B's rows in each.
  int64_t getNumSets(int64_t numRows) const {
    return hasRowsAsA ? numRows / kPanelRows : getNumPanels();
  }
  int64_t getSetWidth(int64_t numRows) const {
    return hasRowsAsA ? columns / numWarpgroups : numRows;
  }

  /// Rows that pass through a warpgroup's staging tile in shared memory at a
  /// time; 0 if results are stored straight from registers.
  int64_t getStagedRows() const {
    if (hasRowsAsA)
      return kPanelRows;
    return rows >= 32 && rows % 16 == 0 ? 16 : 0;
  }
  /// To quantise the output: the whole rows that the warpgroups stage at a
  /// time, and the bytes of each. The padding spreads them over the banks.
  int64_t getWholeRows() const { return std::min<int64_t>(rows, 64); }
  int64_t getWholeRowBytes(const OperandTypes &types) const {
    return columns / types.numProjections * 2 + kChunkBytes;
  }
  /// The shared memory that the epilogue needs for each warpgroup.
  int64_t getStagingBytes(const OperandTypes &types) const {
    // A lone panel's results are staged for twice the rows.
    int64_t rowBytes = std::max<int64_t>(getNumPanels(), 2) * kPanelRows * 2;
    return types.quantisesOutput
               ? getWholeRows() * getWholeRowBytes(types) / numWarpgroups
               : getStagedRows() * rowBytes;
  }
};

/// What a mainloop hands the epilogue.
class AccumulatorView {
public:
  virtual ~AccumulatorView() = default;
  /// This thread's f32 sum in a set, with the indices of `FragmentLayout`.
  virtual Val read(int64_t set, int64_t half, int64_t j, int64_t e) = 0;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_FRAGMENTLAYOUT_H
