//===- Blocking.cpp - GEMMs in blocks that fit a CPU's cache --------------===//
//
//   for each span of K, which is one block unless the weights are in place:
//     copy the span of each row, gathered, into the unit's type
//     for each panel of the tile's columns, for each block of the span:
//       if the weights are in place, stage the panel
//       if the weights are quantised, dequantise the panel
//       for each `step` rows: sums += rows * panel, and prefetch the next panel
//
// Each sum is added to in the order of K, whatever the number of rows.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Cpu/Blocking.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Cpu/MicroKernels.h"
#include "Codegen/Cpu/Panels.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::cpu;

namespace {
class Blocking {
public:
  Blocking(TileBuilder &b, tile::MatmulOp op, const LocalRows &sums);
  void emit(Val begin, Val splitEnd);

private:
  void chooseBlocks();
  Value getWeights(const PanelRange &range);
  void multiplyPanel(Value ownRows, const PanelRange &range,
                     const PanelRange &next);

  TileBuilder &b;
  tile::MatmulOp op;
  Schedule schedule;
  std::unique_ptr<MicroKernel> kernel;
  /// The weight rows of a panel, and those of one projection in it.
  int64_t panelRows;
  int64_t run;
  Val firstPanel;
  Val numRows;
  /// `numRows`, rounded up to what the unit multiplies.
  Val paddedRows;
  /// The extra line in a row spreads the rows over the cache's sets.
  int64_t rowBytes;
  Value rows;
  LocalRows sums;
  /// For quantised weights, the panel that is being multiplied.
  Value dequantised;
  /// For weights in place.
  std::optional<Stager> stager;
  /// The extents of K in a block, and in a span of blocks.
  Val blockDepth;
  Val spanDepth;
};
} // namespace

Blocking::Blocking(TileBuilder &b, tile::MatmulOp op, const LocalRows &sums)
    : b(b), op(op), schedule(Schedule::of(op)),
      kernel(MicroKernel::create(b, op)), panelRows(op.getLayout().getRows()),
      run(panelRows / op.getNumProjections()),
      firstPanel(b.wrap(op.getColumn()) / run),
      numRows(b.wrap(op.getNumRows())),
      paddedRows(ceilDiv(numRows, kernel->getRowUnit()) * kernel->getRowUnit()),
      rowBytes(schedule.tileK * kernel->getRowType().getIntOrFloatBitWidth() /
                   8 +
               cpu::kLineBytes),
      rows(allocateLocal(b, schedule.tileRows * rowBytes)), sums(sums),
      dequantised(op.getFormat()
                      ? allocateLocal(b, schedule.tileK * panelRows * 4)
                      : Value()) {}

/// Weights in place are read fastest in long runs of memory. The fewer rows a
/// tile has, the more that counts, and the more of K their buffer has room for.
void Blocking::chooseBlocks() {
  int64_t integerDepth = getIntegerDepth(b, op);
  blockDepth = spanDepth = b.i32(integerDepth ? integerDepth : schedule.tileK);
  if (!op.getInPlace() || integerDepth)
    return;

  if (!isTransposed(op.getWeights().getType())) {
    spanDepth = b.i32(schedule.tileRows) / paddedRows * schedule.tileK;
    return;
  }
  constexpr int64_t kRowsForEachUnit = 12;
  blockDepth = spanDepth =
      min(ceilDiv(numRows, kRowsForEachUnit) * kDepthUnit, schedule.tileK);
}

Value Blocking::getWeights(const PanelRange &range) {
  return locateWeights(b, op,
                       {b.wrap(op.getSlot()), range.panel,
                        range.begin / op.getLayout().getDepth()});
}

