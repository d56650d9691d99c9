//===- CostModel.cpp - How long a schedule takes --------------------------===//
//
// A kernel takes about the longer of two times: that of its busiest block, and
// that of its traffic to device memory. The constants are fitted to sweeps of
// schedules on an H100; docs/performance.md has the method.
//
//===----------------------------------------------------------------------===//

#include "Transforms/Scheduling/CostModel.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;

constexpr double kCyclesPerMicrosecond = 1750;
constexpr double kMemoryBytesPerMicrosecond = 3.15e6;

/// The largest of some times, and more where others come close to it.
static double overlap(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times)
    sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

static double real(int64_t count) { return static_cast<double>(count); }

namespace {
/// One schedule under one kind of routing.
struct Estimate {
  const Product &product;
  const Schedule &s;
  const Tiling &tiling;
  double processors;
  Speed speed{};

  double columns = real(product.width * product.factors.numProjections);
  double columnTiles = std::ceil(columns / real(s.columns));
  double numRows = real(product.numTokens) * product.topK;
  double depth = real(getSplitDepth(s, product.depth));
  double waves =
      tiling.tiles * columnTiles * real(s.splits) * real(s.blocks) / processors;

  Factors factors = product.getFactors(s);
  double rowBytes = real(factors.getRowBytes());
  double weightBytes = product.bitsPerWeight / 8;

  double addThreadCycles(double cycles) const;
  double getStageCycles() const;
  double getWgmmaCycles() const;
  double getFmaCycles() const;
  double getOutputBytes() const;
  double getWeightBytes() const;
  bool streamsWeights() const;
  double getMemoryTime() const;
  double getSumTime() const;
  double getQuantiserTime() const;
  double getTime() const;
};
} // namespace

/// Adds what a consumer's threads do for a panel of a stage to the `cycles` of
/// its products: they expand its weights, and scale its partial sums.
double Estimate::addThreadCycles(double cycles) const {
  constexpr double kCyclesPerRegister = 10;
  constexpr double kLookUpFactor = 5;
  constexpr double kHiddenShare = 0.65;
  constexpr double kPromotionCycles = 10;
  if (factors.expands()) {
    double registers = real(s.depth) * rowBytes / 8;
    double expansion = registers * kCyclesPerRegister *
                       (factors.format.getIndexed() ? kLookUpFactor : 1);
    // A narrow wgmma takes 32 cycles, and an mma 2.5 more for each 8 rows.
    cycles = hopper::multipliesInWarps(s, factors)
                 ? expansion + registers / 4 * tiling.width / 8 * 2.5
                 : std::max(cycles, registers * 8) + expansion -
                       kHiddenShare * std::min(cycles, expansion);
  }
  // Each scale of a row is read from shared memory, which wgmma keeps busy.
  if (int64_t group = factors.getPromotionDepth())
    cycles += real(s.depth) / real(group) *
              (kPromotionCycles +
               tiling.width * (0.9 + (factors.inputGroup
                                          ? 0.5 * real(factors.numProjections)
                                          : 0)));
  return cycles;
}

double Estimate::getStageCycles() const {
  constexpr double kLoadBytesPerCycle = 110;
  constexpr double kGatherFactor = 3.3;
  constexpr double kLatency = 500;
  constexpr double kClusterLatency = 1500;
  constexpr double kIssueCycles = 150;
  constexpr double kIssueCyclesPerGatheredRow = 1.2;
  /// Loads cost power, and so lower the clock, even where they are hidden.
  constexpr double kLoadShare = 0.055;

  // A consumer whose columns lie past the end costs little. A narrow wgmma is
  // bound by reading its operands from shared memory.
  double used =
      std::min(real(s.columns), std::ceil(columns / 128) * 128 / columnTiles);
  double panels = used / hopper::kPanelRows;
  double stageRowBytes = real(s.depth) * rowBytes;
  bool isAlone = hopper::getTeamSize(s) == 1;
  double multiply =
      stageRowBytes / 32 * std::max(tiling.width / 2, 16 + tiling.width / 4);
  if (factors.expands() || factors.getPromotionDepth()) {
    // A lone consumer's threads stall more, and all drain at a stage's end.
    constexpr double kLoneFactor = 1.2;
    constexpr double kDrainCycles = 150;
    multiply =
        panels * addThreadCycles(multiply) * (isAlone ? kLoneFactor : 1) +
        kDrainCycles;
  } else {
    multiply = panels * multiply + (isAlone ? 20 : 6);
  }
  double rows = tiling.width;
  double issue = kIssueCycles;
  if (product.gathers) {
    rows = kGatherFactor * numRows / tiling.tiles / real(s.blocks);
    issue += kIssueCyclesPerGatheredRow * real(hopper::getBlockRows(s)) *
             stageRowBytes / hopper::kRowBytes;
  }
  double load =
      (real(s.columns) / real(s.blocks) * real(s.depth) * weightBytes +
       rows * stageRowBytes) /
      kLoadBytesPerCycle;
  double latency =
      (kLatency + kClusterLatency * real(s.blocks - 1)) / real(s.stages - 1);
  // Where sums are promoted, shared memory is the limit, and loads go through
  // it.
  constexpr double kPromotedLoadShare = 0.45;
  return overlap({multiply, load, latency, issue}) +
         (factors.getPromotionDepth() ? kPromotedLoadShare : kLoadShare) * load;
}

