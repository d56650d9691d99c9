//===- Manifest.h - What a module tells the runtime -------------*- C++ -*-===//

#ifndef TRANSFORMS_MANIFEST_H
#define TRANSFORMS_MANIFEST_H

#include "MoeDialect/Tile/Tile.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::moe {

/// The parts of a module that the runtime refers to by position.
struct ModuleIndex {
  /// Host functions, by increasing `moe.max_tokens`.
  SmallVector<func::FuncOp> variants;
  /// The position of each weight and of each GPU kernel, and its first use.
  llvm::MapVector<Attribute, tile::WeightOp> weights;
  llvm::MapVector<Attribute, tile::LaunchOp> gpuKernels;
};

/// Writes the JSON that MoeRuntime/Manifest.h reads.
std::string writeManifest(const ModuleIndex &index);

} // namespace mlir::moe

#endif // TRANSFORMS_MANIFEST_H
