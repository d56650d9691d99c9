//===- WeightCopies.h - Weights into a stage, by cp.async -------*- C++ -*-===//
//
// Each warpgroup copies a run of the tile's panels, 16 lines at a time. What
// lies past the weights' end arrives as zeros.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_SM80_WEIGHTCOPIES_H
#define CODEGEN_SM80_WEIGHTCOPIES_H

#include "Codegen/Gemm/RowCopies.h"
#include "Codegen/Sm80/Schedule.h"

namespace mlir::moe::sm80 {

/// This thread's copies of a tile's weights and their scales, from the depth
/// `k` on, to the stage at `address`. They happen only if `condition` holds.
AsyncCopies listWeightCopies(GpuBuilder &b, const GemmTile &tile, Val address,
                             Val k, Val condition);

} // namespace mlir::moe::sm80

#endif // CODEGEN_SM80_WEIGHTCOPIES_H