double Estimate::getWgmmaCycles() const {
  constexpr double kItemCycles = 570;
  /// For a row of 128 columns: with an activation or in f32, and else.
  constexpr double kHeavyEpilogueCycles = 35;
  constexpr double kPlainEpilogueCycles = 4.1;
  constexpr double kRegroupingCycles = 6;
  constexpr double kQueueTail = 0.09;

  bool isHeavy = product.factors.numProjections > 1 || product.isDense;
  double loop = depth / real(s.depth) * getStageCycles();
  double epilogue =
      kItemCycles + ((isHeavy ? kHeavyEpilogueCycles : kPlainEpilogueCycles) +
                     (factors.regroups ? kRegroupingCycles : 0)) *
                        tiling.width * real(hopper::getPanelsPerConsumer(s)) /
                        2;
  double items =
      s.queue ? std::max(1.0, waves + kQueueTail) : std::ceil(waves - 1e-3);
  if (s.teams == 1)
    return items * (loop + epilogue);
  return items * std::max(loop, (loop + epilogue) / 2) + epilogue;
}

/// A warp runs an item, and waits for memory at each few steps of K.
double Estimate::getFmaCycles() const {
  constexpr double kWarpsPerProcessor = 16;
  constexpr double kStepCycles = 150;
  return std::ceil(waves / kWarpsPerProcessor - 1e-3) * depth * kStepCycles *
         std::ceil(tiling.width / real(s.step));
}

double Estimate::getOutputBytes() const {
  if (s.splits > 1)
    return numRows * columns * real(s.splits) * 4;
  if (factors.regroups)
    return numRows * real(product.width);
  return numRows * real(product.width) * (product.isDense ? 4 : 2);
}

double Estimate::getWeightBytes() const {
  return tiling.activeGroups * columns * real(product.depth) * weightBytes;
}

/// Whether the weights sweep the cache, and are hardly wanted again.
bool Estimate::streamsWeights() const {
  return getWeightBytes() > hopper::kCacheBytes / 5.0 &&
         tiling.tiles < 1.1 * tiling.activeGroups;
}

double Estimate::getMemoryTime() const {
  /// The part of a group's later tiles that misses the weights in the cache.
  constexpr double kRereadShare = 0.2;
  double reads = tiling.activeGroups;
  if (!product.isDense)
    reads += kRereadShare * (tiling.tiles - tiling.activeGroups);
  double inputRows =
      product.gathers ? std::min(real(product.numTokens), numRows) : numRows;
  double bytes = (reads * columns * weightBytes + inputRows * rowBytes) *
                     real(product.depth) +
                 getOutputBytes();
  return bytes / (kMemoryBytesPerMicrosecond * speed.memory);
}

double Estimate::getSumTime() const {
  constexpr double kLaunchMicroseconds = 0.9;
  constexpr double kBytesPerMicrosecond = 3.5e6;
  /// Up to this the sum is a phase of another kernel.
  constexpr int64_t kFewTokens = 32;
  if (s.splits == 1)
    return 0;
  // For a single token, every block of the next product repeats it.
  double repeats = product.numTokens == 1 ? processors / 4 : 1;
  return (product.numTokens > kFewTokens ? kLaunchMicroseconds : 0) +
         repeats * getOutputBytes() / kBytesPerMicrosecond;
}

