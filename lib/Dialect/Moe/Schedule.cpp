//===- Schedule.cpp - What follows from a schedule ------------------------===//

#include "MoeDialect/Moe/Schedule.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::moe;
using llvm::formatv;

namespace {
struct Field {
  StringLiteral name;
  int64_t Schedule::*member;
  int64_t least;
  int64_t most;
  /// Whether it applies to a unit.
  bool (*appliesTo)(MatmulUnit);
};

bool always(MatmulUnit) { return true; }
bool isWgmma(MatmulUnit unit) { return unit == MatmulUnit::Wgmma; }
bool isBlocked(MatmulUnit unit) { return unit != MatmulUnit::Fma; }
} // namespace

constexpr Field kFields[] = {{"rows", &Schedule::rows, 1, 1024, always},
                             {"step", &Schedule::step, 1, 1024, always},
                             {"columns", &Schedule::columns, 1, 1024, always},
                             {"splits", &Schedule::splits, 1, 1024, always},
                             {"depth", &Schedule::depth, 1, 1024, isBlocked},
                             {"stages", &Schedule::stages, 1, 32, isWgmma},
                             {"consumers", &Schedule::consumers, 1, 2, isWgmma},
                             {"teams", &Schedule::teams, 1, 2, isWgmma},
                             {"blocks", &Schedule::blocks, 1, 2, isWgmma},
                             {"queue", &Schedule::queue, 0, 1, isWgmma},
                             {"evict", &Schedule::evict, 0, 1, isWgmma},
                             {"prefetch", &Schedule::prefetch, 0, 1, isWgmma},
                             {"discard", &Schedule::discard, 0, 1, isWgmma}};

Schedule Schedule::from(ScheduleAttr attr) {
  return {attr.getUnit(),     attr.getRows(),      attr.getStep(),
          attr.getColumns(),  attr.getSplits(),    attr.getDepth(),
          attr.getStages(),   attr.getConsumers(), attr.getTeams(),
          attr.getBlocks(),   attr.getQueue(),     attr.getEvict(),
          attr.getPrefetch(), attr.getDiscard()};
}

ScheduleAttr Schedule::toAttr(MLIRContext *context) const {
  return ScheduleAttr::get(context, unit, rows, step, columns, splits, depth,
                           stages, consumers, teams, blocks, queue, evict,
                           prefetch, discard);
}

int64_t *Schedule::findField(StringRef name) {
  for (const Field &field : kFields)
    if (field.name == name)
      return &(this->*field.member);
  return nullptr;
}

SmallVector<StringRef> Schedule::getFieldNames() {
  SmallVector<StringRef> names;
  for (const Field &field : kFields)
    names.push_back(field.name);
  return names;
}

std::string Schedule::describe() const {
  SmallVector<std::string> entries;
  for (const Field &field : kFields)
    if (field.appliesTo(unit))
      entries.push_back(formatv("{0}={1}", field.name, this->*field.member));
  return llvm::join(entries, " ");
}

static std::string findFmaViolation(const Schedule &s) {
  constexpr int64_t kMaxStep = 16;
  if (s.step > kMaxStep)
    return formatv("expected step ({0}) to be at most {1}", s.step, kMaxStep);
  return {};
}

static std::string findCpuViolation(const Schedule &s) {
  if (s.depth % cpu::kDepthUnit != 0)
    return formatv("expected depth ({0}) to be a multiple of {1}", s.depth,
                   cpu::kDepthUnit);
  // An item's rows and sums lie on its thread's stack.
  constexpr int64_t kMaxValues = 1 << 18;
  if (s.rows * (s.depth + s.columns) > kMaxValues)
    return formatv(
        "expected rows times the sum of depth and columns to be at most {0}",
        kMaxValues);
  if (s.unit != MatmulUnit::Amx)
    return findFmaViolation(s);
  if ((s.step != cpu::kTileRows && s.step != 2 * cpu::kTileRows) ||
      s.rows % s.step != 0)
    return formatv(
        "expected step ({0}) to be 16 or 32, and rows ({1}) a multiple of it",
        s.step, s.rows);
  return {};
}

static std::string findWgmmaViolation(const Schedule &s) {
  using namespace hopper;
  if (s.step % 8 != 0 || s.rows % (s.step * s.blocks) != 0 ||
      getBlockRows(s) > 256)
    return formatv("expected step ({0}) to be a multiple of 8, and rows ({1}) "
                   "a multiple of step up to 256 for each block",
                   s.step, s.rows);
  if (s.teams > s.consumers)
    return "expected a consumer for each team";
  int64_t shares = getTeamSize(s);
  if (s.columns != shares * kPanelRows && s.columns != shares * kPanelRows * 2)
    return formatv("expected columns ({0}) to be 64 or 128 for each of the {1} "
                   "consumers that share them",
                   s.columns, shares);
  if (s.columns < s.blocks * kPanelRows)
    return "expected at least 64 columns for each block to load";
  if (s.stages < 2)
    return "expected at least 2 stages";
  return {};
}

