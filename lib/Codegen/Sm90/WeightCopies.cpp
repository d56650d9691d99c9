//===- WeightCopies.cpp - How TMA brings weights into a stage -------------===//

#include "Codegen/Sm90/WeightCopies.h"

#include "Codegen/Gemm/Transposed.h"
#include "Codegen/Gpu/Isa.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

static int64_t getLoadedPanels(const Schedule &schedule) {
  return schedule.tileColumns / kPanelRows / schedule.clusterSize;
}

/// The lines of 128 bytes in a panel that has `depth` values of K.
template <typename Number>
static Number countPanelRows(const MmaTypes &types, Number depth) {
  int64_t block = std::min(types.getLayout().depth, types.getSliceDepth());
  return depth / block * (types.getPanelBytes(block) / kSliceBytes);
}

//===----------------------------------------------------------------------===//
// Descriptors
//===----------------------------------------------------------------------===//

namespace {
struct Dimension {
  int64_t size;
  /// In bytes. That of the last dimension is unused.
  int64_t stride;
  int64_t box;
};
} // namespace

static Value describe(OpBuilder &host, Value buffer,
                      ArrayRef<Dimension> dimensions, bool isLinear = false) {
  SmallVector<int64_t> shape, strides, box;
  for (const Dimension &dimension : dimensions) {
    shape.push_back(dimension.size);
    strides.push_back(dimension.size > 1 ? dimension.stride : kChunkBytes);
    box.push_back(dimension.box);
  }
  strides.pop_back();
  bool isDense = cast<MemRefType>(buffer.getType()).getLayout().isIdentity() &&
                 shape.size() == 3;
  return tile::TensorMapOp::create(
      host, buffer.getLoc(), buffer, shape, box, isLinear,
      isDense ? nullptr : host.getDenseI64ArrayAttr(strides));
}

/// In bytes.
static SmallVector<int64_t> getStrides(Value buffer) {
  auto type = cast<MemRefType>(buffer.getType());
  SmallVector<int64_t> strides = type.getStridesAndOffset().first;
  for (int64_t &stride : strides)
    stride *= type.getElementTypeBitWidth() / 8;
  return strides;
}

/// If the slots of a plane follow one another, their panels are one dimension.
static bool hasDenseSlots(Value plane) {
  return cast<MemRefType>(plane.getType()).getLayout().isIdentity();
}

/// A panel of a packed plane is so many rows of `rowValues`.
static Value describePacked(OpBuilder &host, Value plane, int64_t panelsInBox,
                            int64_t rows, int64_t rowsInBox, int64_t rowValues,
                            bool isLinear) {
  ArrayRef<int64_t> shape = cast<MemRefType>(plane.getType()).getShape();
  SmallVector<Dimension> dimensions{
      {shape[1], rows * rowValues * 2, panelsInBox},
      {rows, rowValues * 2, rowsInBox},
      {rowValues, 2, rowValues}};
  if (hasDenseSlots(plane))
    dimensions[0].size *= shape[0];
  else
    dimensions.insert(dimensions.begin(), {shape[0], getStrides(plane)[0], 1});
  return describe(host, plane, dimensions, isLinear);
}

static Value describeInPlace(OpBuilder &host, Value weights,
                             const Schedule &schedule, const MmaTypes &types) {
  ArrayRef<int64_t> shape = types.inPlace.getShape();
  SmallVector<int64_t> strides = getStrides(weights);
  Dimension slots{shape[0], strides[0], 1};
  if (types.isTransposed()) {
    int64_t together = types.isTransposedInPairs() ? 2 : 1;
    return describe(host, weights,
                    {slots,
                     {shape[1] / together, strides[1], 1},
                     {shape[3], strides[3], schedule.tileK},
                     {shape[2] * together, 2, kRowValues}});
  }
  Dimension depth{shape[3] * types.getWeightBits() / 16, 2, kRowValues};
  int64_t rows = getLoadedPanels(schedule) * kPanelRows;
  if (types.numProjections == 1)
    return describe(host, weights,
                    {slots, {shape[2], strides[2], rows}, depth});
  return describe(host, weights,
                  {slots,
                   {shape[2] / kInterleave, kInterleave * strides[2],
                    rows / 2 / kInterleave},
                   {2, strides[1], 2},
                   {kInterleave, strides[2], kInterleave},
                   depth});
}

