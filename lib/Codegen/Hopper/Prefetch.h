//===- Prefetch.h - Weights that may soon be wanted -------------*- C++ -*-===//
//
// Memory is idle while tokens are routed and sorted. Meanwhile a product's
// blocks bring the start of the weights into L2, which is where their work list
// will start. They share out one range, so a few of them then run from the
// cache while the others keep memory busy. They keep to the memory's rate, as a
// burst would hold up the loads of the kernels that they are waiting for.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_HOPPER_PREFETCH_H
#define CODEGEN_HOPPER_PREFETCH_H

#include "Codegen/Gpu/GpuBuilder.h"

namespace mlir::moe::hopper {

class Prefetch {
public:
  /// `stop` is the address of a word of shared memory.
  Prefetch(GpuBuilder &b, Val stop) : b(b), stop(stop) {}

  /// All threads call these two, with a barrier in between, before they wait
  /// for the previous kernel.
  void initialise();
  void emit(Value weights);

private:
  void fetchUntilStopped(Value weights);

  GpuBuilder &b;
  Val stop;
};

} // namespace mlir::moe::hopper

#endif // CODEGEN_HOPPER_PREFETCH_H