std::string Schedule::findViolation(const Factors &factors) const {
  using namespace hopper;
  if (std::string broken = findViolation(); !broken.empty() || !isWgmma(unit))
    return broken;
  // A TMA box has at most 256 rows.
  int64_t slice = factors.getSliceDepth();
  int64_t deepest = factors.format ? 512 : 256;
  if (depth % slice != 0 || depth > deepest)
    return formatv("expected depth ({0}) to be a multiple of {1} up to {2}",
                   depth, slice, deepest);
  for (int64_t group : {factors.getWeightGroup(), factors.inputGroup})
    if (group != 0 && depth % group != 0 && group % depth != 0)
      return formatv("expected depth ({0}) to divide the group of a scale "
                     "({1}), or to be a multiple of it",
                     depth, group);
  if (factors.rowType.isInteger() && getBlockRows(*this) > 32 && step % 16 != 0)
    return "expected a step that is a multiple of 16 for over 32 rows of i8";
  if (factors.regroups && getStagedRows(*this) == 0)
    return "expected a multiple of 16 rows, from 32 on, to regroup them";
  if (int64_t count = getNumRegisters(*this, factors); count > kMaxAccumulators)
    return formatv("the schedule needs {0} accumulators in a thread, and {1} "
                   "fit",
                   count, kMaxAccumulators);
  if (int64_t bytes = getSharedLayout(*this, factors).totalBytes;
      bytes > kMaxSharedBytes)
    return formatv("the schedule needs {0} bytes of shared memory, and {1} fit",
                   bytes, kMaxSharedBytes);
  return {};
}

std::string Schedule::findViolation() const {
  for (const Field &field : kFields)
    if (int64_t value = this->*field.member;
        value < field.least || value > field.most)
      return formatv("expected {0} ({1}) to be between {2} and {3}", field.name,
                     value, field.least, field.most);
  for (const Field &field : kFields)
    if (!field.appliesTo(unit) &&
        this->*field.member != Schedule().*field.member)
      return formatv("expected no {0} with {1}", field.name,
                     stringifyMatmulUnit(unit));
  if (cpu::runs(unit))
    return findCpuViolation(*this);
  return isWgmma(unit) ? findWgmmaViolation(*this) : findFmaViolation(*this);
}

int64_t moe::getSplitDepth(const Schedule &schedule, int64_t depth) {
  int64_t share = llvm::divideCeilSigned(depth, schedule.splits);
  return llvm::divideCeilSigned(share, schedule.depth) * schedule.depth;
}

bool moe::fusesQuantiser(FusedGemmOp op, const Schedule &schedule) {
  QuantizeOp quantiser = op.getQuantiser();
  // It rounds as the store would that it saves, so that both give the same
  // bits.
  return quantiser && schedule.splits == 1 &&
         getElementType(op.getType()).getIntOrFloatBitWidth() == 16 &&
         quantiser.fitsRun(schedule.columns /
                           static_cast<int64_t>(op.getWeights().size())) &&
         (!isWgmma(schedule.unit) || hopper::getStagedRows(schedule) > 0);
}

bool cpu::runs(MatmulUnit unit) {
  return unit != MatmulUnit::Fma && unit != MatmulUnit::Wgmma;
}

/// Six rows of sums fill the vector registers: four wide of the 32 that AVX-512
/// has, and two wide of 16. AMX has room for two tiles by two.
int64_t cpu::getPanelRows(MatmulUnit unit, int64_t vectorBits) {
  if (unit == MatmulUnit::Amx)
    return 2 * kTileRows;
  return vectorBits / 32 * (vectorBits == 512 ? 4 : 2);
}

int64_t hopper::getBlockRows(const Schedule &schedule) {
  return schedule.rows / schedule.blocks;
}

int64_t hopper::getTeamSize(const Schedule &schedule) {
  return schedule.consumers / schedule.teams;
}

bool hopper::multipliesInWarps(const Schedule &schedule,
                               const Factors &factors) {
  return factors.getFragment() == 2 && getBlockRows(schedule) <= 48;
}

/// Each width is a loop to compile. A group of several tiles fills them by more
/// than half, and a smaller group waits for its weights at any width.
SmallVector<int64_t> hopper::listWidths(const Schedule &schedule,
                                        const Factors &factors) {
  const int64_t narrowest = multipliesInWarps(schedule, factors) ? 16 : 32;
  int64_t rows = getBlockRows(schedule);
  SmallVector<int64_t> widths;
  for (int64_t width = schedule.step; width <= rows; width += schedule.step)
    if (width >= std::min(rows, narrowest) &&
        (widths.empty() || width >= rows / 2))
      widths.push_back(width);
  return widths;
}

