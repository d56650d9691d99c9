//===- Scales.cpp - The scales of a stage, for one thread -----------------===//

#include "Codegen/Gemm/Scales.h"

#include "Codegen/Builder/Numbers.h"
#include "Codegen/Gpu/WarpLowering.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;

Val moe::getInputScaleOffset(Val row) {
  return (row / 16 * 16 + row / 2 % 4 * 4 + row / 8 % 2 * 2 + row % 2) * 4;
}

ScaleLayout::ScaleLayout(const GemmTiling &tiling, const MmaTypes &types)
    : weightGroups(countGroups(tiling.tileK, types.getWeightGroup())),
      inputGroups(countGroups(tiling.tileK, types.inputGroup)) {
  if (types.hasScales() && !types.format->isActOrder && !types.inPlace) {
    scaleBytes = kPanelRows / types.getLayout().scaleRows *
                 moert::getSpec(types.format->scales).bytes;
    zeroBytes = types.format->hasZeros ? kPanelRows : 0;
  }
  if (types.inputGroup)
    inputScaleBytes =
        llvm::divideCeilSigned(tiling.getBlockRows(), 16) * 16 * 4;
  auto align = [](int64_t bytes) {
    return llvm::divideCeilSigned(bytes, kSliceBytes) * kSliceBytes;
  };
  int64_t count = tiling.tileColumns / kPanelRows * weightGroups;
  zerosOffset = align(count * scaleBytes);
  inputScalesOffset = zerosOffset + align(count * zeroBytes);
  stageBytes = inputScalesOffset + align(inputGroups * inputScaleBytes);
}

static Type getByteType(GpuBuilder &b) {
  return b.getIntegerType(8, /*isSigned=*/false);
}

static Val getRowOfA(GpuBuilder &b, int64_t half) {
  return b.threadId() / kWarpSize % kWarpsPerGroup * 16 + b.laneId() / 4 +
         8 * half;
}

Vals moe::loadPeaks(GpuBuilder &b, const GemmTile &tile, Val firstPanel,
                    int64_t numPanels) {
  Vals peaks;
  if (!tile.types.foldsExponents())
    return peaks;
  tile::MatmulOp matmul = tile.matmul;
  ArrayRef<int64_t> shape = matmul.getScales().getType().getShape();
  for (int64_t i : llvm::seq(2 * numPanels)) {
    Val scale =
        emitScalarLoad(b, tile[matmul.getScales()],
                       {tile[matmul.getSlot()],
                        min(tile.firstPanel + firstPanel + i / 2, shape[1] - 1),
                        b.i32(shape[2] - 1), getRowOfA(b, i % 2)},
                       {});
    peaks.push_back(toBits(scale) >> kMantissaBits);
  }
  return peaks;
}

Val Scales::getRow(int64_t half) {
  return fragments.hasRowsAsA ? b.i32(8 * half) : getRowOfA(b, half);
}

/// With act-order a stage may reach any group, so these come from global
/// memory.
Scales::Entry Scales::lookUp(int64_t panel, int64_t half, Val column) {
  tile::MatmulOp matmul = tile.matmul;
  Val slot = tile[matmul.getSlot()];
  Val group = emitScalarLoad(b, tile[matmul.getGroups()],
                             {slot, b.i32(half % tile.types.numProjections),
                              min(column, matmul.getDepth() - 1)},
                             {});
  Val own = min(tile.firstPanel + firstPanel + panel,
                matmul.getWeights().getType().getDimSize(1) - 1);
  auto load = [&](Value plane) {
    return plane ? emitScalarLoad(b, tile[plane],
                                  {slot, own, group, getRow(half)}, {})
                 : Val();
  };
  return {load(matmul.getScales()), load(matmul.getZeros())};
}

/// TMA would need their rows to fill a multiple of 16 bytes. One line of L1
/// serves many stages, so a thread reads its own from global memory.
Val Scales::loadInPlace(int64_t panel, int64_t half, int64_t group) {
  tile::MatmulOp matmul = tile.matmul;
  const MmaTypes &types = tile.types;
  Val row =
      matmul.getLayout()
          .getValue()
          .findRow<Val>({tile.firstPanel + firstPanel + panel, getRow(half)},
                        types.numProjections)
          .row;
  ArrayRef<int64_t> shape = matmul.getScales().getType().getShape();
  return emitScalarLoad(b, tile[matmul.getScales()],
                        {tile[matmul.getSlot()],
                         b.i32(half % types.numProjections),
                         min(row / types.format->rows, shape[2] - 1),
                         min(k / types.getWeightGroup() + group, shape[3] - 1)},
                        {});
}

Val Scales::loadPacked(int64_t start, int64_t groupBytes, Type type,
                       std::array<int64_t, 3> place, Val laterGroups) {
  auto [panel, half, group] = place;
  int64_t scaleRows = tile.matmul.getLayout().getScaleRows();
  int64_t count = layout.weightGroups;
  int64_t bytes = type.getIntOrFloatBitWidth() / 8;
  Val own = address + firstPanel * (count * groupBytes) +
            getRow(0) / scaleRows * bytes;
  return b.loadShared(laterGroups ? own + laterGroups * groupBytes : own,
                      start + (panel * count + group) * groupBytes +
                          8 * half / scaleRows * bytes,
                      type, 1)[0];
}

