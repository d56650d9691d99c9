//===- WeightCopies.h - How TMA brings weights into a stage -----*- C++ -*-===//
//
//   Weights       Copies for a stage   The stage holds, swizzled
//   packed        one                  [panel][block]
//   in place      one for each slice   [slice][panel][row][128 bytes]
//   transposed    one for each strip   [strip][depth][128 bytes]
//
// Compressed blocks are not swizzled, as threads read their chunks in order.
// In place, a box of five dimensions makes the rows of two projections
// alternate as they do when packed. In a cluster each block copies half of the
// panels or strips, for both.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_SM90_WEIGHTCOPIES_H
#define CODEGEN_SM90_WEIGHTCOPIES_H

#include "Codegen/Gemm/GemmTile.h"
#include "Codegen/Sm90/Pipeline.h"

namespace mlir::moe::sm90 {

/// A tensor map sees a row of the swizzle as this many values of 16 bits.
constexpr int64_t kRowValues = kSliceBytes / 2;

/// Emits, before the launch, the descriptors of the weights' values, and of any
/// scales and zeros that pass through the pipeline.
SmallVector<Value> describeWeights(OpBuilder &host, tile::MatmulOp matmul);

/// Starts the copies of a stage's weights from the depth `k` on.
void startWeightCopies(GpuBuilder &b, Pipeline &pipeline, const GemmTile &tile,
                       ArrayRef<Val> tensorMaps, Val stage, Val k);

/// Where a stage has a panel's slice that starts at `depth`, in bytes, unless
/// the weights are dequantised, transposed or compressed.
int64_t getSliceOffset(const Schedule &schedule, const MmaTypes &types,
                       int64_t panel, int64_t depth);

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_WEIGHTCOPIES_H
