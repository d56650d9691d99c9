//===- ThreadShare.cpp - The results that one thread holds ----------------===//

#include "Codegen/Gemm/ThreadShare.h"

#include "Codegen/Gpu/Isa.h"

using namespace mlir;
using namespace mlir::moe;

/// With two projections the halves of a panel are the projections.
Val ThreadShare::getWarpColumn(Val slot) const {
  if (numProjections == 2)
    return slot * 32 + warp * 8;
  return slot / 2 * 64 + warp * 16 + slot % 2 * 8;
}

Val ThreadShare::getColumn(int64_t slot) const {
  if (fragments.hasRowsAsA)
    return b.laneId() % 4 * 2 + (slot / 2 * 8 + slot % 2);
  return getWarpColumn(b.i32(slot)) + b.laneId() / 4;
}

Val ThreadShare::getRow(int64_t own) const {
  if (fragments.hasRowsAsA)
    return warp * 16 + b.laneId() / 4 + (own / 2 * kPanelRows + own % 2 * 8);
  return b.laneId() % 4 * 2 + (own / 2 * 8 + own % 2);
}

Val ThreadShare::read(AccumulatorView &accumulators, int64_t own, int64_t slot,
                      int64_t projection) const {
  if (fragments.hasRowsAsA)
    return accumulators.read(own / 2, own % 2,
                             slot / 2 * numProjections + projection, slot % 2);
  int64_t half = slot * numProjections + projection;
  return accumulators.read(half / 2, half % 2, own / 2, own % 2);
}

int64_t ThreadShare::getNumKept() const {
  return llvm::divideCeilSigned(
      fragments.rows / (fragments.hasRowsAsA ? kWarpsPerGroup : 1), kWarpSize);
}

Val ThreadShare::getKeptRow(int64_t index) const {
  Val kept = b.laneId() + index * kWarpSize;
  return fragments.hasRowsAsA ? kept / 16 * kPanelRows + warp * 16 + kept % 16
                              : kept;
}

std::pair<int64_t, Val> ThreadShare::findKeeper(int64_t own) const {
  if (fragments.hasRowsAsA)
    return {own / 4, b.laneId() / 4 + own % 4 * 8};
  return {own / 8, getRow(own) % kWarpSize};
}

/// Each register is an 8 x 8 matrix, and the matrices alternate between two
/// runs of 8 rows. For stmatrix, lane 8 m + i gives the address of row i of
/// matrix m.
void ThreadShare::stage(ArrayRef<Val> values, Type element,
                        function_ref<Val(Val, Val)> addressOf) const {
  bool hasRowsAsA = fragments.hasRowsAsA;
  int64_t numChunks = getNumSlots() / (hasRowsAsA ? 2 : 1);
  int64_t chunksAtOnce = std::min<int64_t>(numChunks, 2);
  for (int64_t first = 0; first < numChunks; first += chunksAtOnce) {
    Vals matrices;
    for (int64_t i = first; i < first + chunksAtOnce; ++i)
      for (int64_t run = 0; run < 2; ++run)
        matrices.push_back(
            hasRowsAsA ? ptx::roundToPair(b, element, values[run][2 * i],
                                          values[run][2 * i + 1])
                       : ptx::roundToPair(b, element, values[2 * run][i],
                                          values[2 * run + 1][i]));
    auto locate = [&](Val row, Val chunk) {
      return hasRowsAsA ? addressOf(warp * 16 + row, chunk)
                        : addressOf(row, getWarpColumn(chunk) / 8);
    };
    if (b.has(GpuFeature::Stmatrix)) {
      Val own = b.laneId() / 16 % chunksAtOnce + first;
      ptx::storeMatrices(b, locate(b.laneId() % 16, own), matrices,
                         /*transposes=*/!hasRowsAsA);
      continue;
    }
    for (int64_t m : llvm::seq(2 * chunksAtOnce))
      ptx::storeSharedWord(
          b,
          locate(b.laneId() / 4 + m % 2 * 8, b.i32(first + m / 2)) +
              b.laneId() % 4 * 4,
          hasRowsAsA ? matrices[m] : ptx::transposeMatrix(b, matrices[m]));
  }
}
