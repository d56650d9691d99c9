//===- Schedules.h - The gemm dialect ---------------------------*- C++ -*-===//

#ifndef CODEGEN_GEMM_SCHEDULES_H
#define CODEGEN_GEMM_SCHEDULES_H

#include "MoeDialect/Moe/Moe.h"

namespace mlir::moe {
namespace cpu {
struct Schedule;
} // namespace cpu
namespace simt {
struct Schedule;
} // namespace simt
namespace sm80 {
struct Schedule;
} // namespace sm80
namespace sm90 {
struct Schedule;
} // namespace sm90
} // namespace mlir::moe

#include "MoeDialect/Gemm/GemmDialect.h.inc"
#define GET_ATTRDEF_CLASSES
#include "MoeDialect/Gemm/Schedules.h.inc"

#endif // CODEGEN_GEMM_SCHEDULES_H
