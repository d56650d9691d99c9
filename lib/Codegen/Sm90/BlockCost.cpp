//===- BlockCost.cpp - The cycles of an Sm90 block ------------------------===//

#include "Codegen/Sm90/BlockCost.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

/// Adds what a consumer's threads do for a panel of a stage to the `cycles` of
/// its MMAs: they dequantise its weights, and scale its partial sums.
static double addThreadCycles(const Schedule &s, const MmaTypes &types,
                              const Workload &work, double cycles) {
  constexpr double kCyclesPerRegister = 10;
  constexpr double kHiddenShare = 0.65;
  constexpr double kPromotionCycles = 10;
  double width = work.expected.width;
  if (types.passesRegisters()) {
    double terms = types.hasTerms() ? kNumTerms : 1;
    cycles *= terms;
    double registers = terms * real(s.tileK) * work.rowBytes / 8;
    double dequantisation =
        registers * kCyclesPerRegister * getDecodingFactor(types);
    // A narrow wgmma takes 32 cycles, and an mma 2.5 more for each 8 rows.
    cycles = s.usesMmaSync
                 ? dequantisation + registers / 4 * width / 8 * 2.5
                 : std::max(cycles, registers * 8) + dequantisation -
                       kHiddenShare * std::min(cycles, dequantisation);
  }
  // With rows as B, each of their scales is read from shared memory, which
  // wgmma keeps busy.
  double perRow =
      s.rowsAsA
          ? 0.5
          : 0.9 + (types.inputGroup ? 0.5 * real(types.numProjections) : 0);
  if (int64_t group = types.getPromotionDepth())
    cycles += real(s.tileK) / real(group) * (kPromotionCycles + width * perRow);
  return cycles;
}

static double getStageCycles(const Schedule &s, const MmaTypes &types,
                             const Workload &work) {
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
  double used = std::min(real(s.tileColumns), std::ceil(work.columns / 128) *
                                                  128 / work.columnTiles);
  double panels = used / kPanelRows;
  double stageRowBytes = real(s.tileK) * work.rowBytes;
  double rows = work.expected.width;
  bool isAlone = s.getConsumersPerTile() == 1;
  double multiply = stageRowBytes / 32 * std::max(rows / 2, 16 + rows / 4);
  // With rows as A, a panel makes only half of a wgmma's N.
  if (s.rowsAsA && s.getFragments().getNumPanels() == 1)
    multiply *= 1.5;
  if (types.occupiesThreads()) {
    // A lone consumer's threads stall more, and all drain at a stage's end.
    constexpr double kLoneFactor = 1.2;
    constexpr double kDrainCycles = 150;
    multiply = panels * addThreadCycles(s, types, work, multiply) *
                   (isAlone ? kLoneFactor * (s.rowsAsA ? 1.25 : 1) : 1) +
               kDrainCycles;
  } else {
    multiply = panels * multiply + (isAlone ? 20 : 6);
  }

  double issue = kIssueCycles;
  if (work.problem.gathers) {
    rows = kGatherFactor * work.numRows / work.expected.tiles /
           real(s.clusterSize);
    issue += kIssueCyclesPerGatheredRow * real(s.getBlockRows()) *
             stageRowBytes / kSliceBytes;
  }
  double load = (real(s.tileColumns) / real(s.clusterSize) * real(s.tileK) *
                     work.weightBytes +
                 rows * stageRowBytes) /
                kLoadBytesPerCycle;
  double latency = (kLatency + kClusterLatency * real(s.clusterSize - 1)) /
                   real(s.stages - 1);
  // Promoted sums make shared memory the limit, and loads go through it.
  constexpr double kPromotedLoadShare = 0.45;
  // Tall tiles of compressed weights come near that.
  constexpr double kCompressedLoadShare = 0.3;
  double loadShare = kLoadShare;
  if (types.getPromotionDepth())
    loadShare = kPromotedLoadShare;
  else if (types.isCompressed && work.expected.width > kPanelRows)
    loadShare = kCompressedLoadShare;
  return overlap({multiply, load, latency, issue}) + loadShare * load;
}

BlockCost sm90::estimateBlock(const Schedule &s, const Workload &work) {
  constexpr double kTileCycles = 570;
  constexpr double kDynamicTail = 0.09;

  MmaTypes types(work.types);
  double loop = work.depth / real(s.tileK) * getStageCycles(s, types, work);
  double epilogue = kTileCycles + getEpilogueCycles(work) *
                                      work.expected.width *
                                      real(s.getFragments().getNumPanels()) / 2;
  double tiles = s.dynamicScheduler ? std::max(1.0, work.waves + kDynamicTail)
                                    : std::ceil(work.waves - 1e-3);
  return {s.pingPong ? tiles * std::max(loop, (loop + epilogue) / 2) + epilogue
                     : tiles * (loop + epilogue),
          s.consumers};
}
