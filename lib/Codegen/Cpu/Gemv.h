//===- Gemv.h - Few rows times weights, straight from memory ----*- C++ -*-===//

#ifndef CODEGEN_CPU_GEMV_H
#define CODEGEN_CPU_GEMV_H

#include "Codegen/Cpu/Rows.h"

namespace mlir::moe::cpu {

bool hasGemv(const OperandTypes &types);

/// Adds the products of a tile to its `sums`, for a range of K.
void emitGemv(TileBuilder &b, tile::MatmulOp op, Val begin, Val end,
              const LocalRows &sums);

} // namespace mlir::moe::cpu

#endif // CODEGEN_CPU_GEMV_H
