//===- Mainloop.cpp - A warp's MMAs on one tile ---------------------------===//

#include "Codegen/Sm80/Mainloop.h"
#include "Codegen/Gemm/WeightFragments.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm80;

Vals Mainloop::Operands::pack() const {
  return llvm::to_vector(
      llvm::concat<const Val>(weights, rows, weightScales, rowScales));
}

void Mainloop::Operands::assign(ArrayRef<Val> carried) {
  for (auto [own, value] : llvm::zip(
           llvm::concat<Val>(weights, rows, weightScales, rowScales), carried))
    own = value;
}

/// Loads operands from a stage that is full.
class Mainloop::Reader {
public:
  /// The stage lies at `address`, and starts at the depth `k`.
  Reader(const Mainloop &loop, const GemmTile &tile, const Share &share,
         Val address, Val k)
      : b(loop.b), loop(loop),
        rowsAddress(address + share.firstRow * kSliceBytes),
        scales(b, tile, address + loop.layout.scalesOffset, k,
               share.index * loop.numPanels, loop.schedule.getFragments(),
               share.peaks),
        weights(b, tile, scales, address, share.index, loop.numPanels) {}

  /// Parts must come in their order, as those of one depth share their weights.
  Operands load(const Part &part);

private:
  Vals loadRows(int64_t depth, int64_t first, int64_t count);

  GpuBuilder &b;
  const Mainloop &loop;
  Val rowsAddress;
  Scales scales;
  WeightFragments weights;
  Operands last;
};

/// 8 or 16 rows. The matrices alternate between the halves of an MMA's K.
Vals Mainloop::Reader::loadRows(int64_t depth, int64_t first, int64_t count) {
  int64_t bytes = depth * loop.types.getRowBytes();
  Val lane = b.laneId();
  Val chunk = lane / 8 % 2 + bytes % kSliceBytes / kChunkBytes;
  return ptx::loadMatrices(
      b,
      rowsAddress + ((lane / 16 * 8 + lane % 8) * kSliceBytes +
                     (chunk ^ (lane % 8)) * kChunkBytes),
      loop.layout.rowsOffset +
          (bytes / kSliceBytes * loop.schedule.tileRows + first) * kSliceBytes,
      /*transposes=*/false, count / 4);
}

Mainloop::Operands Mainloop::Reader::load(const Part &part) {
  int64_t stepDepth = kStepBytes / loop.types.getRowBytes();
  int64_t end = part.depth + loop.numSteps * stepDepth;
  bool promotes = loop.types.getPromotionDepth() != 0;
  if (part.firstRow == 0) {
    last = {};
    for (int64_t depth = part.depth; depth < end; depth += stepDepth)
      for (int64_t panel : llvm::seq(loop.numPanels))
        for (const Vals &fragment : weights.load(panel, depth))
          last.weights.append(fragment);
    for (int64_t i : llvm::seq(promotes ? 2 * loop.numPanels : 0))
      last.weightScales.push_back(scales.ofPromotion(i / 2, i % 2, part.depth));
  }
  Operands operands = last;
  for (int64_t depth = part.depth; depth < end; depth += stepDepth)
    for (int64_t row = 0; row < part.numRows; row += 16)
      operands.rows.append(loadRows(depth, part.firstRow + row,
                                    std::min<int64_t>(16, part.numRows - row)));
  if (promotes) {
    for (int64_t row = 0; row < part.numRows; row += 16)
      operands.rowScales.append(
          scales.ofRows(part.depth, (part.firstRow + row) / 16));
    operands.rowScales.truncate(part.numRows / 4);
  }
  return operands;
}

Mainloop::Mainloop(GpuBuilder &b, const Schedule &schedule,
                   const MmaTypes &types, Val sharedBase)
    : sums(b, schedule.getFragments(), types), b(b), schedule(schedule),
      types(types), sharedBase(sharedBase), layout(schedule, types),
      numPanels(schedule.getFragments().getNumPanels()),
      numSteps(Schedule::getPartDepth(types) * types.getRowBytes() /
               kStepBytes),
      numTerms(types.hasTerms() ? kNumTerms : 1),
      partials{"part", types.rowType.isInteger()} {
  if (types.getPromotionDepth())
    ptx::declare(b, partials, numPanels * Schedule::getPartRows(types) / 2);
}

SmallVector<Mainloop::Part> Mainloop::listParts(int64_t width) const {
  int64_t rows = Schedule::getPartRows(types);
  SmallVector<Part> parts;
  for (int64_t depth = 0; depth < schedule.tileK;
       depth += Schedule::getPartDepth(types))
    for (int64_t first = 0; first < width; first += rows)
      parts.push_back({depth, first, std::min(rows, width - first)});
  return parts;
}

