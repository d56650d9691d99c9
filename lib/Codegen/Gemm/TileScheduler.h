//===- TileScheduler.h - A persistent block's tiles -------------*- C++ -*-===//
//
// A static tile scheduler gives each of n clusters every n-th tile. Such
// clusters drift apart, as tiles differ in size, and those that share weights
// then no longer meet in L2. So with a dynamic tile scheduler one thread of
// each cluster claims the next tile from a counter, and posts it in a slot of
// each block's shared memory. A block's tiles only increase, so a reader knows
// a new one from whatever the slot held before, and needs no barrier.
//
// The counter is ready only after the previous kernel. So a block's first tiles
// are still static, as many as let it fill its pipeline before that.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_GEMM_TILESCHEDULER_H
#define CODEGEN_GEMM_TILESCHEDULER_H

#include "Codegen/Gemm/GemmTile.h"

namespace mlir::moe {

class TileScheduler {
public:
  /// The later the claim, the closer in time neighbouring tiles start.
  static constexpr int64_t kStagesAfterClaim = 3;

  static int64_t getSharedBytes(const GemmTiling &tiling) {
    return tiling.dynamicScheduler * kNumSlots * 4;
  }

  /// `outer` maps what the kernel takes from outside. `slots` is the address of
  /// the scheduler's shared memory, and `numStages` the depth of the pipeline.
  TileScheduler(GpuBuilder &b, tile::KernelOp kernel, const IRMapping &outer,
                Val slots, int64_t numStages);

  /// All threads call it, before a barrier.
  void initialise();

  /// What all tiles of the GEMM share.
  struct Tiles {
    IRMapping values;
    Val count;
    LoadKind kind;
  };
  Tiles findTiles(LoadKind kind = LoadKind::Cached);
  /// The tile `index`, which must exist, as this block's number `ordinal`.
  GemmTile lookUp(const Tiles &tiles, Val index, Val ordinal);
  Val getFirst() { return b.blockId() / tiling.clusterSize; }
  /// The tile that follows `current`, which is the block's number `ordinal`.
  Val getNext(Val ordinal, Val current);

  /// Takes the values that the last tile left, and returns those for the next.
  using Body = function_ref<Vals(const GemmTile &, ArrayRef<Val> carried)>;
  struct End {
    Vals carried;
    Val numTiles;
  };
  /// Emits the loop over this block's tiles. Each role of a block has its own.
  End forEachTile(const Tiles &tiles, ArrayRef<Val> initial, Body body);

  /// If it is dynamic, one thread of each block calls these two for each of its
  /// tiles. What it does in between hides the counter's latency.
  Val claim(Val ordinal);
  void post(Val ordinal, Val ticket);

private:
  /// More than any pipeline lets one role run ahead.
  static constexpr int64_t kNumSlots = 64;

  void emitOpsOf(Operation *parent, IRMapping &values, LoadKind kind);
  Val getSlot(Val ordinal) { return slots + ordinal % kNumSlots * 4; }
  Val getNumClusters() { return b.numBlocks() / tiling.clusterSize; }

  GpuBuilder &b;
  tile::KernelOp kernel;
  tile::MatmulOp matmul;
  GemmTiling tiling;
  const IRMapping &outer;
  Val slots;
  int64_t numStaticTiles;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_TILESCHEDULER_H
