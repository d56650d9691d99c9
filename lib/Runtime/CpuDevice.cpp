//===- CpuDevice.cpp - Running on the host's cores ------------------------===//

#include "MoeRuntime/Executor.h"
#include "MoeRuntime/Rounding.h"
#include "MoeRuntime/ThreadPool.h"
#include "Runtime/CpuCeilings.h"
#include "Runtime/GroupCommunicator.h"
#include "Runtime/Host/Thread.h"

#include <chrono>
#include <cstring>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

using namespace moert;

namespace {

struct Launch {
  CpuKernel kernel;
  void **arguments;
  alignas(64) int32_t nextItem = 0;
};

class CpuExecutor : public Executor {
public:
  CpuExecutor(const Module &module, Device &device)
      : Executor(module, device) {}

private:
  using Executor::launch;
  Status launch(CpuKernel kernel, int32_t maxWorkers,
                void **arguments) override {
    Launch state{kernel, arguments};
    auto work = [](void *context) {
      auto *shared = static_cast<Launch *>(context);
      shared->kernel(shared->arguments, &shared->nextItem);
    };
    // A kernel of one block may wait for other ranks, and leaves them the pool.
    int numThreads = std::min(maxWorkers, getNumWorkers());
    // A frame can be so large that it would step over the stack's guard page.
    constexpr size_t kKernelStackBytes = size_t{2} << 20;
    if (getFreeStackBytes() >= kKernelStackBytes) {
      runOnWorkers(numThreads, work, &state);
      return {};
    }
    MOE_ASSIGN(pthread_t thread,
               startThread([&] { runOnWorkers(numThreads, work, &state); }));
    pthread_join(thread, nullptr);
    return {};
  }
};

class CpuDevice : public Device {
public:
  const DeviceInfo &getInfo() const override { return info; }
  Result<Ceilings> getCeilings(const GemmUnit &unit) override {
    return measureCpuCeilings(*this, unit.name);
  }

  Result<Buffer> allocate(size_t bytes, const std::string &purpose) override;

  Status upload(void *to, const void *from, size_t bytes) override {
    if (bytes > 0)
      std::memcpy(to, from, bytes);
    return {};
  }
  Status download(void *to, const void *from, size_t bytes) override {
    return upload(to, from, bytes);
  }
  Status copy(void *to, const void *from, size_t bytes) override {
    return upload(to, from, bytes);
  }
  Status fill(void *to, uint8_t value, size_t bytes) override {
    std::memset(to, value, bytes);
    return {};
  }

  Status checkCanRun(const Manifest &manifest) const override {
    return manifest.gpuKernels.empty()
               ? Status()
               : fail("the module was compiled for a GPU");
  }
  Result<std::unique_ptr<Executor>> load(const Module &module) override {
    MOE_TRY(checkCanRun(module.manifest));
    return std::make_unique<CpuExecutor>(module, *this);
  }

  Result<std::unique_ptr<Communicator>> connect(Group &group, bool) override {
    return makeHostCommunicator(*this, group);
  }
  Result<std::unique_ptr<Communicator>>
  connectForPeerMemory(Group &group) override {
    return makeHostCommunicator(*this, group);
  }
  Result<Peers> adoptNccl(void *) override {
    return fail("ranks on CPUs cannot use NCCL");
  }

  Result<Replay> record(std::function<Status()> body, bool) override {
    return Replay([body = std::move(body)]() -> Result<double> {
      auto start = std::chrono::steady_clock::now();
      MOE_TRY(body());
      auto time = std::chrono::steady_clock::now() - start;
      return std::chrono::duration<double, std::micro>(time).count();
    });
  }

private:
  DeviceInfo info{"CPU", getNumWorkers()};
};

} // namespace

/// A buffer ends at a page that cannot be touched, so a kernel that runs past
/// it faults at once.
Result<Buffer> CpuDevice::allocate(size_t bytes, const std::string &purpose) {
  constexpr size_t kAlignment = 256;
  auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  size_t used = roundUp(bytes, kAlignment);
  size_t usable = roundUp(used, page);

  // The kernel grants mappings that it cannot back, and kills the process
  // later.
  struct sysinfo system{};
  sysinfo(&system);
  size_t installed = (system.totalram + system.totalswap) * system.mem_unit;
  void *base = bytes > installed
                   ? MAP_FAILED
                   : mmap(nullptr, usable + page, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED)
    return fail("not enough host memory for ", purpose, ": ", bytes >> 20,
                " MiB are needed, and the host has ", installed >> 20, " MiB");
  char *end = static_cast<char *>(base) + usable;
  mprotect(end, page, PROT_NONE);
  madvise(base, usable, MADV_HUGEPAGE);
  return Buffer(end - used, [=](void *) { munmap(base, usable + page); });
}

std::unique_ptr<Device> moert::openCpu() {
  return std::make_unique<CpuDevice>();
}
