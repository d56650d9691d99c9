//===- Stage.h - A consumer's MMAs on one stage -----------------*- C++ -*-===//

#ifndef CODEGEN_SM90_STAGE_H
#define CODEGEN_SM90_STAGE_H

#include "Codegen/Gemm/WeightFragments.h"
#include "Codegen/Sm90/Pipeline.h"
#include "Codegen/Sm90/Wgmma.h"

namespace mlir::moe::sm90 {

/// Emits the MMAs on a stage that is full, in batches. What a thread does for
/// one batch overlaps the wgmma of the next or of the one before.
class Stage {
public:
  /// The stage starts at the depth `k`. `share` says which of the tile's panels
  /// are the consumer's, and `numRows` how many rows it multiplies.
  Stage(GpuBuilder &b, Pipeline &pipeline, Accumulators &accumulators,
        const GemmTile &tile, Val stage, Val k, Val share, int64_t numRows,
        ArrayRef<Val> peaks);

  /// Starts all MMAs as one batch, for weights that wgmma takes as they are.
  /// Unless `isLater` holds, they replace the sums so far.
  void start(Val isLater);

  /// What a thread holds for a part: any fragments of weights, then any scales.
  using Operands = Vals;
  /// Those of the first part.
  Operands prepare() { return prepare(parts[0]); }

  /// For weights that pass through registers, or sums that are promoted. The
  /// sums must have been cleared. While the last MMAs run, it calls any
  /// `lookAhead`, which has to fence the async proxy, and whose operands it
  /// returns. Later it calls `release`, as soon as the stage is free.
  Operands finish(const Operands &first, function_ref<Operands()> lookAhead,
                  function_ref<void()> release);

  /// The same with mma.sync. The stage is free afterwards.
  void finishInWarps();

private:
  /// A set's MMAs from `depth` on, as far as they are one batch.
  struct Part {
    int64_t set;
    int64_t depth;
  };
  Operands prepare(const Part &part);
  Vals loadPartScales(const Part &part);
  /// Returns the scales among the operands.
  Vals issue(size_t index, ArrayRef<Val> operands);
  void promote(size_t index, ArrayRef<Val> own);
  void waitAfter(const Operands &next);

  GpuBuilder &b;
  Accumulators &accumulators;
  const GemmTile &tile;
  const Schedule &schedule;
  FragmentLayout fragments;
  int64_t numPanels;
  /// 0, which no compiler can tell.
  Val hiddenZero;
  Scales scales;
  WeightFragments weights;
  Accumulators::Batch blankBatch;
  /// The extent of K in one MMA, and in a part.
  int64_t stepDepth;
  int64_t partDepth;
  SmallVector<Part> parts;
  int64_t numPartials;
};

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_STAGE_H
