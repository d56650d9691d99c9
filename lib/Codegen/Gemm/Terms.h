//===- Terms.h - Weights of f32 as sums of bf16 -----------------*- C++ -*-===//
//
// The 24 bits of an f32 are exactly the sum of three bf16, and a bf16 row times
// each of them is exact in f32. So three MMAs multiply what one of f32 would.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_GEMM_TERMS_H
#define CODEGEN_GEMM_TERMS_H

#include "Codegen/Gpu/GpuBuilder.h"

namespace mlir::moe {

/// The MMA's A operands for 16 values of K, the smallest term first. They are
/// those from `column` on of a panel's swizzled slice of f32, which lies
/// `offset` bytes past `address`.
SmallVector<Vals> loadTerms(GpuBuilder &b, Val address, int64_t offset,
                            int64_t column);

} // namespace mlir::moe

#endif // CODEGEN_GEMM_TERMS_H
