//===- Stage.cpp - A consumer's MMAs on one stage -------------------------===//

#include "Codegen/Sm90/Stage.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

Stage::Stage(GpuBuilder &b, Pipeline &pipeline, Accumulators &accumulators,
             const GemmTile &tile, Val stage, Val k, Val share, int64_t numRows,
             ArrayRef<Val> peaks)
    : b(b), accumulators(accumulators), tile(tile),
      schedule(pipeline.getSchedule()), fragments(schedule.getFragments()),
      numPanels(fragments.getNumPanels()), hiddenZero(stage >> 16),
      scales(b, tile, pipeline.scalesAddress(stage), k, share * numPanels,
             fragments, peaks),
      weights(b, tile, scales, pipeline.weightsAddress(stage), share,
              numPanels),
      blankBatch{weights.getOwnAddress(), pipeline.rowsAddress(stage), numRows},
      stepDepth(kStepBytes / tile.types.getRowBytes()),
      partDepth(tile.types.getPromotionDepth() ? tile.types.getPromotionDepth()
                                               : tile.types.getSliceDepth()),
      numPartials(schedule.getNumPartials(tile.types)) {
  for (int64_t depth = 0; depth < schedule.tileK; depth += partDepth)
    for (int64_t set : llvm::seq(fragments.getNumSets(numRows)))
      parts.push_back({set, depth});
}

void Stage::start(Val isLater) {
  Accumulators::Batch batch = blankBatch;
  for (int64_t k = 0; k < schedule.tileK; k += stepDepth)
    for (int64_t panel : llvm::seq(numPanels))
      batch.steps.push_back({panel, k, {}});
  accumulators.multiply(batch, isLater);
}

void Stage::finishInWarps() {
  // An ldmatrix takes four matrices of 8 rows by 16 bytes. Lane 8 m + r gives
  // the address of row r of matrix m.
  int64_t slice = tile.types.getSliceDepth();
  Val row = b.laneId() % 8;
  for (int64_t k = 0; k < schedule.tileK; k += 2 * stepDepth) {
    Val chunk = (b.laneId() / 8 + k % slice / 8) ^ row;
    SmallVector<Vals> rows;
    for (int64_t first = 0; first < blankBatch.numRows; first += 8)
      rows.push_back(ptx::loadMatrices(
          b, blankBatch.rowsAddress + row * kSliceBytes + chunk * kChunkBytes,
          (k / slice * schedule.getBlockRows() + first) * kSliceBytes));
    SmallVector<Accumulators::Step> steps;
    for (int64_t depth : {k, k + stepDepth})
      for (int64_t panel : llvm::seq(numPanels))
        steps.push_back({panel, depth, weights.load(panel, depth)[0]});
    for (const Accumulators::Step &step : steps)
      for (auto [j, registers] : llvm::enumerate(rows))
        accumulators.multiplyInWarp(
            step.set, static_cast<int64_t>(j), step.fragment,
            ArrayRef(registers).slice(step.depth == k ? 0 : 2, 2));
  }
  // Orders every lane's reads before the release, and so before TMA's writes.
  ptx::fenceAsyncProxy(b);
  ptx::syncWarp(b);
}

/// Those of this thread's two rows of A, and then for weights as B those of
/// each run of 8 rows.
Vals Stage::loadPartScales(const Part &part) {
  Vals own;
  for (int64_t half = 0; half < 2; ++half)
    own.push_back(fragments.hasRowsAsA
                      ? scales.ofOwnRow(part.set, half, part.depth)
                      : scales.ofPromotion(part.set, half, part.depth));
  if (fragments.hasRowsAsA)
    for (int64_t run : llvm::seq(numPanels * kPanelRows / kInterleave))
      own.push_back(scales.ofRun(run, part.depth));
  return own;
}

Stage::Operands Stage::prepare(const Part &part) {
  Operands operands;
  if (tile.types.passesRegisters())
    for (int64_t k = part.depth; k < part.depth + partDepth; k += stepDepth)
      for (const Vals &fragment : weights.load(part.set, k))
        operands.append(fragment);
  if (numPartials)
    operands.append(loadPartScales(part));
  return operands;
}

Vals Stage::issue(size_t index, ArrayRef<Val> operands) {
  const Part &part = parts[index];
  size_t size = tile.types.passesRegisters() ? 4 : 0;
  Accumulators::Batch batch = blankBatch;
  for (int64_t k = part.depth; k < part.depth + partDepth; k += stepDepth)
    for (int64_t term = 0; term < (tile.types.hasTerms() ? kNumTerms : 1);
         ++term) {
      batch.steps.push_back({part.set, k, Vals(operands.take_front(size))});
      operands = operands.drop_front(size);
    }
  if (numPartials)
    accumulators.multiplyInto(static_cast<int64_t>(index) % numPartials, batch);
  else
    accumulators.multiply(batch, b.i1(true));
  return Vals(operands);
}

void Stage::promote(size_t index, ArrayRef<Val> own) {
  const Part &part = parts[index];
  Vals ofRows;
  for (int64_t j : llvm::seq(fragments.getSetWidth(blankBatch.numRows) / 8)) {
    if (j % 2 == 0 && !fragments.hasRowsAsA)
      ofRows = scales.ofRows(part.depth, j / 2);
    Vals factors;
    for (int64_t half = 0; half < 2; ++half)
      for (int64_t e = 0; e < 2; ++e)
        factors.push_back(own[half] * (fragments.hasRowsAsA
                                           ? own[2 + j]
                                           : ofRows[j % 2 * 2 + e]));
    accumulators.promote(static_cast<int64_t>(index) % numPartials,
                         blankBatch.numRows, part.set, j, factors);
  }
}

/// Waits for all batches. Left to themselves, LLVM and ptxas would decode the
/// next operands only afterwards.
void Stage::waitAfter(const Operands &next) {
  if (tile.types.passesRegisters() && !next.empty())
    ptx::finishComputing(b, next, hiddenZero);
  ptx::waitForWgmma(b, 0);
}

/// Each part is prepared while the one before it runs. The registers of a
/// running batch must stay as they are, so two sets take turns. ptxas cannot
/// follow them from one stage to the next, so the last batch is waited for.
Stage::Operands Stage::finish(const Operands &first,
                              function_ref<Operands()> lookAhead,
                              function_ref<void()> release) {
  Operands operands = first;
  Vals before;
  for (size_t index = 0; index < parts.size(); ++index) {
    Vals own = issue(index, operands);
    if (index > 0 && numPartials != 1) {
      ptx::waitForWgmma(b, 1);
      if (numPartials)
        promote(index - 1, before);
    }
    before = own;
    if (index + 1 == parts.size())
      break;
    operands = prepare(parts[index + 1]);
    if (numPartials == 1) {
      waitAfter(operands);
      promote(index, own);
    }
  }

  Operands next;
  if (lookAhead)
    next = lookAhead();
  else
    ptx::fenceAsyncProxy(b);
  waitAfter(next);
  // A lone part would be decoded into the registers that its last batch reads.
  if (parts.size() == 1)
    for (Val &value : next)
      value = value.getType().isF32() ? value : ptx::copy(b, value, hiddenZero);
  // The rows' scales come by cp.async, so their reads need no fence.
  bool promotionReads = tile.types.inputGroup && !fragments.hasRowsAsA;
  if (promotionReads)
    promote(parts.size() - 1, before);
  ptx::syncWarp(b);
  release();
  if (numPartials && !promotionReads)
    promote(parts.size() - 1, before);
  return next;
}
