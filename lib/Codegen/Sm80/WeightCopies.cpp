//===- WeightCopies.cpp - Weights into a stage, by cp.async ---------------===//

#include "Codegen/Sm80/WeightCopies.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gemm/Transposed.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm80;

constexpr int64_t kLineChunks = kSliceBytes / kChunkBytes;
constexpr int64_t kPassBytes = kWarpgroupSize * kChunkBytes;
constexpr int64_t kPassLines = kPassBytes / kSliceBytes;

/// In bytes.
static int64_t getStride(Value buffer, size_t dimension) {
  auto type = cast<MemRefType>(buffer.getType());
  return type.getStridesAndOffset().first[dimension] * getElementBytes(buffer);
}

namespace {
class CopyList {
public:
  CopyList(GpuBuilder &b, const GemmTile &tile, Val address, Val k,
           Val condition)
      : b(b), tile(tile), matmul(tile.matmul), schedule(Schedule::of(matmul)),
        address(address), k(k), condition(condition),
        numPanels(schedule.tileColumns / kPanelRows /
                  schedule.getNumWarpgroups()),
        firstPanel(schedule.getNumWarpgroups() == 1
                       ? b.i32(0)
                       : b.threadId() / kWarpgroupSize * numPanels),
        thread(b.threadId() % kWarpgroupSize) {}

  void addPacked();
  void addInPlace();
  void addTransposed();

  AsyncCopies copies;

private:
  void addPlane(Value plane, Val first, int64_t count, int64_t offset,
                bool isSwizzled);
  /// `validBytes` and `isInside` are null if they always hold.
  void add(Value source, int64_t distance, Val to, int64_t offset,
           Val validBytes, Val isInside, Val exists = {});
  Value locate(Value buffer, ArrayRef<Val> indices) {
    return getElementAddress(b, buffer, getElementOffset(b, buffer, indices));
  }
  Val getSwizzledPlace() {
    return (thread ^ (thread / kLineChunks % 8)) * kChunkBytes;
  }
  /// Of a chunk that starts at `first`, in a row of `width` values.
  Val countValidBytes(Val first, int64_t width) {
    int64_t bytes = tile.types.getWeightBits() / 8;
    return min(max((b.i32(width) - first) * bytes, 0), kChunkBytes);
  }

  GpuBuilder &b;
  const GemmTile &tile;
  tile::MatmulOp matmul;
  Schedule schedule;
  Val address;
  Val k;
  Val condition;
  /// This warpgroup's, within the tile.
  int64_t numPanels;
  Val firstPanel;
  Val thread;
};
} // namespace

void CopyList::add(Value source, int64_t distance, Val to, int64_t offset,
                   Val validBytes, Val isInside, Val exists) {
  validBytes = validBytes ? validBytes : b.i32(kChunkBytes);
  copies.push_back(
      {source, distance, Val(), both(condition, exists), to, offset,
       kChunkBytes,
       isInside ? select(isInside, validBytes, b.i32(0)) : validBytes});
}

/// Of each panel, `count` blocks or groups from `first` on, which are one run
/// of memory.
void CopyList::addPlane(Value plane, Val first, int64_t count, int64_t offset,
                        bool isSwizzled) {
  ArrayRef<int64_t> shape = cast<MemRefType>(plane.getType()).getShape();
  int64_t unit = getStride(plane, 2);
  int64_t bytes = count * unit;
  bool mayLackPanels = shape[1] % (schedule.tileColumns / kPanelRows) != 0;
  Val panel = tile.firstPanel + firstPanel;
  Val own = thread * kChunkBytes;
  Vals indices{tile[matmul.getSlot()], panel};
  indices.resize(shape.size(), b.i32(0));
  Val inPanel = first * unit + own;
  Value source = addBytes(b, locate(plane, indices),
                          b.cast<arith::ExtUIOp>(inPanel, b.getI64Type()));
  Val to =
      address + firstPanel * bytes + (isSwizzled ? getSwizzledPlace() : own);
  // Only the last stage can reach past the end, and only by this much.
  int64_t whole = shape[2] % count == 0 ? bytes : shape[2] % count * unit;
  for (int64_t i : llvm::seq(numPanels))
    for (int64_t at = 0; at < bytes; at += kPassBytes)
      add(source, i * getStride(plane, 1) + at, to, offset + i * bytes + at, {},
          both(mayLackPanels ? panel < shape[1] - i : Val(),
               std::min(at + kPassBytes, bytes) > whole
                   ? inPanel < shape[2] * unit - at
                   : Val()),
          at + kPassBytes > bytes ? own < bytes - at : Val());
}

