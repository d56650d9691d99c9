//===- SelectSchedule.cpp - Variants by token count, and their schedules --===//

#include "MoeDialect/Transforms/Passes.h"
#include "MoeRuntime/Halves.h"
#include "Transforms/Layer.h"
#include "Transforms/Scheduling/Search.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOESELECTSCHEDULE
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

namespace {
/// Schedules the variants of one layer.
class Scheduler {
public:
  Scheduler(func::FuncOp layer, TargetAttr target, const Overrides &overrides)
      : target(target) {
    for (FusedGemmOp op : layer.getOps<FusedGemmOp>())
      if (!op.isDot())
        gemms.push_back({op, overrides.lookup(op.getLabel()), {}});
  }

  LogicalResult schedule(int64_t numTokens) {
    for (auto &[op, forced, known] : gemms)
      if (failed(chooseSchedule(op, numTokens, target, forced, known)))
        return failure();
    return success();
  }

  /// Only GEMV kernels and split-K change the order of a sum. Where split-K
  /// cuts depends on `k_splits` and `tile_k`, which get what suits a middling
  /// batch.
  LogicalResult fixSummationOrder() {
    constexpr int64_t kMiddlingBatch = 1024;
    for (auto &[op, forced, known] : gemms)
      if (forced["gemv"] != 0)
        return emitError(op.getLoc(),
                         "cannot force gemv in a batch-invariant layer");
    if (failed(schedule(kMiddlingBatch)))
      return failure();
    for (auto &[op, forced, known] : gemms) {
      known.clear();
      GemmTiling tiling = op.getScheduleAttr().getTiling();
      forced["k_splits"] = tiling.numKSplits;
      if (tiling.numKSplits > 1)
        forced["tile_k"] = tiling.tileK;
    }
    return success();
  }

  /// One copy of the weights serves all token counts up to `limit`.
  void chooseCompression(StringRef rule, int64_t limit) {
    for (auto &[op, forced, known] : gemms)
      op.setCompressed(
          rule != "never" && canCompress(op, target, forced) &&
          (rule == "always" || gainsByCompression(op, limit, target, forced)));
  }

private:
  TargetAttr target;
  SmallVector<std::tuple<FusedGemmOp, FieldValues, KnownSchedules>, 0> gemms;
};

struct SelectSchedule : moe::impl::MoeSelectScheduleBase<SelectSchedule> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(run()))
      signalPassFailure();
  }

private:
  LogicalResult run();
  TargetAttr makeTarget();
  bool isWanted(func::FuncOp layer, int64_t below, int64_t bound,
                int64_t limit);
};
} // namespace

TargetAttr SelectSchedule::makeTarget() {
  auto report = [&] { return emitError(getOperation().getLoc()); };
  const moert::GpuArch *arch = moert::findGpuArch(target);
  bool isCpu = target == "cpu";
  if (!arch && !isCpu) {
    report() << "expected the target to be cpu, " << moert::describeGpuArchs()
             << ", got '" << target << "'";
    return {};
  }
  std::optional<CpuUnit> bestUnit = symbolizeCpuUnit(unit);
  if (!bestUnit) {
    report() << "expected the unit to be simd, dot or amx, got '" << unit
             << "'";
    return {};
  }

  if (isCpu)
    return TargetAttr::getChecked(report, &getContext(), arch, int64_t{1},
                                  vectorBits.getValue(), *bestUnit, StringRef(),
                                  int64_t{0}, int64_t{0}, int64_t{0});
  const moert::GpuDevice *row = moert::findGpuDevice(device);
  const moert::GpuDevice &usual = arch->getReferenceDevice();
  return TargetAttr::getChecked(
      report, &getContext(), arch,
      processors ? processors.getValue() : (row ? *row : usual).processors,
      int64_t{128}, CpuUnit::Simd,
      row == &usual ? StringRef() : StringRef(device), mhz.getValue(),
      memoryGbps.getValue(), l2Bytes.getValue());
}

/// The dispatcher of `send` if its function has at most `bound` tokens.
static Dispatcher getDispatcher(SendOp send, int64_t bound) {
  return send.getDispatcherFor(getMaxTokensOf(send.getIds(), bound));
}

/// The tokens that a chunk gives to variants: all at once, or in two halves.
static SmallVector<int64_t> listParts(func::FuncOp layer, int64_t numTokens) {
  int64_t most = getPipelinedAbove(layer);
  if (most == 0 || numTokens <= most)
    return {numTokens};
  moert::Halves halves(numTokens);
  return {halves.first, halves.second};
}

