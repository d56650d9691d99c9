//===- Combine.cpp - The sum of each token's rows -------------------------===//

#include "Codegen/Kernels/Kernels.h"

using namespace mlir;
using namespace mlir::moe;

/// The terms that a run of an uncombined result covers.
static Val loadApart(HostFunction &host, FusedCombineOp op, const Run &run) {
  TileBuilder &b = host.builder();
  const Plan &plan = host.planOf(op.getPlan());
  int64_t width = getWidth(op.getRows().getType());
  // A run that may straddle two terms is gathered by elements.
  Val column =
      width % run.length == 0 ? run.column : run.column + b.iota(run.length);
  Val choice = min(column / width, plan.topK - 1);
  Val row = b.load(plan.choiceRow, {run.row, choice}, choice.length());
  Val values = b.load(host.bufferOf(op.getRows()), {row, column % width},
                      run.length, row >= 0);
  if (!op.getRouting())
    return values;
  return values * b.load(host.bufferOf(op.getRouting()), {run.row, choice},
                         choice.length(), row >= 0);
}

Val moe::emitCombination(HostFunction &host, FusedCombineOp op,
                         const Run &run) {
  TileBuilder &b = host.builder();
  const Plan &plan = host.planOf(op.getPlan());
  if (op.getApart())
    return emitScalarBody(host, op.getBody(), loadApart(host, op, run),
                          op.getExtras(), run);
  Value rows = host.bufferOf(op.getRows());
  auto addChoice = [&](Val choice, ArrayRef<Val> sum) -> Vals {
    if (!plan.choiceRow)
      return {b.load(rows, {run.row, run.column}, run.length)};
    Val row = b.load(plan.choiceRow, {run.row, choice});
    Val hasRow = row >= 0;
    // Where the row is known, its load need not wait for the one above.
    Val value =
        plan.keepsOrder
            ? select(hasRow, b.load(rows, {choice, run.column}, run.length),
                     b.f32(0))
            : b.load(rows, {row, run.column}, run.length, hasRow);
    if (!op.getRouting())
      return {sum[0] + value};
    Val weight = b.load(host.bufferOf(op.getRouting()), {run.row, choice});
    return {fma(select(hasRow, weight, b.f32(0)), value, sum[0])};
  };
  Vals sum = b.fold(plan.topK, {b.splat(b.f32(0), run.length)}, addChoice);
  return emitScalarBody(host, op.getBody(), sum, op.getExtras(), run);
}

/// Gives up this run's share of the token's rows in `buffer`. Where that is as
/// wide as the result, the share is the run itself.
static void discardRows(HostFunction &host, FusedCombineOp op, Value buffer,
                        const Run &run) {
  TileBuilder &b = host.builder();
  const Plan &plan = host.planOf(op.getPlan());
  int64_t width = cast<MemRefType>(buffer.getType()).getDimSize(1);
  int64_t runs = llvm::divideCeilSigned(
      llvm::divideCeilSigned(width, run.length),
      llvm::divideCeilSigned(getWidth(op.getType()), run.length));
  Val column = run.column * runs;
  Val choices = b.iota(padToWarp(plan.topK));
  Val rows = b.load(plan.choiceRow, {run.row, b.i32(0)}, choices.length());
  rows = select((choices < plan.topK) & (column < width), rows, b.i32(-1));
  tile::DiscardOp::create(b, buffer, rows, column, runs * run.length);
}

void moe::emitCombineKernel(HostFunction &host, FusedCombineOp op,
                            function_ref<void(Val, const Run &)> store) {
  emitRunKernel(host, "combine", op, [&](const Run &run) {
    store(emitCombination(host, op, run), run);
    for (auto [gemm, rows] : listSpentRows(op))
      if (gemm.getScheduleAttr().getTiling().discard)
        discardRows(host, op, host.bufferOf(rows), run);
  });
}

void moe::emitKernels(HostFunction &host, FusedCombineOp op) {
  if (op.isPartOfReply() || isPartOfReduction(host, op))
    return;
  emitCombineKernel(host, op, [&](Val values, const Run &run) {
    host.builder().store(values, host.bufferOf(op), {run.row, run.column});
  });
}
