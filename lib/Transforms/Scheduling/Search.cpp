//===- Search.cpp - Choosing among schedules ------------------------------===//

#include "Transforms/Scheduling/Search.h"
#include "Codegen/Gemm/MmaTypes.h"
#include "Transforms/Scheduling/Discards.h"

using namespace mlir;
using namespace mlir::moe;

static const GemmBackend &chooseBackend(const GemmProblem &problem,
                                        TargetAttr target) {
  return **llvm::find_if(listGemmBackends(), [&](const GemmBackend *backend) {
    return backend->supports(problem, target);
  });
}

/// A forced field that `backend` lacks, unless the value is the one that asks
/// for nothing; empty if there is none.
static StringRef findForeignField(const GemmBackend &backend,
                                  const FieldValues &forced) {
  auto own = backend.listFields();
  for (auto [name, usual] : listAllFields())
    if (auto found = forced.find(name);
        found != forced.end() && found->second != usual &&
        !llvm::is_contained(llvm::make_first_range(own), name))
      return name;
  return {};
}

/// The time to assemble a kernel grows with the square of its accumulators, so
/// only the large ones are worth sharing.
static GemmScheduleAttr findSubstitute(GemmScheduleAttr best,
                                       ArrayRef<GemmScheduleAttr> known,
                                       CostModel &model) {
  constexpr int64_t kManyAccumulators = 144;
  constexpr double kTolerance = 1.02;
  // A dense GEMM is a small part of its layer, but that of a few microseconds
  // is the router, which all else waits for.
  constexpr double kDenseTolerance = 1.1;
  constexpr double kLongMicroseconds = 10;
  const GemmProblem &problem = model.getProblem();
  const TensorCoreBackend *backend = getBackend(best).asTensorCoreBackend();
  if (!backend)
    return {};
  double time = backend->estimateMicroseconds(best, model);
  if (problem.isDense ? time < kLongMicroseconds || problem.numTokens == 1
                      : backend->getResources(best, problem.types).registers <
                            kManyAccumulators)
    return {};

  GemmScheduleAttr substitute;
  double limit = time * (problem.isDense ? kDenseTolerance : kTolerance);
  // The model hardly sees what the tile scheduler and the cache hints are
  // worth. Hints save a few microseconds, which is nothing to a long GEMM, and
  // less to one that is busy dequantising its weights.
  constexpr double kVeryLongMicroseconds = 2000;
  bool mindsHints =
      time < kVeryLongMicroseconds && !MmaTypes(problem.types).dequantises();
  auto getUnmodelledFields = [&](GemmScheduleAttr schedule) {
    GemmTiling tiling = schedule.getTiling();
    return std::tuple(tiling.dynamicScheduler, mindsHints && tiling.evictFirst,
                      mindsHints && tiling.prefetch);
  };
  for (GemmScheduleAttr schedule : known)
    if (double cost = backend->estimateMicroseconds(schedule, model);
        cost <= limit &&
        getUnmodelledFields(schedule) == getUnmodelledFields(best))
      std::tie(limit, substitute) = std::pair(cost, schedule);
  return substitute;
}

namespace {
struct Cheapest {
  /// Null if there is no candidate.
  GemmScheduleAttr schedule;
  double microseconds = INFINITY;
};
} // namespace

static Cheapest findCheapest(const GemmBackend &backend,
                             const Candidates &candidates, CostModel &model) {
  Cheapest best;
  bool isBestLastResort = true;
  for (auto [schedule, isLastResort] : candidates.entries) {
    double time = backend.estimateMicroseconds(schedule, model);
    if (!best.schedule || std::pair(isLastResort, time) <
                              std::pair(isBestLastResort, best.microseconds)) {
      best = {schedule, time};
      isBestLastResort = isLastResort;
    }
  }
  return best;
}

/// Infinite if `problem` cannot run on tensor cores with the forced fields.
static double timeOnTensorCores(const GemmProblem &problem, TargetAttr target,
                                const FieldValues &forced) {
  const GemmBackend &backend = chooseBackend(problem, target);
  if (!backend.asTensorCoreBackend())
    return INFINITY;
  CostModel model(problem, target);
  return findCheapest(backend, backend.listCandidates(model, forced), model)
      .microseconds;
}

bool moe::canCompress(FusedGemmOp op, TargetAttr target,
                      const FieldValues &forced) {
  return std::isfinite(timeOnTensorCores(
      GemmProblem(op, 1, /*isCompressed=*/true), target, forced));
}

bool moe::gainsByCompression(FusedGemmOp op, int64_t maxTokens,
                             TargetAttr target, const FieldValues &forced) {
  /// Every so many of the variants stand for all.
  constexpr int64_t kTokenFactor = 8;
  /// What a kernel takes beyond the model's time, and the least gain that the
  /// model can be trusted with.
  constexpr double kFixedMicroseconds = 4;
  constexpr double kLeastGain = 1.03;
  double gain = 1;
  for (int64_t tokens = maxTokens; tokens > 0; tokens /= kTokenFactor) {
    auto time = [&](bool isCompressed) {
      return kFixedMicroseconds +
             timeOnTensorCores(GemmProblem(op, tokens, isCompressed), target,
                               forced);
    };
    gain *= time(false) / time(true) / kLeastGain;
  }
  return gain > 1;
}

LogicalResult moe::chooseSchedule(FusedGemmOp op, int64_t numTokens,
                                  TargetAttr target, const FieldValues &forced,
                                  KnownSchedules &known) {
  auto refuse = [&] {
    return emitError(op.getLoc(), "no schedule has the forced fields for ")
           << op.getLabel() << ": ";
  };
  GemmProblem problem(op, numTokens);
  const GemmBackend &backend = chooseBackend(problem, target);
  if (StringRef name = findForeignField(backend, forced); !name.empty())
    return refuse() << "the " << backend.getName() << " back end has no field "
                    << name;
  CostModel model(problem, target);
  Candidates candidates = backend.listCandidates(model, forced);

  GemmScheduleAttr best = findCheapest(backend, candidates, model).schedule;
  if (!best)
    return refuse() << candidates.violation;
  if (best.getTiling().discard && !canDiscard(op))
    return refuse() << "expected a discard only of rows that go through GEMMs "
                       "alone to a sum on their rank";

  if (GemmScheduleAttr substitute = findSubstitute(best, known, model))
    best = substitute;
  else
    known.push_back(best);
  if (!forced.contains("discard") && shouldDiscard(op, numTokens, target))
    best = backend.withField(best, "discard", 1);
  op.setScheduleAttr(best);
  return success();
}

double moe::estimateMicroseconds(FusedGemmOp op, int64_t numTokens,
                                 TargetAttr target, Speed speed,
                                 std::optional<EvenChoices> choices) {
  GemmProblem problem(op, numTokens);
  if (choices) {
    problem.numGroups = choices->numGroups;
    problem.topK = choices->topK;
  }
  CostModel model(problem, target, speed);
  return getBackend(op.getScheduleAttr())
      .estimateMicroseconds(op.getScheduleAttr(), model);
}
