//===- Wgmma.h - A consumer's accumulators and MMAs -------------*- C++ -*-===//

#ifndef CODEGEN_SM90_WGMMA_H
#define CODEGEN_SM90_WGMMA_H

#include "Codegen/Gemm/Sums.h"
#include "Codegen/Sm90/Schedule.h"

namespace mlir::moe::sm90 {

/// The sums, and the wgmma that add to them.
class Accumulators : public Sums {
public:
  /// Declares the registers; `b` must be in the kernel's entry block.
  Accumulators(GpuBuilder &b, const Schedule &schedule, const MmaTypes &types);

  /// One wgmma: 32 bytes of each row, from `depth` within the stage on.
  struct Step {
    int64_t set;
    int64_t depth;
    /// The weights, if they are in registers.
    Vals fragment;
  };
  /// Steps that are waited for together.
  struct Batch {
    Val weightsAddress;
    Val rowsAddress;
    int64_t numRows;
    SmallVector<Step> steps{};
  };

  /// Starts a batch. It replaces the sums so far unless `accumulate` holds.
  void multiply(const Batch &batch, Val accumulate);
  /// Starts a batch of one set, which replaces a set of partial sums.
  void multiplyInto(int64_t partial, const Batch &batch);
  /// Adds the partial sums of B's rows from `8 j` on to a set's sums, times
  /// the four `scales`, in the order (half, e).
  void promote(int64_t partial, int64_t numRows, int64_t set, int64_t j,
               ArrayRef<Val> scales);

private:
  void issue(const Batch &batch, Val accumulate,
             function_ref<ptx::Registers(int64_t set)> getTarget);
  ptx::Registers getPartials(int64_t numRows) const;

  Schedule schedule;
};

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_WGMMA_H
