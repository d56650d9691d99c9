//===- ModuleAbi.h - Between generated code and the runtime -----*- C++ -*-===//
//
// A compiled module defines two symbols and refers to none: it reaches the
// runtime through a table of functions. Changing anything here, or the meaning
// of a manifest key, needs a new `kModuleVersion`.
//
//===----------------------------------------------------------------------===//

#ifndef MOERUNTIME_MODULEABI_H
#define MOERUNTIME_MODULEABI_H

#include <cstddef>
#include <cstdint>

namespace moert {

constexpr int64_t kModuleVersion = 1;
constexpr int64_t kTensorMapBytes = 128;

/// Called by every worker. `arguments` points at a pointer to each argument.
/// `nextItem` starts at 0 and is shared by the workers.
using CpuKernel = void (*)(void **arguments, int32_t *nextItem);

/// No call returns a status. The runtime keeps the first error, skips the calls
/// that follow, and reports it when the forward returns.
struct RuntimeCalls {
  void (*launchCpu)(RuntimeCalls *, CpuKernel kernel, int32_t maxWorkers,
                    void **arguments);
  /// `kernel` is a position in the manifest's `gpu_kernels`.
  void (*launchGpu)(RuntimeCalls *, int32_t kernel, int32_t blocks,
                    void **arguments);
  /// `sizes` holds the three dimensions of a `tile.tensor_map`, then its box.
  void (*encodeTensorMap)(RuntimeCalls *, void *map, void *buffer,
                          const int64_t *sizes);
};

/// Does nothing for 0 tokens. `weights` follows the manifest's order.
using Forward = void (*)(RuntimeCalls *, int32_t numTokens, const void *input,
                         void *output, void *workspace, void *const *weights);

/// A `Forward`, and the manifest as a C string of JSON.
constexpr const char *kForwardSymbol = "moe_entry";
constexpr const char *kManifestSymbol = "moe_manifest";

} // namespace moert

#endif // MOERUNTIME_MODULEABI_H