/// On a GPU a variant serves token counts within a factor of two. A CPU has a
/// new one only where a schedule or the way of an exchange changes.
static FailureOr<SmallVector<int64_t>> listBounds(func::FuncOp layer,
                                                  int64_t limit,
                                                  TargetAttr device,
                                                  Scheduler &scheduler) {
  SmallVector<int64_t> bounds;
  std::pair<SmallVector<Attribute>, SmallVector<int64_t>> before;
  for (int64_t power = 1; bounds.empty() || bounds.back() < limit; power *= 2) {
    int64_t bound = std::min(power, limit);
    if (!device.isGpu()) {
      if (failed(scheduler.schedule(bound)))
        return failure();
      decltype(before) choices;
      for (FusedGemmOp op : layer.getOps<FusedGemmOp>())
        choices.first.push_back(op.getScheduleAttr());
      for (SendOp send : layer.getOps<SendOp>())
        choices.second.push_back(
            static_cast<int64_t>(getDispatcher(send, bound)));
      for (AllReduceOp reduction : layer.getOps<AllReduceOp>())
        choices.second.push_back(reduction.usesPeerMemoryFor(bound));
      // Two halves should take no more workspace than their chunk.
      choices.second.push_back(power / 2 >= listParts(layer, limit)[0]);
      if (std::exchange(before, choices) == choices && !bounds.empty())
        bounds.pop_back();
    }
    bounds.push_back(bound);
  }
  return bounds;
}

bool SelectSchedule::isWanted(func::FuncOp layer, int64_t below, int64_t bound,
                              int64_t limit) {
  auto takes = [&](int64_t count) {
    return llvm::any_of(listParts(layer, count), [&](int64_t part) {
      return std::max<int64_t>(part, 1) > below && part <= bound;
    });
  };
  return tokenCounts.empty() || bound == limit || takes(limit) ||
         llvm::any_of(tokenCounts, takes);
}

LogicalResult SelectSchedule::run() {
  ModuleOp module = getOperation();
  func::FuncOp layer = findLayerFunction(module);
  TargetAttr chosen = layer ? makeTarget() : nullptr;
  if (!chosen)
    return failure();
  for (Operation &op : layer.front())
    if (failed(verifyFused(&op)))
      return failure();

  constexpr int64_t kDefaultMaxTokens = 8192;
  int64_t limit = maxTokens != 0
                      ? maxTokens.getValue()
                      : getMaxTokens(layer).value_or(kDefaultMaxTokens);
  int64_t mostTokens = kMaxChoices;
  for (SortOp sort : layer.getOps<SortOp>())
    mostTokens =
        std::min(mostTokens, kMaxChoices / getWidth(sort.getIds().getType()) /
                                 getMaxTokensOf(sort.getIds(), 1));
  if (limit < 1 || limit > mostTokens)
    return emitError(layer.getLoc(), "expected the largest token count (")
           << limit << ") to be between 1 and " << mostTokens;

  if (!llvm::is_contained({"auto", "always", "never"}, compression))
    return emitError(
               layer.getLoc(),
               "expected the compression to be auto, always or never, got '")
           << compression << "'";

  Overrides overrides;
  if (failed(parseOverrides(force, layer, overrides)))
    return failure();
  Scheduler scheduler(layer, chosen, overrides);
  if (batchInvariant && failed(scheduler.fixSummationOrder()))
    return failure();

  scheduler.chooseCompression(compression, limit);

  module->setAttr(kTargetAttrName, chosen);
  SymbolTable symbols(module);
  // A variant may take over a larger one's schedule. So that none depends on
  // which others are kept, all are scheduled.
  Operation *next = layer;
  FailureOr<SmallVector<int64_t>> listed =
      listBounds(layer, limit, chosen, scheduler);
  if (failed(listed))
    return failure();
  for (SmallVector<int64_t> &bounds = *listed; !bounds.empty();
       bounds.pop_back()) {
    int64_t bound = bounds.back();
    if (failed(scheduler.schedule(bound)))
      return failure();
    if (!isWanted(layer, bounds.size() > 1 ? bounds.rbegin()[1] : 0, bound,
                  limit))
      continue;
    func::FuncOp variant = layer.clone();
    variant.setName((layer.getName() + "_" + Twine(bound)).str());
    setMaxTokens(variant, bound);
    symbols.insert(variant, next->getIterator());
    for (SendOp send : variant.getOps<SendOp>())
      send.select(getDispatcher(send, bound));
    next = variant;
  }
  symbols.erase(layer);
  return success();
}
