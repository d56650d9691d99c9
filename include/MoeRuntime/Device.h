//===- Device.h - Where a compiled layer runs -------------------*- C++ -*-===//

#ifndef MOERUNTIME_DEVICE_H
#define MOERUNTIME_DEVICE_H

#include "MoeRuntime/Manifest.h"
#include "MoeRuntime/ModuleAbi.h"
#include "MoeTarget/GemmUnit.h"

#include <functional>

namespace moert {

/// Some of a module's GPU kernels. The driver compiles the PTX if there is no
/// cubin, or if it cannot load it.
struct GpuImage {
  std::string ptx;
  std::string cubin;
};

/// A compiled layer whose host code is in memory.
struct Module {
  Manifest manifest;
  Forward forward = nullptr;
  std::vector<GpuImage> images;
  /// Keeps `forward` in memory.
  std::shared_ptr<void> code;
};

/// Device memory, aligned to 256 bytes. It must not outlive its device.
using Buffer = std::unique_ptr<void, std::function<void(void *)>>;

class Communicator;
class Executor;
class Group;
struct Peers;

/// Runs recorded forwards, waits for them, and returns their microseconds.
using Replay = std::function<Result<double>()>;

/// The rates that bound any implementation of a layer.
struct Ceilings {
  double bytesPerSecond;
  double flopsPerSecond;
};

struct DeviceInfo {
  std::string name;
  int32_t processors = 0;
  /// All 0 for a CPU.
  GpuFigures gpu{};
  /// Tells the GPUs of one host apart.
  std::string place{};
};

/// Operations take effect in the order of their calls.
class Device {
public:
  virtual ~Device() = default;

  virtual const DeviceInfo &getInfo() const = 0;
  virtual Result<Ceilings> getCeilings(const GemmUnit &unit) = 0;

  /// Makes it this thread's device. Later forwards go to the caller's `stream`,
  /// or without one to the device's own.
  virtual Status select(std::optional<void *> stream) { return {}; }

  /// `purpose` is for the error, which also gives the amount.
  virtual Result<Buffer> allocate(size_t bytes, const std::string &purpose) = 0;
  /// Safe to call from several threads.
  virtual Status upload(void *to, const void *from, size_t bytes) = 0;
  /// Waits for earlier forwards, and reports their faults.
  virtual Status download(void *to, const void *from, size_t bytes) = 0;
  /// Within the device; it may be recorded.
  virtual Status copy(void *to, const void *from, size_t bytes) = 0;
  virtual Status fill(void *to, uint8_t value, size_t bytes) = 0;

  virtual Status checkCanRun(const Manifest &manifest) const = 0;
  /// Does all slow work. `module` must outlive the result.
  virtual Result<std::unique_ptr<Executor>> load(const Module &module) = 0;

  /// Links the devices of all ranks, which call it together. `sharesDevice`
  /// says that some of them use the same one. Both must outlive the result.
  virtual Result<std::unique_ptr<Communicator>> connect(Group &group,
                                                        bool sharesDevice) = 0;

  /// The same for a module without collectives, which needs no NCCL.
  virtual Result<std::unique_ptr<Communicator>>
  connectForPeerMemory(Group &group) = 0;

  /// Makes `connect` use the caller's `ncclComm_t`, whose ranks it returns.
  virtual Result<Peers> adoptNccl(void *communicator) = 0;

  /// Records the forwards that `body` makes. A GPU makes a CUDA graph of them
  /// if they are `capturable`; otherwise each replay calls `body`.
  virtual Result<Replay> record(std::function<Status()> body,
                                bool capturable) = 0;
};

std::unique_ptr<Device> openCpu();

/// Opens a visible GPU, counting round them. Loads the driver, so nothing links
/// against it.
Result<std::unique_ptr<Device>> openGpu(int index = 0);
/// At least 1, or why there is none. Opens none of them.
Result<int> countGpus();
/// Whether there is simply no driver or no GPU, as opposed to one that fails.
bool lacksGpu();

/// The versions of the CUDA driver and of NCCL, or why they cannot be loaded.
Result<std::string> getCudaVersion();
Result<std::string> getNcclVersion();

} // namespace moert

#endif // MOERUNTIME_DEVICE_H
