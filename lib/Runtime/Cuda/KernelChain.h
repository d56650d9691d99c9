//===- KernelChain.h - A CUDA graph of kernels in a row ---------*- C++ -*-===//
//
// It is built node by node. A stream capture, in any mode, would fail another
// thread's cudaDeviceSynchronize.
//
//===----------------------------------------------------------------------===//

#ifndef RUNTIME_CUDA_KERNELCHAIN_H
#define RUNTIME_CUDA_KERNELCHAIN_H

#include "Runtime/Cuda/Driver.h"

namespace moert::cuda {

/// Needs a driver that has `addEdges`. The functions return a `CUresult`. If it
/// is destroyed while it runs, the driver frees it once it has finished.
class KernelChain {
public:
  explicit KernelChain(const Driver &driver) : driver(driver) {}
  KernelChain(const KernelChain &) = delete;
  ~KernelChain();

  /// After its first launch, a chain can only be given the same kernels again,
  /// with other blocks and arguments. Launches so far keep theirs.
  void rewind() { numAppended = 0; }
  /// Copies the arguments. A kernel that `startsEarly` waits for its
  /// predecessor itself.
  int append(const LaunchConfig &config, Handle function, void **arguments,
             bool startsEarly);
  int launch(Handle stream);

private:
  struct Node {
    Handle handle;
    Handle function;
  };

  int add(const KernelNode &kernel, bool startsEarly);

  const Driver &driver;
  Handle graph = nullptr;
  Handle executable = nullptr;
  std::vector<Node> nodes;
  size_t numAppended = 0;
};

/// Appends a forward's kernels to `chain`, and runs nothing. `executor` must be
/// from `loadExecutor`, and of one rank.
Status recordForward(Executor &executor, const ForwardArguments &arguments,
                     KernelChain &chain);

} // namespace moert::cuda

#endif // RUNTIME_CUDA_KERNELCHAIN_H
