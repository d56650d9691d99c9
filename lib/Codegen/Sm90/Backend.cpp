//===- Backend.cpp - GEMMs on Hopper's tensor cores -----------------------===//

#include "Codegen/Gemm/Backend.h"
#include "Codegen/Sm90/BlockCost.h"
#include "Codegen/Sm90/Kernel.h"
#include "Codegen/Sm90/SharedLayout.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

using Space = ScheduleSpace<Schedule>;

/// The tile sizes and shapes of block to try, each with the fewest stages.
static Space listShapes(const GemmProblem &problem, const FieldValues &forced) {
  MmaTypes types(problem.types);
  Space space(Schedule(), forced);
  if (problem.isDense)
    space.vary(&Schedule::numKSplits, listDenseSplits());
  space.vary(&Schedule::pingPong, {0, 1});
  space.vary(&Schedule::consumers, {1, 2});
  // Both blocks of a cluster decompress all weights, however few rows an expert
  // has. Skewed routing loses more by that than uniform routing gains.
  space.vary(&Schedule::clusterSize,
             types.isCompressed ? Space::Choices{1} : Space::Choices{1, 2});
  int64_t slice = types.getSliceDepth();
  // Decoding takes as long for the padding that ends K as for weights.
  space.vary(&Schedule::tileK,
             types.dequantises() && types.suitsMmaSync()
                 ? Space::Choices{slice, 2 * slice, 3 * slice, 4 * slice}
                 : Space::Choices{slice, 2 * slice, 4 * slice});
  // A forced cluster size may be 0, which is refused later.
  auto getBlocks = [](const Schedule &s) {
    return std::max<int64_t>(s.clusterSize, 1);
  };
  space.varyBy(&Schedule::tileRows, [&](const Schedule &s) {
    Space::Choices rows{8, 16, 32, 48, 64, 96, 128, 144, 160, 176, 192};
    // Weights that are decoded should serve many rows.
    if (types.dequantises() || types.isCompressed)
      rows.append({224, 256});
    for (int64_t &count : rows)
      count *= getBlocks(s);
    return rows;
  });
  space.varyBy(&Schedule::rowsAsA, [&](const Schedule &) {
    return types.suitsRowsAsA() ? Space::Choices{0, 1} : Space::Choices{0};
  });
  for (Schedule &s : space.schedules)
    s.usesMmaSync =
        types.suitsMmaSync() && s.tileRows / getBlocks(s) <= kMaxMmaRows;
  space.vary(&Schedule::tileColumns, {64, 128, 256});
  space.varyBy(&Schedule::rowStep, [&](const Schedule &s) {
    if (s.rowsAsA)
      return Space::Choices{kPanelRows};
    return Space::Choices{
        s.tileRows % (16 * getBlocks(s)) == 0 && !s.usesMmaSync ? 16 : 8};
  });
  space.vary(&Schedule::stages, {2});
  return space;
}

/// Where the registers on entry are too few for two consumers, the producers
/// hand theirs over.
static int64_t chooseConsumerRegisters(const Schedule &schedule,
                                       const MmaTypes &types, bool gathers) {
  int64_t accumulators = schedule.getNumRegisters(types);
  if (schedule.consumers != 2 || accumulators <= 96)
    return 0;
  // The tallest tiles have few accumulators, but many rows to gather.
  int64_t registers = accumulators <= 128 ? 208 : 224;
  // Producers that also copy scales need what dequantising consumers can spare.
  if (types.passesRegisters() && accumulators <= 176)
    return std::min<int64_t>(registers, 216);
  // The largest tiles would spill while they decompress or look ahead, or in an
  // epilogue that quantises.
  if (types.isCompressed)
    return gathers ? 232 : 240;
  if (types.passesRegisters())
    return (types.quantisesOutput || (types.format && schedule.lookahead)) &&
                   !types.hasScales()
               ? 232
               : registers;
  // Producers of 8-bit rows can spare more, unless they gather many or with
  // scales.
  bool isBusy = gathers && (types.getPromotionDepth() || accumulators <= 176);
  return types.format && accumulators > 128 && !isBusy ? 232 : registers;
}

