//===- Backend.cpp - GEMMs on mma.sync ------------------------------------===//

#include "Codegen/Gemm/Backend.h"
#include "Codegen/Sm80/BlockCost.h"
#include "Codegen/Sm80/Kernel.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm80;

using Space = ScheduleSpace<Schedule>;

/// The tile sizes and shapes of block to try, each with the fewest stages.
static Space listShapes(const GemmProblem &problem, const FieldValues &forced) {
  MmaTypes types(problem.types);
  Space space(Schedule(), forced);
  if (problem.isDense)
    space.vary(&Schedule::numKSplits, listDenseSplits());
  space.vary(&Schedule::warps, {4, 8});
  // Each of them would decode all weights.
  space.varyBy(&Schedule::warpsM, [&](const Schedule &s) {
    bool decodes = types.occupiesThreads() && !types.isTransposed();
    return s.warps == 8 && !decodes ? Space::Choices{1, 2} : Space::Choices{1};
  });
  int64_t least = types.getLeastStageDepth();
  space.vary(&Schedule::tileK, {least, 2 * least, 4 * least});
  space.varyBy(&Schedule::tileRows, [](const Schedule &s) {
    return s.warpsM == 2
               ? Space::Choices{64, 96, 128, 192, 256}
               : Space::Choices{8, 16, 32, 48, 64, 80, 96, 112, 128, 144};
  });
  space.vary(&Schedule::tileColumns, {64, 128, 256});
  space.varyBy(&Schedule::rowStep, [](const Schedule &s) {
    int64_t rows = s.warpsM == 2 ? s.tileRows / 2 : s.tileRows;
    return Space::Choices{rows > 64 && rows % 16 == 0 ? 16 : 8};
  });
  // Two warpgroups that stage their results choose their barriers as they run.
  // Such a block gets 16 of them, and some GPUs have only 24.
  space.varyBy(&Schedule::occupancy, [&](const Schedule &s) {
    if (s.warps == 4 && s.tileRows <= 32 && !problem.isDense)
      return Space::Choices{1, 2, 3, 4};
    return s.warps == 8 && s.tileRows >= 32 ? Space::Choices{1}
                                            : Space::Choices{1, 2};
  });
  space.vary(&Schedule::stages, {2});
  return space;
}

/// Sets the fields of a valid schedule that follow from the others.
static void complete(Schedule &schedule, const Space &space, CostModel &model,
                     ArrayRef<int64_t> widths) {
  const GemmProblem &problem = model.getProblem();
  MmaTypes types(problem.getTypes(schedule));
  Workload work = model.getWorkload(schedule, types, widths);
  if (!space.isForced(&Schedule::dynamicScheduler))
    schedule.dynamicScheduler = work.shouldClaimTiles(schedule.occupancy);
  if (space.isForced(&Schedule::stages))
    return;
  // As many as fit, but no more than a block will fill.
  constexpr int64_t kMaxStages = 16;
  auto steps =
      static_cast<int64_t>(std::ceil(work.waves / real(schedule.occupancy))) *
      schedule.getSplitDepth(problem.depth) / schedule.tileK;
  int64_t room = schedule.getSharedRoom(*model.getTarget().getArch()) -
                 problem.getRepeatedBytes();
  schedule.stages = std::clamp<int64_t>(steps + 1, 2, kMaxStages);
  while (schedule.stages > 2 && SharedLayout(schedule, types).totalBytes > room)
    --schedule.stages;
}

static std::string findViolation(const Schedule &schedule,
                                 const CostModel &model) {
  const GemmProblem &problem = model.getProblem();
  std::string violation = findTilingViolation(schedule, problem, kPanelRows);
  if (!violation.empty())
    return violation;
  MmaTypes types(problem.getTypes(schedule));
  violation = schedule.findViolation(types);
  if (!violation.empty())
    return violation;
  int64_t bytes = SharedLayout(schedule, types).totalBytes;
  if (int64_t room = schedule.getSharedRoom(*model.getTarget().getArch());
      bytes > room)
    return llvm::formatv(
        "the schedule needs {0} bytes of shared memory, and {1} fit", bytes,
        room);
  return {};
}

/// Where ptxas needs more than the count of registers allows for.
static bool maySpill(const Schedule &schedule, const MmaTypes &types) {
  int64_t sums = schedule.getFragments().getNumAccumulators();
  // It keeps more partial sums, the longer a step is.
  if (types.getPromotionDepth())
    return sums * llvm::divideCeilSigned(schedule.tileK,
                                         2 * types.getSliceDepth()) >
           64;
  if (!types.passesRegisters())
    return false;
  // It decodes far ahead in a deep stage. With more than two stages, the copies
  // are spread out, and keep their addresses for longer.
  return schedule.tileK > types.getLeastStageDepth()
             ? sums > 96
             : schedule.stages > 2 && schedule.getNumRegisters(types) >= 200;
}

/// Those of a block.
static SmallVector<int64_t> listTileWidths(const Schedule &schedule) {
  return llvm::map_to_vector(schedule.listWidths(), [&](int64_t width) {
    return width * schedule.warpsM;
  });
}

namespace {
class Backend : public BackendFor<Sm80ScheduleAttr, TensorCoreBackend> {
public:
  bool runsOn(TargetAttr target, const OperandTypes &types) const override {
    return target.has(GpuFeature::MmaSync) &&
           (target.has(GpuFeature::Fp8Mma) ||
            !isa<Float8E4M3FNType>(types.rowType));
  }

  Candidates listCandidates(CostModel &model,
                            const FieldValues &forced) const override {
    Space space = listShapes(model.getProblem(), forced);
    MmaTypes types(model.getProblem().types);
    Candidates candidates;
    for (Schedule &schedule : space.schedules) {
      std::string violation = findViolation(schedule, model);
      if (violation.empty()) {
        complete(schedule, space, model, listTileWidths(schedule));
        // What completing it breaks says more than the plainest schedule's
        // fault.
        violation = findViolation(schedule, model);
        if (!violation.empty())
          candidates.violation = violation;
      }
      tryCandidate(candidates, schedule, violation, model,
                   violation.empty() && maySpill(schedule, types));
    }
    return candidates;
  }

  double estimateMicroseconds(GemmScheduleAttr attr,
                              CostModel &model) const override {
    Schedule schedule = getValue(attr);
    return model.estimateMicroseconds(
        schedule, model.getProblem().getTypes(schedule),
        listTileWidths(schedule), [&](const Workload &work) {
          return estimateBlocks(schedule, work, model.getDevice());
        });
  }

  BlockResources getResources(GemmScheduleAttr attr,
                              const OperandTypes &operands) const override {
    Schedule schedule = getValue(attr);
    MmaTypes types(operands);
    return {schedule.warps, SharedLayout(schedule, types).totalBytes,
            schedule.getNumRegisters(types), schedule.occupancy};
  }

  LogicalResult emitKernel(tile::KernelOp kernel, KernelTable &table,
                           TargetAttr target) const override {
    return lowerKernel(kernel, table, target);
  }
};
} // namespace

const GemmBackend &sm80::getBackend() {
  static const Backend kBackend{};
  return kBackend;
}
