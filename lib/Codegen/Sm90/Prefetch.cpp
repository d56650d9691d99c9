//===- Prefetch.cpp - Weights that may soon be wanted ---------------------===//

#include "Codegen/Sm90/Prefetch.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gemm/FragmentLayout.h"
#include "Codegen/Gpu/Isa.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

void Prefetch::initialise() {
  b.when(b.threadId() == 0, [&] { ptx::clearFlag(b, stop); });
}

void Prefetch::fetchUntilStopped(Value weights) {
  constexpr int64_t kRequestBytes = 4096;
  constexpr int64_t kBytesPerCycle = 1800;
  /// The work list takes about so many requests to arrive.
  constexpr int64_t kRequestsAfterStop = 8;
  // Whatever lies between the slots of a parameter is left out.
  auto type = cast<MemRefType>(weights.getType());
  int64_t slotStride =
      type.getStridesAndOffset().first[0] * getElementBytes(weights);
  int64_t slotBytes =
      getSpanBytes(type) - (type.getDimSize(0) - 1) * slotStride;
  bool hasGaps = slotStride > slotBytes;
  int64_t used = slotBytes / kRequestBytes * kRequestBytes;
  int64_t bytes = std::min(
      hasGaps ? type.getDimSize(0) * used : getSpanBytes(type), l2Bytes / 2);
  if (bytes < kRequestBytes)
    return;
  auto locate = [&](Val offset) {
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
