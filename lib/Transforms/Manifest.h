//===- Manifest.h - What a module tells the runtime -------------*- C++ -*-===//

#ifndef TRANSFORMS_MANIFEST_H
#define TRANSFORMS_MANIFEST_H

#include "MoeDialect/Tile/Tile.h"
#include "MoeRuntime/DType.h"
#include "MoeRuntime/ModuleAbi.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::moe {

/// The parts of a module that the runtime refers to by position.
struct ModuleIndex {
  /// Host functions, by increasing `moe.max_tokens`.
  SmallVector<func::FuncOp> variants;
  /// Those with a `moe.task`.
  SmallVector<std::pair<moert::Task, func::FuncOp>> tasks;
  /// The position of each parameter, and the functions' uses of them.
  llvm::MapVector<Attribute, ParameterOp> parameters;
  DenseSet<Attribute> inVariants;
  DenseSet<Attribute> inTasks;
  /// The position of each weight, and its first use.
  llvm::MapVector<Attribute, tile::WeightOp> weights;
  /// That of each GPU kernel, and its launch with the most shared memory.
  llvm::MapVector<Attribute, tile::LaunchOp> gpuKernels;
};

/// Its key among the `weights`.
inline Attribute getKey(tile::WeightOp use) {
  return ArrayAttr::get(
      use.getContext(),
      {use.getWeightAttr(), PlaneAttr::get(use.getContext(), use.getPlane())});
}

/// The runtime's name for the elements of a buffer or a tensor.
inline moert::DType toDType(ShapedType type) {
  Type element = type.getElementType();
  if (element.getIntOrFloatBitWidth() == 8)
    return moert::DType::I8;
  if (element.getIntOrFloatBitWidth() == 16)
    return element.isBF16() ? moert::DType::BF16 : moert::DType::F16;
  if (element.isInteger(64))
    return moert::DType::I64;
  return element.isF32() ? moert::DType::F32 : moert::DType::I32;
}

/// Writes the JSON that MoeRuntime/Manifest.h reads.
std::string writeManifest(const ModuleIndex &index);

} // namespace mlir::moe

#endif // TRANSFORMS_MANIFEST_H
