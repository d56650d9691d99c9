//===- RowCopies.h - Rows into a stage, by cp.async -------------*- C++ -*-===//

#ifndef CODEGEN_GEMM_ROWCOPIES_H
#define CODEGEN_GEMM_ROWCOPIES_H

#include "Codegen/Gemm/GemmTile.h"
#include "Codegen/Gpu/Isa.h"

namespace mlir::moe {

using AsyncCopies = SmallVector<ptx::AsyncCopy, 0>;

/// One thread's share in copying a tile's rows and their scales, which may be
/// gathered. Its *sources* are where its rows lie in the input, and -1 for
/// those that the tile lacks.
class RowCopies {
public:
  /// `thread` is one of `numThreads`, which are whole warps.
  RowCopies(GpuBuilder &b, Val thread, int64_t numThreads)
      : b(b), thread(thread), numThreads(numThreads) {}

  Vals findSources(const GemmTile &tile) const;
  /// From the depth `k` on, to a stage's rows at `address`.
  AsyncCopies list(const GemmTile &tile, ArrayRef<Val> sources, Val address,
                   Val k) const;

  /// The same for the scales of groups within rows, if there are any.
  Vals findScaleSources(const GemmTile &tile) const;
  AsyncCopies listScales(const GemmTile &tile, ArrayRef<Val> sources,
                         Val address, Val k) const;

private:
  GpuBuilder &b;
  Val thread;
  int64_t numThreads;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_ROWCOPIES_H
