//===- Playback.cpp - Repeating what a rank has received ------------------===//

#include "MoeRuntime/Playback.h"

#include <algorithm>
#include <numeric>

using namespace moert;

void Playback::keepNext() {
  starts.push_back(arrivals.size());
  next.reset();
}

void Playback::repeat(size_t forward) { next = starts[forward]; }

Status Playback::beginChunk(int64_t groupTokens) {
  return next ? pulse() : real.beginChunk(groupTokens);
}

Status Playback::endForward() { return next ? Status() : real.endForward(); }

static int64_t countIncomingRows(const Collective &collective, int ranks) {
  if (collective.kind == CollectiveKind::AllToAll)
    return std::accumulate(collective.incoming, collective.incoming + ranks,
                           int64_t{0});
  return collective.rows *
         (collective.kind == CollectiveKind::AllGather ? ranks : 1);
}

Status Playback::start(const Collective &collective) {
  for (int32_t index = 0; index < collective.numTransfers; ++index) {
    const Transfer &transfer = collective.transfers[index];
    if (next) {
      const Arrival &arrival = arrivals[(*next)++];
      MOE_TRY(device.copy(transfer.target, arrival.copy.get(), arrival.bytes));
      continue;
    }
    pending[collective.half].push_back({transfer.target, arrivals.size()});
    Arrival &arrival = arrivals.emplace_back();
    arrival.bytes =
        countIncomingRows(collective, getSize()) * getRowBytes(transfer);
    MOE_ASSIGN(arrival.copy,
               device.allocate(arrival.bytes, "what a rank has received"));
  }
  return next ? Status() : real.start(collective);
}

Status Playback::await(int half) {
  if (next)
    return {};
  MOE_TRY(real.await(half));
  for (const Pending &own : std::exchange(pending[half], {})) {
    const Arrival &arrival = arrivals[own.arrival];
    MOE_TRY(device.copy(arrival.copy.get(), own.target, arrival.bytes));
  }
  return {};
}

Status Playback::readCounts(const void *from, int32_t *to) {
  if (next) {
    std::copy_n(arrivals[(*next)++].counts.begin(), getSize(), to);
    return {};
  }
  MOE_TRY(real.readCounts(from, to));
  arrivals.emplace_back().counts.assign(to, to + getSize());
  return {};
}

Result<Buffer> Playback::openSymmetricMemory(size_t) {
  return fail("a rank that runs alone has no peer memory");
}
