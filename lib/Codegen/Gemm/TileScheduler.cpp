//===- TileScheduler.cpp - A persistent block's tiles ---------------------===//

#include "Codegen/Gemm/TileScheduler.h"
#include "Codegen/Builder/Memory.h"
#include "Codegen/Gpu/Isa.h"

using namespace mlir;
using namespace mlir::moe;

TileScheduler::TileScheduler(GpuBuilder &b, tile::KernelOp kernel,
                             const IRMapping &outer, Val slots,
                             int64_t numStages)
    : b(b), kernel(kernel), matmul(kernel.getMatmul()),
      tiling(matmul.getTiling()), outer(outer), slots(slots),
      numStaticTiles(llvm::divideCeilSigned(
          numStages + kStagesAfterClaim,
          llvm::divideCeilSigned(matmul.getSplitDepth(), tiling.tileK))) {}

void TileScheduler::initialise() {
  if (tiling.dynamicScheduler)
    b.when(b.threadId() < kNumSlots,
           [&] { ptx::clearFlag(b, getSlot(b.threadId())); });
}

void TileScheduler::emitOpsOf(Operation *parent, IRMapping &values,
                              LoadKind kind) {
  for (Operation *op : getLeadingOps(kernel))
    if (op->getParentOp() == parent)
      emitScalarOp(b, op, values, kind);
}

TileScheduler::Tiles TileScheduler::findTiles(LoadKind kind) {
  Tiles tiles{outer, {}, kind};
  emitOpsOf(kernel, tiles.values, kind);
  tiles.count = b.wrap(tiles.values.lookup(matmul.getParentOp().getCount()));
  return tiles;
}

GemmTile TileScheduler::lookUp(const Tiles &tiles, Val index, Val ordinal) {
  IRMapping values = tiles.values;
  values.map(matmul->getBlock()->getArgument(0), index.get());
  emitOpsOf(matmul->getParentOp(), values, tiles.kind);
  return {b, matmul, std::move(values), ordinal};
}

TileScheduler::End TileScheduler::forEachTile(const Tiles &tiles,
                                              ArrayRef<Val> initial,
                                              Body body) {
  // The loop carries the tile's index and its ordinal, and then the body's own.
  auto runTile = [&](ArrayRef<Val> carried) {
    GemmTile tile = lookUp(tiles, carried[0], carried[1]);
    Vals own = body(tile, carried.drop_front(2));
    Vals next{getNext(tile.ordinal, carried[0]), tile.ordinal + 1};
    next.append(own);
    return next;
  };
  Vals start{getFirst(), b.i32(0)};
  llvm::append_range(start, initial);
  Vals last = b.loopWhileBelow(tiles.count, start, runTile);
  return {Vals(ArrayRef(last).drop_front(2)), last[1]};
}

Val TileScheduler::claim(Val ordinal) {
  auto draw = [&]() -> Vals {
    b.waitForPreviousKernel();
    Value counter = getPointer(outer.lookup(matmul.getParentOp().getCounter()));
    return {
        ptx::fetchAndIncrement(b, counter, getBlockInCluster(b, tiling) == 0)};
  };
  Val later = ordinal + (1 - numStaticTiles);
  return numStaticTiles == 1 ? draw()[0] : b.choose(later >= 0, draw, [&] {
    return Vals{getFirst() + later * getNumClusters()};
  })[0];
}

void TileScheduler::post(Val ordinal, Val ticket) {
  b.when(getBlockInCluster(b, tiling) == 0, [&] {
    Val slot = getSlot(ordinal);
    Val next = ticket + getNumClusters() * numStaticTiles;
    ptx::postWord(b, slot, next);
    for (int64_t block = 1; block < tiling.clusterSize; ++block)
      ptx::postWordToBlock(b, slot, block, next);
  });
}

Val TileScheduler::getNext(Val ordinal, Val current) {
  return tiling.dynamicScheduler
             ? ptx::waitUntilAbove(b, getSlot(ordinal), current)
             : current + getNumClusters();
}
