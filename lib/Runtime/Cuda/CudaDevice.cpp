//===- CudaDevice.cpp - Memory, streams and graphs of a GPU ---------------===//

#include "Runtime/Cuda/Driver.h"

#include <sched.h>

using namespace moert;
using namespace moert::cuda;

namespace {

class CudaDevice : public Device {
public:
  explicit CudaDevice(const Driver &driver) : driver(driver), stream{driver} {}
  ~CudaDevice() override;

  Status open(int index);

  const DeviceInfo &getInfo() const override { return info; }
  Result<Ceilings> getCeilings(const GemmUnit &unit) override;
  Status select(std::optional<void *> given) override;
  Result<Buffer> allocate(size_t bytes, const std::string &purpose) override;

  Status upload(void *to, const void *from, size_t bytes) override {
    MOE_TRY(driver.check(driver.setContext(context), "selecting the GPU"));
    return driver.check(driver.upload(to, from, bytes), "copying to the GPU");
  }
  Status download(void *to, const void *from, size_t bytes) override {
    MOE_TRY(watchUntilIdle());
    return driver.check(driver.download(to, from, bytes), "running the layer");
  }
  Status copy(void *to, const void *from, size_t bytes) override {
    return driver.check(bytes ? driver.copy(to, from, bytes, stream.handle) : 0,
                        "copying a buffer");
  }
  Status fill(void *to, uint8_t value, size_t bytes) override {
    return driver.check(driver.fill(to, value, bytes), "filling a buffer");
  }

  Status checkCanRun(const Manifest &manifest) const override;
  Result<std::unique_ptr<Executor>> load(const Module &module) override {
    MOE_TRY(checkCanRun(module.manifest));
    return loadExecutor(*this, stream, module);
  }
  Result<std::unique_ptr<Communicator>> connect(Group &group,
                                                bool sharesDevice) override {
    return connectWithNccl(*this, stream, group, sharesDevice, givenNccl);
  }
  Result<std::unique_ptr<Communicator>>
  connectForPeerMemory(Group &group) override {
    return connectWithoutNccl(*this, stream, group);
  }
  Result<Peers> adoptNccl(void *communicator) override {
    givenNccl = communicator;
    return findNcclPeers(*this, ordinal, stream, communicator);
  }
  Result<Replay> record(std::function<Status()> body, bool capturable) override;

private:
  int getAttribute(DeviceAttribute attribute) const {
    int value = 0;
    driver.getAttribute(&value, attribute, ordinal);
    return value;
  }
  double getPeakBytesPerSecond() const {
    return 2e3 * getAttribute(MemoryClockKilohertz) *
           getAttribute(MemoryBusBits) / 8;
  }
  bool isInForeignContext() const;
  Status watchUntilIdle();
  Result<double> measure(const std::function<Status()> &work);

  const Driver &driver;
  int ordinal = 0;
  DeviceInfo info;
  Handle context = nullptr;
  /// A blocking stream, which keeps it in order with the copies.
  Handle ownStream = nullptr;
  Stream stream;
  Handle givenNccl = nullptr;
  Handle start = nullptr;
  Handle stop = nullptr;
};

} // namespace

Status CudaDevice::open(int index) {
  auto check = [&](int result) {
    return driver.check(result, "opening a GPU");
  };
  char name[256] = {};
  char place[32] = {};
  MOE_TRY(check(driver.getDevice(&ordinal, index)));
  MOE_TRY(check(driver.getBusId(place, sizeof(place), ordinal)));
  MOE_TRY(check(driver.getName(name, sizeof(name), ordinal)));
  info = {name,
          getAttribute(Multiprocessors),
          {10 * getAttribute(CapabilityMajor) + getAttribute(CapabilityMinor),
           getAttribute(Multiprocessors), getAttribute(SharedBytesOfProcessor),
           getAttribute(L2Bytes), getAttribute(ClockKilohertz) / 1000,
           static_cast<int64_t>(getPeakBytesPerSecond() / 1e9)},
          place};
  MOE_TRY(check(driver.retainContext(&context, ordinal)));
  MOE_TRY(check(driver.setContext(context)));
  MOE_TRY(check(driver.createStream(&ownStream, 0)));
  stream.handle = ownStream;
  MOE_TRY(check(driver.createEvent(&start, 0)));
  return check(driver.createEvent(&stop, 0));
}

CudaDevice::~CudaDevice() {
  for (Handle event : {start, stop})
    if (event)
      driver.destroyEvent(event);
  if (ownStream)
    driver.destroyStream(ownStream);
  if (context)
    driver.releaseContext(ordinal);
}

/// Whether the thread's context is on this GPU, but not the primary one.
bool CudaDevice::isInForeignContext() const {
  Handle current = nullptr;
  int device = 0;
  return driver.getContext(&current) == 0 && current && current != context &&
         driver.getContextDevice(&device) == 0 && device == ordinal;
}

Status CudaDevice::select(std::optional<void *> given) {
  stream.handle = given.value_or(ownStream);
  // Changing the context would change which stream the handle names.
  stream.isForeign = stream.isDefault() && isInForeignContext();
  if (stream.isForeign)
    return {};
  MOE_TRY(driver.check(driver.setContext(context), "selecting the GPU"));
  // Some drivers fail this query for a green context's stream.
  Handle owner = nullptr;
  stream.isForeign =
      !stream.isDefault() &&
      (driver.getStreamContext(stream.handle, &owner) != 0 || owner != context);
  return {};
}

