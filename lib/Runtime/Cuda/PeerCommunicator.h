//===- PeerCommunicator.h - Peer memory on GPUs -----------------*- C++ -*-===//

#ifndef RUNTIME_CUDA_PEERCOMMUNICATOR_H
#define RUNTIME_CUDA_PEERCOMMUNICATOR_H

#include "Runtime/Cuda/Driver.h"
#include "Runtime/GroupCommunicator.h"

namespace moert::cuda {

/// By itself, it serves a module that has no collectives, and so needs no NCCL.
class PeerCommunicator : public GroupCommunicator {
public:
  PeerCommunicator(Device &device, Stream &main, Group &group)
      : GroupCommunicator(device, group), main(main), driver(main.driver) {}
  ~PeerCommunicator() override;

  Status open();
  Status beginChunk(int64_t groupTokens) override;
  Status endForward() override;
  Status start(const Collective &) override {
    return fail("the module starts a collective, but its manifest has none");
  }
  Status await(int) override { return {}; }

protected:
  Stream &main;
  const Driver &driver;

private:
  /// Nothing else would keep two streams' forwards from using the symmetric
  /// memory at once.
  bool ordersForwards() const {
    return hasSymmetricMemory && !driver.isCapturing(main.handle);
  }
  Result<std::string> publish(void *memory) override;
  Result<Buffer> reach(const std::string &published) override;

  Handle lastForward = nullptr;
  bool hasSymmetricMemory = false;
};

} // namespace moert::cuda

#endif // RUNTIME_CUDA_PEERCOMMUNICATOR_H
