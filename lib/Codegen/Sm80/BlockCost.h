//===- BlockCost.h - The cycles of Sm80 blocks ------------------*- C++ -*-===//

#ifndef CODEGEN_SM80_BLOCKCOST_H
#define CODEGEN_SM80_BLOCKCOST_H

#include "Codegen/Gemm/CostModel.h"
#include "Codegen/Sm80/Schedule.h"

namespace mlir::moe::sm80 {

BlockCost estimateBlocks(const Schedule &schedule, const Workload &work,
                         const moert::GpuDevice &device);

} // namespace mlir::moe::sm80

#endif // CODEGEN_SM80_BLOCKCOST_H
