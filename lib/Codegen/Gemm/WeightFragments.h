//===- WeightFragments.h - A stage's weights as A operands ------*- C++ -*-===//

#ifndef CODEGEN_GEMM_WEIGHTFRAGMENTS_H
#define CODEGEN_GEMM_WEIGHTFRAGMENTS_H

#include "Codegen/Gemm/Decompress.h"
#include "Codegen/Gemm/Dequantize.h"

namespace mlir::moe {

/// Brings a warpgroup's weights from a stage into registers, in any format.
class WeightFragments {
public:
  /// The stage has its weights at `address`. The warpgroup has the `share`-th
  /// run of `numPanels` panels.
  WeightFragments(GpuBuilder &b, const GemmTile &tile, Scales &scales,
                  Val address, Val share, int64_t numPanels);
  WeightFragments(const WeightFragments &) = delete;

  /// Where the warpgroup's first panel starts.
  Val getOwnAddress() const { return ownAddress; }
  /// Four registers for each MMA at `depth` within the stage.
  SmallVector<Vals> load(int64_t panel, int64_t depth);

private:
  Vals loadAsStored(int64_t panel, int64_t depth);
  Vals loadWords(int64_t panel, int64_t block);
  Vals makeWords(int64_t panel, int64_t block);

  GpuBuilder &b;
  const GemmTile &tile;
  Val address;
  Val firstPanel;
  Val ownAddress;
  /// Only for weights that need them.
  std::optional<Dequantizer> dequantizer;
  std::optional<Decompressor> decompressor;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_WEIGHTFRAGMENTS_H
