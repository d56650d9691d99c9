//===- MicroKernels.h - Sums that stay in a CPU's registers -----*- C++ -*-===//

#ifndef CODEGEN_CPU_MICROKERNELS_H
#define CODEGEN_CPU_MICROKERNELS_H

#include "Codegen/Builder/TileBuilder.h"
#include "Codegen/Cpu/Schedule.h"

namespace mlir::moe::cpu {

/// A few rows times one panel of weights, over a range of K.
struct MicroTile {
  int64_t numRows;
  /// Neighbouring rows of the type `MicroKernel::getRowType`, zero past K's
  /// end.
  Value rows;
  int64_t rowBytes;
  /// The packed weights at the range's start, and the range's length.
  Value weights;
  Val depth;
  /// The address of the f32 sums of a row, from one of the panel's columns on.
  function_ref<Value(int64_t row, int64_t column)> sums;
  int64_t sumRowBytes;
  /// What a vector of those sums lacks, if they are of integers.
  function_ref<Val(int64_t row, int64_t column)> scales;
  /// Called for each `bytes` of weights, with how many came before.
  function_ref<void(Val before, int64_t bytes)> prefetch;
};

/// The innermost loop, for one unit.
class MicroKernel {
public:
  static std::unique_ptr<MicroKernel> create(TileBuilder &b, tile::MatmulOp op);
  virtual ~MicroKernel() = default;

  /// f32, bf16, i16 or i8.
  virtual Type getRowType() const = 0;
  /// `numRows` must be a multiple of this. Rows that do not exist may hold
  /// anything.
  virtual int64_t getRowUnit() const { return 1; }

  /// Comes before and after a tile's calls of `accumulate`.
  virtual void begin() {}
  virtual void end() {}
  virtual void accumulate(const MicroTile &tile) = 0;
};

/// Memory on the stack of the function that `b` is in.
Value allocateLocal(KernelBuilder &b, int64_t bytes);

/// Keeps LLVM from reusing the value of an earlier load. It costs no
/// instruction on x86.
void forgetLoads(KernelBuilder &b);

/// An address in the weights of `op`. Indices that are left out are 0.
Value locateWeights(KernelBuilder &b, tile::MatmulOp op, Vals indices);

/// Into L2.
void prefetch(KernelBuilder &b, Value address);

} // namespace mlir::moe::cpu

#endif // CODEGEN_CPU_MICROKERNELS_H
