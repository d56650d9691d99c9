//===- Rows.h - A tile's rows, on its thread's stack ------------*- C++ -*-===//

#ifndef CODEGEN_CPU_ROWS_H
#define CODEGEN_CPU_ROWS_H

#include "Codegen/Builder/TileBuilder.h"

namespace mlir::moe::cpu {

/// Rows that lie `rowBytes` apart.
struct LocalRows {
  Value start;
  int64_t rowBytes;
};

/// Of the tile's `row` at the depth `k`; null if the rows have none along K.
Val loadRowScale(TileBuilder &b, tile::MatmulOp op, Val row, Val k);

/// `kDepthUnit` values of the tile's `row` as f32, without any scale. They are
/// 0 past the row's end.
Val loadRun(TileBuilder &b, tile::MatmulOp op, Val row, Val k);

/// Gathers a range of K of the rows of `op`, as f32 or bf16 with their scales,
/// or as integers without. Zeros fill it up to a multiple of `kDepthUnit`, and
/// `prepare` may change each such run first.
void copyRows(TileBuilder &b, tile::MatmulOp op, Val begin, Val end, Type type,
              const LocalRows &into, function_ref<Val(Val)> prepare = {});

/// The address of a column of `sums`, which are `[row][projection][column]`.
Value locateSum(TileBuilder &b, tile::MatmulOp op, const LocalRows &sums,
                Val row, int64_t projection, Val column);

} // namespace mlir::moe::cpu

#endif // CODEGEN_CPU_ROWS_H
