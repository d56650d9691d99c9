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
  return ptx::copy(b, b.threadId(), stage >> 16) % (schedule.warps * kWarpSize);
}

static Position emitTile(GpuBuilder &b, GemmTile tile, Mainloop &mainloop,
                         Loader &loader, Val sharedBase,
                         const Position &start) {
  Schedule schedule = Schedule::of(tile.matmul);
  SharedLayout layout(schedule, tile.types);
  FragmentLayout fragments = schedule.getFragments();
  Val zero = b.i32(0);
  llvm::SaveAndRestore disguise(b.threadStandIn,
                                disguiseThread(b, schedule, start.stage));
  Val group =
      schedule.getNumWarpgroups() == 1 ? zero : b.threadId() / kWarpgroupSize;
  Share share{group, zero, {}};
  Val numRows = tile.numRows;
  if (schedule.warpsM > 1) {
    numRows = tile.keepHalf(group == 0);
    share = {zero, group * numRows, {}};
  }
  share.peaks = loadPeaks(b, tile, share.index * fragments.getNumPanels(),
                          fragments.getNumPanels());

  Val lastStage =
      (start.stage + (tile.endK - tile.beginK - 1) / schedule.tileK) %
      schedule.stages;
  Epilogue epilogue(b, tile, fragments,
                    {group, share.index, b.threadId() % kWarpgroupSize,
                     sharedBase + lastStage * layout.stageStride +
                         group * layout.stagingBytes});
  mainloop.sums.clear(fragments.rows);
  // Through a shuffle, ptxas can tell that it is the same in the whole warp.
  Position end = Position::unpack(chooseWidth(
      b.shuffle(NVVM::ShflKind::idx, numRows, zero), schedule.listWidths(),
      [&](int64_t width) {
        return mainloop.emit(tile, share, width, loader, start).pack();
      }));
  // The epilogue's own barriers are only for the warps that stage rows
  // together.
  if (layout.stagingBytes > 0 && schedule.getNumWarpgroups() > 1)
    NVVM::Barrier0Op::create(b);
  WithPeaks sums(mainloop.sums, share.peaks);
  epilogue.emit(sums);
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
  scheduler.forEachTile(tiles, start.pack(),
                        [&](const GemmTile &tile, ArrayRef<Val> carried) {
                          return emitTile(b, tile, mainloop, loader, sharedBase,
                                          Position::unpack(carried))
                              .pack();
                        });
  LLVM::ReturnOp::create(b, ValueRange());
  table.launch(kernel, function, captures, shape);
  return success();
}
