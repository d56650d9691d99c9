//===- Wgmma.cpp - A consumer's accumulators and MMAs ---------------------===//

#include "Codegen/Sm90/Wgmma.h"
#include "Codegen/Gemm/StageLayout.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

Accumulators::Accumulators(GpuBuilder &b, const Schedule &schedule,
                           const MmaTypes &types)
    : Sums(b, schedule.getFragments(), types), schedule(schedule) {
  if (int64_t count = schedule.getNumPartials(types))
    for (int64_t width : schedule.listWidths())
      ptx::declare(b, getPartials(width), getIndex(count, 0));
}

/// ptxas would serialise the MMAs if the widths shared these.
ptx::Registers Accumulators::getPartials(int64_t numRows) const {
  return {"part" + std::to_string(numRows) + "_", types.rowType.isInteger()};
}

void Accumulators::issue(const Batch &batch, Val accumulate,
                         function_ref<ptx::Registers(int64_t)> getTarget) {
  int64_t slice = types.getSliceDepth();
  bool hasRowsAsA = fragments.hasRowsAsA;
  ptx::WgmmaGroup group{types.rowType, fragments.getSetWidth(batch.numRows),
                        batch.weightsAddress, batch.rowsAddress, accumulate};
  if (hasRowsAsA)
    std::swap(group.a, group.b);
  llvm::SmallDenseSet<int64_t> started;
  for (const Step &step : batch.steps) {
    int64_t inSlice = step.depth % slice * types.getRowBytes();
    int64_t rowsBefore = step.depth / slice * schedule.getBlockRows() +
                         (hasRowsAsA ? step.set * kPanelRows : 0);
    int64_t ofRows = rowsBefore * kSliceBytes + inSlice;
    int64_t ofWeights =
        getSliceOffset(schedule, types, hasRowsAsA ? 0 : step.set, step.depth) +
        inSlice;
    group.steps.push_back({getTarget(step.set), started.insert(step.set).second,
                           hasRowsAsA ? ofRows : ofWeights,
                           hasRowsAsA ? ofWeights : ofRows, step.fragment});
  }
  ptx::startWgmma(b, group);
}

void Accumulators::multiply(const Batch &batch, Val accumulate) {
  issue(batch, accumulate, [&](int64_t set) { return get(set, 0); });
}

void Accumulators::multiplyInto(int64_t partial, const Batch &batch) {
  issue(batch, {}, [&](int64_t) {
    return getPartials(batch.numRows) + getIndex(partial, 0);
  });
}

void Accumulators::promote(int64_t partial, int64_t numRows, int64_t set,
                           int64_t j, ArrayRef<Val> scales) {
  ptx::addScaled(b, get(set, j), getPartials(numRows) + getIndex(partial, j),
                 scales);
}
