//===- Playback.h - Repeating what a rank has received ----------*- C++ -*-===//

#ifndef MOERUNTIME_PLAYBACK_H
#define MOERUNTIME_PLAYBACK_H

#include "MoeRuntime/Communicator.h"

#include <array>
#include <optional>

namespace moert {

/// Keeps what arrives in some forwards, so that a rank can repeat them without
/// the others. A repeated forward only copies on the device, so it can be
/// captured. There is no peer memory.
class Playback : public Communicator {
public:
  Playback(Device &device, Communicator &real) : device(device), real(real) {}

  /// The next forward runs with the other ranks, and is kept.
  void keepNext();
  /// The next forward repeats the kept one with this index.
  void repeat(size_t forward);

  int getRank() const override { return real.getRank(); }
  int getSize() const override { return real.getSize(); }
  Status beginChunk(int64_t groupTokens) override;
  Status endForward() override;
  Status pulse() override { return real.pulse(); }
  Status start(const Collective &collective) override;
  Status await(int half) override;
  Status readCounts(const void *from, int32_t *to) override;
  Result<Buffer> openSymmetricMemory(size_t) override;

private:
  /// The result of a transfer, on the device, or counts that the host has read.
  struct Arrival {
    Buffer copy;
    size_t bytes = 0;
    std::vector<int32_t> counts;
  };
  /// A transfer that has started, and the arrival that is to keep it.
  struct Pending {
    const void *target;
    size_t arrival;
  };

  Device &device;
  Communicator &real;
  /// Those of all kept forwards, and where each forward's begin.
  std::vector<Arrival> arrivals;
  std::vector<size_t> starts;
  std::array<std::vector<Pending>, kNumHalves> pending;
  /// The next arrival to repeat; absent while a forward is kept.
  std::optional<size_t> next;
};

} // namespace moert

#endif // MOERUNTIME_PLAYBACK_H
