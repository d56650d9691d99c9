//===- Producers.cpp - The roles that fill the pipeline -------------------===//

#include "Codegen/Sm90/Producers.h"

#include "Codegen/Gemm/RowCopies.h"
#include "Codegen/Sm90/WeightCopies.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

using Fill = function_ref<void(Val stage, Val k)>;

/// Fills a stage for each step of K from `begin` to `end`.
static Pipeline::Position produce(GpuBuilder &b, Pipeline &pipeline,
                                  const GemmTile &tile, Val begin, Val end,
                                  Pipeline::Position position, Fill fill) {
  return ArrayRef<Val>(b.loop(begin, end, b.i32(tile.tiling.tileK),
                              Vals(position),
                              [&](Val k, Pipeline::Position at) -> Vals {
                                pipeline.waitUntilEmpty(at);
                                fill(at.stage, k);
                                return pipeline.next(at);
                              }));
}

static Pipeline::Position produce(GpuBuilder &b, Pipeline &pipeline,
                                  const GemmTile &tile,
                                  Pipeline::Position position, Fill fill) {
  return produce(b, pipeline, tile, tile.beginK, tile.endK, position, fill);
}

/// A copy costs its thread as much whatever its size, so each width gets a box
/// of its own.
SmallVector<Value> sm90::describeRows(OpBuilder &host, tile::MatmulOp matmul) {
  MemRefType type = matmul.getInput().getType();
  Schedule schedule = Schedule::of(matmul);
  int64_t numRows = type.isDynamicDim(0) ? -1 : type.getDimSize(0);
  SmallVector<Value> maps;
  for (int64_t width : schedule.listWidths())
    maps.push_back(tile::TensorMapOp::create(
        host, matmul.getLoc(), matmul.getInput(),
        {1, numRows,
         matmul.getDepth() * matmul.getGemmTypes().getRowBytes() / 2},
        {1, width, kRowValues}, /*linear=*/false,
        /*strides=*/DenseI64ArrayAttr()));
  return maps;
}

Pipeline::Position sm90::copyWeights(GpuBuilder &b, Pipeline &pipeline,
                                     TileScheduler &scheduler,
                                     const GemmTile &tile,
                                     ArrayRef<Val> tensorMaps,
                                     Pipeline::Position position) {
  const Schedule &schedule = pipeline.getSchedule();
  const SharedLayout &layout = pipeline.getLayout();
  int64_t bytes = layout.weightBytes +
                  schedule.tileColumns / kPanelRows *
                      layout.scales.weightGroups *
                      (layout.scales.scaleBytes + layout.scales.zeroBytes);
  auto fill = [&](Val stage, Val k) {
    pipeline.expectBytes(stage, b.i32(bytes));
    startWeightCopies(b, pipeline, tile, tensorMaps, stage, k);
  };
  if (!schedule.dynamicScheduler)
    return produce(b, pipeline, tile, position, fill);

  Val middle = max(tile.beginK, (ceilDiv(tile.endK, schedule.tileK) -
                                 TileScheduler::kStagesAfterClaim) *
                                    schedule.tileK);
  position = produce(b, pipeline, tile, tile.beginK, middle, position, fill);
  Val ticket = scheduler.claim(tile.ordinal);
  position = produce(b, pipeline, tile, middle, tile.endK, position, fill);
  scheduler.post(tile.ordinal, ticket);
  return position;
}

Pipeline::Position sm90::copyRows(GpuBuilder &b, Pipeline &pipeline,
                                  const GemmTile &tile,
                                  ArrayRef<Val> tensorMaps,
                                  Pipeline::Position position) {
  const Schedule &schedule = pipeline.getSchedule();
  SmallVector<int64_t> widths = schedule.listWidths();
  Val width = b.i32(widths[0]);
  Val tensorMap = tensorMaps[0];
  for (size_t i = 1; i < widths.size(); ++i) {
    Val isWider = tile.numRows > widths[i - 1];
    width = select(isWider, b.i32(widths[i]), width);
    tensorMap = select(isWider, tensorMaps[i], tensorMap);
  }
  int64_t bytes = tile.types.getRowBytes();
  return produce(b, pipeline, tile, position, [&](Val stage, Val k) {
    pipeline.expectBytes(stage, width * (schedule.tileK * bytes));
    for (int64_t slice = 0; slice * kSliceBytes < schedule.tileK * bytes;
         ++slice)
      ptx::loadByTma(
          b,
          {tensorMap,
           {b.i32(0), tile.firstRow, k / (2 / bytes) + slice * kRowValues}},
          pipeline.rowsAddress(stage) +
              slice * schedule.getBlockRows() * kSliceBytes,
          pipeline.fullBarrier(stage));
  });
}

Pipeline::Position sm90::copyInputScales(GpuBuilder &b, Pipeline &pipeline,
                                         const GemmTile &tile, Val thread,
                                         Pipeline::Position position) {
  RowCopies copies(b, thread, kScaleThreads);
  Vals sources = copies.findScaleSources(tile);
  return produce(b, pipeline, tile, position, [&](Val stage, Val k) {
    ptx::copyAsync(
        b, copies.listScales(tile, sources, pipeline.scalesAddress(stage), k));
    pipeline.arriveAfterCopies(stage);
  });
}

Pipeline::Position sm90::gatherRows(GpuBuilder &b, Pipeline &pipeline,
                                    const GemmTile &tile, Val thread,
                                    Pipeline::Position position) {
  RowCopies copies(b, thread, kGatherThreads);
  Vals sources = copies.findSources(tile);
  Vals ofScales = copies.findScaleSources(tile);
  return produce(b, pipeline, tile, position, [&](Val stage, Val k) {
    ptx::copyAsync(b,
                   copies.list(tile, sources, pipeline.rowsAddress(stage), k));
    ptx::copyAsync(
        b, copies.listScales(tile, ofScales, pipeline.scalesAddress(stage), k));
    pipeline.arriveAfterCopies(stage);
  });
}
