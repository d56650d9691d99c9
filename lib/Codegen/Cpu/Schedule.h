//===- Schedule.h - The CPU back end's schedule -----------------*- C++ -*-===//

#ifndef CODEGEN_CPU_SCHEDULE_H
#define CODEGEN_CPU_SCHEDULE_H

#include "Codegen/Gemm/ScheduleFields.h"
#include "Codegen/Gemm/Schedules.h"
#include "MoeDialect/Tile/Tile.h"

namespace mlir::moe {
class GemmBackend;
} // namespace mlir::moe

namespace mlir::moe::cpu {

constexpr int64_t kLineBytes = 64;
/// An AMX tile has this many rows of 64 bytes.
constexpr int64_t kTileRows = 16;
/// A cache block's depth is a multiple of this, which is what AMX takes at a
/// time.
constexpr int64_t kDepthUnit = 32;

constexpr int64_t kMostGemvRows = 4;

struct Schedule : GemmTiling {
  CpuUnit unit = CpuUnit::Simd;
  /// Whether a kernel of Gemv.h takes the place of the cache blocking. The unit
  /// then only gives the layout.
  int64_t gemv = 0;

  static Schedule of(tile::MatmulOp op) {
    return cast<CpuScheduleAttr>(op.getSchedule()).getValue();
  }

  static ArrayRef<ScheduleField<Schedule>> getFields();
  StringRef getUnit() const { return stringifyCpuUnit(unit); }
  bool setUnit(StringRef name);
  static bool canQuantiseOutput() { return true; }
  std::string findViolation() const;
  std::string findViolation(const OperandTypes &types,
                            const moert::WeightLayout &layout) const;
  std::string findGemvViolation(const OperandTypes &types) const;

  /// The weight rows whose sums stay in registers together.
  int64_t getPanelRows(int64_t vectorBits) const;
  /// The f32 values in a vector of the machine that `op` has its layout for.
  static int64_t getLanes(tile::MatmulOp op);
  /// Only x86 gets vectors of over 128 bits.
  static bool hasAvx2(tile::MatmulOp op) { return getLanes(op) >= 8; }
  /// Every CPU with one of the other units has it.
  static bool hasVnni(tile::MatmulOp op) {
    return of(op).unit != CpuUnit::Simd;
  }
  moert::WeightLayout getLayout(const OperandTypes &types,
                                int64_t vectorBits) const;
};

const GemmBackend &getBackend();

} // namespace mlir::moe::cpu

#endif // CODEGEN_CPU_SCHEDULE_H
