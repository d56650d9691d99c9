//===- Queue.h - Handing out work items in order ----------------*- C++ -*-===//
//
// Blocks that take every n-th item drift apart, as items differ in size. Those
// that share weights then no longer meet in the cache. So one thread of each
// cluster claims the next item from a counter, and posts it in a slot of each
// block's shared memory. A block's items only increase, so a reader knows a new
// one from whatever the slot held before, and needs no barrier.
//
// The counter is ready only after the previous kernel. So a block's first items
// are still every n-th, as many as let it fill its ring before that.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_HOPPER_QUEUE_H
#define CODEGEN_HOPPER_QUEUE_H

#include "Codegen/Gpu/GpuBuilder.h"

namespace mlir::moe::hopper {

Val getBlockInCluster(GpuBuilder &b, const Schedule &schedule);

class Queue {
public:
  /// The later the claim, the closer in time neighbouring items start.
  static constexpr int64_t kStagesAfterClaim = 3;

  /// `counter` is null unless the schedule has a queue.
  Queue(GpuBuilder &b, Val slots, tile::MatmulOp matmul, Value counter);

  /// All threads call it, before a barrier.
  void initialise();

  Val getFirst();

  /// With a queue, one thread of each block calls these two for each of its
  /// items. What it does in between hides the counter's latency.
  Val claim(Val ordinal);
  void post(Val ordinal, Val ticket);

  /// The item that follows `current`, which is the block's number `ordinal`.
  Val getNext(Val ordinal, Val current);

private:
  Val getSlot(Val ordinal) { return slots + ordinal % kQueueSlots * 4; }
  Val getNumClusters() { return b.numBlocks() / schedule.blocks; }

  GpuBuilder &b;
  Schedule schedule;
  Value counter;
  Val slots;
  int64_t numFixedItems;
};

} // namespace mlir::moe::hopper

#endif // CODEGEN_HOPPER_QUEUE_H