void CopyList::addPacked() {
  int64_t blockDepth = matmul.getLayout().getDepth();
  addPlane(tile[matmul.getWeights()], k / blockDepth,
           schedule.tileK / blockDepth, 0, !tile.types.isCompressed);
  SharedLayout layout(schedule, tile.types);
  int64_t size = tile.types.getWeightGroup();
  Val group = size ? k / size : b.i32(0);
  if (layout.scales.scaleBytes)
    addPlane(tile[matmul.getScales()], group, layout.scales.weightGroups,
             layout.scalesOffset, /*isSwizzled=*/false);
  if (layout.scales.zeroBytes)
    addPlane(tile[matmul.getZeros()], group, layout.scales.weightGroups,
             layout.scalesOffset + layout.scales.zerosOffset,
             /*isSwizzled=*/false);
}

/// A thread's rows are all of one projection.
void CopyList::addInPlace() {
  const MmaTypes &types = tile.types;
  Value weights = tile[matmul.getWeights()];
  ArrayRef<int64_t> shape = types.inPlace.getShape();
  int64_t slice = types.getWeightSliceDepth();
  auto [projection, row] = matmul.getLayout().getValue().findRow<Val>(
      {tile.firstPanel + firstPanel, thread / kLineChunks},
      types.numProjections);
  Val column = k + thread % kLineChunks * (slice / kLineChunks);
  Value source =
      locate(weights, {tile[matmul.getSlot()], projection, row, column});
  Val to = address + firstPanel * kPanelSliceBytes + getSwizzledPlace();
  bool mayLackRows = shape[2] % matmul.getNumColumns() != 0;
  for (int64_t depth = 0; depth < schedule.tileK; depth += slice) {
    Val validBytes = shape[3] % schedule.tileK == 0
                         ? Val()
                         : countValidBytes(column + depth, shape[3]);
    for (int64_t line = 0; line < numPanels * kPanelRows; line += kPassLines) {
      int64_t later = line / types.numProjections;
      add(source, later * getStride(weights, 2) + depth / slice * kSliceBytes,
          to, getSliceOffset(schedule, types, 0, depth) + line * kSliceBytes,
          validBytes, mayLackRows ? row < shape[2] - later : Val());
    }
  }
}

void CopyList::addTransposed() {
  const MmaTypes &types = tile.types;
  Value weights = tile[matmul.getWeights()];
  ArrayRef<int64_t> shape = types.inPlace.getShape();
  int64_t together = types.isTransposedInPairs() ? 2 : 1;
  int64_t stripBytes = types.getPanelBytes(schedule.tileK);
  Val depth = k + thread / kLineChunks;
  Val to = address + firstPanel * stripBytes + getSwizzledPlace();
  for (int64_t i : llvm::seq(numPanels)) {
    Strip strip = describeStrip(types, firstPanel + i);
    // In the contiguous dimension.
    Val column = tile[matmul.getColumn()] * together + strip.firstColumn +
                 thread % kLineChunks * (kChunkBytes / 2);
    Value source = locate(weights, {tile[matmul.getSlot()], strip.projection,
                                    column / together, depth});
    Val validBytes = shape[2] % matmul.getNumColumns() == 0
                         ? Val()
                         : countValidBytes(column, shape[2] * together);
    for (int64_t line = 0; line < schedule.tileK; line += kPassLines)
      add(source, line * getStride(weights, 3), to,
          i * stripBytes + line * kSliceBytes, validBytes,
          shape[3] % schedule.tileK == 0 ? Val() : depth < shape[3] - line);
  }
}

AsyncCopies sm80::listWeightCopies(GpuBuilder &b, const GemmTile &tile,
                                   Val address, Val k, Val condition) {
  CopyList list(b, tile, address, k, condition);
  if (tile.types.isTransposed())
    list.addTransposed();
  else if (tile.types.inPlace)
    list.addInPlace();
  else
    list.addPacked();
  return std::move(list.copies);
}
