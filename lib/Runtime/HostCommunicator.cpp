//===- HostCommunicator.cpp - Collectives on a CPU ------------------------===//
//
// Data moves only when it is awaited. That is the latest that a GPU could move
// it, so a buffer that is reused too early gives a wrong result here.
//
//===----------------------------------------------------------------------===//

#include "Runtime/GroupCommunicator.h"

#include <array>
#include <cstring>
#include <unistd.h>

using namespace moert;

namespace {

class HostCommunicator : public GroupCommunicator {
public:
  using GroupCommunicator::GroupCommunicator;

  Status start(const Collective &collective) override;
  Status await(int half) override;

private:
  /// With copies of what the collective points at.
  struct Started {
    Collective collective;
    std::vector<Transfer> transfers;
    std::vector<int32_t> outgoing, incoming;
  };

  Status move(const Collective &collective, const Transfer &transfer);

  Result<std::string> publish(void *memory) override {
    if (!group.sharesMemory())
      return fail("peer memory on a CPU needs ranks that are threads");
    return std::string(reinterpret_cast<char *>(&memory), sizeof(memory));
  }
  Result<Buffer> reach(const std::string &published) override {
    void *memory = nullptr;
    std::memcpy(static_cast<void *>(&memory), published.data(), sizeof(memory));
    return Buffer(memory, [](void *) {});
  }
  SymmetricHeader makeHeader() override {
    auto pause = [](SymmetricHeader *header) {
      usleep(50);
      header->abandoned = !static_cast<Group *>(header->context)->check().ok();
    };
    return {0, 0, pause, &group};
  }

  std::array<std::vector<Started>, kNumHalves> started;
};

} // namespace

Status HostCommunicator::start(const Collective &collective) {
  auto copy = [](const auto *values, int count) {
    return std::vector(values, values + (values ? count : 0));
  };
  started[collective.half].push_back(
      {collective, copy(collective.transfers, collective.numTransfers),
       copy(collective.outgoing, getSize()),
       copy(collective.incoming, getSize())});
  return {};
}

Status HostCommunicator::await(int half) {
  for (Started &own : std::exchange(started[half], {})) {
    own.collective.outgoing = own.outgoing.data();
    own.collective.incoming = own.incoming.data();
    for (const Transfer &transfer : own.transfers)
      MOE_TRY(move(own.collective, transfer));
  }
  return {};
}

static std::string describe(const Collective &collective,
                            const Transfer &transfer) {
  constexpr const char *kNames[] = {"all_reduce", "all_gather",
                                    "reduce_scatter", "all_to_all"};
  std::string rows = collective.kind == CollectiveKind::AllToAll
                         ? ""
                         : std::to_string(collective.rows) + " ";
  return fail(kNames[static_cast<int>(collective.kind)], " of ", rows,
              "rows of ", transfer.rowElements, " ",
              nameOf(static_cast<DType>(transfer.type)))
      .message;
}

Status HostCommunicator::move(const Collective &collective,
                              const Transfer &transfer) {
  CollectiveKind kind = collective.kind;
  bool isRagged = kind == CollectiveKind::AllToAll;
  size_t rowBytes = getRowBytes(transfer);
  const auto *from = static_cast<const char *>(transfer.source);
  std::vector<std::string> parts;
  for (int rank = 0; rank < getSize(); ++rank) {
    int64_t rows = isRagged ? collective.outgoing[rank] : collective.rows;
    parts.emplace_back(from, rows * rowBytes);
    if (isRagged || kind == CollectiveKind::ReduceScatter)
      from += rows * rowBytes;
  }
  std::string what = describe(collective, transfer);
  MOE_ASSIGN(parts, group.exchange(what, std::move(parts)));
  for (int rank = 0; rank < getSize(); ++rank)
    if (size_t rows = isRagged ? collective.incoming[rank] : collective.rows;
        parts[rank].size() != rows * rowBytes)
      return fail("in ", what, ", rank ", rank, " sent ",
                  parts[rank].size() / rowBytes, " rows where ", rows,
                  " were expected");

  if (kind == CollectiveKind::AllReduce ||
      kind == CollectiveKind::ReduceScatter) {
    addUp(parts, static_cast<DType>(transfer.type),
          collective.rows * transfer.rowElements, transfer.target);
    return {};
  }
  auto *to = static_cast<char *>(transfer.target);
  for (const std::string &part : parts)
    to += part.copy(to, part.size());
  return {};
}

std::unique_ptr<Communicator> moert::makeHostCommunicator(Device &cpu,
                                                          Group &group) {
  return std::make_unique<HostCommunicator>(cpu, group);
}
