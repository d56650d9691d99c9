//===- Consumer.cpp - The role that empties the pipeline ------------------===//

#include "Codegen/Sm90/Consumer.h"

#include "Codegen/Gemm/Widths.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

/// Under ping-pong, each consumer waits for its turn at one of these.
constexpr int64_t kFirstTurnBarrier = kFirstFreeBarrier;

Consumer::Consumer(GpuBuilder &b, Pipeline &pipeline,
                   Accumulators &accumulators, Val sharedBase, Val index)
    : b(b), pipeline(pipeline), accumulators(accumulators),
      schedule(pipeline.getSchedule()) {
  const SharedLayout &layout = pipeline.getLayout();

  self.consumer = index;
  self.share = schedule.getConsumersPerTile() > 1 ? index : b.i32(0);
  self.thread = b.threadId() % kWarpgroupSize;
  self.stagingAddress = sharedBase + layout.stagingOffset +
                        index * layout.stagingBytesPerConsumer;
  // Before CUDA 12.9, ptxas serialises the MMAs if they may read a register
  // that was never written.
  accumulators.clear(schedule.getBlockRows());
}

/// Under ping-pong the consumers multiply one after the other. Besides keeping
/// the tensor cores to one of them, that keeps either from waiting for a stage
/// a whole lap too early.
void Consumer::awaitTurn(Val ordinal) {
  if (!schedule.pingPong)
    return;
  b.when(ordinal > 0, [&] {
    ptx::syncAtBarrier(b, self.consumer + kFirstTurnBarrier,
                       2 * kWarpgroupSize);
  });
}

void Consumer::passTurn() {
  if (schedule.pingPong)
    ptx::arriveAtBarrier(b, (self.consumer ^ 1) + kFirstTurnBarrier,
                         2 * kWarpgroupSize);
}

void Consumer::finish(Val numTiles) {
  if (schedule.pingPong)
    b.when(numTiles % 2 == self.consumer, [&] { awaitTurn(numTiles); });
}

Stage Consumer::getStage(const GemmTile &tile, Val stage, Val k,
                         int64_t width) {
  return {b, pipeline, accumulators, tile, stage, k, self.share, width, peaks};
}

Stage Consumer::awaitStage(const GemmTile &tile, Pipeline::Position position,
                           Val k, int64_t width) {
  pipeline.waitUntilFull(position);
  // Orders cp.async's writes of the rows before wgmma's reads of them, and with
  // lookahead the reads of the stage before with TMA's next writes to it.
  if (schedule.lookahead ||
      (tile.matmul.getRowSources() && !schedule.usesMmaSync))
    ptx::fenceAsyncProxy(b);
  return getStage(tile, position.stage, k, width);
}

Pipeline::Position Consumer::multiplyByStages(const GemmTile &tile,
                                              int64_t width,
                                              Pipeline::Position position) {
  return ArrayRef<Val>(
      b.loop(tile.beginK, tile.endK, b.i32(schedule.tileK), Vals(position),
             [&](Val k, Pipeline::Position at) -> Vals {
               Stage stage = awaitStage(tile, at, k, width);
               auto release = [&] { pipeline.release(at.stage, {}); };
               if (schedule.usesMmaSync) {
                 stage.finishInWarps();
                 release();
               } else {
                 stage.finish(stage.prepare(), nullptr, release);
               }
               return pipeline.next(at);
             }));
}

/// The loop carries the operands of a stage's first part. The last stage
/// prepares its own again, which needs no branch.
Pipeline::Position Consumer::multiplyAhead(const GemmTile &tile, int64_t width,
                                           Pipeline::Position position) {
  Vals start = position;
  start.append(awaitStage(tile, position, tile.beginK, width).prepare());
  auto multiplyStage = [&](Val k, ArrayRef<Val> carried) {
    Pipeline::Position at = carried;
    Pipeline::Position next = pipeline.next(at);
    Vals results = next;
    auto lookAhead = [&] {
      Val isLast = k + schedule.tileK >= tile.endK;
      return awaitStage(tile,
                        {select(isLast, at.stage, next.stage),
                         select(isLast, at.parity, next.parity)},
                        select(isLast, k, k + schedule.tileK), width)
          .prepare();
    };
    results.append(getStage(tile, at.stage, k, width)
                       .finish(Vals(carried.drop_front(2)), lookAhead,
                               [&] { pipeline.release(at.stage, {}); }));
    return results;
  };
  return ArrayRef<Val>(b.loop(tile.beginK, tile.endK, b.i32(schedule.tileK),
                              start, multiplyStage));
}

Pipeline::Position Consumer::multiply(const GemmTile &tile, int64_t width,
                                      Pipeline::Position position) {
  if (tile.types.occupiesThreads()) {
    accumulators.clear(width);
    position = schedule.lookahead ? multiplyAhead(tile, width, position)
                                  : multiplyByStages(tile, width, position);
    passTurn();
    return position;
  }
  auto multiplyStage = [&](Val k, ArrayRef<Val> carried) {
    Pipeline::Position at = carried;
    Val isLater = k != tile.beginK;
    awaitStage(tile, at, k, width).start(isLater);
    // The stage before this one is free once its MMAs have finished.
    ptx::waitForWgmma(b, 1);
    pipeline.release(carried[2], isLater);
    Vals next = pipeline.next(at);
    next.push_back(at.stage);
    return next;
  };
  Vals last =
      b.loop(tile.beginK, tile.endK, b.i32(schedule.tileK),
             {position.stage, position.parity, b.i32(0)}, multiplyStage);
  passTurn();
  ptx::waitForWgmma(b, 0);

  pipeline.release(last[2], {});
  return ArrayRef<Val>(last);
}

/// The tile's rows, or none if this consumer's columns all lie past the
/// weights' end. It then leaves most of the tensor cores' time to the other.
Val Consumer::getUsefulRows(const GemmTile &tile) {
  tile::MatmulOp matmul = tile.matmul;
  int64_t numPanels = matmul.getNumPanels();
  Val numRows = tile.numRows;
  if (numPanels % (schedule.tileColumns / kPanelRows) != 0) {
    Val panel =
        tile.firstPanel + self.share * schedule.getFragments().getNumPanels();
    numRows = select(panel < numPanels, numRows, b.i32(0));
  }
  // Through a shuffle, ptxas can tell that it is the same in the whole warp.
  return b.shuffle(NVVM::ShflKind::idx, numRows, b.i32(0));
}

Pipeline::Position Consumer::run(const GemmTile &tile,
                                 Pipeline::Position position) {
  Epilogue epilogue(b, tile, schedule.getFragments(), self);
  Val numRows = getUsefulRows(tile);
  int64_t numPanels = schedule.getFragments().getNumPanels();
  peaks = loadPeaks(b, tile, self.share * numPanels, numPanels);
  awaitTurn(tile.ordinal);
  position = ArrayRef<Val>(
      chooseWidth(numRows, schedule.listWidths(), [&](int64_t width) -> Vals {
        return multiply(tile, width, position);
      }));
  WithPeaks sums(accumulators, peaks);
  epilogue.emit(sums);
  return position;
}

Pipeline::Position Consumer::consume(const GemmTile &tile,
                                     Pipeline::Position position) {
  if (!schedule.pingPong)
    return run(tile, position);
  return ArrayRef<Val>(b.choose(
      tile.ordinal % 2 == self.consumer,
      [&]() -> Vals { return run(tile, position); },
      [&]() -> Vals {
        return pipeline.skip(position,
                             ceilDiv(tile.endK - tile.beginK, schedule.tileK));
      }));
}