/// Sets the fields of a valid schedule that follow from the others. Returns
/// whether its pipeline is like those that the cost model knows.
static bool complete(Schedule &schedule, const Space &space, CostModel &model) {
  const GemmProblem &problem = model.getProblem();
  MmaTypes types(problem.getTypes(schedule));
  Workload work = model.getWorkload(schedule, types, schedule.listWidths());
  auto choose = [&](Space::Member member, int64_t value) {
    if (!space.isForced(member))
      schedule.*member = value;
  };
  choose(&Schedule::evictFirst, work.shouldEvictWeights());
  // The largest tiles have no registers left for the next stage's zero points.
  bool isCrowded = types.format && types.format->hasZeros &&
                   schedule.getFragments().getNumAccumulators() > 128;
  choose(&Schedule::lookahead, types.occupiesThreads() && !isCrowded &&
                                   schedule.getBlockRows() > kMaxMmaRows);
  choose(&Schedule::prefetch, work.shouldPrefetchWeights());
  choose(&Schedule::dynamicScheduler, work.shouldClaimTiles());
  choose(&Schedule::consumerRegisters,
         chooseConsumerRegisters(schedule, types, problem.gathers));
  if (space.isForced(&Schedule::stages))
    return true;

  // As many stages as fit, but no more than a block will fill: a small kernel
  // lets the next one start beside it.
  constexpr int64_t kMaxStages = 24;
  auto wanted = static_cast<int64_t>(std::ceil(work.waves)) *
                schedule.getSplitDepth(problem.depth) / schedule.tileK;
  schedule.stages =
      problem.isDense ? std::clamp<int64_t>(wanted, 2, kMaxStages) : kMaxStages;
  // One token's compressed weights stream fastest through a narrow and short
  // pipeline, which the model does not see.
  constexpr int64_t kShortDepth = 1024;
  bool prefersNarrow =
      types.isCompressed && problem.numTokens == 1 && !problem.isDense;
  bool isNarrow = schedule.consumers == 1 && schedule.tileColumns == kPanelRows;
  if (prefersNarrow && isNarrow)
    schedule.stages = kShortDepth / schedule.tileK;
  int64_t room = getArch().maxSharedBytes - problem.getRepeatedBytes();
  while (schedule.stages > 2 && SharedLayout(schedule, types).totalBytes > room)
    --schedule.stages;
  int64_t fewest = schedule.tileK > types.getSliceDepth() ? 4 : 3;
  return (isNarrow || !prefersNarrow) &&
         schedule.stages >= std::min(wanted, fewest);
}

static std::string findViolation(const Schedule &schedule,
                                 const GemmProblem &problem) {
  std::string violation = findTilingViolation(schedule, problem, kPanelRows);
  return violation.empty()
             ? schedule.findViolation(MmaTypes(problem.getTypes(schedule)))
             : violation;
}

namespace {
class Backend : public BackendFor<Sm90ScheduleAttr, TensorCoreBackend> {
public:
  bool runsOn(TargetAttr target, const OperandTypes &types) const override {
    return takesByTma(MmaTypes(types)) && target.has(GpuFeature::Wgmma) &&
           target.has(GpuFeature::Tma) && target.has(GpuFeature::Clusters) &&
           target.has(GpuFeature::Stmatrix);
  }

  Candidates listCandidates(CostModel &model,
                            const FieldValues &forced) const override {
    const GemmProblem &problem = model.getProblem();
    Space space = listShapes(problem, forced);
    Candidates candidates;
    for (Schedule &schedule : space.schedules) {
      std::string violation = findViolation(schedule, problem);
      bool isKnown = false;
      if (violation.empty()) {
        isKnown = complete(schedule, space, model);
        // Completing it may have taken shared memory that forced stages need,
        // which says more than the plainest schedule's fault.
        violation = findViolation(schedule, problem);
        if (!violation.empty())
          candidates.violation = violation;
      }
      tryCandidate(candidates, schedule, violation, model, !isKnown);
    }
    return candidates;
  }

  double estimateMicroseconds(GemmScheduleAttr attr,
                              CostModel &model) const override {
    Schedule schedule = getValue(attr);
    return model.estimateMicroseconds(
        schedule, model.getProblem().getTypes(schedule), schedule.listWidths(),
        [&](const Workload &work) { return estimateBlock(schedule, work); });
  }

  BlockResources getResources(GemmScheduleAttr attr,
                              const OperandTypes &operands) const override {
    Schedule schedule = getValue(attr);
    MmaTypes types(operands);
    return {(1 + schedule.consumers) * kWarpsPerGroup,
            SharedLayout(schedule, types).totalBytes,
            schedule.getNumRegisters(types)};
  }

  LogicalResult emitKernel(tile::KernelOp kernel, KernelTable &table,
                           TargetAttr target) const override {
    return lowerKernel(kernel, table, target);
  }
};
} // namespace

const GemmBackend &sm90::getBackend() {
  static const Backend kBackend{};
  return kBackend;
}
