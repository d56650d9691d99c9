//===- Loader.h - What fills the pipeline -----------------------*- C++ -*-===//
//
// A *step* is one stage's worth of one tile. The steps of all of a block's
// tiles form one stream, which the loader follows ahead of the mainloop. So the
// pipeline does not drain at a tile's end, and the next tile's first stages
// land during an epilogue.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_SM80_LOADER_H
#define CODEGEN_SM80_LOADER_H

#include "Codegen/Gemm/RowCopies.h"
#include "Codegen/Gemm/TileScheduler.h"
#include "Codegen/Sm80/Schedule.h"

namespace mlir::moe::sm80 {

class Loader {
public:
  /// The next step to copy. Loops carry it as plain values.
  struct Cursor {
    /// The tile, which is past the last once all are copied.
    Val index;
    Val ordinal;
    /// What the dynamic tile scheduler has claimed.
    Val ticket;
    Val k;
    /// The tile's steps from this one on.
    Val stepsLeft;
    Val slot;
    Val column;
    /// Those of the rows, then those of their scales.
    Vals sources;

    static Cursor unpack(ArrayRef<Val> carried);
    Vals pack() const;
  };

  Loader(GpuBuilder &b, tile::MatmulOp matmul, TileScheduler &scheduler,
         const TileScheduler::Tiles &tiles, Val sharedBase);

  /// Starts the copies for all stages but the last, with a group for each. With
  /// `fetchesEarly`, it waits for the previous kernel through `wait`, after the
  /// first weights; otherwise that has to have happened.
  Cursor fill(bool fetchesEarly, function_ref<void()> wait);

  /// This thread's copies of a step to the stage at `address`. `like` is any
  /// tile of the GEMM.
  AsyncCopies list(const Cursor &cursor, const GemmTile &like, Val address) {
    return list(cursor, like, address, {});
  }
  /// Closes the step's group of copies, and goes on to the next step.
  Cursor advance(const Cursor &cursor);

private:
  AsyncCopies list(const Cursor &cursor, const GemmTile &like, Val address,
                   Val needsWeights);
  Cursor enter(Val index, Val ordinal, Val ticket);
  Val claim(const Cursor &cursor);

  GpuBuilder &b;
  tile::MatmulOp matmul;
  Schedule schedule;
  TileScheduler &scheduler;
  const TileScheduler::Tiles &tiles;
  Val sharedBase;
  SharedLayout layout;
  RowCopies rows;
  /// The sources that are for rows.
  size_t numRowSources = 0;
};

} // namespace mlir::moe::sm80

#endif // CODEGEN_SM80_LOADER_H
