//===- Schedule.h - The schedule of plain GPU GEMMs -------------*- C++ -*-===//

#ifndef CODEGEN_SIMT_SCHEDULE_H
#define CODEGEN_SIMT_SCHEDULE_H

#include "Codegen/Gemm/ScheduleFields.h"

namespace mlir::moe {
class GemmBackend;
} // namespace mlir::moe

namespace mlir::moe::simt {

struct Schedule : GemmTiling {
  static ArrayRef<ScheduleField<Schedule>> getFields();
  static StringRef getUnit() { return "fma"; }
  static bool setUnit(StringRef name) { return name == getUnit(); }
  static bool canQuantiseOutput() { return true; }
  std::string findViolation() const;
  /// Its loops read any types, in any layout.
  static std::string findViolation(const OperandTypes &,
                                   const moert::WeightLayout &) {
    return {};
  }
};

const GemmBackend &getBackend();

} // namespace mlir::moe::simt

#endif // CODEGEN_SIMT_SCHEDULE_H
