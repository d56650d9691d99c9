//===- ModuleAbi.h - Between generated code and the runtime -----*- C++ -*-===//
//
// A compiled module defines two symbols and refers only to the C library: it
// reaches the runtime through a table of functions. Stored modules rely on all
// of this and on the manifest's keys. So structs grow only at their ends, a new
// key has a default, and what an older runtime would misread needs a new
// `kModuleVersion`, beside which the old ones stay readable.
//
//===----------------------------------------------------------------------===//

#ifndef MOERUNTIME_MODULEABI_H
#define MOERUNTIME_MODULEABI_H

#include <cstddef>
#include <cstdint>

namespace moert {

constexpr int64_t kModuleVersion = 1;
constexpr int64_t kTensorMapBytes = 128;
constexpr size_t kMaxTensorMapRank = 5;

/// Called by every worker. `arguments` points at a pointer to each argument.
/// `nextItem` starts at 0 and is shared by the workers.
using CpuKernel = void (*)(void **arguments, int32_t *nextItem);

/// Each is the `tile` op of its name.
enum class CollectiveKind : int32_t {
  AllReduce,
  AllGather,
  ReduceScatter,
  AllToAll,
  SendRows,
  ReturnRows
};

/// One buffer's part in a collective.
struct Transfer {
  const void *source;
  void *target;
  int64_t rowElements;
  /// A `DType`.
  int64_t type;
};

/// No call returns a status. The runtime keeps the first error, skips the calls
/// that follow, and reports it when the forward returns.
struct RuntimeCalls {
  void (*launchCpu)(RuntimeCalls *, CpuKernel kernel, int32_t maxWorkers,
                    void **arguments);
  /// `kernel` is a position in the manifest's `gpu_kernels`.
  void (*launchGpu)(RuntimeCalls *, int32_t kernel, int32_t blocks,
                    void **arguments);
  /// `sizes` holds the three dimensions of a `tile.tensor_map`, then its box,
  /// then 1 if it is linear.
  void (*encodeTensorMap)(RuntimeCalls *, void *map, void *buffer,
                          const int64_t *sizes);
  void (*startCollective)(RuntimeCalls *, CollectiveKind kind, int32_t rows,
                          int32_t numTransfers, const Transfer *transfers);
  /// Waits for the collectives that this chunk, or this half, has started.
  void (*await)(RuntimeCalls *);
  int32_t (*readCounts)(RuntimeCalls *, const void *outgoing,
                        const void *incoming);
  /// `encodeTensorMap` for `rank` dimensions, with their strides after the
  /// rest.
  void (*encodeStridedTensorMap)(RuntimeCalls *, void *map, void *buffer,
                                 int32_t rank, const int64_t *sizes);
  /// Comes before the `await` of a `tile.await` that is yielding.
  void (*yield)(RuntimeCalls *);
};

/// Those but the first have a frame without tokens.
enum class Task : int32_t { Forward, Pack, Unpack };

/// What one chunk of a forward works on.
struct Frame {
  int32_t numTokens;
  /// The largest `numTokens` of any rank, which is at least 1.
  int32_t groupTokens;
  int32_t rank;
  /// The layer's arguments, then its results.
  void *const *tensors;
  void *workspace;
  /// The manifest's weights or its parameters, whichever it has, in order.
  void *const *weights;
  void *symmetricMemory;
  Task task;
};

using Forward = void (*)(RuntimeCalls *, const Frame *);

/// A `Forward`, and the manifest as a C string of JSON.
constexpr const char *kForwardSymbol = "moe_entry";
constexpr const char *kManifestSymbol = "moe_manifest";

/// The sources of the two weights that `moe.place` uses.
constexpr const char *kReplicasState = "replicas";
constexpr const char *kLoadsState = "loads";

/// The start of a rank's symmetric memory. A `SymmetricPeer` for each rank
/// follows.
struct alignas(32) SymmetricHeader {
  /// The signals that this rank has given.
  int32_t epoch;
  /// Ends every wait once it is not 0.
  int32_t abandoned;
  /// On a CPU, a kernel calls it while it waits.
  void (*pause)(SymmetricHeader *);
  void *context;
};

struct alignas(32) SymmetricPeer {
  /// From this rank's symmetric memory to that rank's, in bytes.
  int64_t distance;
  /// That rank's epoch, which it writes here.
  int32_t epoch;
  /// The tokens that this rank has written to that one.
  uint32_t rowsSent;
};

constexpr int64_t getSymmetricHeaderBytes(int64_t numRanks) {
  return sizeof(SymmetricHeader) + numRanks * sizeof(SymmetricPeer);
}

} // namespace moert

#endif // MOERUNTIME_MODULEABI_H
