//===- PeerCommunicator.cpp - Peer memory on GPUs -------------------------===//

#include "Runtime/Cuda/PeerCommunicator.h"

using namespace moert;
using namespace moert::cuda;

Status PeerCommunicator::open() {
  main.watch = [this] { return group.check(); };
  return driver.check(driver.createEvent(&lastForward, kWithoutTiming),
                      "connecting");
}

PeerCommunicator::~PeerCommunicator() {
  main.watch = nullptr;
  if (lastForward && group.check().ok())
    driver.destroyEvent(lastForward);
}

Status PeerCommunicator::beginChunk(int64_t groupTokens) {
  // Our events, and NCCL's calls, belong to the primary context, whose default
  // stream is another.
  if (main.isForeign && main.isDefault())
    return fail("with several ranks, only the primary context's default stream "
                "can be used; create a stream in the green context");
  if (ordersForwards())
    MOE_TRY(driver.check(driver.orderAfter(main.handle, lastForward, 0),
                         "ordering forwards"));
  return GroupCommunicator::beginChunk(groupTokens);
}

Status PeerCommunicator::endForward() {
  return driver.check(
      ordersForwards() ? driver.recordEvent(lastForward, main.handle) : 0,
      "ordering forwards");
}

Result<std::string> PeerCommunicator::publish(void *memory) {
  hasSymmetricMemory = true;
  return exportMemory(driver, memory);
}

Result<Buffer> PeerCommunicator::reach(const std::string &published) {
  Result<Buffer> memory = importMemory(driver, published);
  if (!memory.ok())
    return fail(memory.error().message,
                "; for GPUs without peer access, "
                "compile the module with --no-peer-memory");
  return memory;
}

Result<std::unique_ptr<Communicator>>
cuda::connectWithoutNccl(Device &device, Stream &stream, Group &group) {
  auto communicator = std::make_unique<PeerCommunicator>(device, stream, group);
  MOE_TRY(group.agree("connecting", communicator->open()));
  return communicator;
}
