//===- Search.cpp - Choosing among schedules ------------------------------===//

#include "Transforms/Scheduling/Search.h"

#include "Transforms/Scheduling/Discards.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;

using Choices = SmallVector<int64_t>;

static MatmulUnit chooseUnit(FusedGemmOp op, TargetAttr target) {
  Type input = getElementType(op.getInput().getType());
  int64_t depth = getWidth(op.getInput().getType());
  Type weights = op.getWeightType().getElementType();
  // Codes have no more bits than any type of the weights.
  bool areAlike = input == weights || (isCode(input) && !weights.isF32());
  if (target.getKind() == DeviceKind::Cpu) {
    if (!areAlike || !weights.isBF16())
      return MatmulUnit::Simd;
    bool hasTail = depth % cpu::kDepthUnit != 0;
    return target.getUnit() == MatmulUnit::Amx && hasTail ? MatmulUnit::Dot
                                                          : target.getUnit();
  }
  bool fitsWgmma = target.getKind() == DeviceKind::Hopper && areAlike &&
                   Factors::of(op).findObstacle(depth).empty();
  return fitsWgmma ? MatmulUnit::Wgmma : MatmulUnit::Fma;
}

static Product describe(FusedGemmOp op, int64_t numTokens, TargetAttr target) {
  std::optional<PlanShape> plan =
      op.getPlan() ? getPlanShape(op.getPlan()) : std::nullopt;
  std::function<bool(const Schedule &)> fuses;
  if (op.getQuantiser())
    fuses = [op](const Schedule &s) { return fusesQuantiser(op, s); };
  return {chooseUnit(op, target),
          Factors::of(op),
          getWidth(op.getType()),
          getWidth(op.getInput().getType()),
          getMaxTokensOf(op, numTokens),
          plan ? plan->numGroups : 1,
          plan ? static_cast<double>(plan->topK) * plan->share : 1,
          !plan,
          op.gathers(),
          op.getFirstWeight().getBitsPerValue(),
          fuses};
}

/// Wide items copy their rows less often, but a single token must still give
/// all cores some.
static int64_t chooseCpuColumns(const Product &product, TargetAttr target) {
  constexpr int64_t kFewestItems = 32;
  int64_t least = cpu::getPanelRows(product.unit, target.getVectorBits());
  int64_t columns = target.getVectorBits() / 2;
  while (columns > least &&
         product.width * product.factors.numProjections * product.topK <
             kFewestItems * columns)
    columns /= 2;
  return columns;
}

static SmallVector<Schedule> listCandidates(const Product &product,
                                            TargetAttr target,
                                            const ForcedFields &forced) {
  SmallVector<Schedule> candidates{Schedule{product.unit}};
  for (const auto &[field, value] : forced)
    *candidates[0].findField(field) = value;
  auto varyBy = [&](StringRef field,
                    function_ref<Choices(const Schedule &)> listChoices) {
    if (forced.contains(field))
      return;
    SmallVector<Schedule> varied;
    for (const Schedule &schedule : candidates)
      for (int64_t value : listChoices(schedule))
        *varied.emplace_back(schedule).findField(field) = value;
    candidates = std::move(varied);
  };
  auto vary = [&](StringRef field, const Choices &choices) {
    varyBy(field, [&](const Schedule &) { return choices; });
  };

  if (cpu::runs(product.unit)) {
    bool isAmx = product.unit == MatmulUnit::Amx;
    vary("rows", {96});
    vary("step", {isAmx ? 2 * cpu::kTileRows : 6});
    vary("columns", {chooseCpuColumns(product, target)});
    vary("depth", {product.unit == MatmulUnit::Simd ? 256 : 512});
    return candidates;
  }
  if (product.isDense)
    vary("splits", {1, 2, 4, 7, 8, 14, 16});
  if (product.unit == MatmulUnit::Fma) {
    // `columns` fixes the weights' layout, so it is the same at every count.
    vary("rows", {8});
    vary("columns", {128});
    vary("step", {8});
    return candidates;
  }
  vary("teams", {1, 2});
  vary("consumers", {1, 2});
  vary("blocks", {1, 2});
  int64_t slice = product.factors.getSliceDepth();
  vary("depth", {slice, 2 * slice, 4 * slice});
  varyBy("rows", [&](const Schedule &s) {
    Choices rows{8, 16, 32, 48, 64, 96, 128, 144, 160, 176, 192};
    // Weights that are expanded should serve many rows.
    if (product.factors.expands())
      rows.append({224, 256});
    for (int64_t &count : rows)
      count *= std::max<int64_t>(s.blocks, 1);
    return rows;
  });
  vary("columns", {64, 128, 256});
  varyBy("step", [&](const Schedule &s) {
    return Choices{s.blocks > 0 && s.rows % (16 * s.blocks) == 0 &&
                           !hopper::multipliesInWarps(s, product.factors)
                       ? 16
                       : 8};
  });
  vary("stages", {2});
  return candidates;
}

