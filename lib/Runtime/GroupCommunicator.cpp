//===- GroupCommunicator.cpp - What real communicators share --------------===//

#include "Runtime/GroupCommunicator.h"

using namespace moert;

Result<Buffer> GroupCommunicator::openWindow(size_t bytes) {
  MOE_ASSIGN(Buffer memory, device.allocate(bytes, "peer memory"));
  MOE_TRY(device.fill(memory.get(), 0, bytes));
  MOE_ASSIGN(std::string own, publish(memory.get()));
  MOE_ASSIGN(auto published, group.shareWithAll("opening peer memory", own));

  auto mappings = std::make_shared<std::vector<Buffer>>(getSize());
  std::vector<WindowPeer> peers(getSize());
  for (int rank = 0; rank < getSize(); ++rank) {
    if (rank == getRank())
      continue;
    MOE_ASSIGN((*mappings)[rank], reach(published[rank]));
    peers[rank].distance = reinterpret_cast<intptr_t>((*mappings)[rank].get()) -
                           reinterpret_cast<intptr_t>(memory.get());
  }
  WindowHeader header = makeHeader();
  auto *start = static_cast<WindowHeader *>(memory.get());
  MOE_TRY(
      device.upload(start + 1, peers.data(), peers.size() * sizeof(peers[0])));
  MOE_TRY(device.upload(start, &header, sizeof(header)));
  // Reading waits until the writes above have landed.
  MOE_TRY(device.download(&header, start, sizeof(header)));
  MOE_TRY(group.meet("preparing peer memory"));

  // After a failure another rank may still be writing, so the memory stays.
  auto close = [this, mappings, release = memory.get_deleter()](void *pointer) {
    if (!group.check().ok())
      return;
    mappings->clear();
    if (group.meet("closing peer memory").ok())
      release(pointer);
  };
  return Buffer(memory.release(), close);
}
