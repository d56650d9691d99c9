//===- Schedule.h - What follows from a schedule ----------------*- C++ -*-===//
//
// The verifier, the schedule search and the emitters all size a kernel by these
// functions, so a schedule that verifies is one that fits.
//
//===----------------------------------------------------------------------===//

#ifndef MOEDIALECT_MOE_SCHEDULE_H
#define MOEDIALECT_MOE_SCHEDULE_H

#include "MoeDialect/Moe/Factors.h"

namespace mlir::moe {

/// The fields of `#moe.schedule`, for code that varies them.
struct Schedule {
  MatmulUnit unit = MatmulUnit::Fma;
  int64_t rows = 1;
  int64_t step = 1;
  int64_t columns = 1;
  int64_t splits = 1;
  int64_t depth = 1;
  int64_t stages = 1;
  int64_t consumers = 1;
  int64_t teams = 1;
  int64_t blocks = 1;
  int64_t queue = 0;
  int64_t evict = 0;
  int64_t prefetch = 0;
  int64_t discard = 0;

  static Schedule from(ScheduleAttr attr);
  ScheduleAttr toAttr(MLIRContext *context) const;

  /// The numeric field called `name`, or null.
  int64_t *findField(StringRef name);
  static SmallVector<StringRef> getFieldNames();

  /// The fields that apply to the unit, as `name=value`.
  std::string describe() const;

  /// The rule that the schedule breaks by itself, or for `factors`; empty if it
  /// is valid.
  std::string findViolation() const;
  std::string findViolation(const Factors &factors) const;
};

/// The extent of K that each split but the last covers.
int64_t getSplitDepth(const Schedule &schedule, int64_t depth);

/// Whether the epilogue of `op` can do the work of its quantiser.
bool fusesQuantiser(FusedGemmOp op, const Schedule &schedule);

namespace cpu {

bool runs(MatmulUnit unit);

constexpr int64_t kLineBytes = 64;

/// An AMX tile has this many rows of 64 bytes.
constexpr int64_t kTileRows = 16;
/// A block's depth is a multiple of this, which is what AMX takes at a time.
constexpr int64_t kDepthUnit = 32;

/// The weight rows whose sums stay in registers together.
int64_t getPanelRows(MatmulUnit unit, int64_t vectorBits);

} // namespace cpu

namespace hopper {

constexpr int64_t kWarpsPerGroup = 4;

/// The rows of a block of weights: one wgmma's M.
constexpr int64_t kPanelRows = 64;
/// A row of the swizzle.
constexpr int64_t kRowBytes = 128;
/// What the swizzle moves as one.
constexpr int64_t kChunkBytes = 16;
constexpr int64_t kBarrierBytes = 8;

/// A thread holds accumulator rows r and r + 8, so projections that alternate
/// in runs of 8 rows meet in one thread.
constexpr int64_t kInterleave = 8;

constexpr int64_t kCacheBytes = 50'000'000;
constexpr int64_t kCacheLineBytes = 128;
constexpr int64_t kMaxSharedBytes = 232448;
constexpr int64_t kMaxAccumulators = 192;

/// Items in a block's queue: more than any ring lets one role run ahead.
constexpr int64_t kQueueSlots = 64;

/// A block's part of a work item's rows.
int64_t getBlockRows(const Schedule &schedule);

/// The consumers of a block that share a work item.
int64_t getTeamSize(const Schedule &schedule);

/// Whether each warp multiplies by itself, with mma. A wgmma that reads weights
/// from registers takes as long for 8 rows as for 64.
bool multipliesInWarps(const Schedule &schedule, const Factors &factors);

/// The numbers of rows that a block can multiply, in increasing order.
SmallVector<int64_t> listWidths(const Schedule &schedule,
                                const Factors &factors);

/// Panels of weights that one consumer multiplies.
int64_t getPanelsPerConsumer(const Schedule &schedule);

/// Accumulator registers in a consumer thread.
int64_t getNumAccumulators(const Schedule &schedule);

/// The panels' worth of partial sums that it holds besides: 0, 1 or 2.
int64_t getNumPartials(const Schedule &schedule, const Factors &factors);

/// Its registers for all sums and for expanded weights.
int64_t getNumRegisters(const Schedule &schedule, const Factors &factors);

/// The groups of `group` values that a stage reaches into.
int64_t getGroupsPerStage(const Schedule &schedule, int64_t group);

/// The rows that a team regroups at a time, and the bytes of each.
int64_t getRegroupedRows(const Schedule &schedule);
int64_t getRegroupedRowBytes(const Schedule &schedule, const Factors &factors);

/// Rows that pass through a consumer's staging tile at a time; 0 if the
/// schedule stores straight from registers.
int64_t getStagedRows(const Schedule &schedule);

/// Byte offsets in a block's shared memory.
struct SharedLayout {
  int64_t stageBytes;
  /// Within a stage, the rows follow the weights.
  int64_t rowsOffset;
  int64_t stagingOffset;
  int64_t stagingBytesPerConsumer;
  /// Each stage also has a part here: `[panel][group][row]` for the weights'
  /// scales and zeros, then `[group][row]` for the rows' scales.
  int64_t scalesOffset;
  int64_t scalesStageBytes;
  int64_t zerosOffset;
  int64_t inputScalesOffset;
  /// Of one panel and group; 0 for what does not pass through the ring.
  int64_t scaleBytes;
  int64_t zeroBytes;
  /// Of one group.
  int64_t inputScaleBytes;
  int64_t barriersOffset;
  int64_t queueOffset;
  /// The word that stops a prefetch.
  int64_t stopOffset;
  int64_t totalBytes;
};
SharedLayout getSharedLayout(const Schedule &schedule, const Factors &factors);

} // namespace hopper
} // namespace mlir::moe

#endif // MOEDIALECT_MOE_SCHEDULE_H