/// Sets the fields of a valid wgmma schedule that follow from the others.
/// Returns whether its ring is as deep as those that the cost model knows.
static bool complete(Schedule &schedule, const Product &product,
                     CostModel &model, const ForcedFields &forced) {
  double waves = model.estimateWaves(schedule);
  if (!forced.contains("evict"))
    schedule.evict = model.shouldEvictWeights(schedule);
  if (!forced.contains("prefetch"))
    schedule.prefetch = model.shouldPrefetchWeights(schedule);
  // A single token's items are all alike.
  constexpr double kWavesForQueue = 2.5;
  if (!forced.contains("queue"))
    schedule.queue =
        !product.isDense && product.numTokens > 1 && waves > kWavesForQueue;
  if (forced.contains("stages"))
    return true;

  // As many stages as fit, but no more than a block will fill: a small kernel
  // lets the next one start beside it.
  constexpr int64_t kMaxStages = 24;
  auto wanted = static_cast<int64_t>(std::ceil(waves)) *
                getSplitDepth(schedule, product.depth) / schedule.depth;
  schedule.stages =
      product.isDense ? std::clamp<int64_t>(wanted, 2, kMaxStages) : kMaxStages;
  // A single token's routing is repeated in each block, in what is left.
  int64_t room = hopper::kMaxSharedBytes - (product.numTokens == 1 ? 4096 : 0);
  Factors factors = product.getFactors(schedule);
  while (schedule.stages > 2 &&
         hopper::getSharedLayout(schedule, factors).totalBytes > room)
    --schedule.stages;
  return schedule.stages >=
         std::min<int64_t>(wanted,
                           schedule.depth > factors.getSliceDepth() ? 4 : 3);
}

static std::string findViolation(const Product &product,
                                 const Schedule &schedule, TargetAttr target) {
  std::string violation = schedule.findViolation();
  if (violation.empty())
    violation = schedule.findViolation(product.getFactors(schedule));
  if (!violation.empty())
    return violation;
  if (product.isDense && schedule.queue)
    return "expected a queue only for routed experts";
  if ((schedule.splits - 1) * getSplitDepth(schedule, product.depth) >=
      product.depth)
    return "expected each split to get part of the depth " +
           std::to_string(product.depth);
  int64_t unit = cpu::runs(product.unit)
                     ? cpu::getPanelRows(product.unit, target.getVectorBits())
                     : 32 * product.factors.numProjections;
  if (schedule.columns % unit != 0)
    return "expected columns to be a multiple of " + std::to_string(unit);
  return {};
}

/// The time to assemble a kernel grows with the square of its accumulators, so
/// only the large ones are worth sharing.
static std::optional<Schedule> findSubstitute(const Schedule &best,
                                              ArrayRef<Schedule> known,
                                              const Product &product,
                                              CostModel &model) {
  constexpr int64_t kManyAccumulators = 144;
  constexpr double kTolerance = 1.02;
  // A dense product is a small part of its layer, but that of a few
  // microseconds is the router, which all else waits for.
  constexpr double kDenseTolerance = 1.1;
  constexpr double kLongMicroseconds = 10;
  double time = model.estimateMicroseconds(best);
  if (product.unit != MatmulUnit::Wgmma ||
      (product.isDense ? time < kLongMicroseconds || product.numTokens == 1
                       : hopper::getNumRegisters(best, product.factors) <
                             kManyAccumulators))
    return std::nullopt;
  std::optional<Schedule> substitute;
  double limit = time * (product.isDense ? kDenseTolerance : kTolerance);
  // The model hardly sees what these fields are worth. The cache saves a few
  // microseconds, which is nothing to a long product, and less to one that is
  // busy expanding its weights.
  constexpr double kVeryLongMicroseconds = 2000;
  bool minds = time < kVeryLongMicroseconds && !product.factors.expands();
  auto getHabits = [&](const Schedule &s) {
    return std::tuple(s.queue, minds && s.evict, minds && s.prefetch);
  };
  for (const Schedule &schedule : known)
    if (double cost = model.estimateMicroseconds(schedule);
        cost <= limit && getHabits(schedule) == getHabits(best))
      std::tie(limit, substitute) = std::pair(cost, schedule);
  return substitute;
}

LogicalResult moe::chooseSchedule(FusedGemmOp op, int64_t numTokens,
                                  TargetAttr target, const ForcedFields &forced,
                                  KnownSchedules &known) {
  Product product = describe(op, numTokens, target);
  CostModel model(product, target);
  std::optional<Schedule> best;
  // A shallow ring is the last resort.
  std::pair<bool, double> bestCost;
  std::string violation;
  for (Schedule &schedule : listCandidates(product, target, forced)) {
    std::string broken = findViolation(product, schedule, target);
    // The first candidate is the plainest, so its fault is the forced fields'.
    if (violation.empty())
      violation = broken;
    if (!broken.empty())
      continue;
    bool isDeep = product.unit != MatmulUnit::Wgmma ||
                  complete(schedule, product, model, forced);
    // Completing it may have taken shared memory that forced stages need.
    if (broken = findViolation(product, schedule, target); !broken.empty()) {
      violation = broken;
      continue;
    }
    std::pair cost(!isDeep, model.estimateMicroseconds(schedule));
    if (!best || cost < bestCost)
      std::tie(bestCost, best) = std::pair(cost, schedule);
  }
  auto refuse = [&] {
    return emitError(op.getLoc(), "no schedule has the forced fields for ")
           << op.getLabel() << ": ";
  };
  if (!best)
    return refuse() << violation;
  if (best->discard && !canDiscard(op))
    return refuse() << "expected a discard only of rows that go through "
                       "products alone to a sum on their rank";
  if (std::optional<Schedule> substitute =
          findSubstitute(*best, known, product, model))
    best = substitute;
  else
    known.push_back(*best);
  if (product.unit == MatmulUnit::Wgmma && !forced.contains("discard"))
    best->discard = shouldDiscard(op, numTokens);
  op.setScheduleAttr(best->toAttr(target.getContext()));
  return success();
}

double moe::estimateMicroseconds(FusedGemmOp op, int64_t numTokens,
                                 TargetAttr target, Speed speed) {
  return CostModel(describe(op, numTokens, target), target, speed)
      .estimateMicroseconds(Schedule::from(op.getScheduleAttr()));
}
