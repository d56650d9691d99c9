//===- Queue.cpp - Handing out work items in order ------------------------===//

#include "Codegen/Hopper/Queue.h"

#include "Codegen/Builder/Memory.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

Val hopper::getBlockInCluster(GpuBuilder &b, const Schedule &schedule) {
  return b.blockId() % schedule.blocks;
}

Queue::Queue(GpuBuilder &b, Val slots, tile::MatmulOp matmul, Value counter)
    : b(b), schedule(Schedule::from(matmul.getSchedule())), counter(counter),
      slots(slots),
      numFixedItems(llvm::divideCeilSigned(
          schedule.stages + kStagesAfterClaim,
          llvm::divideCeilSigned(matmul.getSplitDepth(), schedule.depth))) {}

void Queue::initialise() {
  if (schedule.queue)
    b.when(b.threadId() < kQueueSlots,
           [&] { b.ptx("st.shared.u32 [$0], 0;", getSlot(b.threadId())); });
}

Val Queue::getFirst() { return b.blockId() / schedule.blocks; }

Val Queue::claim(Val ordinal) {
  auto draw = [&] {
    b.waitForPreviousKernel();
    return b.ptx(
        "@$2 atom.global.add.u32 $0, [$1], 1;",
        {b.wrap(getPointer(counter)), getBlockInCluster(b, schedule) == 0},
        b.getI32Type());
  };
  Val later = ordinal + (1 - numFixedItems);
  return numFixedItems == 1 ? draw()[0] : b.choose(later >= 0, draw, [&] {
    return Vals{getFirst() + later * getNumClusters()};
  })[0];
}

void Queue::post(Val ordinal, Val ticket) {
  b.when(getBlockInCluster(b, schedule) == 0, [&] {
    Vals operands{getSlot(ordinal), ticket + getNumClusters() * numFixedItems};
    b.ptx("st.relaxed.cta.shared.u32 [$0], $1;", operands);
    if (schedule.blocks > 1)
      b.ptx("{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, $0, 1;\n"
            "st.relaxed.cluster.shared::cluster.u32 [remote], $1;\n}",
            operands);
  });
}

Val Queue::getNext(Val ordinal, Val current) {
  if (!schedule.queue)
    return current + getNumClusters();
  // The sleep leaves shared memory's bandwidth to the tensor cores.
  return b.ptx(
      "{\n.reg .pred old;\n.reg .b32 next;\nretry:\n"
      "ld.volatile.shared.u32 next, [$1];\nsetp.le.s32 old, next, $2;\n"
      "@old nanosleep.u32 50;\n@old bra retry;\nmov.b32 $0, next;\n}",
      {getSlot(ordinal), current}, b.getI32Type())[0];
}
