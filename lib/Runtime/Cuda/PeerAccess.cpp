//===- PeerAccess.cpp - Opening another rank's GPU memory -----------------===//

#include "MoeRuntime/PeerAccess.h"

#include "Runtime/Cuda/Driver.h"

#include <algorithm>
#include <random>
#include <unistd.h>

using namespace moert;
using namespace moert::cuda;

namespace {
/// A process cannot open its own IPC handle, so its threads use the address.
struct Export {
  IpcHandle handle;
  uint64_t process;
  Handle context;
  void *memory;
};
} // namespace

/// Processes in different containers may have the same pid, and the child of a
/// fork has the same random number.
static uint64_t identifyProcess() {
  static const uint64_t kDrawn = std::random_device()();
  return kDrawn << 32 | static_cast<uint32_t>(getpid());
}

Result<std::string> cuda::exportMemory(const Driver &driver, void *memory) {
  Export own{{}, identifyProcess(), nullptr, memory};
  MOE_TRY(driver.check(driver.getContext(&own.context), "sharing peer memory"));
  MOE_TRY(driver.check(driver.exportMemory(&own.handle, memory),
                       "sharing peer memory"));
  return std::string(reinterpret_cast<char *>(&own), sizeof(own));
}

static Result<Buffer> reachInProcess(const Driver &driver,
                                     const Export &other) {
  Handle context = nullptr;
  int result = driver.getContext(&context);
  if (result == 0 && context != other.context)
    result = driver.enablePeerAccess(other.context, 0);
  if (result != kPeerAccessAlreadyEnabled)
    MOE_TRY(driver.check(result, "opening peer memory"));
  return Buffer(other.memory, [](void *) {});
}

Result<Buffer> cuda::importMemory(const Driver &driver,
                                  const std::string &exported) {
  Export other{};
  exported.copy(reinterpret_cast<char *>(&other), sizeof(other));
  if (other.process == identifyProcess())
    return reachInProcess(driver, other);
  void *memory = nullptr;
  MOE_TRY(driver.check(
      driver.importMemory(&memory, other.handle, kEnablePeerAccess),
      "opening peer memory"));
  return Buffer(memory,
                [&driver](void *pointer) { driver.closeImport(pointer); });
}

/// Holds all of them at once, as a GPU may have room for only a few peers.
static bool opensAll(const Driver &driver,
                     const std::vector<std::string> &offers, size_t ownRank) {
  std::vector<Buffer> opened;
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    if (rank == ownRank)
      continue;
    Result<Buffer> memory = importMemory(driver, offers[rank]);
    if (!memory.ok())
      return false;
    opened.push_back(std::move(*memory));
  }
  return true;
}

/// It tries, as `cuDeviceCanAccessPeer` knows neither of GPUs that are hidden
/// from this process, nor of containers that keep processes apart.
Result<bool> moert::lacksPeerAccess(Group &group, Device *gpu) {
  const std::string refused = "refused";
  const Driver *driver = nullptr;
  Buffer sample;
  std::string offer;
  if (gpu) {
    MOE_ASSIGN(driver, loadDriver());
    MOE_ASSIGN(sample, gpu->allocate(1, "a test of peer access"));
    Result<std::string> exported = exportMemory(*driver, sample.get());
    offer = exported.ok() ? *exported : refused;
  }
  auto holds = [](const auto &texts, const std::string &text) {
    return std::find(texts.begin(), texts.end(), text) != texts.end();
  };
  MOE_ASSIGN(auto offers, group.shareWithAll("offering peer memory", offer));
  if (!gpu || holds(offers, ""))
    return false;
  if (holds(offers, refused))
    return true;
  // After this meeting no rank has the sample open, so it can be freed.
  bool isOpen = opensAll(*driver, offers, group.getRank());
  MOE_ASSIGN(auto verdicts,
             group.shareWithAll("trying peer memory", isOpen ? "" : refused));
  return holds(verdicts, refused);
}
