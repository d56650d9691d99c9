//===- Prefetch.h - Weights that may soon be wanted -------------*- C++ -*-===//
//
// Memory is idle while tokens are routed and sorted. Meanwhile a GEMM's blocks
// bring the start of the weights into L2, which is where their work list will
// start. They share out one range, so a few of them then run from the cache
// while the others keep memory busy. They keep to the memory's rate, as a burst
// would hold up the loads of the kernels that they are waiting for.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_SM90_PREFETCH_H
#define CODEGEN_SM90_PREFETCH_H

#include "Codegen/Gpu/GpuBuilder.h"

namespace mlir::moe::sm90 {

class Prefetch {
public:
  /// `stop` is the address of a word of shared memory.
  Prefetch(GpuBuilder &b, Val stop, int64_t l2Bytes)
      : b(b), stop(stop), l2Bytes(l2Bytes) {}

  /// All threads call these two, with a barrier in between, before they wait
  /// for the previous kernel.
  void initialise();
  void emit(Value weights);

private:
  void fetchUntilStopped(Value weights);

  GpuBuilder &b;
  Val stop;
  int64_t l2Bytes;
};

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_PREFETCH_H
