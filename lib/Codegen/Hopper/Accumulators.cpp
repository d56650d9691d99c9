//===- Accumulators.cpp - wgmma and its registers -------------------------===//

#include "Codegen/Hopper/Accumulators.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;
using llvm::formatv;

/// A descriptor holds addresses and strides in units of this many bytes.
constexpr int64_t kDescriptorUnit = 16;

/// Describes a matrix of 128-byte rows with the 128-byte swizzle.
static Val makeDescriptor(GpuBuilder &b, Val address) {
  constexpr int64_t kSwizzle128 = int64_t{1} << 62;
  constexpr int64_t kEightRowStride = (8 * kRowBytes / kDescriptorUnit) << 32;
  constexpr int64_t kUnusedLeadingStride = 1 << 16;
  constexpr int64_t kAddressMask = (1 << 18) - 1;
  Val start = (address & kAddressMask) / kDescriptorUnit;
  return b.cast<arith::ExtUIOp>(start, b.getI64Type()) |
         b.i64(kSwizzle128 | kEightRowStride | kUnusedLeadingStride);
}

Accumulators::Accumulators(GpuBuilder &b, const Schedule &schedule,
                           Type operandType)
    : b(b), schedule(schedule),
      typeName(operandType.isBF16() ? "bf16" : "f16") {
  b.ptx(formatv(".reg .f32 sum<{0}>;", getNumAccumulators(schedule)));
}

void Accumulators::multiply(Val weightsAddress, Val rowsAddress,
                            int64_t numRows, Val accumulate) {
  constexpr int64_t kStepDepth = 16;
  int64_t numBlocks = schedule.depth / kBlockDepth;
  std::string text;
  llvm::raw_string_ostream os(text);
  os << "{\n.reg .b64 a, b;\nwgmma.fence.sync.aligned;\n";
  for (int64_t k = 0; k < schedule.depth; k += kStepDepth) {
    int64_t block = k / kBlockDepth;
    int64_t inRow = k % kBlockDepth * 2;
    os << formatv("add.s64 b, $1, {0};\n",
                  (block * getBlockRows(schedule) * kRowBytes + inRow) /
                      kDescriptorUnit);
    for (int64_t panel = 0; panel < getPanelsPerConsumer(schedule); ++panel) {
      os << formatv("add.s64 a, $0, {0};\n",
                    ((panel * numBlocks + block) * kBlockBytes + inRow) /
                        kDescriptorUnit);
      os << formatv("wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {{",
                    numRows, typeName);
      int64_t first = panel * getBlockRows(schedule) / 2;
      llvm::interleaveComma(llvm::seq(first, first + numRows / 2), os,
                            [&](int64_t index) { os << "sum" << index; });
      os << "}, a, b, " << (k == 0 ? "$2" : "1") << ", 1, 1, 0, 0;\n";
    }
  }
  os << "wgmma.commit_group.sync.aligned;\n}";
  b.ptx(text, {makeDescriptor(b, weightsAddress),
               makeDescriptor(b, rowsAddress), accumulate});
}

void Accumulators::wait(int64_t pending) {
  b.ptx(formatv("wgmma.wait_group.sync.aligned {0};", pending));
}

Val Accumulators::read(int64_t panel, int64_t half, int64_t j, int64_t e) {
  int64_t index = panel * getBlockRows(schedule) / 2 + 4 * j + 2 * half + e;
  return b.ptx(formatv("mov.b32 $0, sum{0};", index), {}, b.getF32Type())[0];
}
