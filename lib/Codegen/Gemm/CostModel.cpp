//===- CostModel.cpp - How long a GEMM takes on a GPU ---------------------===//

#include "Codegen/Gemm/CostModel.h"
#include "MoeTarget/Compression.h"

using namespace mlir;
using namespace mlir::moe;

GemmProblem::GemmProblem(FusedGemmOp op, int64_t numTokens, bool isCompressed)
    : op(op), types(op.getGemmTypes()), width(getWidth(op.getType())),
      depth(getWidth(op.getInput().getType())),
      numTokens(getMaxTokensOf(op, numTokens)), gathers(op.gathers()),
      hasQuantiser(op.getQuantiser()),
      bitsPerWeight(isCompressed ? moert::compression::kBitsPerValue
                                 : op.getFirstWeight().getBitsPerValue()) {
  types.isCompressed = isCompressed;
  std::optional<PlanShape> plan =
      op.getPlan() ? getPlanShape(op.getPlan()) : std::nullopt;
  if (plan) {
    isDense = false;
    numGroups = plan->numGroups;
    topK = real(plan->topK) * plan->share;
  }
}

double moe::overlap(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times)
    sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

double Workload::getOutputBytes() const {
  if (tiling.numKSplits > 1)
    return numRows * columns * real(tiling.numKSplits) * 4;
  if (types.quantisesOutput)
    return numRows * real(problem.width);
  return numRows * real(problem.width) * (problem.isDense ? 4 : 2);
}

double Workload::getAllWeightBytes() const {
  return expected.activeGroups * columns * real(problem.depth) * weightBytes;
}

/// Whether the weights sweep L2, and are hardly wanted again.
bool Workload::streamsWeights() const {
  return getAllWeightBytes() > l2Bytes / 5 &&
         expected.tiles < 1.1 * expected.activeGroups;
}

/// Yes if they stream by, and either the result can stay for the next kernel,
/// or the tokens for the next expert.
bool Workload::shouldEvictWeights() const {
  /// Reading tokens again hardly counts below this share of the weights' bytes.
  constexpr double kGatheredShare = 0.02;
  double tokenBytes = real(problem.depth) * rowBytes;
  bool keepsTokens =
      problem.gathers && real(problem.numTokens) * tokenBytes < l2Bytes &&
      numRows * tokenBytes > kGatheredShare * getAllWeightBytes();
  bool keepsResult = tiling.clusterSize == 1 && getOutputBytes() < l2Bytes;
  return streamsWeights() && (keepsTokens || keepsResult);
}

/// Yes if they stream by after a sort, and an expert is not unlikely to be
/// chosen.
bool Workload::shouldPrefetchWeights() const {
  constexpr double kLeastChance = 0.2;
  return problem.gathers && problem.numTokens > 1 &&
         expected.activeGroups > kLeastChance * real(problem.numGroups) &&
         streamsWeights();
}

/// A single token's tiles are all alike.
bool Workload::shouldClaimTiles(int64_t occupancy) const {
  constexpr double kLeastWaves = 2.5;
  return !problem.isDense && problem.numTokens > 1 &&
         waves > kLeastWaves * real(occupancy);
}

/// Only the factor for act-order is fitted; the others follow from the numbers
/// of instructions.
double moe::getDecodingFactor(const MmaTypes &types) {
  if (types.isTransposed())
    return 0.3;
  if (types.isCompressed)
    return 0.7;
  if (types.takesIntegersAsSubnormals())
    return 0.6;
  return types.format && types.format->isActOrder ? 5 : 1;
}

double moe::getEpilogueCycles(const Workload &work) {
  /// With an activation or in f32, and else.
  constexpr double kHeavyCycles = 35;
  constexpr double kPlainCycles = 4.1;
  constexpr double kQuantisationCycles = 6;
  bool isHeavy = work.types.numProjections > 1 || work.problem.isDense;
  return (isHeavy ? kHeavyCycles : kPlainCycles) +
         (work.types.quantisesOutput ? kQuantisationCycles : 0);
}

/// That of the kernel that adds the parts of split-K.
static double getSumTime(const Workload &work) {
  constexpr double kLaunchMicroseconds = 0.9;
  constexpr double kBytesPerMicrosecond = 3.5e6;
  /// Up to this the sum is a phase of another kernel.
  constexpr int64_t kFewTokens = 32;
  if (work.tiling.numKSplits == 1)
    return 0;
  // For a single token, every block of the next GEMM repeats it.
  int64_t numTokens = work.problem.numTokens;
  double repeats = numTokens == 1 ? work.processors / 4 : 1;
  return (numTokens > kFewTokens ? kLaunchMicroseconds : 0) +
         repeats * work.getOutputBytes() / kBytesPerMicrosecond;
}

