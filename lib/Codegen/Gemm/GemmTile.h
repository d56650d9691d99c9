//===- GemmTile.h - A GEMM's tile, as one role sees it ----------*- C++ -*-===//

#ifndef CODEGEN_GEMM_GEMMTILE_H
#define CODEGEN_GEMM_GEMMTILE_H

#include "Codegen/Gemm/MmaTypes.h"
#include "Codegen/Gpu/GpuBuilder.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::moe {

/// Every role works out its tiles by itself, from the scalar ops that lead up
/// to the `tile.matmul`. What a role does not use is dead code.
class GemmTile {
public:
  GemmTile(GpuBuilder &b, tile::MatmulOp matmul, IRMapping values, Val ordinal);

  /// What `value`, defined before the GEMM, is for this tile.
  Val operator[](Value value) const { return b.wrap(values.lookup(value)); }
  const IRMapping &mapping() const { return values; }

  /// Narrows it to the first or the second half of its rows. Returns the rows
  /// of the first, padded to the row step.
  Val keepHalf(Val isFirst);

  mutable tile::MatmulOp matmul;
  GemmTiling tiling;
  MmaTypes types;
  /// The number of tiles that this block has had before.
  Val ordinal;

  /// This block's share of the rows. A second half may have none, and
  /// `firstRow - 1` is then still a row of the tile.
  Val firstRow;
  Val numRows;
  /// The first of its panels, among its slot's.
  Val firstPanel;
  /// The range of K that the tile covers.
  Val beginK;
  Val endK;

private:
  GpuBuilder &b;
  IRMapping values;
};

inline Val getBlockInCluster(GpuBuilder &b, const GemmTiling &tiling) {
  return b.blockId() % tiling.clusterSize;
}

/// The ops that work out a tile, which every role repeats.
SmallVector<Operation *> getLeadingOps(tile::KernelOp kernel);

/// Emits a scalar op, which may be a `tile.load`, and maps its results.
void emitScalarOp(GpuBuilder &b, Operation *op, IRMapping &values,
                  LoadKind kind = LoadKind::Cached);

/// Whether `emitScalarOp` takes `op`.
bool isScalarOp(Operation *op);

} // namespace mlir::moe

#endif // CODEGEN_GEMM_GEMMTILE_H
