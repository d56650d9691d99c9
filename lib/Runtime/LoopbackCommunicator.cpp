//===- LoopbackCommunicator.cpp - One rank without the others -------------===//

#include "MoeRuntime/Communicator.h"

#include <cstring>
#include <map>

using namespace moert;

namespace {

class LoopbackCommunicator : public Communicator {
public:
  LoopbackCommunicator(Device &device, const Manifest &manifest)
      : device(device), mesh(manifest.mesh) {
    for (const WeightRecipe &recipe : manifest.weights)
      if (recipe.shape.size() == 3 && recipe.layout)
        slots = recipe.shape[0];
  }

  int getRank() const override { return 0; }
  int getSize() const override { return mesh.getNumRanks(); }
  Status beginChunk(int64_t groupTokens) override {
    step = {groupTokens, 0};
    return {};
  }
  Status pulse() override { return {}; }
  Status start(const Collective &collective) override;
  Status await(int) override { return {}; }
  Status readCounts(const void *from, int32_t *to) override;
  Result<Buffer> openSymmetricMemory(size_t) override {
    return fail("a rank that runs alone has no peer memory");
  }

private:
  /// What arrived in the first forward of a size. Later ones get the same.
  struct Arrival {
    std::vector<std::byte> bytes;
    Buffer copy;
  };
  Arrival &next() { return arrivals[{step.first, step.second++}]; }
  void moveToOwnExperts(std::byte *ids, size_t bytes, int rank) const;
  Status record(const Collective &collective, int32_t index, Arrival &arrival);

  Device &device;
  Manifest::Mesh mesh;
  int64_t slots = 1;
  std::pair<int64_t, int64_t> step;
  std::map<std::pair<int64_t, int64_t>, Arrival> arrivals;
};

} // namespace

/// Turns ids round so that `rank`'s experts become those of rank 0, and
/// differently for each rank, as different tokens would choose differently.
void LoopbackCommunicator::moveToOwnExperts(std::byte *ids, size_t bytes,
                                            int rank) const {
  for (size_t at = 0; at < bytes; at += sizeof(int32_t)) {
    int32_t id = 0;
    std::memcpy(&id, ids + at, sizeof(id));
    if (id >= 0)
      id = (id / slots + mesh.ep - rank / mesh.tp) % mesh.ep * slots +
           (id + rank % mesh.tp) % slots;
    std::memcpy(ids + at, &id, sizeof(id));
  }
}

Status LoopbackCommunicator::record(const Collective &collective, int32_t index,
                                    Arrival &arrival) {
  const Transfer &transfer = collective.transfers[index];
  bool isRagged = collective.kind == CollectiveKind::AllToAll;
  for (int rank = 0; rank < getSize(); ++rank) {
    size_t before = arrival.bytes.size();
    size_t bytes = getRowBytes(transfer) *
                   (isRagged ? collective.outgoing[rank] : collective.rows);
    arrival.bytes.resize(before + bytes);
    const auto *from = static_cast<const std::byte *>(transfer.source);
    MOE_TRY(device.download(arrival.bytes.data() + before,
                            from + (isRagged ? before : 0), bytes));
    if (index == 0 && collective.numTransfers > 1)
      moveToOwnExperts(arrival.bytes.data() + before, bytes, rank);
  }
  MOE_ASSIGN(arrival.copy, device.allocate(arrival.bytes.size(),
                                           "the loopback communicator"));
  return device.upload(arrival.copy.get(), arrival.bytes.data(),
                       arrival.bytes.size());
}

Status LoopbackCommunicator::start(const Collective &collective) {
  // Sums on their way back change no kernel's time.
  if (collective.numTransfers == 1 &&
      static_cast<DType>(collective.transfers[0].type) != DType::I32)
    return {};
  for (int32_t index = 0; index < collective.numTransfers; ++index) {
    Arrival &arrival = next();
    if (!arrival.copy)
      MOE_TRY(record(collective, index, arrival));
    MOE_TRY(device.copy(collective.transfers[index].target, arrival.copy.get(),
                        arrival.bytes.size()));
  }
  return {};
}

Status LoopbackCommunicator::readCounts(const void *from, int32_t *to) {
  std::vector<std::byte> &bytes = next().bytes;
  if (bytes.empty()) {
    bytes.resize(getSize() * sizeof(int32_t));
    MOE_TRY(device.download(bytes.data(), from, bytes.size()));
  }
  std::memcpy(to, bytes.data(), bytes.size());
  return {};
}

std::unique_ptr<Communicator> moert::makeLoopback(Device &device,
                                                  const Manifest &manifest) {
  return std::make_unique<LoopbackCommunicator>(device, manifest);
}