int64_t Scales::findGroup(int64_t depth) const {
  int64_t size = tile.types.getWeightGroup();
  return size ? depth / size : 0;
}

Scales::Entry Scales::ofWeights(int64_t panel, int64_t half, int64_t depth,
                                Val inStep) {
  const MmaTypes &types = tile.types;
  if (!types.hasScales())
    return {};
  if (types.format->isActOrder)
    return lookUp(panel, half, k + inStep + depth);
  int64_t group = findGroup(depth);
  int64_t scaleRows = tile.matmul.getLayout().getScaleRows();
  if (types.inPlace && types.numProjections == 1 &&
      types.format->rows % (2 * kInterleave) == 0)
    half = half / 2 * 2;
  half = scaleRows > 8 ? half / 2 * 2 : half;
  Entry &entry = known[{panel, half, group}];
  if (!entry.scale && types.inPlace)
    entry.scale = loadInPlace(panel, half, group);
  if (entry.scale)
    return entry;

  entry.scale =
      loadPacked(0, layout.scaleBytes, tile.matmul.getFormatAttr().getScales(),
                 {panel, half, group});
  if (layout.zeroBytes)
    entry.zero = loadPacked(layout.zerosOffset, layout.zeroBytes, b.getI8Type(),
                            {panel, half, group});
  return entry;
}

/// Four neighbouring lanes have the same weight rows. Where a stage has enough
/// groups, each of them converts another's scales, and hands them round.
Val Scales::ofBothRows(int64_t panel, int64_t depth,
                       function_ref<Val(Val, Val)> convert) {
  constexpr int64_t kLanes = 4;
  int64_t index = panel * layout.weightGroups + findGroup(depth);
  Val &result = results[index];
  if (result)
    return result;
  auto convertFrom = [&](int64_t first, Val laterGroups) {
    Type type = tile.types.format->hasSecondScales()
                    ? getByteType(b)
                    : tile.matmul.getFormatAttr().getScales();
    Vals both;
    for (int64_t half = 0; half < 2; ++half)
      both.push_back(tile.types.inPlace
                         ? ofWeights(panel, half, depth).scale
                         : loadPacked(0, layout.scaleBytes, type,
                                      {0, half, first}, laterGroups));
    return convert(both[0], both[1]);
  };
  int64_t first = index / kLanes * kLanes;
  if (tile.types.inPlace ||
      first + kLanes > fragments.getNumPanels() * layout.weightGroups)
    return result = convertFrom(index, {});
  Val &own = converted[first];
  if (!own)
    own = convertFrom(first, b.laneId() % kLanes);
  return result =
             b.shuffle(NVVM::ShflKind::idx, own, b.i32(index - first), kLanes);
}

Val Scales::getExponentGap(int64_t panel, int64_t half, int64_t depth) {
  return peaks[2 * panel + half] - loadPacked(0, layout.scaleBytes,
                                              getByteType(b),
                                              {panel, half, findGroup(depth)});
}

Val Scales::ofPromotion(int64_t panel, int64_t half, int64_t depth) {
  Val scale =
      tile.types.foldsExponents() ? Val() : ofWeights(panel, half, depth).scale;
  return scale ? scale : b.f32(1);
}

/// The runs of a block all read the scale of its first.
Val Scales::ofRun(int64_t run, int64_t depth) {
  constexpr int64_t kPanelRuns = kPanelRows / kInterleave;
  const MmaTypes &types = tile.types;
  if (!types.hasScales())
    return b.f32(1);
  int64_t blockRuns =
      std::gcd(types.format->rows / kInterleave * types.numProjections,
               fragments.getNumPanels() * kPanelRuns);
  run = run / blockRuns * blockRuns + run % types.numProjections;
  return ofPromotion(run / kPanelRuns, run % kPanelRuns, depth);
}

int64_t Scales::getInputScalesOffset(int64_t depth) const {
  return layout.inputScalesOffset +
         depth / tile.types.inputGroup * layout.inputScaleBytes;
}

Vals Scales::ofRows(int64_t depth, int64_t i) {
  if (!tile.types.inputGroup)
    return Vals(4, b.f32(1));
  return b.loadShared(address + b.laneId() % 4 * 16,
                      getInputScalesOffset(depth) + 64 * i, b.getF32Type(), 4);
}

Val Scales::ofOwnRow(int64_t set, int64_t half, int64_t depth) {
  if (!tile.types.inputGroup)
    return b.f32(1);
  return b.loadShared(address + getInputScaleOffset(getRowOfA(b, half)),
                      getInputScalesOffset(depth) + set * kPanelRows * 4,
                      b.getF32Type(), 1)[0];
}
