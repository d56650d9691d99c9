//===- PeerAccessTest.cpp - Opening another rank's GPU memory -------------===//

#include "Runtime/Cuda/Driver.h"

#include "Support.h"

using namespace moert;
using namespace moert::cuda;

namespace {
/// Two GPUs, whose contexts are `first` and `second`. `memory` is on the first.
class PeerAccess : public testing::Test {
protected:
  void SetUp() override {
    driver.getErrorString = [](int, const char **) { return 0; };
    driver.getContext = [](Handle *context) {
      *context = current;
      return 0;
    };
    driver.enablePeerAccess = [](Handle peer, unsigned) {
      enabled = peer;
      return verdict;
    };
    driver.exportMemory = [](IpcHandle *, void *) { return 0; };
    driver.importMemory = [](void **into, IpcHandle, unsigned) {
      *into = &mapping;
      return 0;
    };
    driver.closeImport = [](void *) { return 0; };
    current = &first;
    enabled = nullptr;
    verdict = 0;
    exported = *exportMemory(driver, &memory);
  }

  void *open() {
    Result<Buffer> opened = importMemory(driver, exported);
    return opened.ok() ? opened->get() : nullptr;
  }

  static inline int first, second, memory, mapping, verdict;
  static inline Handle current, enabled;
  Driver driver{};
  std::string exported;
};
} // namespace

TEST_F(PeerAccess, AThreadOnTheSameGpuUsesTheAddress) {
  EXPECT_EQ(open(), &memory);
  EXPECT_EQ(enabled, nullptr);
}

TEST_F(PeerAccess, AThreadOnAnotherGpuEnablesAccess) {
  current = &second;
  EXPECT_EQ(open(), &memory);
  EXPECT_EQ(enabled, &first);
  verdict = 704; // CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
  EXPECT_EQ(open(), &memory);
  verdict = 217; // CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
  EXPECT_TRUE(
      test::failsWith(importMemory(driver, exported), "CUDA error 217"));
}

TEST_F(PeerAccess, AForkedRankMapsTheMemory) {
  EXPECT_EXIT(std::_Exit(open() == &mapping ? 0 : 1),
              testing::ExitedWithCode(0), "");
}