void Blocking::multiplyPanel(Value ownRows, const PanelRange &range,
                             const PanelRange &next) {
  // Each pass over the rows fetches its share of the next weights, so that
  // memory is busy all the time.
  constexpr int64_t kWhole = 256;
  auto widen = [&](Val value) {
    return b.cast<arith::ExtUIOp>(value, b.getI64Type());
  };
  Val blockBytes = blockDepth * (panelRows * getElementBytes(op.getWeights()));

  Value weights;
  Lookahead ahead;
  if (stager) {
    Stager::Staged staged = stager->stage(range, next);
    weights = staged.weights;
    ahead = staged.ahead;
  } else {
    weights = getWeights(range);
    ahead = [this, start = getWeights(next)](Val bytes) {
      return addBytes(b, start, bytes);
    };
  }
  if (dequantised)
    dequantisePanel(b, op, range, std::exchange(weights, dequantised),
                    dequantised, ahead);

  const int64_t lanes = Schedule::getLanes(op);
  Vals weightScales;
  for (int64_t row = 0; getIntegerDepth(b, op) && row < panelRows;
       row += lanes) {
    int64_t group = op.getGemmTypes().getWeightGroup();
    Val scales = loadForGroup(b, op, op.getScales(), range.panel,
                              group ? range.begin / group : b.i32(0), row);
    weightScales.push_back(scales ? scales : b.f32(1));
  }

  auto addBlock = [&](Val first, int64_t size) {
    auto getScales = [&](int64_t row, int64_t column) {
      Val own = loadRowScale(b, op, min(first + row, numRows - 1), range.begin);
      return own ? own * weightScales[column / lanes]
                 : weightScales[column / lanes];
    };
    Value corner = addBytes(b, sums.start,
                            first * sums.rowBytes +
                                (range.panel - firstPanel) * (run * 4));
    auto getSums = [&](int64_t row, int64_t column) {
      int64_t inRow = column / run * op.getNumColumns() + column % run;
      return addBytes(b, corner, b.i64(row * sums.rowBytes + inRow * 4));
    };
    Val start = widen(first * blockBytes / paddedRows);
    Val share = widen(ceilDiv(b.i32(size * kWhole), paddedRows));
    auto prefetch = [&](Val before, int64_t bytes) {
      for (int64_t line = 0; !dequantised && line < bytes;
           line += cpu::kLineBytes)
        cpu::prefetch(b, ahead(start + (before + line) * share / kWhole));
    };
    kernel->accumulate({size, addBytes(b, ownRows, first * rowBytes), rowBytes,
                        weights, range.end - range.begin, getSums,
                        sums.rowBytes, getScales, prefetch});
  };
  b.loopInBlocks(b.i32(0), paddedRows, schedule.rowStep, kernel->getRowUnit(),
                 addBlock);
}

void Blocking::emit(Val begin, Val splitEnd) {
  Val numPanels = min(b.i32(op.getNumPanels()) - firstPanel,
                      schedule.tileColumns / panelRows);
  kernel->begin();
  chooseBlocks();
  if (op.getInPlace())
    stager.emplace(b, op, firstPanel, numPanels);
  b.loop(begin, splitEnd, spanDepth, [&](Val first) {
    Val last = min(first + spanDepth, splitEnd);
    auto forEachBlock =
        [&](function_ref<void(Val k, Val end, Value rows)> body) {
          if (spanDepth.get() == blockDepth.get())
            return body(first, last, rows);
          b.loop(first, last, blockDepth, [&](Val k) {
            body(k, min(k + blockDepth, last),
                 addBytes(b, rows,
                          (k - first) / blockDepth * paddedRows * rowBytes));
          });
        };
    forEachBlock([&](Val k, Val end, Value into) {
      copyRows(b, op, k, end, kernel->getRowType(), {into, rowBytes});
    });
    if (stager)
      stager->startSpan(first, last);
    b.loop(b.i32(0), numPanels, b.i32(1), [&](Val panel) {
      Val isLast = panel == numPanels - 1;
      Val nextPanel = select(isLast, b.i32(0), panel + 1);
      Val nextK = select(isLast, last, first);
      forEachBlock([&](Val k, Val end, Value own) {
        multiplyPanel(own, {firstPanel + panel, k, end},
                      {firstPanel + select(end < last, panel, nextPanel),
                       select(end < last, end, nextK),
                       {}});
      });
    });
  });
  kernel->end();
}

void cpu::emitBlocks(TileBuilder &b, tile::MatmulOp op, Val begin, Val end,
                     const LocalRows &sums) {
  Blocking(b, op, sums).emit(begin, end);
}
