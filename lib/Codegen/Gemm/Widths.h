//===- Widths.h - A mainloop for each number of rows ------------*- C++ -*-===//

#ifndef CODEGEN_GEMM_WIDTHS_H
#define CODEGEN_GEMM_WIDTHS_H

#include "Codegen/Builder/KernelBuilder.h"

namespace mlir::moe {

/// The numbers of rows up to `most` that a kernel can multiply, in increasing
/// order.
SmallVector<int64_t> listWidths(int64_t most, int64_t step, int64_t narrowest);

/// Runs `multiply` for the least of `widths` that has room for `numRows`, which
/// it finds by bisection.
Vals chooseWidth(Val numRows, ArrayRef<int64_t> widths,
                 function_ref<Vals(int64_t width)> multiply);

} // namespace mlir::moe

#endif // CODEGEN_GEMM_WIDTHS_H