/// That of the kernel that quantises the result, if that is not fused.
static double getQuantiserTime(const Workload &work) {
  constexpr double kLaunchMicroseconds = 1.5;
  constexpr double kBytesPerMicrosecond = 2.7e6;
  const GemmProblem &problem = work.problem;
  // For a single token, the next GEMM fetches its weights meanwhile.
  if (!problem.hasQuantiser || work.types.quantisesOutput ||
      problem.numTokens == 1)
    return 0;
  return kLaunchMicroseconds +
         3 * work.numRows * real(problem.width) / kBytesPerMicrosecond;
}

CostModel::CostModel(const GemmProblem &problem, TargetAttr target, Speed speed)
    : problem(problem), target(target),
      device(target.isGpu() ? target.describeGpu() : moert::GpuDevice{}),
      speed(speed),
      uniform(problem.numTokens, problem.numGroups, problem.topK, 0),
      skewed(problem.numTokens, problem.numGroups, problem.topK, 1.1) {}

double CostModel::getMemoryTime(const Workload &work) const {
  /// The part of a group's later tiles that misses the weights in L2.
  constexpr double kRereadShare = 0.2;
  double reads = work.expected.activeGroups;
  if (!problem.isDense)
    reads += kRereadShare * (work.expected.tiles - work.expected.activeGroups);
  double inputRows = problem.gathers
                         ? std::min(real(problem.numTokens), work.numRows)
                         : work.numRows;
  double bytes =
      (reads * work.columns * work.weightBytes + inputRows * work.rowBytes) *
          real(problem.depth) +
      work.getOutputBytes();
  return bytes / (device.sustainedMemoryGbps * 1e3 * speed.memory);
}

double CostModel::getTime(const Workload &work, const BlockCost &block) const {
  constexpr double kBusyShare = 0.026;
  /// A block's first tiles find the pipeline empty, and each waits for its
  /// entry in the work list.
  constexpr double kEarlyTileMicroseconds = 0.3;
  constexpr double kEarlyTiles = 7;
  double busy = block.cycles / (device.sustainedMhz * speed.arithmetic);
  double memory = getMemoryTime(work);
  double time = overlap({busy, memory}) + kBusyShare * busy + getSumTime(work) +
                getQuantiserTime(work);
  if (problem.isDense)
    return time;

  // Memory is not kept busy while the last tiles end. They end further apart
  // the longer each takes.
  constexpr double kTail = 0.63;
  // Where a single token's first GEMM leaves multiprocessors free, the next one
  // starts on them and fetches its weights. Each warp repeats the routing.
  constexpr double kHeadStartMicroseconds = 1.2;
  constexpr double kConsumerMicroseconds = 0.15;
  if (problem.numTokens == 1 && problem.gathers)
    time +=
        kConsumerMicroseconds * real(block.consumers) -
        (work.waves < 1 && target.has(GpuFeature::Pdl) ? kHeadStartMicroseconds
                                                       : 0);
  return time +
         kEarlyTileMicroseconds * std::min(std::ceil(work.waves), kEarlyTiles) +
         kTail * std::sqrt(memory / work.waves);
}

Workload CostModel::getWorkload(GroupSizes &sizes, const GemmTiling &tiling,
                                const OperandTypes &types,
                                ArrayRef<int64_t> widths) const {
  return {problem,
          tiling,
          types,
          sizes.tile(tiling, widths),
          real(target.getProcessors()),
          real(device.l2Bytes)};
}

Workload CostModel::getWorkload(const GemmTiling &tiling,
                                const OperandTypes &types,
                                ArrayRef<int64_t> widths) {
  return getWorkload(uniform, tiling, types, widths);
}

double CostModel::estimateMicroseconds(
    const GemmTiling &tiling, const OperandTypes &types,
    ArrayRef<int64_t> widths,
    function_ref<BlockCost(const Workload &)> estimateBlock) {
  constexpr double kSkewedShare = 0.25;
  auto under = [&](GroupSizes &sizes) {
    Workload work = getWorkload(sizes, tiling, types, widths);
    return getTime(work, estimateBlock(work));
  };
  return (1 - kSkewedShare) * under(uniform) + kSkewedShare * under(skewed);
}
