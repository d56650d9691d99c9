//===- Compressor.h - Compressing weights on the device ---------*- C++ -*-===//

#ifndef CODEGEN_PACKING_COMPRESSOR_H
#define CODEGEN_PACKING_COMPRESSOR_H

#include "Codegen/Packing/Planes.h"

namespace mlir::moe::packing {

/// Emits the kernel that fills both planes of `op`, which has a compressed
/// layout.
void compress(TileBuilder &b, PackedWeightOp op, StoredPlane &source);

} // namespace mlir::moe::packing

#endif // CODEGEN_PACKING_COMPRESSOR_H
