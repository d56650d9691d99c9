//===- Terms.cpp - Weights of f32 as sums of bf16 -------------------------===//

#include "Codegen/Gemm/Terms.h"

#include "Codegen/Builder/Numbers.h"
#include "Codegen/Gemm/MmaTypes.h"
#include "Codegen/Gpu/Isa.h"

using namespace mlir;
using namespace mlir::moe;

/// Returns the upper halves of two floats as a pair, and leaves them what is
/// left.
static Val takeTerm(GpuBuilder &b, MutableArrayRef<Val> values) {
  Vals bits;
  for (Val &value : values) {
    bits.push_back(toBits(value));
    value = value - fromBits(bits.back() & -(1 << 16));
  }
  return ptx::permuteBytes(b, bits[0], bits[1], b.i32(0x7632));
}

SmallVector<Vals> moe::loadTerms(GpuBuilder &b, Val address, int64_t offset,
                                 int64_t column) {
  constexpr int64_t kChunkValues = kChunkBytes / sizeof(float);
  Val lane = b.laneId();
  Val row = b.threadId() / kWarpSize % kWarpsPerGroup * 16 + lane / 4;
  SmallVector<Vals> terms(kNumTerms);
  for (int64_t index = 0; index < 4; ++index) {
    Val chunk = lane % 4 / 2 + (column + index / 2 * 8) / kChunkValues;
    Vals values = b.loadShared(
        address + row * kSliceBytes + (chunk ^ (lane / 4)) * kChunkBytes +
            lane % 2 * (kChunkBytes / 2),
        offset + index % 2 * 8 * kSliceBytes, b.getF32Type(), 2);
    for (Vals &term : llvm::reverse(terms))
      term.push_back(takeTerm(b, values));
  }
  return terms;
}