double Estimate::getQuantiserTime() const {
  constexpr double kLaunchMicroseconds = 1.5;
  constexpr double kBytesPerMicrosecond = 2.7e6;
  // For a single token, the next product fetches its weights meanwhile.
  if (!product.fusesQuantiser || factors.regroups || product.numTokens == 1)
    return 0;
  return kLaunchMicroseconds +
         3 * numRows * real(product.width) / kBytesPerMicrosecond;
}

double Estimate::getTime() const {
  constexpr double kBusyShare = 0.026;
  /// A block's first items find the ring empty, and each waits for its entry in
  /// the work list.
  constexpr double kEarlyItemMicroseconds = 0.3;
  constexpr double kEarlyItems = 7;
  double busy =
      (s.unit == MatmulUnit::Wgmma ? getWgmmaCycles() : getFmaCycles()) /
      (kCyclesPerMicrosecond * speed.arithmetic);
  double memory = getMemoryTime();
  double time = overlap({busy, memory}) + kBusyShare * busy + getSumTime() +
                getQuantiserTime();
  if (product.isDense)
    return time;
  // Memory is not kept busy while the last items end. They end further apart
  // the longer each takes.
  constexpr double kTail = 0.63;
  // Where a single token's first product leaves multiprocessors free, the next
  // one starts on them and fetches its weights. Each warp repeats the routing.
  constexpr double kHeadStartMicroseconds = 1.2;
  constexpr double kConsumerMicroseconds = 0.15;
  if (product.numTokens == 1 && product.gathers)
    time += kConsumerMicroseconds * real(s.consumers) -
            (waves < 1 ? kHeadStartMicroseconds : 0);
  return time +
         kEarlyItemMicroseconds * std::min(std::ceil(waves), kEarlyItems) +
         kTail * std::sqrt(memory / waves);
}

CostModel::CostModel(const Product &product, TargetAttr target, Speed speed)
    : product(product), processors(real(target.getProcessors())), speed(speed),
      uniform(product.numTokens, product.numGroups, product.topK, 0),
      skewed(product.numTokens, product.numGroups, product.topK, 1.1) {}

double CostModel::estimateMicroseconds(const Schedule &schedule) {
  constexpr double kSkewedShare = 0.25;
  auto under = [&](GroupSizes &sizes) {
    return Estimate{product, schedule, sizes.tile(schedule, product.factors),
                    processors, speed}
        .getTime();
  };
  return (1 - kSkewedShare) * under(uniform) + kSkewedShare * under(skewed);
}

double CostModel::estimateWaves(const Schedule &schedule) {
  return Estimate{product, schedule, uniform.tile(schedule, product.factors),
                  processors}
      .waves;
}

/// Yes if they stream by, and either the result can stay for the next kernel,
/// or the tokens for the next expert.
bool CostModel::shouldEvictWeights(const Schedule &schedule) {
  /// Below this share of the weights' bytes, reading tokens again hardly
  /// counts.
  constexpr double kGatheredShare = 0.02;
  Estimate estimate{product, schedule, uniform.tile(schedule, product.factors),
                    processors};
  double tokenBytes = real(product.depth) * estimate.rowBytes;
  bool keepsTokens =
      product.gathers &&
      real(product.numTokens) * tokenBytes < hopper::kCacheBytes &&
      estimate.numRows * tokenBytes >
          kGatheredShare * estimate.getWeightBytes();
  bool keepsResult =
      schedule.blocks == 1 && estimate.getOutputBytes() < hopper::kCacheBytes;
  return estimate.streamsWeights() && (keepsTokens || keepsResult);
}

/// Yes if they stream by after a sort, and an expert is not unlikely to be
/// chosen.
bool CostModel::shouldPrefetchWeights(const Schedule &schedule) {
  constexpr double kLeastChance = 0.2;
  const Tiling &tiling = uniform.tile(schedule, product.factors);
  return product.gathers && product.numTokens > 1 &&
         tiling.activeGroups > kLeastChance * real(product.numGroups) &&
         Estimate{product, schedule, tiling, processors}.streamsWeights();
}
