//===- Sums.cpp - A thread's accumulators ---------------------------------===//

#include "Codegen/Gemm/Sums.h"

#include "Codegen/Builder/Numbers.h"
#include "Codegen/Gemm/Dequantize.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;

Sums::Sums(GpuBuilder &b, const FragmentLayout &fragments,
           const MmaTypes &types)
    : b(b), fragments(fragments), types(types),
      sums{"sum", types.rowType.isInteger() && !types.getPromotionDepth()} {
  ptx::declare(b, sums, fragments.getNumAccumulators());
}

void Sums::clear(int64_t numRows) {
  SmallVector<ptx::Registers> sets;
  for (int64_t set : llvm::seq(fragments.getNumSets(numRows)))
    sets.push_back(get(set, 0));
  ptx::clear(b, sets, fragments.getSetWidth(numRows) / 2);
}

Val Sums::read(int64_t set, int64_t half, int64_t j, int64_t e) {
  return ptx::readAsFloat(b, get(set, j) + (2 * half + e)) *
         std::ldexp(1, getDeferredExponent(types));
}

Val WithPeaks::read(int64_t set, int64_t half, int64_t j, int64_t e) {
  Val sum = sums.read(set, half, j, e);
  return peaks.empty() ? sum
                       : sum * fromBits(peaks[2 * set + half] << kMantissaBits);
}
