//===- Kernel.cpp - A GEMM kernel on mma.sync -----------------------------===//
//
// Persistent blocks, in which all warps copy, multiply and run the epilogues.
// These GPUs cannot move registers between warps, so warps that only copied
// would keep as many as those with the sums need.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Sm80/Kernel.h"
#include "Codegen/Gemm/Epilogue.h"
#include "Codegen/Gemm/PersistentKernel.h"
#include "Codegen/Gemm/Widths.h"
#include "Codegen/Sm80/Mainloop.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm80;

/// The thread's index, in a form that seems to change with `stage`. Compilers
/// would otherwise work out an epilogue's addresses once for all tiles, and
/// keep them in registers that the mainloop needs.
static Val disguiseThread(GpuBuilder &b, const Schedule &schedule, Val stage) {
  return ptx::copy(b, b.make<NVVM::ThreadIdXOp>(b.getI32Type()), stage >> 16) %
         (schedule.warps * kWarpSize);
}

namespace {
/// Emits a block's work on its tiles.
struct TileEmitter {
  Position emit(const GemmTile &whole, const Position &start);

  GpuBuilder &b;
  Schedule schedule;
  SharedLayout layout;
  Val sharedBase;
  Mainloop &mainloop;
  Loader &loader;
  /// Gives a tile anew.
  function_ref<GemmTile(const GemmTile &)> lookUp;

  Val getWarpgroup() {
    return schedule.getNumWarpgroups() == 1 ? b.i32(0)
                                            : b.threadId() / kWarpgroupSize;
  }
  Share takeShare(GemmTile &tile);
  Epilogue makeEpilogue(const GemmTile &tile, const Share &share, Val stage);
};
} // namespace

/// Narrows `tile` to this warpgroup's rows.
Share TileEmitter::takeShare(GemmTile &tile) {
  Val zero = b.i32(0);
  Val group = getWarpgroup();
  Share share{group, zero, tile.numRows, {}};
  if (schedule.warpsM > 1) {
    Val half = tile.keepHalf(group == 0);
    share = {zero, group * half, half, {}};
  }
  int64_t numPanels = schedule.getFragments().getNumPanels();
  share.peaks = loadPeaks(b, tile, share.index * numPanels, numPanels);
  return share;
}

/// It stages its results in `stage`.
Epilogue TileEmitter::makeEpilogue(const GemmTile &tile, const Share &share,
                                   Val stage) {
  Val group = getWarpgroup();
  return {
      b,
      tile,
      schedule.getFragments(),
      {group, share.index, b.threadId() % kWarpgroupSize,
       sharedBase + stage * layout.stageStride + group * layout.stagingBytes}};
}

Position TileEmitter::emit(const GemmTile &whole, const Position &start) {
  llvm::SaveAndRestore disguise(b.threadStandIn,
                                disguiseThread(b, schedule, start.stage));
  GemmTile tile = whole;
  Share share = takeShare(tile);
  auto multiply = [&] {
    mainloop.sums.clear(schedule.getFragments().rows);
    // Through a shuffle, ptxas can tell that it is the same in the whole warp.
    Position end = Position::unpack(chooseWidth(
        b.shuffle(NVVM::ShflKind::idx, share.numRows, b.i32(0)),
        schedule.listWidths(), [&](int64_t width) {
          return mainloop.emit(tile, share, width, loader, start).pack();
        }));
    // An epilogue's barriers are only for the warps that stage rows together.
    if (layout.stagingBytes > 0 && schedule.getNumWarpgroups() > 1)
      NVVM::Barrier0Op::create(b);
    return end;
  };
  WithPeaks sums(mainloop.sums, share.peaks);

  if (!schedule.isCrowded(tile.types)) {
    Val steps = ceilDiv(tile.endK - tile.beginK, schedule.tileK);
    Epilogue epilogue =
        makeEpilogue(tile, share, (start.stage + steps - 1) % schedule.stages);
    Position end = multiply();
    epilogue.emit(sums);
    return end;
  }
  // Nothing of the epilogue's may take a register while the mainloop runs.
  Position end = multiply();
  b.threadStandIn = disguiseThread(b, schedule, end.stage);
  GemmTile again = lookUp(whole);
  makeEpilogue(again, takeShare(again),
               (end.stage + (schedule.stages - 1)) % schedule.stages)
      .emit(sums);
  return end;
}

LogicalResult sm80::lowerKernel(tile::KernelOp kernel, KernelTable &table,
                                TargetAttr target) {
  FailureOr<SmallVector<Value>> found = prepareGemmKernel(kernel);
  if (failed(found))
    return failure();
  SmallVector<Value> &captures = *found;
  tile::MatmulOp matmul = kernel.getMatmul();
  Schedule schedule = Schedule::of(matmul);
  MmaTypes types(matmul.getGemmTypes());
  LaunchShape shape = getGemmLaunchShape(kernel, target);
  LLVM::LLVMFuncOp function =
      createGpuKernel(kernel, table, captures, shape.threads,
                      /*numTensorMaps=*/0, schedule.occupancy);

  GpuBuilder b(function, target);
  IRMapping outer = mapCaptures(b, kernel, captures, function.getArguments());
  Val sharedBase = b.make<LLVM::PtrToIntOp>(b.getI32Type(), b.sharedMemory());
  SharedLayout layout(schedule, types);
  Mainloop mainloop(b, schedule, types, sharedBase);
  TileScheduler scheduler(b, kernel, outer,
                          sharedBase +
                              SharedLayout(schedule, types).schedulerOffset,
                          schedule.stages);
  scheduler.initialise();
  if (schedule.dynamicScheduler)
    NVVM::Barrier0Op::create(b);
  if (failed(emitEarlierPhases(b, kernel, outer, shape)))
    return failure();

  bool fetchesEarly = kernel.getEarlyFetch();
  auto wait = [&] { passOnLaunch(b, kernel); };
  if (!fetchesEarly)
    wait();
  TileScheduler::Tiles tiles =
      scheduler.findTiles(fetchesEarly ? LoadKind::Volatile : LoadKind::Cached);
  Loader loader(b, matmul, scheduler, tiles, sharedBase);
  Position start{b.i32(0), loader.fill(fetchesEarly, wait)};
  tiles.kind = LoadKind::Cached;
  auto lookUp = [&](const GemmTile &tile) {
    return scheduler.lookUp(tiles, tile[matmul->getBlock()->getArgument(0)],
                            tile.ordinal);
  };
  TileEmitter emitter{b,        schedule, layout, sharedBase,
                      mainloop, loader,   lookUp};
  scheduler.forEachTile(
      tiles, start.pack(), [&](const GemmTile &tile, ArrayRef<Val> carried) {
        return emitter.emit(tile, Position::unpack(carried)).pack();
      });
  LLVM::ReturnOp::create(b, ValueRange());
  table.launch(kernel, function, captures, shape);
  return success();
}
