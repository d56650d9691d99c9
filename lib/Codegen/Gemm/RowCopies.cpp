//===- RowCopies.cpp - Rows into a stage, by cp.async ---------------------===//

#include "Codegen/Gemm/RowCopies.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gemm/Scales.h"
#include "Codegen/Gpu/WarpLowering.h"

using namespace mlir;
using namespace mlir::moe;

/// The threads that copy a row of a slice.
constexpr int64_t kChunks = kSliceBytes / kChunkBytes;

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
addChunks(GpuBuilder &b, AsyncCopies &copies, const Chunk &chunk,
          ArrayRef<Val> sources,
          function_ref<std::pair<Val, int64_t>(int64_t)> getAddress) {
  int64_t elementBytes = getElementBytes(chunk.buffer);
  Val inside = chunk.mayBeOutside ? chunk.column < getRowWidth(chunk.buffer)
                                  : b.i1(true);
  Value column =
      addBytes(b, getPointer(chunk.buffer),
               select(inside, chunk.column * elementBytes, b.i32(0)));
  for (auto [pass, source] : llvm::enumerate(sources)) {
    auto [address, offset] = getAddress(static_cast<int64_t>(pass));
    copies.push_back({column, getRowWidth(chunk.buffer) * elementBytes, source,
                      Val(), address, offset, chunk.bytes,
                      select(inside, b.i32(chunk.bytes), b.i32(0))});
  }
}

Vals RowCopies::findSources(const GemmTile &tile) const {
  Vals sources;
  for (int64_t first = 0; first < tile.tiling.getBlockRows();
       first += numThreads / kChunks)
    sources.push_back(findSource(b, tile, thread / kChunks + first));
  return sources;
}

/// Rows past the tile's end keep stale data, which reaches only sums that are
/// never stored. Depths past K reach every sum, and must be zeros.
AsyncCopies RowCopies::list(const GemmTile &tile, ArrayRef<Val> sources,
                            Val address, Val k) const {
  const GemmTiling &tiling = tile.tiling;
  int64_t rowsPerPass = numThreads / kChunks;
  // The passes after which the swizzle repeats.
  int64_t period = rowsPerPass % 8 == 0 ? 1 : 2;
  Val chunk = thread % kChunks;
  Vals offsets;
  for (int64_t pass : llvm::seq(period)) {
    Val row = thread / kChunks + pass * rowsPerPass;
    offsets.push_back(row * kSliceBytes + (chunk ^ (row % 8)) * kChunkBytes);
  }

  bool hasTail = tile.matmul.getDepth() % tiling.tileK != 0;
  int64_t slice = tile.types.getSliceDepth();
  AsyncCopies copies;
  for (int64_t depth = 0; depth < tiling.tileK; depth += slice)
    addChunks(b, copies,
              {tile[tile.matmul.getInput()],
               k + chunk * (slice / kChunks) + depth, kChunkBytes, hasTail},
              sources, [&](int64_t pass) {
                int64_t rowsBefore = depth / slice * tiling.getBlockRows() +
                                     pass / period * period * rowsPerPass;
                return std::pair(address + offsets[pass % period],
                                 rowsBefore * kSliceBytes);
              });
  return copies;
}

/// A row to a thread.
Vals RowCopies::findScaleSources(const GemmTile &tile) const {
  Vals sources;
  if (tile.types.inputGroup)
    for (int64_t first = 0; first < tile.tiling.getBlockRows();
         first += numThreads)
      sources.push_back(findSource(b, tile, thread + first));
  return sources;
}

AsyncCopies RowCopies::listScales(const GemmTile &tile, ArrayRef<Val> sources,
                                  Val address, Val k) const {
  AsyncCopies copies;
  int64_t group = tile.types.inputGroup;
  if (group == 0)
    return copies;
  ScaleLayout layout(tile.tiling, tile.types);
  Value scales = tile[tile.matmul.getInputScales()];
  int64_t count = layout.inputGroups;
  Val own = address + getInputScaleOffset(thread);
  for (int64_t i = 0; i < count; ++i)
    addChunks(b, copies,
              {scales, k / group + i, 4, getRowWidth(scales) % count != 0},
              sources, [&](int64_t pass) {
                return std::pair(own, layout.inputScalesOffset +
                                          i * layout.inputScaleBytes +
                                          pass * numThreads * 4);
              });
  return copies;
}
