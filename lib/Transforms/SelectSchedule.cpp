//===- SelectSchedule.cpp - Variants by token count, and their schedules --===//

#include "MoeDialect/Transforms/Passes.h"
#include "Transforms/Layer.h"
#include "Transforms/Scheduling/Search.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOESELECTSCHEDULE
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

static LogicalResult scheduleFunction(func::FuncOp function, int64_t numTokens,
                                      TargetAttr target,
                                      const Overrides &overrides) {
  for (FusedGemmOp op : function.getOps<FusedGemmOp>())
    if (failed(chooseSchedule(op, numTokens, target,
                              overrides.lookup(op.getLabel()))))
      return failure();
  return success();
}

/// Only the splits of K change the order of a sum, and where they fall depends
/// on `splits` and `depth`. Fixes both at what suits a middling batch.
static LogicalResult fixSummationOrder(func::FuncOp layer, TargetAttr target,
                                       Overrides &overrides) {
  constexpr int64_t kMiddlingBatch = 1024;
  if (failed(scheduleFunction(layer, kMiddlingBatch, target, overrides)))
    return failure();
  for (FusedGemmOp op : layer.getOps<FusedGemmOp>()) {
    ForcedFields &forced = overrides[op.getLabel()];
    forced["splits"] = op.getScheduleAttr().getSplits();
    if (forced["splits"] > 1)
      forced["depth"] = op.getScheduleAttr().getDepth();
  }
  return success();
}

namespace {
struct SelectSchedule : moe::impl::MoeSelectScheduleBase<SelectSchedule> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(run()))
      signalPassFailure();
  }

private:
  LogicalResult run();
  TargetAttr makeTarget();
  SmallVector<int64_t> listBounds(int64_t limit, TargetAttr device);
};
} // namespace

TargetAttr SelectSchedule::makeTarget() {
  auto report = [&] { return emitError(getOperation().getLoc()); };
  std::optional<DeviceKind> kind = symbolizeDeviceKind(target);
  if (!kind) {
    report() << "expected the target to be cpu, gpu or sm_90a, got '" << target
             << "'";
    return {};
  }
  std::optional<MatmulUnit> bestUnit = symbolizeMatmulUnit(unit);
  if (!bestUnit) {
    report() << "expected the unit to be simd, dot or amx, got '" << unit
             << "'";
    return {};
  }
  bool isCpu = *kind == DeviceKind::Cpu;
  return TargetAttr::getChecked(report, &getContext(), *kind,
                                isCpu ? 1 : processors.getValue(),
                                isCpu ? vectorBits.getValue() : 128,
                                isCpu ? *bestUnit : MatmulUnit::Simd);
}

/// On a GPU a variant serves token counts within a factor of two. A CPU's
/// schedules do not depend on the count.
SmallVector<int64_t> SelectSchedule::listBounds(int64_t limit,
                                                TargetAttr device) {
  if (device.getKind() == DeviceKind::Cpu)
    return {limit};
  SmallVector<int64_t> bounds;
  for (int64_t below = 0, bound = 1; below < limit; below = bound, bound *= 2) {
    auto isServed = [&](int64_t count) {
      return std::max<int64_t>(count, 1) > below && count <= bound;
    };
    if (tokenCounts.empty() || bound >= limit ||
        llvm::any_of(tokenCounts, isServed))
      bounds.push_back(std::min(bound, limit));
  }
  return bounds;
}

LogicalResult SelectSchedule::run() {
  ModuleOp module = getOperation();
  func::FuncOp layer = findLayerFunction(module);
  TargetAttr device = layer ? makeTarget() : nullptr;
  if (!device)
    return failure();
  for (Operation &op : layer.front())
    if (isa<LinearOp, DispatchOp, ExpertGemmOp, CombineOp>(op))
      return op.emitOpError("must be fused first; run moe-fuse");

  constexpr int64_t kDefaultMaxTokens = 8192;
  constexpr int64_t kMaxChoices = 1 << 30;
  int64_t limit = maxTokens != 0
                      ? maxTokens.getValue()
                      : getMaxTokens(layer).value_or(kDefaultMaxTokens);
  int64_t mostTokens = kMaxChoices;
  for (SortOp sort : layer.getOps<SortOp>())
    mostTokens =
        std::min(mostTokens, kMaxChoices / getWidth(sort.getIds().getType()));
  if (limit < 1 || limit > mostTokens)
    return emitError(layer.getLoc(), "expected the largest token count (")
           << limit << ") to be between 1 and " << mostTokens;

  Overrides overrides;
  if (failed(parseOverrides(force, layer, overrides)) ||
      (batchInvariant && failed(fixSummationOrder(layer, device, overrides))))
    return failure();

  module->setAttr(kTargetAttrName, device);
  SymbolTable symbols(module);
  for (int64_t bound : listBounds(limit, device)) {
    func::FuncOp variant = layer.clone();
    variant.setName((layer.getName() + "_" + Twine(bound)).str());
    setMaxTokens(variant, bound);
    symbols.insert(variant, layer->getIterator());
    if (failed(scheduleFunction(variant, bound, device, overrides)))
      return failure();
  }
  symbols.erase(layer);
  return success();
}
