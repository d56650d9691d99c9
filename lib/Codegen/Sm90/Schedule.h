//===- Schedule.h - The Sm90 back end's schedule ----------------*- C++ -*-===//
//
// The verifier, the search and the emitters all size a kernel by these
// functions and by `SharedLayout`, so a schedule that verifies also fits.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_SM90_SCHEDULE_H
#define CODEGEN_SM90_SCHEDULE_H

#include "Codegen/Gemm/MmaTypes.h"
#include "Codegen/Gemm/ScheduleFields.h"
#include "Codegen/Gemm/Schedules.h"

namespace mlir::moe {
class GemmBackend;
} // namespace mlir::moe

namespace mlir::moe::sm90 {

/// In one thread, for accumulators and dequantised weights.
constexpr int64_t kMaxAccumulators = 192;
/// A wgmma that reads weights from registers takes as long for 8 rows as for
/// 64, so up to this many rows meet them through mma.sync.
constexpr int64_t kMaxMmaRows = 48;
/// What each thread of a block of three warpgroups starts with.
constexpr int64_t kEntryRegisters = 168;

/// The architecture whose limits a schedule keeps to.
const moert::GpuArch &getArch();

/// Whether TMA can bring such weights into a stage as the consumers need them.
inline bool takesByTma(const MmaTypes &types) {
  return !types.inPlace || !types.dequantises();
}

struct Schedule : GemmTiling {
  /// Whether each warp multiplies by itself, with mma.sync, in place of wgmma.
  bool usesMmaSync = false;
  int64_t stages = 1;
  int64_t consumers = 1;
  int64_t pingPong = 0;
  int64_t consumerRegisters = 0;
  int64_t rowsAsA = 0;
  int64_t lookahead = 0;

  static Schedule of(tile::MatmulOp op) {
    return cast<Sm90ScheduleAttr>(op.getSchedule()).getValue();
  }

  static ArrayRef<ScheduleField<Schedule>> getFields();
  StringRef getUnit() const { return usesMmaSync ? "mma" : "wgmma"; }
  bool setUnit(StringRef name);
  bool canQuantiseOutput() const { return getFragments().getStagedRows() > 0; }
  std::string findViolation() const;
  std::string findViolation(const MmaTypes &types) const;
  std::string findViolation(const OperandTypes &operands,
                            const moert::WeightLayout &layout) const;

  /// The consumers that share a tile.
  int64_t getConsumersPerTile() const { return pingPong ? 1 : consumers; }
  FragmentLayout getFragments() const {
    return {getBlockRows(), tileColumns, getConsumersPerTile(), rowsAsA != 0};
  }
  /// The numbers of rows that a block can multiply, in increasing order.
  SmallVector<int64_t> listWidths() const;
  /// The sets of partial sums that a consumer holds beside its
  /// accumulators: 0, 1 or 2.
  int64_t getNumPartials(const MmaTypes &types) const;
  /// A consumer thread's registers for all sums and for dequantised weights.
  int64_t getNumRegisters(const MmaTypes &types) const;
};

const GemmBackend &getBackend();

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_SCHEDULE_H