SmallVector<Value> sm90::describeWeights(OpBuilder &host,
                                         tile::MatmulOp matmul) {
  Schedule schedule = Schedule::of(matmul);
  MmaTypes types(matmul.getGemmTypes());
  if (types.inPlace)
    return {describeInPlace(host, matmul.getWeights(), schedule, types)};
  SharedLayout layout(schedule, types);
  // A panel's blocks follow one another.
  int64_t depth = matmul.getWeights().getType().getDimSize(2) *
                  matmul.getLayout().getDepth();
  SmallVector<Value> maps{describePacked(
      host, matmul.getWeights(), getLoadedPanels(schedule),
      countPanelRows(types, depth), countPanelRows(types, schedule.tileK),
      kRowValues, /*isLinear=*/types.isCompressed)};
  for (auto [plane, bytes] :
       {std::pair(matmul.getScales(), layout.scales.scaleBytes),
        std::pair(matmul.getZeros(), layout.scales.zeroBytes)})
    if (bytes != 0)
      maps.push_back(describePacked(
          host, plane, schedule.tileColumns / kPanelRows,
          plane.getType().getDimSize(2), layout.scales.weightGroups, bytes / 2,
          /*isLinear=*/true));
  return maps;
}

//===----------------------------------------------------------------------===//
// Copies
//===----------------------------------------------------------------------===//

void sm90::startWeightCopies(GpuBuilder &b, Pipeline &pipeline,
                             const GemmTile &tile, ArrayRef<Val> tensorMaps,
                             Val stage, Val k) {
  tile::MatmulOp matmul = tile.matmul;
  const MmaTypes &types = tile.types;
  const Schedule &schedule = pipeline.getSchedule();
  const SharedLayout &layout = pipeline.getLayout();
  const int64_t numLoaded = getLoadedPanels(schedule);
  Val slot = tile[matmul.getSlot()];
  Val own = getBlockInCluster(b, schedule) * numLoaded;
  Val zero = b.i32(0);
  auto copy = [&](size_t plane, const Vals &indices, Val address) {
    ptx::loadByTma(b,
                   {tensorMaps[plane], indices,
                    plane == 0 && schedule.clusterSize > 1,
                    schedule.evictFirst != 0},
                   address, pipeline.fullBarrier(stage));
  };
  auto copyValues = [&](const Vals &indices, Val offset) {
    copy(0, indices, pipeline.weightsAddress(stage) + offset);
  };
  const int64_t panelBytes = types.getPanelBytes(schedule.tileK);

  if (types.isTransposed()) {
    Val first =
        tile[matmul.getColumn()] * (types.isTransposedInPairs() ? 2 : 1);
    for (int64_t i = 0; i < numLoaded; ++i) {
      Strip strip = describeStrip(types, own + i);
      copyValues({slot, strip.projection, k, first + strip.firstColumn},
                 (own + i) * panelBytes);
    }
    return;
  }
  Val panel = tile.firstPanel + own;
  if (types.inPlace) {
    for (int64_t depth = 0; depth < schedule.tileK;
         depth += types.getWeightSliceDepth()) {
      Val column = types.hasTerms() ? (k + depth) * 2
                                    : (k + depth) / (2 / types.getRowBytes());
      copyValues(types.numProjections == 1
                     ? Vals{slot, panel * kPanelRows, column}
                     : Vals{slot, panel * (kPanelRows / 2 / kInterleave), zero,
                            zero, column},
                 own * kPanelSliceBytes +
                     getSliceOffset(schedule, types, 0, depth));
    }
    return;
  }

  auto locate = [&](Val inSlot, Val row) {
    return hasDenseSlots(matmul.getWeights())
               ? Vals{slot * matmul.getNumPanels() + inSlot, row, zero}
               : Vals{slot, inSlot, row, zero};
  };
  copyValues(locate(panel, countPanelRows(types, k)), own * panelBytes);
  int64_t group = types.getWeightGroup();
  for (size_t plane = 1; plane < tensorMaps.size(); ++plane)
    copy(plane, locate(tile.firstPanel, group ? k / group : zero),
         pipeline.scalesAddress(stage) +
             (plane == 1 ? 0 : layout.scales.zerosOffset));
}
