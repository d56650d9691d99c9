//===- Backend.cpp - GEMMs on a CPU ---------------------------------------===//

#include "Codegen/Gemm/Backend.h"
#include "Codegen/Cpu/Gemv.h"
#include "Codegen/Cpu/Schedule.h"
#include "Codegen/Cpu/Staging.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::cpu;

static CpuUnit chooseUnit(const GemmProblem &problem, TargetAttr target) {
  if (!problem.hasAlikeOperands() || !problem.types.weightType.isBF16())
    return CpuUnit::Simd;
  bool hasTail = problem.depth % kDepthUnit != 0;
  return target.getUnit() == CpuUnit::Amx && hasTail ? CpuUnit::Dot
                                                     : target.getUnit();
}

static bool hasTransposedWeights(const GemmProblem &problem) {
  return problem.types.inPlace && isTransposed(problem.types.inPlace);
}

/// Wide tiles copy their rows less often, but a single token must still give
/// all cores some.
static int64_t chooseColumns(const GemmProblem &problem, int64_t panelRows,
                             TargetAttr target) {
  constexpr int64_t kFewestTiles = 32;
  // Transposed weights are read a tile's width at a time.
  constexpr int64_t kTransposedColumns = 512;
  int64_t columns = hasTransposedWeights(problem) ? kTransposedColumns
                                                  : target.getVectorBits() / 2;
  while (columns > panelRows &&
         real(problem.width * problem.types.numProjections) * problem.topK <
             real(kFewestTiles * columns))
    columns /= 2;
  return columns;
}

/// It depends on the number of tokens and not on the rows that an expert really
/// has, so that one token's routing cannot change another's bits.
static bool suitsGemv(const GemmProblem &problem) {
  double meanRows =
      real(problem.numTokens) * problem.topK / real(problem.numGroups);
  return meanRows <= kMostGemvRows && hasGemv(problem.types);
}

namespace {
/// A schedule follows from the unit and the GEMM's size, with no cost model.
class Backend : public BackendFor<CpuScheduleAttr> {
public:
  bool supports(const GemmProblem &, TargetAttr target) const override {
    return !target.isGpu();
  }

  Candidates listCandidates(CostModel &model,
                            const FieldValues &forced) const override {
    const GemmProblem &problem = model.getProblem();
    Schedule start;
    start.unit = chooseUnit(problem, model.getTarget());
    int64_t panelRows = start.getPanelRows(model.getTarget().getVectorBits());
    ScheduleSpace space(start, forced);
    space.vary(&Schedule::gemv,
               {!space.isForced(&Schedule::tileRows) &&
                !space.isForced(&Schedule::rowStep) && suitsGemv(problem)});
    bool isGemv = space.schedules[0].gemv != 0;
    int64_t step = start.unit == CpuUnit::Amx ? 2 * kTileRows : 6;
    space.vary(&Schedule::tileRows, {isGemv ? kMostGemvRows : 96});
    space.vary(&Schedule::rowStep, {isGemv ? 1 : step});
    space.vary(&Schedule::tileColumns,
               {chooseColumns(problem, panelRows, model.getTarget())});
    space.vary(&Schedule::tileK, {(start.unit == CpuUnit::Simd ? 256 : 512) /
                                  (hasTransposedWeights(problem) ? 2 : 1)});

    Candidates candidates;
    for (const Schedule &schedule : space.schedules) {
      std::string violation = findTilingViolation(schedule, problem, panelRows);
      if (violation.empty())
        violation = schedule.findGemvViolation(problem.types);
      tryCandidate(candidates, schedule, violation, model);
    }
    return candidates;
  }

  double estimateMicroseconds(GemmScheduleAttr, CostModel &) const override {
    return 0;
  }

  moert::WeightLayout chooseLayout(GemmScheduleAttr schedule,
                                   const OperandTypes &types,
                                   TargetAttr target) const override {
    return getValue(schedule).getLayout(types,
                                        target ? target.getVectorBits() : 512);
  }
};
} // namespace

const GemmBackend &cpu::getBackend() {
  static const Backend kBackend{};
  return kBackend;
}
