//===- ExpandMatmul.cpp - GEMMs as loops of multiply-adds -----------------===//
//
//   for blocks of `step` rows, then of smaller powers of two:
//     for k in the split:
//       w = a vector of weights for each projection
//       for each row of the block: sums[row] += input[row, k] * w
//     for each row of the block: body(row, sums[row])
//
//===----------------------------------------------------------------------===//

#include "Codegen/Builder/CompressedWeights.h"
#include "Codegen/Builder/Numbers.h"
#include "Codegen/Builder/TileBuilder.h"
#include "Codegen/Gemm/Backend.h"
#include "MoeDialect/Transforms/Passes.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOEEXPANDMATMUL
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

namespace {
/// One projection's part of a tile's weights.
class Projection {
public:
  Projection(TileBuilder &b, tile::MatmulOp op, int64_t index);

  Val loadWeights(Val k);

private:
  /// A plane's element for each column, from that of the weight row `row` on.
  Val load(Value plane, Val position, Val row, Val inRow = {});
  Val loadInPlace(Val k);

  TileBuilder &b;
  tile::MatmulOp op;
  moert::WeightLayout layout;
  int64_t index;
  Val panel;
  /// A scalar if the rows are a run.
  Val rowInPanel;
  Val exists;
};
} // namespace

Projection::Projection(TileBuilder &b, tile::MatmulOp op, int64_t index)
    : b(b), op(op), layout(op.getLayout().getValue()), index(index) {
  if (op.getInPlace())
    return;
  MemRefType weights = op.getWeights().getType();
  int64_t length = op.getNumColumns();
  int64_t numProjections = op.getNumProjections();
  Val column = b.wrap(op.getColumn());
  // If a tile is one panel, its rows can be loaded as one run.
  if (weights.getRank() == 4 && layout.interleave == length &&
      layout.rows == length * numProjections) {
    panel = column / length;
    rowInPanel = b.i32(layout.locateRow<int64_t>(0, index, numProjections).row);
    return;
  }
  auto place = layout.locateRow(b.iota(length) + column, index, numProjections);
  panel = place.panel;
  rowInPanel = place.row;
  exists = panel < weights.getDimSize(1);
}

Val Projection::load(Value plane, Val position, Val row, Val inRow) {
  Vals indices{b.wrap(op.getSlot()), panel, position, row, inRow};
  indices.truncate(cast<MemRefType>(plane.getType()).getRank());
  return b.load(plane, indices, op.getNumColumns(), exists);
}

Val Projection::loadInPlace(Val k) {
  int64_t length = op.getNumColumns();
  Val rows = b.iota(length) + b.wrap(op.getColumn());
  Val inside = rows < op.getWeights().getType().getDimSize(2);
  auto gather = [&](Value plane, Val row, Val column) {
    return b.load(plane, {b.wrap(op.getSlot()), b.i32(index), row, column},
                  length, inside);
  };
  Val values = gather(op.getWeights(), rows, k);
  if (!op.getScales())
    return values;
  QuantAttr format = op.getFormatAttr();
  return values *
         gather(op.getScales(), rows / format.getRows(), k / format.getGroup());
}

Val Projection::loadWeights(Val k) {
  if (op.getInPlace())
    return loadInPlace(k);
  if (layout.isCompressed) {
    Val bits = CompressedPlanes{op.getWeights(), op.getEscapes()}.read(
        b, b.wrap(op.getSlot()), panel, rowInPanel, k, exists);
    return fromBits(bits << 16);
  }
  QuantAttr format = op.getFormatAttr();
  auto place =
      layout.locateValue(rowInPanel, k, format ? &format.getCodec() : nullptr);
  Val values = load(op.getWeights(), place.block, place.row, place.element);
  if (!format)
    return values;
  values =
      decodeWeight(extractValue(values, place.shift, layout, format.getCodec()),
                   b.i32(0), format);
  if (!op.getScales())
    return values;
  Val group = format.getGroup() ? k / format.getGroup() : b.i32(0);
  if (op.getGroups())
    group = b.load(op.getGroups(), {b.wrap(op.getSlot()), b.i32(index), k});
  if (op.getZeros())
    values = values - load(op.getZeros(), group, rowInPanel);
  return values * load(op.getScales(), group, rowInPanel / layout.scaleRows);
}

static void emitBlock(TileBuilder &b, tile::MatmulOp op, Val firstRow,
                      int64_t numRows) {
  int64_t numProjections = op.getNumProjections();
  Vals sources;
  for (int64_t i = 0; i < numRows; ++i)
    sources.push_back(op.getRowSources()
                          ? b.load(op.getRowSources(), {firstRow + i})
                          : firstRow + i);

  auto accumulate = [&](Val k, ArrayRef<Val> sums) {
    Vals weights;
    for (int64_t projection = 0; projection < numProjections; ++projection)
      weights.push_back(Projection(b, op, projection).loadWeights(k));
    Vals next;
    for (Val source : sources) {
      Val value = b.load(op.getInput(), {source, k});
      if (op.getInputScales())
        value = value * b.load(op.getInputScales(),
                               {source, k / op.getGemmTypes().inputGroup});
      for (Val weight : weights)
        next.push_back(fma(value, weight, sums[next.size()]));
    }
    return next;
  };
  Val begin = b.wrap(op.getSplit()) * op.getSplitDepth();
  Vals sums = b.loop(
      begin, min(begin + op.getSplitDepth(), op.getDepth()), b.i32(1),
      Vals(numRows * numProjections, b.splat(b.f32(0), op.getNumColumns())),
      accumulate);

  for (int64_t i = 0; i < numRows; ++i) {
    Vals arguments{firstRow + i};
    llvm::append_range(
        arguments, ArrayRef(sums).slice(i * numProjections, numProjections));
    IRMapping mapping;
    mapping.map(op.getBody()->getArguments(), toValues(arguments));
    for (Operation &inner : op.getOps())
      b.clone(inner, mapping);
  }
}

static void expand(tile::MatmulOp op) {
  TileBuilder b(op);
  GemmScheduleAttr schedule = op.getSchedule();
  // The step of a schedule for tensor cores says nothing about registers.
  int64_t step = isa<SimtScheduleAttr>(schedule) ? op.getTiling().rowStep : 1;
  Val row = b.wrap(op.getFirstRow());
  b.loopInBlocks(
      row, row + b.wrap(op.getNumRows()), step, 1,
      [&](Val first, int64_t size) { emitBlock(b, op, first, size); });
  auto kernel = op->getParentOfType<tile::KernelOp>();
  kernel.setScheduleAttr(schedule);
  // These say how the GEMM's own pipeline starts.
  kernel.setEarlyFetch(false);
  kernel.removeSpareBlocksAttr();
  op.erase();
}

namespace {
struct ExpandMatmul : moe::impl::MoeExpandMatmulBase<ExpandMatmul> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().walk([&](tile::MatmulOp op) {
      GemmScheduleAttr schedule = op.getSchedule();
      if (isa<SimtScheduleAttr>(schedule) ||
          (all && getBackend(schedule).asTensorCoreBackend()))
        expand(op);
    });
  }
};
} // namespace
