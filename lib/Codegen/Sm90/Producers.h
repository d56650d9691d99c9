//===- Producers.h - The roles that fill the pipeline -----------*- C++ -*-===//
//
// Each streams one operand of one tile into the pipeline, a stage at a time,
// and returns where that leaves it.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_SM90_PRODUCERS_H
#define CODEGEN_SM90_PRODUCERS_H

#include "Codegen/Gemm/TileScheduler.h"
#include "Codegen/Sm90/Pipeline.h"

namespace mlir::moe::sm90 {

/// The threads that gather rows: the producer warpgroup but its first warp.
constexpr int64_t kGatherThreads = 96;
/// Its last two warps.
constexpr int64_t kScaleThreads = 64;

/// Emits, before the launch, the descriptors that `copyRows` takes.
SmallVector<Value> describeRows(OpBuilder &host, tile::MatmulOp matmul);

/// By TMA, from one thread. The first also claims the block's next tile.
Pipeline::Position copyWeights(GpuBuilder &b, Pipeline &pipeline,
                               TileScheduler &scheduler, const GemmTile &tile,
                               ArrayRef<Val> tensorMaps,
                               Pipeline::Position position);
Pipeline::Position copyRows(GpuBuilder &b, Pipeline &pipeline,
                            const GemmTile &tile, ArrayRef<Val> tensorMaps,
                            Pipeline::Position position);

/// By cp.async, from `kScaleThreads` threads: the scales of rows that TMA
/// copies.
Pipeline::Position copyInputScales(GpuBuilder &b, Pipeline &pipeline,
                                   const GemmTile &tile, Val thread,
                                   Pipeline::Position position);

/// By cp.async, from `kGatherThreads` threads, with any scales: Hopper's TMA
/// cannot gather.
Pipeline::Position gatherRows(GpuBuilder &b, Pipeline &pipeline,
                              const GemmTile &tile, Val thread,
                              Pipeline::Position position);

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_PRODUCERS_H
