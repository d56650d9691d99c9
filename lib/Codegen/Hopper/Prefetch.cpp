//===- Prefetch.cpp - Weights that may soon be wanted ---------------------===//

#include "Codegen/Hopper/Prefetch.h"

#include "Codegen/Builder/Memory.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

void Prefetch::initialise() {
  b.when(b.threadId() == 0, [&] { b.ptx("st.shared.u32 [$0], 0;", stop); });
}

static void waitForCycle(GpuBuilder &b, Val cycle) {
  b.ptx(
      "{\n.reg .pred early;\n.reg .b32 now;\nretry:\nmov.u32 now, %clock;\n"
      "sub.s32 now, now, $0;\nsetp.lt.s32 early, now, 0;\n@early bra retry;\n}",
      cycle);
}

void Prefetch::fetchUntilStopped(Value weights) {
  constexpr int64_t kChunk = 4096;
  constexpr int64_t kBytesPerCycle = 1800;
  /// The work list takes about so many rounds to arrive.
  constexpr int64_t kRoundsAfterStop = 8;
  int64_t bytes =
      std::min(tile::getSizeInBytes(cast<MemRefType>(weights.getType())),
               kCacheBytes / 2);
  Val stride = b.numBlocks() * kChunk;
  Val start = b.ptx("mov.u32 $0, %clock;", {}, b.getI32Type())[0];
  // The first value is the bytes beyond the end, so that the end can move.
  auto fetch = [&](ArrayRef<Val> carried) -> Vals {
    Val offset = carried[1];
    waitForCycle(b, start + (offset - b.blockId() * kChunk) / kBytesPerCycle);
    b.ptx(withCachePolicy(
              "evict_first",
              "cp.async.bulk.prefetch.L2.global.L2::cache_hint [$0], $1"),
          {b.wrap(addBytes(b, getPointer(weights), offset)), b.i32(kChunk)});
    Val isStopped =
        b.ptx("ld.volatile.shared.u32 $0, [$1];", stop, b.getI32Type())[0] != 0;
    Val beyond = carried[0] + stride;
    return {select(isStopped, max(beyond, stride * -kRoundsAfterStop), beyond),
            offset + stride};
  };
  Val first = b.blockId() * kChunk;
  b.loopWhileBelow(b.i32(0), {first - bytes / kChunk * kChunk, first}, fetch);
}

/// Takes warps of a consumer, which has the longest to wait anyway.
void Prefetch::emit(Value weights) {
  Val warp = b.warpId() - kWarpsPerGroup;
  b.when(warp == 0, [&] { b.inOneLane([&] { fetchUntilStopped(weights); }); });
  b.when(warp == 1, [&] {
    b.waitForPreviousKernel();
    b.ptx("st.volatile.shared.u32 [$0], 1;", stop);
  });
}
