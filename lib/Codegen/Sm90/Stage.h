//===- Stage.h - A consumer's MMAs on one stage -----------------*- C++ -*-===//

#ifndef CODEGEN_SM90_STAGE_H
#define CODEGEN_SM90_STAGE_H

#include "Codegen/Gemm/Decompress.h"
#include "Codegen/Gemm/Dequantize.h"
#include "Codegen/Sm90/Pipeline.h"
#include "Codegen/Sm90/Wgmma.h"

namespace mlir::moe::sm90 {

/// Emits the MMAs on a stage that is full, in batches. What a thread does for
/// one batch overlaps the wgmma of the next or of the one before.
class Stage {
public:
  /// The stage starts at the depth `k`. `share` says which of the tile's panels
  /// are the consumer's, and `numRows` is wgmma's width.
  Stage(GpuBuilder &b, Pipeline &pipeline, Accumulators &accumulators,
        const GemmTile &tile, Val stage, Val k, Val share, int64_t numRows);

  /// Starts all MMAs as one batch, for weights that wgmma takes as they are.
  /// Unless `isLater` holds, they replace the sums so far.
  void start(Val isLater);

  /// For weights that pass through registers, or sums that are promoted. The
  /// sums must have been cleared. The stage is free afterwards.
  void finish();

private:
  /// A panel's MMAs from `depth` on, as far as they are summed unscaled.
  struct Part {
    int64_t panel;
    int64_t depth;
  };
  Accumulators::Batch makeBatch(llvm::iota_range<int64_t> panels, int64_t begin,
                                int64_t depth);
  Vals loadWords(int64_t panel, int64_t block);
  /// One for each MMA at that depth. It is empty if wgmma reads the weights
  /// from shared memory.
  SmallVector<Vals> getFragments(int64_t panel, int64_t depth);
  void multiplyFromRegisters();
  void multiplyInWarps();
  void promote();
  void addPart(const Part &part, int64_t partial);

  GpuBuilder &b;
  Accumulators &accumulators;
  const GemmTile &tile;
  const Schedule &schedule;
  int64_t numPanels;
  Val firstPanel;
  /// Those of the whole tile.
  Val weightsAddress;
  Accumulators::Batch blankBatch;
  Scales scales;
  /// Only for weights that need them.
  std::optional<Dequantizer> dequantizer;
  std::optional<Decompressor> decompressor;
};

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_STAGE_H
