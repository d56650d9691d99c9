//===- WeightCopies.h - How TMA brings weights into a stage -----*- C++ -*-===//
//
// A stage takes one copy if the weights are packed, and else one for each slice
// or strip. In place, a box of five dimensions makes the rows of two
// projections alternate. In a cluster each block copies half of the panels or
// strips, for both.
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

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_WEIGHTCOPIES_H
