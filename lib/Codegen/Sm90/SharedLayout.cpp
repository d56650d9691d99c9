//===- SharedLayout.cpp - A block's shared memory -------------------------===//

#include "Codegen/Sm90/SharedLayout.h"
#include "Codegen/Gemm/TileScheduler.h"

using namespace mlir::moe;

sm90::SharedLayout::SharedLayout(const Schedule &s, const MmaTypes &types)
    // wgmma takes the swizzle from the address.
    : StageLayout(s, types, /*rowsAlignment=*/8 * kSliceBytes),
      stagingOffset(s.stages * stageBytes),
      stagingBytesPerConsumer(s.getFragments().getStagingBytes(types)),
      scalesOffset(stagingOffset + s.consumers * stagingBytesPerConsumer),
      scales(s, types),
      barriersOffset(scalesOffset + s.stages * scales.stageBytes),
      schedulerOffset(barriersOffset + 2 * s.stages * kBarrierBytes),
      stopOffset(schedulerOffset + TileScheduler::getSharedBytes(s)),
      totalBytes(stopOffset + s.prefetch * kChunkBytes) {}
