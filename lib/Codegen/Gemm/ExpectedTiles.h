//===- ExpectedTiles.h - The tiles that a GEMM can expect -------*- C++ -*-===//

#ifndef CODEGEN_GEMM_EXPECTEDTILES_H
#define CODEGEN_GEMM_EXPECTEDTILES_H

#include "MoeDialect/Moe/GemmSchedule.h"

#include <map>

namespace mlir::moe {

/// Expected values over all groups.
struct ExpectedTiles {
  double activeGroups = 0;
  /// Along M.
  double tiles = 0;
  /// The rows that a block multiplies for a tile, padding included.
  double width = 0;
};

/// How many groups get how many rows.
class GroupSizes {
public:
  /// Each token chooses `topK` groups. The logarithms of the groups' popularity
  /// are normal, with the standard deviation `skew`.
  GroupSizes(int64_t numTokens, int64_t numGroups, double topK, double skew);

  /// A block pads its rows to the next of `widths`, if there are any.
  const ExpectedTiles &tile(const GemmTiling &tiling, ArrayRef<int64_t> widths);

private:
  void addGroups(int64_t numTokens, double chance, double count);

  SmallVector<std::pair<int64_t, double>> groupsByRows;
  std::map<SmallVector<int64_t>, ExpectedTiles> known;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_EXPECTEDTILES_H
