//===- ExpectedTiles.cpp - The tiles that a GEMM can expect ---------------===//

#include "Codegen/Gemm/ExpectedTiles.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;
using llvm::divideCeilSigned;

GroupSizes::GroupSizes(int64_t numTokens, int64_t numGroups, double topK,
                       double skew) {
  auto groups = static_cast<double>(numGroups);
  double chance = topK / groups;
  if (skew == 0 || chance >= 1) {
    addGroups(numTokens, chance, groups);
    return;
  }
  // The middles of the eighths of a normal distribution.
  constexpr double kQuantiles[] = {-1.53, -0.89, -0.49, -0.16,
                                   0.16,  0.49,  0.89,  1.53};
  constexpr double kCount = std::size(kQuantiles);
  double mean = 0;
  for (double quantile : kQuantiles)
    mean += std::exp(skew * quantile) / kCount;
  for (double quantile : kQuantiles)
    addGroups(numTokens, chance * std::exp(skew * quantile) / mean,
              groups / kCount);
}

/// A group's rows are binomial. A wide distribution is sampled.
void GroupSizes::addGroups(int64_t numTokens, double chance, double count) {
  if (chance >= 1) {
    groupsByRows.emplace_back(numTokens, count);
    return;
  }
  auto tokens = static_cast<double>(numTokens);
  double mean = tokens * chance;
  double spread = 4 * std::sqrt(mean * (1 - chance)) + 2;
  auto stride = static_cast<int64_t>(std::max(1.0, spread / 8));
  for (auto rows = static_cast<int64_t>(std::max(1.0, mean - spread)),
            last = static_cast<int64_t>(std::min(tokens, mean + spread));
       rows <= last; rows += stride) {
    auto n = static_cast<double>(rows);
    double probability =
        std::exp(std::lgamma(tokens + 1) - std::lgamma(n + 1) -
                 std::lgamma(tokens - n + 1) + n * std::log(chance) +
                 (tokens - n) * std::log1p(-chance));
    groupsByRows.emplace_back(rows, count * static_cast<double>(stride) *
                                        probability);
  }
}

const ExpectedTiles &GroupSizes::tile(const GemmTiling &tiling,
                                      ArrayRef<int64_t> widths) {
  SmallVector<int64_t> key{tiling.tileRows, tiling.rowStep, tiling.clusterSize};
  llvm::append_range(key, widths);
  auto [entry, isNew] = known.try_emplace(key);
  ExpectedTiles &expected = entry->second;
  if (!isNew)
    return expected;

  auto pad = [&](int64_t rows) {
    return widths.empty()
               ? rows
               : *llvm::lower_bound(widths,
                                    divideCeilSigned(rows, tiling.clusterSize));
  };
  // As the kernel does, shares a group's rows out evenly, a step at a time.
  int64_t step = tiling.rowStep * tiling.clusterSize;
  for (auto [rows, count] : groupsByRows) {
    int64_t tiles = divideCeilSigned(rows, tiling.tileRows);
    int64_t full =
        std::min(divideCeilSigned(rows, tiles * step) * step, tiling.tileRows);
    expected.activeGroups += count;
    expected.tiles += count * static_cast<double>(tiles);
    expected.width +=
        count * static_cast<double>((tiles - 1) * pad(full) +
                                    pad(rows - (tiles - 1) * full));
  }
  expected.width /= expected.tiles;
  return expected;
}