int64_t hopper::getPanelsPerConsumer(const Schedule &schedule) {
  return schedule.columns / kPanelRows / getTeamSize(schedule);
}

int64_t hopper::getNumAccumulators(const Schedule &schedule) {
  return getPanelsPerConsumer(schedule) * getBlockRows(schedule) / 2;
}

int64_t hopper::getStagedRows(const Schedule &schedule) {
  int64_t rows = getBlockRows(schedule);
  return rows >= 32 && rows % 16 == 0 ? 16 : 0;
}

/// For two sets of what a consumer expands at a time, or for looking their
/// scales up. The epilogue of integer sums needs as many.
static int64_t getExpansionRegisters(const Factors &factors) {
  if (!factors.format || (!factors.expands() && factors.getPromotionDepth()))
    return 0;
  return factors.format.getIndexed() ? 128 : 32;
}

int64_t hopper::getNumPartials(const Schedule &schedule,
                               const Factors &factors) {
  int64_t depth = factors.getPromotionDepth();
  if (depth == 0)
    return 0;
  bool hasTwo = getPanelsPerConsumer(schedule) * schedule.depth > depth;
  int64_t wanted = getNumAccumulators(schedule) + getBlockRows(schedule) +
                   getExpansionRegisters(factors);
  return hasTwo && wanted <= kMaxAccumulators ? 2 : 1;
}

int64_t hopper::getNumRegisters(const Schedule &schedule,
                                const Factors &factors) {
  return getNumAccumulators(schedule) + getExpansionRegisters(factors) +
         getNumPartials(schedule, factors) * getBlockRows(schedule) / 2;
}

int64_t hopper::getGroupsPerStage(const Schedule &schedule, int64_t group) {
  return countGroups(schedule.depth, group);
}

int64_t hopper::getRegroupedRows(const Schedule &schedule) {
  return std::min<int64_t>(getBlockRows(schedule), 64);
}

/// The padding spreads neighbouring rows over the banks.
int64_t hopper::getRegroupedRowBytes(const Schedule &schedule,
                                     const Factors &factors) {
  return schedule.columns / factors.numProjections * 2 + 16;
}

static void placeScales(hopper::SharedLayout &layout, const Schedule &schedule,
                        const Factors &factors) {
  using namespace hopper;
  auto align = [](int64_t bytes) { return llvm::alignTo(bytes, kRowBytes); };
  if (factors.hasScales() && !factors.format.getIndexed()) {
    layout.scaleBytes = kPanelRows / factors.getScaleRows() *
                        factors.format.getScales().getIntOrFloatBitWidth() / 8;
    layout.zeroBytes = factors.format.getZeros() ? kPanelRows : 0;
  }
  if (factors.inputGroup)
    layout.inputScaleBytes = llvm::alignTo(getBlockRows(schedule), 16) * 4;
  int64_t count = schedule.columns / kPanelRows *
                  getGroupsPerStage(schedule, factors.getWeightGroup());
  layout.zerosOffset = align(count * layout.scaleBytes);
  layout.inputScalesOffset =
      layout.zerosOffset + align(count * layout.zeroBytes);
  layout.scalesStageBytes =
      layout.inputScalesOffset +
      align(getGroupsPerStage(schedule, factors.inputGroup) *
            layout.inputScaleBytes);
}

hopper::SharedLayout hopper::getSharedLayout(const Schedule &schedule,
                                             const Factors &factors) {
  SharedLayout layout{};
  layout.rowsOffset =
      schedule.depth * schedule.columns * factors.getWeightBits() / 8;
  layout.stageBytes = layout.rowsOffset + schedule.depth *
                                              getBlockRows(schedule) *
                                              factors.getRowBytes();
  layout.stagingOffset = schedule.stages * layout.stageBytes;
  // Otherwise, room for one tile of the most columns that a consumer can have.
  layout.stagingBytesPerConsumer =
      factors.regroups
          ? getRegroupedRows(schedule) *
                getRegroupedRowBytes(schedule, factors) / getTeamSize(schedule)
          : getStagedRows(schedule) * 2 * kRowBytes;
  layout.scalesOffset = layout.stagingOffset +
                        schedule.consumers * layout.stagingBytesPerConsumer;
  placeScales(layout, schedule, factors);
  layout.barriersOffset =
      layout.scalesOffset + schedule.stages * layout.scalesStageBytes;
  layout.queueOffset =
      layout.barriersOffset + 2 * schedule.stages * kBarrierBytes;
  layout.stopOffset = layout.queueOffset + schedule.queue * kQueueSlots * 4;
  layout.totalBytes = layout.stopOffset + schedule.prefetch * 16;
  return layout;
}
