//===- Panels.h - Weights as a micro-kernel reads them ----------*- C++ -*-===//

#ifndef CODEGEN_CPU_PANELS_H
#define CODEGEN_CPU_PANELS_H

#include "Codegen/Cpu/Schedule.h"
#include "Codegen/Cpu/Staging.h"

namespace mlir::moe::cpu {

/// If `op` multiplies integers as such: an extent of K within which no scale
/// changes. Otherwise 0.
int64_t getIntegerDepth(TileBuilder &b, tile::MatmulOp op);

/// The type in which the unit of `op` reads weights. Neighbours along K fill a
/// lane of 32 bits, and integers lack their scales.
Type getPanelType(TileBuilder &b, tile::MatmulOp op);

/// The scales or zero points of a group, for a vector of a panel's rows from
/// `row` on; null if `plane` is.
Val loadForGroup(TileBuilder &b, tile::MatmulOp op, Value plane, Val panel,
                 Val group, int64_t row);

/// Dequantises the packed `words` of a range into that type, at `into`.
/// Meanwhile it prefetches as many.
void dequantisePanel(TileBuilder &b, tile::MatmulOp op, const PanelRange &range,
                     Value words, Value into, const Lookahead &ahead);

} // namespace mlir::moe::cpu

#endif // CODEGEN_CPU_PANELS_H
