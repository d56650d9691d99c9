//===- Schedule.h - The Sm80 back end's schedule ----------------*- C++ -*-===//

#ifndef CODEGEN_SM80_SCHEDULE_H
#define CODEGEN_SM80_SCHEDULE_H

#include "Codegen/Gemm/Scales.h"
#include "Codegen/Gemm/ScheduleFields.h"
#include "Codegen/Gemm/Schedules.h"
#include "Codegen/Gemm/StageLayout.h"

namespace mlir::moe {
class GemmBackend;
} // namespace mlir::moe

namespace mlir::moe::sm80 {

struct Schedule : GemmTiling {
  int64_t stages = 1;
  int64_t warps = kWarpsPerGroup;
  int64_t warpsM = 1;
  int64_t occupancy = 1;

  static Schedule of(tile::MatmulOp op) {
    return cast<Sm80ScheduleAttr>(op.getSchedule()).getValue();
  }

  static ArrayRef<ScheduleField<Schedule>> getFields();
  static StringRef getUnit() { return "mma"; }
  static bool setUnit(StringRef name) { return name == getUnit(); }
  bool canQuantiseOutput() const { return getFragments().getStagedRows() > 0; }
  /// Whether the shared memory suffices depends on the target, and so is not
  /// among these rules.
  std::string findViolation() const;
  std::string findViolation(const MmaTypes &types) const;
  std::string findViolation(const OperandTypes &operands,
                            const moert::WeightLayout &layout) const;

  int64_t getNumWarpgroups() const { return warps / kWarpsPerGroup; }
  /// Of the warpgroups that have the same rows.
  FragmentLayout getFragments() const {
    return {tileRows / warpsM, tileColumns, getNumWarpgroups() / warpsM};
  }
  /// The numbers of rows that a warp can multiply, in increasing order.
  SmallVector<int64_t> listWidths() const;
  /// A warp multiplies a stage in *parts* of this depth and these many rows,
  /// and loads each part's operands while the one before it runs.
  static int64_t getPartDepth(const MmaTypes &types);
  static int64_t getPartRows(const MmaTypes &types);
  /// A thread's registers for its sums and its operands.
  int64_t getNumRegisters(const MmaTypes &types) const;
  /// Whether those leave none for what an epilogue could prepare meanwhile.
  bool isCrowded(const MmaTypes &types) const;
  /// What a block can have of its multiprocessor's.
  int64_t getSharedRoom(const moert::GpuArch &arch) const;
};

/// Sizes and offsets in bytes. The stages come first, and an epilogue stages
/// its results in the one that its tile has just emptied.
struct SharedLayout : StageLayout {
  SharedLayout(const Schedule &schedule, const MmaTypes &types);

  /// For each warpgroup.
  int64_t stagingBytes;
  /// A stage's scales follow its rows.
  int64_t scalesOffset;
  ScaleLayout scales;
  int64_t stageStride;
  int64_t schedulerOffset;
  int64_t totalBytes;
};

const GemmBackend &getBackend();

} // namespace mlir::moe::sm80

#endif // CODEGEN_SM80_SCHEDULE_H
