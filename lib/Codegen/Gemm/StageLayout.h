//===- StageLayout.h - A stage in shared memory -----------------*- C++ -*-===//
//
// A stage is made of lines of 128 bytes. The swizzle moves chunk c of line l to
// c ^ (l % 8), so that one chunk of 8 neighbouring lines meets all banks.
//
//   Operand              The stage holds
//   rows                 [slice][row][line]
//   packed weights       [panel][block]
//   weights in place     [slice][panel][row][line]
//   transposed weights   [strip][depth][line]
//
// Compressed blocks are not swizzled, as threads read their chunks in order.
// In place, the rows of two projections alternate as they do when packed.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_GEMM_STAGELAYOUT_H
#define CODEGEN_GEMM_STAGELAYOUT_H

#include "Codegen/Gemm/MmaTypes.h"

namespace mlir::moe {

/// Of each row, in one MMA.
constexpr int64_t kStepBytes = 32;
constexpr int64_t kPanelSliceBytes = kPanelRows * kSliceBytes;

/// In bytes.
struct StageLayout {
  StageLayout(const GemmTiling &tiling, const MmaTypes &types,
              int64_t rowsAlignment);

  int64_t weightBytes;
  /// The rows follow the weights.
  int64_t rowsOffset;
  int64_t stageBytes;
};

/// Where a stage has a panel's slice that starts at `depth`, in bytes, unless
/// the weights are transposed, or packed as fragments.
int64_t getSliceOffset(const GemmTiling &tiling, const MmaTypes &types,
                       int64_t panel, int64_t depth);

/// The rule that `tile_k` breaks for these operands; empty if there is none.
std::string findStageViolation(const GemmTiling &tiling, const MmaTypes &types);

} // namespace mlir::moe

#endif // CODEGEN_GEMM_STAGELAYOUT_H
