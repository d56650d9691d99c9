//===- Schedule.h - What follows from a schedule ----------------*- C++ -*-===//
//
// The verifier, the schedule search and the emitters all size a kernel by these
// functions, so a schedule that verifies is one that fits.
//
//===----------------------------------------------------------------------===//

#ifndef MOEDIALECT_MOE_SCHEDULE_H
#define MOEDIALECT_MOE_SCHEDULE_H

#include "MoeDialect/Moe/Moe.h"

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

  static Schedule from(ScheduleAttr attr);
  ScheduleAttr toAttr(MLIRContext *context) const;

  /// The numeric field called `name`, or null.
  int64_t *findField(StringRef name);

  /// The rule that the schedule breaks; empty if it is valid.
  std::string findViolation() const;
};

/// The extent of K that each split but the last covers.
int64_t getSplitDepth(ScheduleAttr schedule, int64_t depth);

namespace hopper {

/// A block of weights: one wgmma's M, by the K that fills a swizzled row.
constexpr int64_t kPanelRows = 64;
constexpr int64_t kBlockDepth = 64;
constexpr int64_t kRowBytes = 128;
constexpr int64_t kBlockBytes = kPanelRows * kRowBytes;

/// A thread holds accumulator rows r and r + 8, so projections that alternate
/// in runs of 8 rows meet in one thread.
constexpr int64_t kInterleave = 8;

constexpr int64_t kMaxSharedBytes = 232448;
constexpr int64_t kMaxAccumulators = 192;

/// Panels of weights that one consumer multiplies.
int64_t getPanelsPerConsumer(const Schedule &schedule);

/// Accumulator registers in a consumer thread.
int64_t getNumAccumulators(const Schedule &schedule);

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
  int64_t barriersOffset;
  int64_t totalBytes;
};
SharedLayout getSharedLayout(const Schedule &schedule);

} // namespace hopper
} // namespace mlir::moe

#endif // MOEDIALECT_MOE_SCHEDULE_H
