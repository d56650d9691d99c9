//===- ThreadShare.h - The results that one thread holds --------*- C++ -*-===//

#ifndef CODEGEN_GEMM_THREADSHARE_H
#define CODEGEN_GEMM_THREADSHARE_H

#include "Codegen/Gemm/FragmentLayout.h"
#include "Codegen/Gpu/GpuBuilder.h"

namespace mlir::moe {

/// Turns a `FragmentLayout` into rows and columns of a warpgroup's results. A
/// thread has the same columns, its *slots*, in each of its own rows.
class ThreadShare {
public:
  /// `thread` counts within the warpgroup.
  ThreadShare(GpuBuilder &b, const FragmentLayout &fragments,
              int64_t numProjections, Val thread)
      : b(b), fragments(fragments), numProjections(numProjections),
        warp(thread / kWarpSize) {}

  /// The warpgroup's columns, and how many of them a thread holds.
  int64_t getNumColumns() const {
    return fragments.getNumPanels() * kPanelRows / numProjections;
  }
  int64_t getNumSlots() const {
    return getNumColumns() / (fragments.hasRowsAsA ? 4 : kWarpSize);
  }
  Val getColumn(int64_t slot) const;

  /// A thread's rows among the first `numRows` of the tile.
  int64_t countOwnRows(int64_t numRows) const {
    return numRows / (fragments.hasRowsAsA ? kWarpSize : 4);
  }
  Val getRow(int64_t own) const;

  Val read(AccumulatorView &accumulators, int64_t own, int64_t slot,
           int64_t projection) const;

  /// What is known of each row is spread over a warp's lanes, in this many
  /// registers. A lane keeps one row in each.
  int64_t getNumKept() const;
  Val getKeptRow(int64_t index) const;
  /// The register and the lane that keep one of this thread's rows.
  std::pair<int64_t, Val> findKeeper(int64_t own) const;

  /// Puts `getStagedRows` rows into shared memory, in chunks of 8 columns and
  /// rounded to the 16-bit `element`. `values` has this thread's rows of them.
  void stage(ArrayRef<Val> values, Type element,
             function_ref<Val(Val row, Val chunk)> addressOf) const;

private:
  /// With weights as A: the first of the 8 columns that a warp has in a slot.
  Val getWarpColumn(Val slot) const;

  GpuBuilder &b;
  FragmentLayout fragments;
  int64_t numProjections;
  Val warp;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_THREADSHARE_H
