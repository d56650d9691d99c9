//===- Stage.cpp - A consumer's MMAs on one stage -------------------------===//

#include "Codegen/Sm90/Stage.h"

#include "Codegen/Gemm/Terms.h"
#include "Codegen/Gemm/Transposed.h"
#include "Codegen/Sm90/WeightCopies.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

Stage::Stage(GpuBuilder &b, Pipeline &pipeline, Accumulators &accumulators,
             const GemmTile &tile, Val stage, Val k, Val share, int64_t numRows)
    : b(b), accumulators(accumulators), tile(tile),
      schedule(pipeline.getSchedule()),
      numPanels(schedule.getFragments().getNumPanels()),
      firstPanel(share * numPanels),
      weightsAddress(pipeline.weightsAddress(stage)),
      blankBatch{
          pipeline.weightsAddress(stage) +
              share *
                  (tile.types.inPlace
                       ? getSliceOffset(schedule, tile.types, numPanels, 0)
                       : numPanels * tile.types.getPanelBytes(schedule.tileK)),
          pipeline.rowsAddress(stage), numRows},
      scales(b, tile, pipeline.scalesAddress(stage), k, firstPanel) {
  if (tile.types.isCompressed)
    decompressor.emplace(b, tile, blankBatch.weightsAddress);
  if (tile.types.dequantises())
    dequantizer.emplace(b, tile, scales, [this](int64_t panel, int64_t block) {
      return loadWords(panel, block);
    });
}

/// TMA has swizzled the threads' chunks.
Vals Stage::loadWords(int64_t panel, int64_t block) {
  Val thread = b.threadId() % kWarpgroupSize;
  int64_t before =
      panel * schedule.tileK / tile.matmul.getLayout().getDepth() + block;
  return b.loadShared(blankBatch.weightsAddress +
                          (thread ^ (thread / 8 % 8)) * kChunkBytes,
                      before * kWarpgroupSize * kChunkBytes, b.getI32Type(), 4);
}

SmallVector<Vals> Stage::getFragments(int64_t panel, int64_t depth) {
  const MmaTypes &types = tile.types;
  if (types.hasTerms())
    return loadTerms(b, blankBatch.weightsAddress,
                     getSliceOffset(schedule, types, panel, depth),
                     depth % types.getWeightSliceDepth());
  if (types.isTransposed())
    return {loadTransposedFragment(b, tile, weightsAddress, firstPanel + panel,
                                   depth)};
  if (decompressor)
    return {decompressor->getFragment(panel, depth)};
  return {dequantizer ? dequantizer->getFragment(panel, depth) : Vals()};
}

Accumulators::Batch Stage::makeBatch(llvm::iota_range<int64_t> panels,
                                     int64_t begin, int64_t depth) {
  constexpr int64_t kStepBytes = 32;
  Accumulators::Batch batch = blankBatch;
  for (int64_t k = begin; k < begin + depth;
       k += kStepBytes / tile.types.getRowBytes())
    for (int64_t panel : panels)
      for (const Vals &fragment : getFragments(panel, k))
        batch.steps.push_back({panel, k, fragment});
  return batch;
}

void Stage::start(Val isLater) {
  accumulators.multiply(makeBatch(llvm::seq(numPanels), 0, schedule.tileK),
                        isLater);
}

/// The registers of a running batch must stay as they are, so two sets of four
/// fragments take turns. ptxas cannot follow them from one stage to the next.
void Stage::multiplyFromRegisters() {
  int64_t depth = tile.types.getSliceDepth() / numPanels;
  for (int64_t k = 0; k < schedule.tileK; k += depth) {
    accumulators.multiply(makeBatch(llvm::seq(numPanels), k, depth),
                          b.i1(true));
    ptx::waitForWgmma(b, k + depth < schedule.tileK ? 1 : 0);
  }
}

void Stage::multiplyInWarps() {
  // An ldmatrix takes four matrices of 8 rows by 16 bytes. Lane 8 m + r gives
  // the address of row r of matrix m.
  constexpr int64_t kDepthAtOnce = 32;
  int64_t slice = tile.types.getSliceDepth();
  Val row = b.laneId() % 8;
  for (int64_t k = 0; k < schedule.tileK; k += kDepthAtOnce) {
    Val chunk = (b.laneId() / 8 + k % slice / 8) ^ row;
    SmallVector<Vals> rows;
    for (int64_t first = 0; first < blankBatch.numRows; first += 8)
      rows.push_back(ptx::loadMatrices(
          b, blankBatch.rowsAddress + row * kSliceBytes + chunk * kChunkBytes,
          (k / slice * schedule.getBlockRows() + first) * kSliceBytes));
    for (const Accumulators::Step &step :
         makeBatch(llvm::seq(numPanels), k, kDepthAtOnce).steps)
      for (auto [j, registers] : llvm::enumerate(rows))
        accumulators.multiplyInWarp(
            step.panel, static_cast<int64_t>(j), step.fragment,
            ArrayRef(registers).slice(step.depth == k ? 0 : 2, 2));
  }
}

void Stage::finish() {
  if (tile.types.getPromotionDepth())
    promote();
  else if (schedule.usesMmaSync)
    multiplyInWarps();
  else
    multiplyFromRegisters();
  // Orders every lane's reads of the weights, scales and rows before the
  // release, and so before TMA writes the stage again.
  ptx::fenceAsyncProxy(b);
  ptx::syncWarp(b);
}

void Stage::addPart(const Part &part, int64_t partial) {
  Vals ofRows;
  for (int64_t j = 0; j < blankBatch.numRows / 8; ++j) {
    if (j % 2 == 0)
      ofRows = scales.ofRows(part.depth, j / 2);
    Vals factors;
    for (int64_t half = 0; half < 2; ++half) {
      Val scale = scales.ofWeights(part.panel, half, part.depth).scale;
      scale = scale ? scale : b.f32(1);
      for (int64_t e = 0; e < 2; ++e)
        factors.push_back(ofRows.empty() ? scale
                                         : scale * ofRows[j % 2 * 2 + e]);
    }
    accumulators.promote(partial, blankBatch.numRows, part.panel, j, factors);
  }
}

void Stage::promote() {
  int64_t depth = tile.types.getPromotionDepth();
  SmallVector<Part> parts;
  for (int64_t k = 0; k < schedule.tileK; k += depth)
    for (int64_t panel = 0; panel < numPanels; ++panel)
      parts.push_back({panel, k});
  auto count = static_cast<int64_t>(parts.size());
  int64_t numPartials = schedule.getNumPartials(tile.types);
  for (int64_t done = 0, started = 0; done < count; ++done) {
    for (; started < std::min(done + numPartials, count); ++started) {
      const Part &next = parts[started];
      accumulators.multiplyInto(
          started % numPartials,
          makeBatch(llvm::seq(next.panel, next.panel + 1), next.depth, depth));
    }
    // The weights' scales arrive while the batch runs.
    for (int64_t half = 0; half < 2; ++half)
      scales.ofWeights(parts[done].panel, half, parts[done].depth);
    ptx::waitForWgmma(b, started - done - 1);
    addPart(parts[done], done % numPartials);
  }
}
