//===- Rows.cpp - A tile's rows, on its thread's stack --------------------===//

#include "Codegen/Cpu/Rows.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Builder/Numbers.h"
#include "Codegen/Cpu/Schedule.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace mlir::moe;

static Val findSource(TileBuilder &b, tile::MatmulOp op, Val row) {
  Val source = b.wrap(op.getFirstRow()) + row;
  return op.getRowSources() ? b.load(op.getRowSources(), {source}) : source;
}

Val cpu::loadRowScale(TileBuilder &b, tile::MatmulOp op, Val row, Val k) {
  if (!op.getInputScales())
    return {};
  return b.load(op.getInputScales(),
                {findSource(b, op, row), k / op.getGemmTypes().inputGroup});
}

Val cpu::loadRun(TileBuilder &b, tile::MatmulOp op, Val row, Val k) {
  return b.load(op.getInput(), {findSource(b, op, row), k}, kDepthUnit);
}

void cpu::copyRows(TileBuilder &b, tile::MatmulOp op, Val begin, Val end,
                   Type type, const LocalRows &into,
                   function_ref<Val(Val)> prepare) {
  b.loop(b.i32(0), b.wrap(op.getNumRows()), b.i32(1), [&](Val row) {
    Val source = findSource(b, op, row);
    b.loop(begin, end, b.i32(kDepthUnit), [&](Val at) {
      Val values = b.load(op.getInput(), {source, at}, kDepthUnit);
      Val scale = type.isInteger() ? Val() : loadRowScale(b, op, row, at);
      if (scale)
        values = values * scale;
      if (prepare)
        values = prepare(values);
      if (type.isInteger())
        values = b.cast<arith::FPToSIOp>(values, type);
      // Unscaled values are exact in bf16, and LLVM cancels the shift against
      // the load's widening.
      if (type.isBF16())
        values = b.cast<arith::TruncIOp>(scale ? roundToBf16Bits(values)
                                               : toBits(values) >> 16,
                                         b.getI16Type());
      Val offset = row * into.rowBytes +
                   (at - begin) * (type.getIntOrFloatBitWidth() / 8);
      LLVM::StoreOp::create(b, values, addBytes(b, into.start, offset),
                            kDepthUnit);
    });
  });
}

Value cpu::locateSum(TileBuilder &b, tile::MatmulOp op, const LocalRows &sums,
                     Val row, int64_t projection, Val column) {
  return addBytes(b, addBytes(b, sums.start, row * sums.rowBytes + column * 4),
                  b.i64(projection * op.getNumColumns() * 4));
}
