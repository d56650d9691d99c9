//===- Accumulators.h - wgmma and its registers -----------------*- C++ -*-===//

#ifndef CODEGEN_HOPPER_ACCUMULATORS_H
#define CODEGEN_HOPPER_ACCUMULATORS_H

#include "Codegen/Gpu/GpuBuilder.h"

namespace mlir::moe::hopper {

constexpr int64_t kWarpgroupSize = 128;

/// A consumer's accumulators. Weights are wgmma's A operand and rows its N
/// dimension, which goes down to 8 and follows the rows that a tile really has.
///
/// For each panel, thread `32 w + 4 g + c` holds the products of the weight
/// rows `16 w + 8 half + g` with the rows `8 j + 2 c + e`, for half and e in
/// {0, 1} (PTX ISA, "Register Fragments" under wgmma).
///
/// The registers are declared in PTX and never become LLVM values. wgmma writes
/// them asynchronously, which LLVM cannot express: it would copy and move them
/// across the fences, and ptxas would then serialise every wgmma.
class Accumulators {
public:
  /// Declares the registers; `b` must be in the kernel's entry block.
  Accumulators(GpuBuilder &b, const Schedule &schedule, Type operandType);

  /// Starts the products of one stage, for the first `numRows` rows. They
  /// replace the sums so far unless `accumulate` holds.
  void multiply(Val weightsAddress, Val rowsAddress, int64_t numRows,
                Val accumulate);

  /// Waits until at most `pending` calls of `multiply` are unfinished.
  void wait(int64_t pending);

  /// Reads this thread's product for row `8 j + 2 c + e`.
  Val read(int64_t panel, int64_t half, int64_t j, int64_t e);

private:
  GpuBuilder &b;
  Schedule schedule;
  StringRef typeName;
};

} // namespace mlir::moe::hopper

#endif // CODEGEN_HOPPER_ACCUMULATORS_H
