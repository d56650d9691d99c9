//===- Loader.cpp - What fills the pipeline -------------------------------===//

#include "Codegen/Sm80/Loader.h"
#include "Codegen/Sm80/WeightCopies.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm80;

Loader::Cursor Loader::Cursor::unpack(ArrayRef<Val> carried) {
  return {carried[0], carried[1], carried[2], carried[3],
          carried[4], carried[5], carried[6], Vals(carried.drop_front(7))};
}

Vals Loader::Cursor::pack() const {
  Vals carried{index, ordinal, ticket, k, stepsLeft, slot, column};
  carried.append(sources);
  return carried;
}

Loader::Loader(GpuBuilder &b, tile::MatmulOp matmul, TileScheduler &scheduler,
               const TileScheduler::Tiles &tiles, Val sharedBase)
    : b(b), matmul(matmul), schedule(Schedule::of(matmul)),
      scheduler(scheduler), tiles(tiles), sharedBase(sharedBase),
      layout(schedule, MmaTypes(matmul.getGemmTypes())),
      rows(b, b.threadId(), schedule.warps * kWarpSize) {}

/// Past the last tile there are no rows, and the steps never run out.
Loader::Cursor Loader::enter(Val index, Val ordinal, Val ticket) {
  size_t numSources = 0;
  auto lookUp = [&] {
    GemmTile tile = scheduler.lookUp(tiles, index, ordinal);
    Vals sources = rows.findSources(tile);
    numRowSources = sources.size();
    sources.append(rows.findScaleSources(tile));
    numSources = sources.size();
    return Cursor{index,
                  ordinal,
                  ticket,
                  tile.beginK,
                  ceilDiv(tile.endK - tile.beginK, schedule.tileK),
                  tile[matmul.getSlot()],
                  tile[matmul.getColumn()],
                  sources}
        .pack();
  };
  return Cursor::unpack(b.choose(index < tiles.count, lookUp, [&] {
    Val zero = b.i32(0);
    return Cursor{index, ordinal, ticket, zero,
                  zero,  zero,    zero,   Vals(numSources, b.i32(-1))}
        .pack();
  }));
}

AsyncCopies Loader::list(const Cursor &cursor, const GemmTile &like,
                         Val address, Val needsWeights) {
  IRMapping values = like.mapping();
  values.map(matmul.getSlot(), cursor.slot.get());
  values.map(matmul.getColumn(), cursor.column.get());
  GemmTile tile(b, matmul, std::move(values), cursor.ordinal);
  AsyncCopies copies = listWeightCopies(
      b, tile, address, cursor.k, both(cursor.stepsLeft > 0, needsWeights));
  ArrayRef<Val> sources = cursor.sources;
  copies.append(rows.list(tile, sources.take_front(numRowSources),
                          address + layout.rowsOffset, cursor.k));
  copies.append(rows.listScales(tile, sources.drop_front(numRowSources),
                                address + layout.scalesOffset, cursor.k));
  return copies;
}

/// One thread claims the next tile a few steps before it is needed.
Val Loader::claim(const Cursor &cursor) {
  if (!schedule.dynamicScheduler)
    return cursor.ticket;
  int64_t lastSplit =
      matmul.getDepth() - (schedule.numKSplits - 1) * matmul.getSplitDepth();
  int64_t steps = std::min(TileScheduler::kStagesAfterClaim,
                           llvm::divideCeilSigned(lastSplit, schedule.tileK));
  return b.choose((cursor.stepsLeft == steps) & (b.threadId() == 0),
                  [&] { return Vals{scheduler.claim(cursor.ordinal)}; },
                  [&] { return Vals{cursor.ticket}; })[0];
}

Loader::Cursor Loader::advance(const Cursor &cursor) {
  ptx::commitCpAsync(b);
  Cursor next = cursor;
  next.ticket = claim(cursor);
  next.k = cursor.k + schedule.tileK;
  next.stepsLeft = cursor.stepsLeft - 1;
  auto changeTile = [&] {
    if (schedule.dynamicScheduler) {
      b.when(b.threadId() == 0,
             [&] { scheduler.post(cursor.ordinal, next.ticket); });
      ptx::syncWarp(b);
    }
    return enter(scheduler.getNext(cursor.ordinal, cursor.index),
                 cursor.ordinal + 1, next.ticket)
        .pack();
  };
  return Cursor::unpack(
      b.choose(next.stepsLeft == 0, changeTile, [&] { return next.pack(); }));
}

Loader::Cursor Loader::fill(bool fetchesEarly, function_ref<void()> wait) {
  Val zero = b.i32(0);
  Val first = scheduler.getFirst();
  Val numSteps = b.i32(schedule.stages - 1);
  auto getAddress = [&](Val step) {
    return sharedBase + step * layout.stageStride;
  };
  if (fetchesEarly) {
    b.when(first < tiles.count, [&] {
      GemmTile tile = scheduler.lookUp(tiles, first, zero);
      Val steps = ceilDiv(tile.endK - tile.beginK, schedule.tileK);
      b.loop(zero, min(steps, numSteps), b.i32(1), [&](Val step) {
        ptx::copyAsync(b, listWeightCopies(b, tile, getAddress(step),
                                           tile.beginK + step * schedule.tileK,
                                           b.i1(true)));
      });
    });
    wait();
  }
  Vals start = enter(first, zero, zero).pack();
  auto copyFirstSteps = [&] {
    GemmTile like = scheduler.lookUp(tiles, first, zero);
    return b.loop(
        zero, numSteps, b.i32(1), start, [&](Val step, ArrayRef<Val> carried) {
          Cursor cursor = Cursor::unpack(carried);
          ptx::copyAsync(b, list(cursor, like, getAddress(step),
                                 fetchesEarly ? cursor.ordinal > 0 : Val()));
          return advance(cursor).pack();
        });
  };
  return Cursor::unpack(
      b.choose(first < tiles.count, copyFirstSteps, [&] { return start; }));
}
