//===- Search.cpp - Choosing among schedules ------------------------------===//

#include "Transforms/Scheduling/Search.h"

#include "Transforms/Scheduling/CostModel.h"

#include <limits>

using namespace mlir;
using namespace mlir::moe;

using Choices = SmallVector<int64_t>;

static Product describe(FusedGemmOp op, int64_t numTokens, TargetAttr target) {
  Type input = getElementType(op.getInput().getType());
  int64_t depth = getWidth(op.getInput().getType());
  // Both ways of loading rows move 16 aligned bytes at a time.
  bool fitsWgmma = target.getKind() == DeviceKind::Hopper && !input.isF32() &&
                   input == op.getWeightType().getElementType() &&
                   depth % 8 == 0;
  std::optional<PlanShape> plan =
      op.getPlan() ? getPlanShape(op.getPlan()) : std::nullopt;
  return {fitsWgmma ? MatmulUnit::Wgmma : MatmulUnit::Fma,
          static_cast<int64_t>(op.getWeights().size()),
          getWidth(op.getType()),
          depth,
          numTokens,
          plan ? plan->numGroups : 1,
          plan ? plan->topK : 1,
          !plan};
}

/// As many stages as fit. A deep ring also lets a product fetch more weights
/// while its predecessor ends, which gains more than running beside it does.
static int64_t chooseStages(Schedule schedule) {
  constexpr int64_t kMaxStages = 24;
  schedule.stages = kMaxStages;
  while (schedule.stages > 2 &&
         hopper::getSharedLayout(schedule).totalBytes > hopper::kMaxSharedBytes)
    --schedule.stages;
  return schedule.stages;
}

static SmallVector<Schedule> listCandidates(const Product &product,
                                            int64_t rows, TargetAttr target,
                                            const ForcedFields &forced) {
  SmallVector<Schedule> candidates{Schedule{product.unit, rows}};
  auto vary = [&](StringRef field, const Choices &choices) {
    auto found = forced.find(field);
    SmallVector<Schedule> varied;
    for (Schedule schedule : candidates) {
      for (int64_t value :
           found == forced.end() ? choices : Choices{found->second}) {
        *schedule.findField(field) = value;
        varied.push_back(schedule);
      }
    }
    candidates = std::move(varied);
  };

  bool isCpu = target.getKind() == DeviceKind::Cpu;
  bool isWgmma = product.unit == MatmulUnit::Wgmma;
  vary("splits",
       product.isDense && !isCpu ? Choices{1, 2, 4, 7, 8, 14, 16} : Choices{1});
  vary("consumers", isWgmma ? Choices{1, 2} : Choices{1});
  vary("depth", isWgmma ? Choices{64, 128, 256} : Choices{1});
  vary("stages", {1});
  if (!isWgmma) {
    // Six rows of accumulators fill the vector registers: four wide of the 32
    // that AVX-512 has, and two wide of 16. `columns` fixes the weights'
    // layout, so it is the same at every token count.
    int64_t lanes = target.getVectorBits() / 32;
    vary("columns", {isCpu ? lanes * (lanes == 16 ? 4 : 2) : 128});
    vary("step", {isCpu ? 6 : 8});
    return candidates;
  }
  vary("columns", {64, 128, 256});
  vary("step", {rows % 16 != 0 ? 8 : rows > 192 && rows % 32 == 0 ? 32 : 16});
  if (!forced.contains("stages"))
    for (Schedule &schedule : candidates)
      schedule.stages = chooseStages(schedule);
  return candidates;
}

static std::string findViolation(const Product &product,
                                 const Schedule &schedule, TargetAttr target) {
  std::string violation = schedule.findViolation();
  if (!violation.empty())
    return violation;
  int64_t splitDepth =
      getSplitDepth(schedule.toAttr(target.getContext()), product.depth);
  if ((schedule.splits - 1) * splitDepth >= product.depth)
    return "expected each split to get part of the depth " +
           std::to_string(product.depth);
  int64_t unit = target.getKind() == DeviceKind::Cpu ? 1 : 32;
  if (schedule.columns % (unit * product.numProjections) != 0)
    return "expected columns to be a multiple of " +
           std::to_string(unit * product.numProjections);
  return {};
}

static FailureOr<Choices> listRows(ArrayRef<FusedGemmOp> products,
                                   TargetAttr target,
                                   const Overrides &overrides) {
  SetVector<int64_t> forced;
  bool anyWgmma = false;
  for (FusedGemmOp op : products) {
    if (int64_t rows = overrides.lookup(op.getLabel()).lookup("rows"))
      forced.insert(rows);
    anyWgmma |= describe(op, 1, target).unit == MatmulUnit::Wgmma;
  }
  if (forced.size() > 1)
    return emitError(products[0]->getLoc(),
                     "cannot force different rows on the products of one plan");
  if (!forced.empty())
    return Choices{forced.front()};
  if (anyWgmma)
    return Choices{8, 16, 32, 48, 64, 96, 128, 144, 160, 176, 192, 256};
  return Choices{target.getKind() == DeviceKind::Cpu ? 96 : 8};
}

LogicalResult moe::scheduleTogether(ArrayRef<FusedGemmOp> products,
                                    int64_t numTokens, TargetAttr target,
                                    const Overrides &overrides) {
  constexpr double kNever = std::numeric_limits<double>::infinity();
  FailureOr<Choices> rowChoices = listRows(products, target, overrides);
  if (failed(rowChoices))
    return failure();

  double bestTotal = kNever;
  SmallVector<Schedule> best;
  std::string obstacle;
  for (int64_t rows : *rowChoices) {
    double total = 0;
    SmallVector<Schedule> chosen(products.size());
    for (auto [constOp, choice] : llvm::zip(products, chosen)) {
      FusedGemmOp op = constOp;
      Product product = describe(op, numTokens, target);
      double bestTime = kNever;
      std::string violation;
      for (const Schedule &schedule : listCandidates(
               product, rows, target, overrides.lookup(op.getLabel()))) {
        violation = findViolation(product, schedule, target);
        double time = violation.empty()
                          ? estimateTime(product, schedule, target)
                          : kNever;
        if (time < bestTime)
          std::tie(bestTime, choice) = std::pair(time, schedule);
      }
      if (bestTime == kNever && obstacle.empty())
        obstacle = op.getLabel() + ": " + violation;
      total += bestTime;
    }
    if (total < bestTotal)
      std::tie(bestTotal, best) = std::pair(total, chosen);
  }
  if (best.empty())
    return emitError(products[0]->getLoc(),
                     "no schedule has the forced fields for ")
           << obstacle;
  for (auto [op, schedule] : llvm::zip(products, best))
    FusedGemmOp(op).setScheduleAttr(schedule.toAttr(target.getContext()));
  return success();
}