/// The nominal rates, times the shares of them that the table's device
/// sustains.
Result<Ceilings> CudaDevice::getCeilings(const GemmUnit &unit) {
  constexpr double kFmaFlopsPerCycle = 256;
  const GpuArch *arch = chooseGpuArch(info.gpu);
  if (!arch)
    return fail("no target runs on ", info.name);
  const GpuDevice *row = identifyGpu(info.gpu);
  const GpuDevice &model = row ? *row : arch->getReferenceDevice();
  double flopsPerCycle = !unit.usesTensorCores ? kFmaFlopsPerCycle
                         : arch->has(GpuFeature::Wgmma)
                             ? static_cast<double>(arch->tensorFlopsPerCycle) *
                                   model.tensorCoreShare
                             : model.mmaSyncFlopsPerCycle;
  return Ceilings{getPeakBytesPerSecond() * model.readShare,
                  1e3 * getAttribute(ClockKilohertz) * info.processors *
                      flopsPerCycle};
}

Result<Buffer> CudaDevice::allocate(size_t bytes, const std::string &purpose) {
  void *memory = nullptr;
  int result = driver.allocate(&memory, std::max<size_t>(bytes, 1));
  if (result == kOutOfMemory) {
    size_t free = 0;
    size_t total = 0;
    driver.getMemoryInfo(&free, &total);
    return fail("not enough GPU memory for ", purpose, ": ", bytes >> 20,
                " MiB are needed, and ", free >> 20, " MiB are free");
  }
  MOE_TRY(driver.check(result, "allocating " + purpose));
  return Buffer(memory, [this](void *pointer) { driver.free(pointer); });
}

Status CudaDevice::checkCanRun(const Manifest &manifest) const {
  if (manifest.gpuKernels.empty() || !manifest.arch)
    return fail("the module was compiled for a CPU");
  if (!manifest.arch->runsOn(info.gpu.capability))
    return fail("the module was compiled for ", manifest.arch->name, ", which ",
                info.name, " cannot run");
  int room = getAttribute(SharedBytesOfBlock);
  for (const Manifest::GpuKernel &kernel : manifest.gpuKernels)
    if (kernel.sharedBytes > room)
      return fail("the module was compiled for ", manifest.arch->name,
                  ", which ", info.name, " cannot run: a block needs ",
                  kernel.sharedBytes, " bytes of shared memory, and gets ",
                  room);
  return {};
}

Status CudaDevice::watchUntilIdle() {
  while (stream.watch && driver.queryStream(stream.handle) == kNotReady) {
    MOE_TRY(stream.watch());
    sched_yield();
  }
  return {};
}

Result<double> CudaDevice::measure(const std::function<Status()> &work) {
  auto check = [&](int result) {
    return driver.check(result, "timing the layer");
  };
  float milliseconds = 0;
  MOE_TRY(check(driver.recordEvent(start, stream.handle)));
  MOE_TRY(work());
  MOE_TRY(check(driver.recordEvent(stop, stream.handle)));
  MOE_TRY(watchUntilIdle());
  MOE_TRY(check(driver.waitForEvent(stop)));
  MOE_TRY(check(driver.getElapsedTime(&milliseconds, start, stop)));
  return 1e3 * milliseconds;
}

Result<Replay> CudaDevice::record(std::function<Status()> body,
                                  bool capturable) {
  if (!capturable)
    return Replay([this, body = std::move(body)] { return measure(body); });
  auto check = [&](int result) {
    return driver.check(result, "capturing a graph");
  };
  // In this mode the driver refuses any allocation or wait during capture.
  MOE_TRY(check(driver.beginCapture(stream.handle, kGlobalMode)));
  Status recorded = body();
  Handle graph = nullptr;
  Status ended = check(driver.endCapture(stream.handle, &graph));
  std::unique_ptr<void, int (*)(Handle)> owner(graph, driver.destroyGraph);
  MOE_TRY(recorded);
  MOE_TRY(ended);

  Handle executable = nullptr;
  MOE_TRY(check(driver.instantiate(&executable, graph, 0)));
  std::shared_ptr<void> shared(executable, driver.destroyExecutable);
  return Replay([this, shared] {
    return measure([&] {
      return driver.check(driver.launchGraph(shared.get(), stream.handle),
                          "replaying a graph");
    });
  });
}

ContextKeeper::ContextKeeper(bool isNeeded) {
  if (!isNeeded)
    return;
  // Before the driver is initialised, no thread has a context.
  if (Result<const Driver *> loaded = loadDriver(); loaded.ok()) {
    driver = *loaded;
    driver->getContext(&context);
  }
}

ContextKeeper::~ContextKeeper() {
  if (driver)
    driver->setContext(context);
}

Result<int> moert::countGpus() {
  MOE_ASSIGN(const Driver *driver, loadDriver());
  int count = 0;
  MOE_TRY(driver->check(driver->init(0), "opening a GPU"));
  MOE_TRY(driver->check(driver->countDevices(&count), "counting GPUs"));
  if (count == 0)
    return fail("the CUDA driver finds no GPU");
  return count;
}

Result<std::unique_ptr<Device>> moert::openGpu(int index) {
  MOE_ASSIGN(int count, countGpus());
  auto device = std::make_unique<CudaDevice>(**loadDriver());
  MOE_TRY(device->open(index % count));
  return device;
}