/// Operands that add nothing. `zero` must not be a constant: where a GPU has to
/// widen fp8 for its MMAs, ptxas 13.0 turns half of a constant into NaN.
Mainloop::Operands Mainloop::makeZeros(const Part &part, Val zero) {
  bool promotes = types.getPromotionDepth() != 0;
  return {Vals(4 * numSteps * numPanels * numTerms, zero),
          Vals(numSteps * part.numRows / 4, zero),
          Vals(promotes ? 2 * numPanels : 0, b.f32(0)),
          Vals(promotes ? part.numRows / 4 : 0, b.f32(0))};
}

void Mainloop::multiply(const Part &part, const Operands &operands) {
  int64_t numRuns = part.numRows / 8;
  bool promotes = types.getPromotionDepth() != 0;
  auto getSums = [&](int64_t panel, int64_t j) {
    return sums.get(panel, part.firstRow / 8 + j);
  };
  auto getPartials = [&](int64_t panel, int64_t j) {
    return partials + 4 * (panel * numRuns + j);
  };
  if (promotes)
    ptx::clear(b, partials, 4 * numPanels * numRuns);
  ArrayRef<Val> weights = operands.weights;
  for (int64_t step : llvm::seq(numSteps))
    for (int64_t i : llvm::seq(numPanels * numTerms)) {
      int64_t panel = i / numTerms;
      for (int64_t j : llvm::seq(numRuns))
        ptx::multiplyInWarp(
            b, types.rowType,
            promotes ? getPartials(panel, j) : getSums(panel, j),
            weights.take_front(4),
            ArrayRef(operands.rows).slice(2 * (step * numRuns + j), 2));
      weights = weights.drop_front(4);
    }
  for (int64_t panel : llvm::seq(promotes ? numPanels : 0))
    for (int64_t j : llvm::seq(numRuns)) {
      Vals factors;
      for (int64_t i = 0; i < 4; ++i)
        factors.push_back(operands.weightScales[2 * panel + i / 2] *
                          operands.rowScales[2 * j + i % 2]);
      ptx::addScaled(b, getSums(panel, j), getPartials(panel, j), factors);
    }
}

/// The parts that a step's copies are spread over. In one burst they would hold
/// the MMAs up. But no load moves past a copy, which would hold up a warp with
/// few rows, and with two stages the copies must land within the step.
static size_t countCopyingParts(const Schedule &schedule, int64_t width,
                                size_t numParts) {
  constexpr int64_t kFewRows = 32;
  return width <= kFewRows
             ? 1
             : llvm::divideCeil(numParts, schedule.stages > 2 ? 2 : 4);
}

Position Mainloop::emit(const GemmTile &tile, const Share &share, int64_t width,
                        Loader &loader, const Position &start) {
  SmallVector<Part> parts = listParts(width);
  size_t numCopying = countCopyingParts(schedule, width, parts.size());
  // Within a long run of code, ptxas loads and multiplies so far ahead of the
  // sums that it spills.
  int64_t runMmas = types.getPromotionDepth() ? 32 : 64;
  size_t partsInRun = llvm::divideCeil(
      runMmas, numSteps * numPanels * numTerms * parts[0].numRows / 8);
  Operands operands = makeZeros(parts.back(), start.stage >> 16);
  Vals initial = start.pack();
  size_t numOwn = initial.size();
  initial.append(operands.pack());

  auto runStep = [&](Val k, ArrayRef<Val> carried) {
    Position at = Position::unpack(carried.take_front(numOwn));
    operands.assign(carried.drop_front(numOwn));
    ptx::waitForCpAsyncGroups(b, schedule.stages - 2);
    NVVM::Barrier0Op::create(b);
    Val emptied =
        select(at.stage == 0, b.i32(schedule.stages - 1), at.stage - 1);
    AsyncCopies copies =
        loader.list(at.cursor, tile, sharedBase + emptied * layout.stageStride);
    Reader reader(*this, tile, share,
                  sharedBase + at.stage * layout.stageStride, k);
    auto countBefore = [&](size_t part) {
      return copies.size() * std::min(part, numCopying) / numCopying;
    };
    for (size_t i = 0; i < parts.size(); ++i) {
      Operands next = reader.load(parts[i]);
      ptx::copyAsync(b, ArrayRef(copies)
                            .take_front(countBefore(i + 1))
                            .drop_front(countBefore(i)));
      multiply(i == 0 ? parts.back() : parts[i - 1], operands);
      operands = next;
      if (i + 1 == numCopying)
        at.cursor = loader.advance(at.cursor);
      else if (i + 1 < parts.size() &&
               (i < numCopying ? i + 1 : i + 1 - numCopying) % partsInRun == 0)
        ptx::finishComputing(b, {}, at.stage >> 16);
    }
    at.stage = select(at.stage == schedule.stages - 1, b.i32(0), at.stage + 1);
    Vals results = at.pack();
    results.append(operands.pack());
    return results;
  };
  Vals results =
      b.loop(tile.beginK, tile.endK, b.i32(schedule.tileK), initial, runStep);
  operands.assign(ArrayRef(results).drop_front(numOwn));
  multiply(parts.back(), operands);
  return Position::unpack(ArrayRef(results).take_front(numOwn));
}
