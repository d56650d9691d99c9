//===- ExpandMatmul.cpp - Products as loops of multiply-adds --------------===//
//
//   for blocks of `step` rows, then of smaller powers of two:
//     for k in the split:
//       w = a vector of weights for each projection
//       for each row of the block: sums[row] += input[row, k] * w
//     for each row of the block: body(row, sums[row])
//
//===----------------------------------------------------------------------===//

#include "Codegen/Builder/TileBuilder.h"
#include "MoeDialect/Transforms/Passes.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOEEXPANDMATMUL
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

/// Loads one projection's weights at depth `k`. This is the index function of
/// `#moe.layout`, which the loader applies from the other side.
static Val loadWeights(TileBuilder &b, tile::MatmulOp op, int64_t projection,
                       Val k) {
  ArrayRef<int64_t> shape = op.getWeights().getType().getShape();
  int64_t length = op.getNumColumns();
  int64_t run = op.getInterleaveAttr().getInt();
  int64_t blockRows = shape[3];
  int64_t blockDepth = op.getBlockDepth();
  Val slot = b.wrap(op.getSlot());
  Val column = b.wrap(op.getColumn());
  if (shape.size() == 4 && run == length &&
      blockRows == length * op.getNumProjections())
    return b.load(op.getWeights(),
                  {slot, column / length, k, b.i32(projection * length)},
                  length);

  column = b.iota(length) + column;
  Val row =
      (column / run * op.getNumProjections() + projection) * run + column % run;
  Val panel = row / blockRows;
  Vals indices{slot, panel, k / blockDepth, row % blockRows, k % blockDepth};
  indices.truncate(shape.size());
  return b.load(op.getWeights(), indices, length, panel < shape[1]);
}

static void emitBlock(TileBuilder &b, tile::MatmulOp op, Val firstRow,
                      int64_t numRows) {
  int64_t numProjections = op.getNumProjections();
  Vals sources;
  for (int64_t i = 0; i < numRows; ++i)
    sources.push_back(op.getRowSources()
                          ? b.load(op.getRowSources(), {firstRow + i})
                          : firstRow + i);

  auto addProducts = [&](Val k, ArrayRef<Val> sums) {
    Vals weights;
    for (int64_t projection = 0; projection < numProjections; ++projection)
      weights.push_back(loadWeights(b, op, projection, k));
    Vals next;
    for (Val source : sources) {
      Val value = b.load(op.getInput(), {source, k});
      for (Val weight : weights)
        next.push_back(fma(value, weight, sums[next.size()]));
    }
    return next;
  };
  Val begin = b.wrap(op.getSplit()) * op.getSplitDepth();
  Vals sums = b.loop(
      begin, min(begin + op.getSplitDepth(), op.getDepth()), b.i32(1),
      Vals(numRows * numProjections, b.splat(b.f32(0), op.getNumColumns())),
      addProducts);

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
  ScheduleAttr schedule = op.getSchedule();
  // The step of a wgmma schedule says nothing about registers.
  int64_t step = schedule.getUnit() == MatmulUnit::Fma ? schedule.getStep() : 1;
  Val row = b.wrap(op.getFirstRow());
  Val end = row + b.wrap(op.getNumRows());
  for (int64_t size = step; size > 0;
       size = static_cast<int64_t>(llvm::bit_floor<uint64_t>(size - 1))) {
    Val stop = end - (end - row) % size;
    b.loop(row, stop, b.i32(size),
           [&](Val first) { emitBlock(b, op, first, size); });
    row = stop;
  }
  op->getParentOfType<tile::KernelOp>().setScheduleAttr(schedule);
  op.erase();
}

namespace {
struct ExpandMatmul : moe::impl::MoeExpandMatmulBase<ExpandMatmul> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().walk([&](tile::MatmulOp op) {
      MatmulUnit unit = op.getSchedule().getUnit();
      if (unit == MatmulUnit::Fma || (all && unit == MatmulUnit::Wgmma))
        expand(op);
    });
  }
};
} // namespace
