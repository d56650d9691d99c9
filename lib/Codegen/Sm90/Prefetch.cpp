//===- Prefetch.cpp - Weights that may soon be wanted ---------------------===//

#include "Codegen/Sm90/Prefetch.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gemm/FragmentLayout.h"
#include "Codegen/Gpu/Isa.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

constexpr int64_t kRequestBytes = 4096;

/// The bytes from one slot to the next, and those that a slot spans.
static std::pair<int64_t, int64_t> measureSlots(Value weights) {
  auto type = cast<MemRefType>(weights.getType());
  int64_t stride =
      type.getStridesAndOffset().first[0] * getElementBytes(weights);
  return {stride, getSpanBytes(type) - (type.getDimSize(0) - 1) * stride};
}

void sm90::prefetchNextWeights(GpuBuilder &b, const GemmTile &tile,
                               int64_t l2Bytes) {
  tile::MatmulOp matmul = tile.matmul;
  Value weights = tile[matmul.getNext()];
  auto [stride, slotBytes] = measureSlots(weights);
  if (stride % kChunkBytes != 0 ||
      getOffsetBytes(cast<MemRefType>(weights.getType())) % kChunkBytes != 0)
    return;
  int64_t numPanels = tile.tiling.tileColumns / kPanelRows;
  int64_t share = slotBytes / kRequestBytes /
                  llvm::divideCeilSigned(matmul.getNumPanels(), numPanels);
  int64_t count =
      std::min(share, l2Bytes / 2 / kRequestBytes /
                          matmul.getParentOp().getMaxCountAttr().getInt());
  auto widen = [&](Val value) {
    return b.cast<arith::ExtUIOp>(value, b.getI64Type());
  };
  Value start = addBytes(b, getPointer(weights),
                         widen(tile[matmul.getSlot()]) * stride +
                             widen(tile.firstPanel / numPanels) *
                                 (share * kRequestBytes));
  b.loop(b.i32(0), b.i32(count), b.i32(1), [&](Val request) {
    ptx::prefetchToL2(b, addBytes(b, start, request * kRequestBytes),
                      kRequestBytes);
  });
}

void Prefetch::initialise() {
  b.when(b.threadId() == 0, [&] { ptx::clearFlag(b, stop); });
}

void Prefetch::fetchUntilStopped(Value weights) {
  constexpr int64_t kBytesPerCycle = 1800;
  /// The work list takes about so many requests to arrive.
  constexpr int64_t kRequestsAfterStop = 8;
  // Whatever lies between the slots of a parameter is left out.
  auto type = cast<MemRefType>(weights.getType());
  auto [slotStride, slotBytes] = measureSlots(weights);
  bool hasGaps = slotStride > slotBytes;
  int64_t used = slotBytes / kRequestBytes * kRequestBytes;
  int64_t bytes = std::min(
      hasGaps ? type.getDimSize(0) * used : getSpanBytes(type), l2Bytes / 2);
  if (bytes < kRequestBytes)
    return;
  auto locate = [&, slotStride = slotStride](Val offset) {
    if (!hasGaps)
      return addBytes(b, getPointer(weights), offset);
    int64_t period = std::min(used, l2Bytes);
    Val slot = b.cast<arith::ExtUIOp>(offset / period, b.getI64Type());
    return addBytes(b, addBytes(b, getPointer(weights), slot * slotStride),
                    offset % period);
  };
  Val stride = b.numBlocks() * kRequestBytes;
  Val start = ptx::readClock(b);
  // The first value is the bytes beyond the end, so that the end can move.
  auto fetch = [&](ArrayRef<Val> carried) -> Vals {
    Val offset = carried[1];
    ptx::waitForClock(b, start + (offset - b.blockId() * kRequestBytes) /
                                     kBytesPerCycle);
    ptx::prefetchToL2(b, locate(offset), kRequestBytes);
    Val isStopped = ptx::readFlag(b, stop);
    Val beyond = carried[0] + stride;
    return {
        select(isStopped, max(beyond, stride * -kRequestsAfterStop), beyond),
        offset + stride};
  };
  Val first = b.blockId() * kRequestBytes;
  b.loopWhileBelow(
      b.i32(0), {first - bytes / kRequestBytes * kRequestBytes, first}, fetch);
}

/// Takes warps of a consumer, which has the longest to wait anyway.
void Prefetch::emit(Value weights) {
  Val warp = b.warpId() - kWarpsPerGroup;
  b.when(warp == 0,
         [&] { ptx::inOneLane(b, [&] { fetchUntilStopped(weights); }); });
  b.when(warp == 1, [&] {
    b.waitForPreviousKernel();
    ptx::setFlag(b, stop);
  });
}
