//===- BlockCost.cpp - The cycles of Sm80 blocks --------------------------===//
//
// The constants start from counts of instructions, and are fitted to sweeps of
// this back end's code on a Hopper GPU.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Sm80/BlockCost.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm80;

namespace {
/// The cycles for which one step of a block keeps a part of its multiprocessor
/// busy.
struct Step {
  const Schedule &s;
  const Workload &work;
  MmaTypes types{work.types};
  double panels = real(s.tileColumns) / kPanelRows;
  /// Those that a warp multiplies.
  double rows = work.expected.width / real(s.warpsM);
  double rowBytes = real(s.tileK) * work.rowBytes;
  double terms = types.hasTerms() ? kNumTerms : 1;
  /// Of the four warps that share a panel, each has a scheduler of its own.
  double mmas =
      panels * work.expected.width / 8 * rowBytes / kStepBytes * terms;
  double weightBytes = real(s.tileColumns * s.tileK) * work.weightBytes;
  double copiedBytes =
      weightBytes + work.numRows / work.expected.tiles * rowBytes;

  double inTensorCores(const moert::GpuDevice &device) const {
    constexpr double kMmaFlops = 2 * 16 * 8 * 16;
    return mmas * kWarpsPerGroup * kMmaFlops / device.mmaSyncFlopsPerCycle;
  }

  /// Each warp reads all of its rows.
  double inSharedMemory() const {
    constexpr double kBytesPerCycle = 128;
    return (copiedBytes + weightBytes * real(s.warpsM) +
            real(s.warps) * rows * rowBytes) /
           kBytesPerCycle;
  }

  double inDecoding() const {
    constexpr double kCyclesPerRegister = 5.3;
    return types.passesRegisters()
               ? panels * real(s.warpsM) * terms * rowBytes / 8 *
                     kCyclesPerRegister * getDecodingFactor(types)
               : 0;
  }

  double inSchedulers() const {
    /// An MMA keeps other instructions from their operands.
    constexpr double kCyclesPerMma = 4.7;
    constexpr double kCyclesPerCopy = 2.5;
    constexpr double kLoopCycles = 23;
    double cycles =
        kCyclesPerMma * mmas + kLoopCycles * real(s.getNumWarpgroups()) +
        kCyclesPerCopy * (weightBytes + real(s.tileRows) * rowBytes) /
            (kWarpgroupSize * kChunkBytes);
    cycles += inDecoding();
    // A sum takes a product of scales and an fma, and an integer a conversion.
    if (int64_t group = types.getPromotionDepth())
      cycles += panels * work.expected.width / 2 * real(s.tileK) / real(group) *
                (types.rowType.isInteger() ? 8 : 3);
    return cycles;
  }

  double inL2() const {
    constexpr double kL2BytesPerCycle = 150;
    return copiedBytes / kL2BytesPerCycle;
  }

  /// What a block waits for by itself, which other blocks can hide: its copies,
  /// or its barrier and a chain of MMAs.
  double inLatency() const {
    constexpr double kCopyLatency = 930;
    constexpr double kLatencyPerByte = 0.013;
    constexpr double kMmaLatency = 52;
    constexpr double kBarrierLatency = 81;
    return std::max(
        (kCopyLatency + kLatencyPerByte * copiedBytes) / real(s.stages - 1),
        kBarrierLatency + rowBytes / kStepBytes * terms * kMmaLatency);
  }
};
} // namespace

BlockCost sm80::estimateBlocks(const Schedule &s, const Workload &work,
                               const moert::GpuDevice &device) {
  /// A scheduler with one warp stalls wherever that does.
  constexpr double kLoneFactor = 0.21;
  constexpr double kBarrierCycles = 22;
  /// After a barrier all warps decode, and only another block has MMAs to run.
  constexpr double kBareDecodingShare = 0.17;
  constexpr double kTileCycles = 360;
  constexpr double kEpilogueFactor = 1.2;
  constexpr double kDynamicTail = 0.5;

  Step step{s, work};
  double blocks = std::min(real(s.occupancy), std::ceil(work.waves - 1e-3));
  blocks = std::max(blocks, 1.0);
  double tiles = s.dynamicScheduler
                     ? std::max(1.0, work.waves + kDynamicTail * blocks)
                     : std::ceil(work.waves - 1e-3);
  double warpsPerScheduler = blocks * real(s.getNumWarpgroups());
  double stalls = 1 + kLoneFactor / warpsPerScheduler;
  double cycles =
      overlap({stalls * overlap({step.inTensorCores(device),
                                 step.inSharedMemory(), step.inSchedulers()}),
               step.inL2(), step.inLatency() / blocks}) +
      kBarrierCycles / blocks +
      (blocks == 1 ? kBareDecodingShare * step.inDecoding() : 0);
  double epilogue = kTileCycles + kEpilogueFactor * getEpilogueCycles(work) *
                                      work.expected.width * step.panels / 2 /
                                      std::min(warpsPerScheduler, 2.0);
  // One block's epilogue runs beside another's mainloop.
  return {tiles * (work.depth / real(s.tileK) * cycles +
                   epilogue / std::sqrt(blocks)),
          s.getNumWarpgroups()};
}
