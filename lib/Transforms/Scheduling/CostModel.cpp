//===- CostModel.cpp - How long a schedule takes --------------------------===//
//
// A kernel takes the longer of two times: that of its busiest block, and that
// of its traffic to device memory. The rates are an H100's.
//
//===----------------------------------------------------------------------===//

#include "Transforms/Scheduling/CostModel.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;

constexpr double kCyclesPerMicrosecond = 1650;
constexpr double kMemoryBytesPerMicrosecond = 3.09e6;
/// What one block can draw from the cache.
constexpr double kLoadBytesPerCycle = 42;
constexpr double kStoreBytesPerCycle = 32;
/// The barriers and the wgmma latency of one stage, and of one item.
constexpr double kStageCycles = 60;
constexpr double kItemCycles = 500;
constexpr double kLoadLatencyCycles = 1500;

namespace {
/// Expected totals over all groups.
struct Tiling {
  double activeGroups = 0;
  double tiles = 0;
  double paddedRows = 0;
};
} // namespace

/// A group's rows are binomial: each token chooses it with one probability.
static Tiling estimateTiling(const Product &product, const Schedule &schedule) {
  auto tokens = static_cast<double>(product.numTokens);
  auto groups = static_cast<double>(product.numGroups);
  double chance = std::min(1.0, static_cast<double>(product.topK) / groups);
  double mean = tokens * chance;
  double spread = chance < 1 ? 4 * std::sqrt(mean) + 2 : 0;
  double stride = std::max(1.0, std::floor(spread / 32));
  auto step = static_cast<double>(schedule.step);

  Tiling tiling;
  double first = std::max(1.0, std::floor(mean - spread));
  double last = std::min(tokens, mean + spread);
  for (int64_t i = 0; i <= static_cast<int64_t>((last - first) / stride); ++i) {
    double rows = first + static_cast<double>(i) * stride;
    double share = groups * stride;
    if (chance < 1)
      share *=
          std::exp(std::lgamma(tokens + 1) - std::lgamma(rows + 1) -
                   std::lgamma(tokens - rows + 1) + rows * std::log(chance) +
                   (tokens - rows) * std::log1p(-chance));
    tiling.activeGroups += share;
    tiling.tiles +=
        share * std::ceil(rows / static_cast<double>(schedule.rows));
    tiling.paddedRows += share * std::ceil(rows / step) * step;
  }
  return tiling;
}

static double getWgmmaItemCycles(const Product &product, const Schedule &s,
                                 double rows, double depth) {
  auto columns = static_cast<double>(s.columns);
  auto stageDepth = static_cast<double>(s.depth);
  // A narrow wgmma is bound by reading its operands from shared memory.
  double wgmma = std::max(rows / 2, 16 + rows / 4);
  double multiply = columns / hopper::kPanelRows * stageDepth / 16 * wgmma +
                    kStageCycles / static_cast<double>(s.consumers);
  double load = (columns + rows) * stageDepth * 2 / kLoadBytesPerCycle;
  double latency =
      (kLoadLatencyCycles + load) / static_cast<double>(s.stages - 1);
  double store = rows * columns / static_cast<double>(product.numProjections) *
                 (product.isDense ? 4 : 2) / kStoreBytesPerCycle;
  return std::ceil(depth / stageDepth) * std::max({multiply, load, latency}) +
         store + kItemCycles;
}

double moe::estimateTime(const Product &product, const Schedule &schedule,
                         TargetAttr target) {
  Tiling tiling = estimateTiling(product, schedule);
  auto splits = static_cast<double>(schedule.splits);
  auto columns = static_cast<double>(product.width * product.numProjections);
  double depth = std::ceil(static_cast<double>(product.depth) / splits);
  double items = tiling.tiles * splits *
                 std::ceil(columns / static_cast<double>(schedule.columns));
  double rows = tiling.paddedRows / tiling.tiles;

  auto workers = static_cast<double>(target.getProcessors());
  double itemCycles = 0;
  if (product.unit == MatmulUnit::Wgmma) {
    itemCycles = getWgmmaItemCycles(product, schedule, rows, depth);
  } else {
    // A warp runs an item, and waits for memory at each few steps of K.
    constexpr double kWarpsPerProcessor = 16;
    constexpr double kStepCycles = 150;
    workers *= kWarpsPerProcessor;
    itemCycles =
        depth * kStepCycles * rows / static_cast<double>(schedule.step);
  }
  double busiest =
      std::ceil(items / workers - 1e-3) * itemCycles / kCyclesPerMicrosecond;
  double memory = tiling.activeGroups * columns *
                  static_cast<double>(product.depth) * 2 /
                  kMemoryBytesPerMicrosecond;
  // The two overlap imperfectly, which also ranks schedules that tie.
  double time = std::max(busiest, memory) + 0.1 * std::min(busiest, memory);
  if (schedule.splits == 1)
    return time;

  constexpr double kSumMicroseconds = 1;
  constexpr double kPartialBytesPerMicrosecond = 1e6;
  auto numRows = static_cast<double>(product.numTokens * product.topK);
  return time + kSumMicroseconds + 0.02 * splits +
         numRows * columns * splits * 8 / kPartialBytesPerMicrosecond;
}
