//===- WeightFragments.cpp - A stage's weights as A operands --------------===//

#include "Codegen/Gemm/WeightFragments.h"

#include "Codegen/Gemm/StageLayout.h"
#include "Codegen/Gemm/Terms.h"
#include "Codegen/Gemm/Transposed.h"
#include "Codegen/Gpu/Isa.h"

using namespace mlir;
using namespace mlir::moe;

WeightFragments::WeightFragments(GpuBuilder &b, const GemmTile &tile,
                                 Scales &scales, Val address, Val share,
                                 int64_t numPanels)
    : b(b), tile(tile), address(address), firstPanel(share * numPanels),
      ownAddress(
          address +
          share *
              (tile.types.inPlace
                   ? getSliceOffset(tile.tiling, tile.types, numPanels, 0)
                   : numPanels * tile.types.getPanelBytes(tile.tiling.tileK))) {
  if (tile.types.isCompressed)
    decompressor.emplace(b, tile, ownAddress);
  if (tile.types.dequantises())
    dequantizer.emplace(b, tile, scales, [this](int64_t panel, int64_t block) {
      return this->tile.types.inPlace ? makeWords(panel, block)
                                      : loadWords(panel, block);
    });
}

static Val getFirstRowOfWarp(GpuBuilder &b) {
  return b.threadId() / kWarpSize % kWarpsPerGroup * 16;
}

/// The four matrices alternate between two runs of 8 rows.
Vals WeightFragments::loadAsStored(int64_t panel, int64_t depth) {
  Val lane = b.laneId();
  Val chunk =
      lane / 16 + depth * tile.types.getRowBytes() % kSliceBytes / kChunkBytes;
  return ptx::loadMatrices(
      b,
      ownAddress + ((getFirstRowOfWarp(b) + lane % 16) * kSliceBytes +
                    (chunk ^ (lane % 8)) * kChunkBytes),
      getSliceOffset(tile.tiling, tile.types, panel, depth));
}

Vals WeightFragments::loadWords(int64_t panel, int64_t block) {
  Val thread = b.threadId() % kWarpgroupSize;
  int64_t before =
      panel * tile.tiling.tileK / tile.matmul.getLayout().getDepth() + block;
  return b.loadShared(ownAddress + (thread ^ (thread / 8 % 8)) * kChunkBytes,
                      before * kWarpgroupSize * kChunkBytes, b.getI32Type(), 4);
}

/// Orders bytes in place as a packer would have: a word has two neighbouring
/// values of each of the thread's rows, and the rows alternate.
Vals WeightFragments::makeWords(int64_t panel, int64_t block) {
  Val lane = b.laneId();
  int64_t first = block * tile.matmul.getLayout().getDepth();
  Vals words;
  for (int64_t depth = first; words.size() < 4; depth += 8) {
    Val chunk = (lane / 4) ^ (depth % kSliceBytes / kChunkBytes);
    Vals ofRows;
    for (int64_t half = 0; half < 2; ++half)
      ofRows.append(b.loadShared(
          ownAddress + ((getFirstRowOfWarp(b) + lane / 4) * kSliceBytes +
                        chunk * kChunkBytes + lane % 4 / 2 * 4),
          getSliceOffset(tile.tiling, tile.types, panel, depth) +
              half * 8 * kSliceBytes + depth % kChunkBytes,
          b.getI32Type(), 1));
    words.push_back(
        ptx::permuteBytes(b, ofRows[0], ofRows[1], lane % 2 * 0x2222 + 0x5140));
  }
  return words;
}

SmallVector<Vals> WeightFragments::load(int64_t panel, int64_t depth) {
  const MmaTypes &types = tile.types;
  if (types.hasTerms())
    return loadTerms(b, ownAddress,
                     getSliceOffset(tile.tiling, types, panel, depth),
                     depth % types.getWeightSliceDepth());
  if (types.isTransposed())
    return {
        loadTransposedFragment(b, tile, address, firstPanel + panel, depth)};
  if (decompressor)
    return {decompressor->getFragment(panel, depth)};
  if (dequantizer)
    return {dequantizer->getFragment(panel, depth)};
  return {loadAsStored(panel, depth)};
}
