//===- Producers.cpp - The roles that fill the pipeline -------------------===//

#include "Codegen/Sm90/Producers.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gemm/Scales.h"
#include "Codegen/Gpu/WarpLowering.h"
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
  Val ticket = scheduler.claim(tile);
  position = produce(b, pipeline, tile, middle, tile.endK, position, fill);
  scheduler.post(tile, ticket);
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

/// Where the tile's `row` lies in the input; -1 if there is no such row.
static Val findSource(GpuBuilder &b, const GemmTile &tile, Val row) {
  Val exists = row < tile.numRows;
  Val source = tile.firstRow + row;
  if (Value sources = tile.matmul.getRowSources())
    source = emitScalarLoad(b, tile[sources], source, exists);
  return select(exists, source, b.i32(-1));
}

namespace {
/// A part of one of a buffer's rows. Past the row's end it arrives as zeros.
struct Chunk {
  Value buffer;
  Val column;
  int64_t bytes;
  bool mayBeOutside;
};
} // namespace

/// Copies the chunk of each row in `sources` to the address for its pass.
static void
copyChunks(GpuBuilder &b, const Chunk &chunk, ArrayRef<Val> sources,
           function_ref<std::pair<Val, int64_t>(int64_t)> getAddress) {
  int64_t elementBytes = getElementBytes(chunk.buffer);
  Val inside = chunk.mayBeOutside ? chunk.column < getRowWidth(chunk.buffer)
                                  : b.i1(true);
  Value column =
      addBytes(b, getPointer(chunk.buffer),
               select(inside, chunk.column * elementBytes, b.i32(0)));
  for (auto [pass, source] : llvm::enumerate(sources)) {
    auto [address, offset] = getAddress(static_cast<int64_t>(pass));
    ptx::copyRowAsync(b, {column, getRowWidth(chunk.buffer) * elementBytes,
                          source, address, offset, chunk.bytes,
                          select(inside, b.i32(chunk.bytes), b.i32(0))});
  }
}

/// Returns what copies a stage's scales of the tile's rows, a row to a thread.
static std::function<void(Val, Val)>
prepareScales(GpuBuilder &b, Pipeline &pipeline, const GemmTile &tile,
              Val thread, int64_t numThreads) {
  int64_t group = tile.types.inputGroup;
  if (group == 0)
    return [](Val, Val) {};
  Vals sources;
  for (int64_t first = 0; first < tile.tiling.getBlockRows();
       first += numThreads)
    sources.push_back(findSource(b, tile, thread + first));
  return [=, &b, &pipeline, &tile](Val stage, Val k) {
    const SharedLayout &layout = pipeline.getLayout();
    Value scales = tile[tile.matmul.getInputScales()];
    int64_t count = layout.scales.inputGroups;
    Val address = pipeline.scalesAddress(stage) + getInputScaleOffset(thread);
    for (int64_t i = 0; i < count; ++i)
      copyChunks(
          b, {scales, k / group + i, 4, getRowWidth(scales) % count != 0},
          sources, [&](int64_t pass) {
            return std::pair(address, layout.scales.inputScalesOffset +
                                          i * layout.scales.inputScaleBytes +
                                          pass * numThreads * 4);
          });
  };
}

Pipeline::Position sm90::copyInputScales(GpuBuilder &b, Pipeline &pipeline,
                                         const GemmTile &tile, Val thread,
                                         Pipeline::Position position) {
  auto copyScales = prepareScales(b, pipeline, tile, thread, kScaleThreads);
  return produce(b, pipeline, tile, position, [&](Val stage, Val k) {
    copyScales(stage, k);
    pipeline.arriveAfterCopies(stage);
  });
}

Pipeline::Position sm90::gatherRows(GpuBuilder &b, Pipeline &pipeline,
                                    const GemmTile &tile, Val thread,
                                    Pipeline::Position position) {
  // Eight threads copy a row of a slice, 16 bytes each. The swizzle moves chunk
  // c of row r to c ^ (r % 8), which repeats every second pass.
  constexpr int64_t kChunks = 8;
  constexpr int64_t kRowsPerPass = kGatherThreads / kChunks;
  tile::MatmulOp matmul = tile.matmul;
  const Schedule &schedule = pipeline.getSchedule();
  int64_t blockRows = schedule.getBlockRows();
  Val chunk = thread % kChunks;

  Vals sources;
  Vals offsets;
  for (int64_t first = 0; first < blockRows; first += kRowsPerPass) {
    Val row = thread / kChunks + first;
    sources.push_back(findSource(b, tile, row));
    if (offsets.size() < 2)
      offsets.push_back(row * kSliceBytes + (chunk ^ (row % 8)) * kChunkBytes);
  }

  // Rows past the tile's end keep stale data, which reaches only sums that
  // are never stored. Depths past K reach every sum, and must be zeros.
  bool hasTail = matmul.getDepth() % schedule.tileK != 0;
  int64_t slice = tile.types.getSliceDepth();
  auto copyScales = prepareScales(b, pipeline, tile, thread, kGatherThreads);
  return produce(b, pipeline, tile, position, [&](Val stage, Val k) {
    for (int64_t depth = 0; depth < schedule.tileK; depth += slice)
      copyChunks(b,
                 {tile[matmul.getInput()],
                  k + chunk * (slice / kChunks) + depth, kChunkBytes, hasTail},
                 sources, [&](int64_t pass) {
                   int64_t rowsBefore =
                       depth / slice * blockRows + pass / 2 * 2 * kRowsPerPass;
                   return std::pair(pipeline.rowsAddress(stage) +
                                        offsets[pass % 2],
                                    rowsBefore * kSliceBytes);
                 });
    copyScales(stage, k);
    pipeline.arriveAfterCopies(stage);
  });
}
