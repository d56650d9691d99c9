//===- Communicator.h - Moving data between ranks ---------------*- C++ -*-===//

#ifndef MOERUNTIME_COMMUNICATOR_H
#define MOERUNTIME_COMMUNICATOR_H

#include "MoeRuntime/Device.h"
#include "MoeRuntime/Group.h"

namespace moert {

struct Collective {
  /// Not `SendRows` or `ReturnRows`, which arrive as `AllToAll`.
  CollectiveKind kind;
  /// These and the counts live only while it starts.
  const Transfer *transfers;
  int32_t numTransfers;
  /// As on the `tile` op; for `AllToAll`, the rows to and from each rank.
  int64_t rows;
  const int32_t *outgoing;
  const int32_t *incoming;
  /// Of a pipelined chunk, the half that starts it; else 0.
  int half = 0;
};

constexpr int kNumHalves = 2;

inline size_t getRowBytes(const Transfer &transfer) {
  return transfer.rowElements * sizeOf(static_cast<DType>(transfer.type));
}

/// A device's way to the other ranks' devices.
class Communicator {
public:
  virtual ~Communicator() = default;

  virtual int getRank() const = 0;
  virtual int getSize() const = 0;

  /// A chunk of a forward starts. Fails once the ranks have stopped.
  virtual Status beginChunk(int64_t groupTokens) = 0;
  /// The last chunk has been enqueued.
  virtual Status endForward() { return {}; }
  /// The rank has made progress. Fails once the ranks have stopped.
  virtual Status pulse() = 0;

  /// Starts after the device's earlier work. Work after `await` follows what
  /// `half` has started.
  virtual Status start(const Collective &collective) = 0;
  virtual Status await(int half) = 0;
  /// Copies a number for each rank to the host, waiting for the device.
  virtual Status readCounts(const void *from, int32_t *to) = 0;

  /// Zeroed symmetric memory, which all ranks can write to, with its header set
  /// up. All ranks call it together, and release it together.
  virtual Result<Buffer> openSymmetricMemory(size_t bytes) = 0;
};

/// A loopback communicator stands in for all other ranks, so that rank 0's
/// kernels can be timed alone. It hands that rank its own tokens as if they
/// came from the others, whose experts they chose. The results mean nothing.
/// The first forward of each size must not be captured.
std::unique_ptr<Communicator> makeLoopback(Device &device,
                                           const Manifest &manifest);

} // namespace moert

#endif // MOERUNTIME_COMMUNICATOR_H
