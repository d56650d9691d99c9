//===- StageLayout.cpp - A stage in shared memory -------------------------===//

#include "Codegen/Gemm/StageLayout.h"
#include "MoeRuntime/Rounding.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::moe;

StageLayout::StageLayout(const GemmTiling &tiling, const MmaTypes &types,
                         int64_t rowsAlignment)
    : weightBytes(tiling.tileColumns / kPanelRows *
                  types.getPanelBytes(tiling.tileK)),
      rowsOffset(moert::roundUp(weightBytes, rowsAlignment)),
      stageBytes(rowsOffset +
                 tiling.tileK * tiling.getBlockRows() * types.getRowBytes()) {}

int64_t moe::getSliceOffset(const GemmTiling &tiling, const MmaTypes &types,
                            int64_t panel, int64_t depth) {
  int64_t slice = types.getWeightSliceDepth();
  return kPanelSliceBytes *
         (types.inPlace
              ? depth / slice * (tiling.tileColumns / kPanelRows) + panel
              : (panel * tiling.tileK + depth) / slice);
}

std::string moe::findStageViolation(const GemmTiling &tiling,
                                    const MmaTypes &types) {
  int64_t tileK = tiling.tileK;
  int64_t least = types.getLeastStageDepth();
  // A TMA box has at most 256 rows.
  int64_t deepest = types.format ? 512 : types.hasTerms() ? 128 : 256;
  if (tileK % least != 0 || tileK > deepest)
    return llvm::formatv(
        "expected tile_k ({0}) to be a multiple of {1} up to {2}", tileK, least,
        deepest);
  for (int64_t group : {types.getWeightGroup(), types.inputGroup})
    if (group != 0 && tileK % group != 0 && group % tileK != 0)
      return llvm::formatv("expected tile_k ({0}) to divide the group of a "
                           "scale ({1}), or to be a multiple of it",
                           tileK, group);
  if (types.isTransposed() && types.numProjections == 2 &&
      !types.isTransposedInPairs() && tiling.tileColumns < 2 * kPanelRows)
    return "expected at least 64 columns of each transposed projection";
  return {};
}
