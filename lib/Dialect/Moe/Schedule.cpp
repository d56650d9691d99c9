//===- Schedule.cpp - What follows from a schedule ------------------------===//

#include "MoeDialect/Moe/Schedule.h"

#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::moe;
using llvm::formatv;

Schedule Schedule::from(ScheduleAttr attr) {
  return {attr.getUnit(),    attr.getRows(),     attr.getStep(),
          attr.getColumns(), attr.getSplits(),   attr.getDepth(),
          attr.getStages(),  attr.getConsumers()};
}

ScheduleAttr Schedule::toAttr(MLIRContext *context) const {
  return ScheduleAttr::get(context, unit, rows, step, columns, splits, depth,
                           stages, consumers);
}

int64_t *Schedule::findField(StringRef name) {
  return llvm::StringSwitch<int64_t *>(name)
      .Case("rows", &rows)
      .Case("step", &step)
      .Case("columns", &columns)
      .Case("splits", &splits)
      .Case("depth", &depth)
      .Case("stages", &stages)
      .Case("consumers", &consumers)
      .Default(nullptr);
}

static std::string findFmaViolation(const Schedule &s) {
  constexpr int64_t kMaxStep = 16;
  if (s.step > kMaxStep)
    return formatv("expected step ({0}) to be at most {1}", s.step, kMaxStep);
  if (s.depth != 1 || s.stages != 1 || s.consumers != 1)
    return "expected depth, stages and consumers only with wgmma";
  return {};
}

static std::string findWgmmaViolation(const Schedule &s) {
  using namespace hopper;
  if (s.step % 8 != 0 || s.rows % s.step != 0 || s.rows > 256)
    return formatv("expected step ({0}) to be a multiple of 8, and rows ({1}) "
                   "a multiple of step up to 256",
                   s.step, s.rows);
  if (s.consumers > 2)
    return formatv("expected consumers ({0}) to be 1 or 2", s.consumers);
  if (s.columns != s.consumers * kPanelRows &&
      s.columns != s.consumers * kPanelRows * 2)
    return formatv("expected columns ({0}) to be 64 or 128 for each of the {1} "
                   "consumers",
                   s.columns, s.consumers);
  if (s.depth % kBlockDepth != 0 || s.depth > 256)
    return formatv("expected depth ({0}) to be a multiple of 64 up to 256",
                   s.depth);
  if (s.stages < 2)
    return "expected at least 2 stages";
  if (int64_t count = getNumAccumulators(s); count > kMaxAccumulators)
    return formatv("the schedule needs {0} accumulators in a thread, and {1} "
                   "fit",
                   count, kMaxAccumulators);
  if (int64_t bytes = getSharedLayout(s).totalBytes; bytes > kMaxSharedBytes)
    return formatv("the schedule needs {0} bytes of shared memory, and {1} fit",
                   bytes, kMaxSharedBytes);
  return {};
}

std::string Schedule::findViolation() const {
  constexpr int64_t kMaxField = 1024;
  for (int64_t field : {rows, step, columns, splits, depth, stages, consumers})
    if (field < 1 || field > kMaxField)
      return formatv("expected schedule fields between 1 and {0}, got {1}",
                     kMaxField, field);
  return unit == MatmulUnit::Wgmma ? findWgmmaViolation(*this)
                                   : findFmaViolation(*this);
}

int64_t moe::getSplitDepth(ScheduleAttr schedule, int64_t depth) {
  return llvm::alignTo(llvm::divideCeil(depth, schedule.getSplits()),
                       schedule.getDepth());
}

int64_t hopper::getPanelsPerConsumer(const Schedule &schedule) {
  return schedule.columns / kPanelRows / schedule.consumers;
}

int64_t hopper::getNumAccumulators(const Schedule &schedule) {
  return getPanelsPerConsumer(schedule) * schedule.rows / 2;
}

int64_t hopper::getStagedRows(const Schedule &schedule) {
  return schedule.rows >= 32 && schedule.step % 16 == 0 ? 16 : 0;
}

hopper::SharedLayout hopper::getSharedLayout(const Schedule &schedule) {
  constexpr int64_t kBarrierBytes = 8;
  int64_t blocks = schedule.depth / kBlockDepth;
  SharedLayout layout{};
  layout.rowsOffset = blocks * schedule.columns * kRowBytes;
  layout.stageBytes = layout.rowsOffset + blocks * schedule.rows * kRowBytes;
  layout.stagingOffset = schedule.stages * layout.stageBytes;
  // Room for one tile of the most columns that a consumer can have.
  layout.stagingBytesPerConsumer = getStagedRows(schedule) * 2 * kRowBytes;
  layout.barriersOffset = layout.stagingOffset +
                          schedule.consumers * layout.stagingBytesPerConsumer;
  layout.totalBytes =
      layout.barriersOffset + 2 * schedule.stages * kBarrierBytes;
  return layout;
}
