//===- Consumer.cpp - The role that empties the ring ----------------------===//

#include "Codegen/Hopper/Consumer.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

Consumer::Consumer(GpuBuilder &b, Ring &ring, Accumulators &accumulators,
                   const Schedule &schedule, Val sharedBase, Val index)
    : b(b), ring(ring), accumulators(accumulators), schedule(schedule) {
  const SharedLayout &layout = ring.getLayout();
  int64_t teamSize = getTeamSize(schedule);
  self.consumer = index;
  self.share = teamSize > 1 ? index : b.i32(0);
  self.thread = b.threadId() % kWarpgroupSize;
  self.stagingAddress = sharedBase + layout.stagingOffset +
                        index * layout.stagingBytesPerConsumer;
  // Before CUDA 12.9, ptxas serialises the products if they may read a register
  // that was never written.
  accumulators.clear(getBlockRows(schedule));
}

/// Teams multiply one after the other. Besides keeping the tensor cores to one
/// of them, that keeps either from waiting for a stage a whole lap too early.
void Consumer::awaitTurn(Val ordinal) {
  if (schedule.teams == 1)
    return;
  b.when(ordinal > 0, [&] {
    b.synchroniseGroup(self.consumer + kFirstTurnBarrier, 2 * kWarpgroupSize);
  });
}

void Consumer::passTurn() {
  if (schedule.teams > 1)
    b.ptx("bar.arrive $0, $1;",
          {(self.consumer ^ 1) + kFirstTurnBarrier, b.i32(2 * kWarpgroupSize)});
}

void Consumer::finish(Val numItems) {
  if (schedule.teams > 1)
    b.when(numItems % 2 == self.consumer, [&] { awaitTurn(numItems); });
}

Stage Consumer::awaitStage(const WorkItem &item, Ring::Position position, Val k,
                           int64_t width) {
  ring.waitUntilFull(position);
  // Orders cp.async's writes of the rows before wgmma's reads of them.
  if (item.matmul.getRowSources() && !multipliesInWarps(schedule, item.factors))
    b.ptx("fence.proxy.async.shared::cta;");
  return {b, ring, accumulators, item, position.stage, k, self.share, width};
}

Ring::Position Consumer::multiplyByStages(const WorkItem &item, int64_t width,
                                          Ring::Position position) {
  accumulators.clear(width);
  position = ArrayRef<Val>(b.loop(item.beginDepth, item.endDepth,
                                  b.i32(schedule.depth), Vals(position),
                                  [&](Val k, Ring::Position at) -> Vals {
                                    awaitStage(item, at, k, width).finish();
                                    ring.release(at.stage, {});
                                    return ring.next(at);
                                  }));
  passTurn();
  return position;
}

Ring::Position Consumer::multiply(const WorkItem &item, int64_t width,
                                  Ring::Position position) {
  if (item.factors.getPromotionDepth() || item.factors.expands())
    return multiplyByStages(item, width, position);
  auto multiplyStage = [&](Val k, ArrayRef<Val> carried) {
    Ring::Position at = carried;
    Val isLater = k != item.beginDepth;
    awaitStage(item, at, k, width).start(isLater);
    // The stage before this one is free once its products have finished.
    accumulators.wait(1);
    ring.release(carried[2], isLater);
    Vals next = ring.next(at);
    next.push_back(at.stage);
    return next;
  };
  Vals last =
      b.loop(item.beginDepth, item.endDepth, b.i32(schedule.depth),
             {position.stage, position.parity, b.i32(0)}, multiplyStage);
  passTurn();
  accumulators.wait(0);

  ring.release(last[2], {});
  return ArrayRef<Val>(last);
}

/// wgmma's width is part of the instruction, so each has a K loop of its own,
/// found by bisection.
Ring::Position Consumer::multiplyAnyRows(const WorkItem &item, Val numRows,
                                         ArrayRef<int64_t> widths,
                                         Ring::Position position) {
  if (widths.size() == 1)
    return multiply(item, widths[0], position);
  size_t half = widths.size() / 2;
  return ArrayRef<Val>(b.choose(
      numRows > widths[half - 1],
      [&]() -> Vals {
        return multiplyAnyRows(item, numRows, widths.drop_front(half),
                               position);
      },
      [&]() -> Vals {
        return multiplyAnyRows(item, numRows, widths.take_front(half),
                               position);
      }));
}

/// The item's rows, or none if this consumer's columns all lie past the
/// weights' end. It then leaves most of the tensor cores' time to the other.
Val Consumer::getUsefulRows(const WorkItem &item) {
  tile::MatmulOp matmul = item.matmul;
  int64_t numPanels = matmul.getWeights().getType().getDimSize(1);
  Val numRows = item.numRows;
  if (numPanels % (schedule.columns / kPanelRows) != 0) {
    Val panel = item.firstPanel + self.share * getPanelsPerConsumer(schedule);
    numRows = select(panel < numPanels, numRows, b.i32(0));
  }
  // Through a shuffle, ptxas can tell that it is the same in the whole warp.
  return b.shuffle(NVVM::ShflKind::idx, numRows, b.i32(0));
}

Ring::Position Consumer::run(const WorkItem &item, Ring::Position position) {
  Epilogue epilogue(b, item, self);
  Val numRows = getUsefulRows(item);
  awaitTurn(item.ordinal);
  position = multiplyAnyRows(item, numRows, listWidths(schedule, item.factors),
                             position);
  epilogue.emit(accumulators);
  return position;
}

Ring::Position Consumer::consume(const WorkItem &item,
                                 Ring::Position position) {
  if (schedule.teams == 1)
    return run(item, position);
  return ArrayRef<Val>(b.choose(
      item.ordinal % 2 == self.consumer,
      [&]() -> Vals { return run(item, position); },
      [&]() -> Vals {
        return ring.skip(
            position, ceilDiv(item.endDepth - item.beginDepth, schedule.depth));
      }));
}
