//===- HopperLowering.h - Products on Hopper's tensor cores -----*- C++ -*-===//

#ifndef CODEGEN_HOPPER_HOPPERLOWERING_H
#define CODEGEN_HOPPER_HOPPERLOWERING_H

#include "Codegen/Builder/Outliner.h"

namespace mlir::moe {

/// Whether a product's work list is complete before its predecessor ends, so
/// that it may fetch weights meanwhile. Call it before any kernel is lowered.
bool canFetchWeightsEarly(tile::KernelOp kernel);

/// Replaces `kernel`, whose product has the unit `wgmma`, with a launch.
LogicalResult lowerToHopper(tile::KernelOp kernel, KernelTable &table,
                            TargetAttr target, bool fetchWeightsEarly);

} // namespace mlir::moe

#endif // CODEGEN_HOPPER_HOPPERLOWERING_H
