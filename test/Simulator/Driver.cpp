//===- Driver.cpp - A CUDA driver that interprets PTX ---------------------===//
//
// With this library in the driver's place, moe-run takes its whole GPU path on
// a machine that has none. That finds faults in indexing, swizzles, fragments,
// barriers and launches. It is one more reading of the PTX manual, knows
// nothing of memory ordering or time, and does not replace a run on hardware.
//
//===----------------------------------------------------------------------===//

#include "Runtime/Cuda/Driver.h"
#include "Block.h"
#include "Streams.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <fcntl.h>
#include <optional>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

using namespace simulator;
using moert::cuda::GraphEdge;
using moert::cuda::Handle;
using moert::cuda::IpcHandle;
using moert::cuda::KernelNode;
using moert::cuda::LaunchConfig;
using Graph = std::vector<Work>;

constexpr int kSuccess = 0;
constexpr int kInvalidValue = 1;
constexpr int kInvalidImage = 200;
constexpr int kInvalidContext = 201;
constexpr int kNoBinaryForGpu = 209;
constexpr int kPeerAccessUnsupported = 217;
constexpr int kInvalidHandle = 400;
constexpr int kUnsupportedInCapture = 900;

/// The size of each allocation, by its address, from the highest down.
static std::map<uint64_t, size_t, std::greater<>> allocations;
static std::unique_ptr<Graph> capture;
static thread_local int captureMode = 0;
static int numExecutables = 0;
static std::atomic<int> numGraphLaunches = 0;

bool simulator::isAllocated(uint64_t address, size_t bytes) {
  auto found = allocations.lower_bound(address);
  return found != allocations.end() &&
         address + bytes <= found->first + found->second;
}

bool simulator::hasAllocations() { return !allocations.empty(); }

const char *simulator::getPeerAccess() {
  return std::getenv("MOE_SIMULATOR_PEER_ACCESS");
}

namespace {
struct Model {
  int capability;
  /// The most shared memory of a block.
  int kibibytes;
};
} // namespace

/// That of `MOE_SIMULATOR_CAPABILITY`, by default a Hopper. 13.0 stands for any
/// GPU of the future.
static Model getModel() {
  constexpr Model kModels[] = {{75, 64},  {80, 163},  {86, 99},  {89, 99},
                               {90, 227}, {100, 227}, {120, 99}, {130, 99}};
  const char *given = std::getenv("MOE_SIMULATOR_CAPABILITY");
  for (Model model : kModels)
    if (std::to_string(model.capability) == (given ? given : "90"))
      return model;
  fault("unknown MOE_SIMULATOR_CAPABILITY");
}

static int getCapability() { return getModel().capability; }

static bool reaches(int process) {
  std::string_view access = getPeerAccess() ? getPeerAccess() : "all";
  return access == "all" || (access == "some" && process < getpid());
}

void Stream::add(Work work) {
  take([context = context, work = std::move(work)] {
    ++context->numWorks;
    work();
  });
}

void Stream::take(Work work) {
  if (!isBlocking)
    waiting.push_back(std::move(work));
  else if (capture)
    capture->push_back(std::move(work));
  else
    work();
}

namespace {
struct Event {
  Stream *recordedOn = nullptr;
};
/// A kernel in a graph that is built by hand, which must be a chain.
struct Node {
  Launch launch;
  size_t index;
  bool isOrdered;
};
/// What an IPC handle holds.
struct Export {
  int process;
  int file;
  size_t bytes;
};
} // namespace

/// Maps a file, or new memory if it is -1.
static int map(void **memory, size_t bytes, int file, void *at = nullptr) {
  *memory = mmap(at, bytes, PROT_READ | PROT_WRITE,
                 (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) |
                     (at ? MAP_FIXED : 0),
                 file, 0);
  if (*memory == MAP_FAILED)
    return kInvalidValue;
  allocations[reinterpret_cast<uint64_t>(*memory)] = bytes;
  return kSuccess;
}

static void execute(const Launch &launch) {
  for (unsigned first = 0; first < launch.blocks;
       first += launch.kernel->clusterSize)
    runCluster(launch, first);
}

static std::optional<Launch> prepare(const KernelNode &given) {
  const auto *kernel = static_cast<const Kernel *>(given.function);
  Launch launch{kernel,         given.grid[0],
                given.block[0], given.sharedBytes,
                false,          std::vector<std::byte>(kernel->parameterBytes)};
  if (launch.blocks == 0 || launch.blocks % kernel->clusterSize != 0 ||
      launch.threads > kernel->maxThreads ||
      launch.sharedBytes > kernel->maxSharedBytes)
    return std::nullopt;
  void **arguments = given.arguments;
  for (auto [offset, bytes] : kernel->parameters)
    std::memcpy(&launch.parameters[offset], *arguments++, bytes);
  return launch;
}

static int copy(void *to, const void *from, size_t bytes, const void *device) {
  if (capture)
    return kUnsupportedInCapture;
  if (bytes == 0)
    return kSuccess;
  if (!isAllocated(reinterpret_cast<uint64_t>(device), bytes))
    return kInvalidValue;
  std::memcpy(to, from, bytes);
  return kSuccess;
}

template <typename T>
static int answer(T *into, T value) {
  *into = std::move(value);
  return kSuccess;
}

extern "C" {

// NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's.

// Checks each definition below against what the runtime calls.
#define MOE_DECLARE(name, symbol, ...) int symbol(__VA_ARGS__);
MOE_CUDA_FUNCTIONS(MOE_DECLARE)
MOE_CUDA_OPTIONAL_FUNCTIONS(MOE_DECLARE)
#undef MOE_DECLARE

int cuGetErrorString(int, const char **text) {
  return answer<const char *>(text, "refused by the simulator");
}
int cuDriverGetVersion(int *version) { return answer(version, 12000); }
int cuInit(unsigned) { return kSuccess; }
int cuDeviceGetCount(int *count) { return answer(count, 1); }
int cuDeviceGetPCIBusId(char *id, int size, int) {
  std::snprintf(id, size, "%d", getPeerAccess() ? getpid() : 0);
  return kSuccess;
}
int cuDeviceGet(int *device, int) { return answer(device, 0); }
int cuDeviceGetName(char *name, int size, int) {
  std::snprintf(name, size, "PTX simulator");
  return kSuccess;
}

/// So few multiprocessors make each block loop over several items.
int cuDeviceGetAttribute(int *value, int attribute, int) {
  using namespace moert::cuda;
  auto [capability, kibibytes] = getModel();
  // The others keep their rates to themselves, and so get those of the table.
  int tellsRates = capability == 130;
  std::map<int, int> values{
      {CapabilityMajor, capability / 10},
      {CapabilityMinor, capability % 10},
      {Multiprocessors, 3},
      {SharedBytesOfBlock, kibibytes * 1024},
      {SharedBytesOfProcessor, (kibibytes + (capability >= 80)) * 1024},
      {ClockKilohertz, tellsRates * 2'000'000},
      {MemoryClockKilohertz, tellsRates * 1'000'000},
      {MemoryBusBits, tellsRates * 256},
      {L2Bytes, tellsRates << 22}};
  return answer(value, values[attribute]);
}

int cuStreamDestroy_v2(Handle handle) {
  std::unique_ptr<Stream> stream(static_cast<Stream *>(handle));
  if (!stream->waiting.empty())
    fault("work on a stream that nothing waited for");
  return kSuccess;
}
int cuStreamQuery(Handle) { return capture ? kUnsupportedInCapture : kSuccess; }
int cuStreamSynchronize(Handle stream) {
  for (Work &work : std::exchange(getStream(stream).waiting, {}))
    work();
  return kSuccess;
}
int cuStreamWaitEvent(Handle stream, Handle event, unsigned) {
  if (Stream *first = static_cast<Event *>(event)->recordedOn)
    for (Work &work : std::exchange(first->waiting, {}))
      getStream(stream).take(std::move(work));
  return kSuccess;
}
int cuEventCreate(Handle *event, unsigned) {
  return answer<Handle>(event, new Event);
}
int cuEventDestroy_v2(Handle event) {
  delete static_cast<Event *>(event);
  return kSuccess;
}
int cuEventRecord(Handle event, Handle stream) {
  return answer(&static_cast<Event *>(event)->recordedOn, &getStream(stream));
}
int cuEventSynchronize(Handle) { return kSuccess; }
int cuEventElapsedTime(float *time, Handle, Handle) {
  return answer(time, NAN);
}

int cuMemGetInfo_v2(size_t *, size_t *) { return kInvalidValue; }
int cuMemAlloc_v2(void **memory, size_t bytes) {
  if (capture)
    return kUnsupportedInCapture;
  int result = map(memory, bytes, -1);
  if (result == kSuccess)
    std::memset(*memory, 0xff, bytes);
  return result;
}
int cuMemFree_v2(void *memory) {
  munmap(memory,
         allocations.extract(reinterpret_cast<uint64_t>(memory)).mapped());
  return kSuccess;
}
/// A process has only one GPU here.
int cuCtxEnablePeerAccess(Handle, unsigned) { return kPeerAccessUnsupported; }
int cuIpcGetMemHandle(IpcHandle *handle, void *memory) {
  Export shared{getpid(), memfd_create("window", MFD_CLOEXEC),
                allocations.at(reinterpret_cast<uint64_t>(memory))};
  std::memcpy(handle, &shared, sizeof(shared));
  if (write(shared.file, memory, shared.bytes) !=
      static_cast<ssize_t>(shared.bytes))
    return kInvalidValue;
  return map(&memory, shared.bytes, shared.file, memory);
}
int cuIpcOpenMemHandle_v2(void **memory, IpcHandle handle, unsigned) {
  Export shared{};
  std::memcpy(&shared, &handle, sizeof(shared));
  if (!reaches(shared.process))
    return kPeerAccessUnsupported;
  std::string path = "/proc/" + std::to_string(shared.process) + "/fd/" +
                     std::to_string(shared.file);
  int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  int result = file < 0 ? kInvalidValue : map(memory, shared.bytes, file);
  close(file);
  return result;
}
int cuIpcCloseMemHandle(void *memory) { return cuMemFree_v2(memory); }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes,
                         Handle stream) {
  if (!isAllocated(reinterpret_cast<uint64_t>(to), bytes))
    return kInvalidValue;
  getStream(stream).add([=] { std::memcpy(to, from, bytes); });
  return kSuccess;
}
int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes) {
  return copy(to, from, bytes, to);
}
int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) {
  return copy(to, from, bytes, from);
}
int cuMemsetD8_v2(void *to, unsigned char value, size_t bytes) {
  return copy(to, std::vector<unsigned char>(bytes, value).data(), bytes, to);
}

int cuModuleLoadData(Handle *module, const void *image) {
  const auto *text = static_cast<const char *>(image);
  if (std::strncmp(text, "\177ELF", 4) == 0)
    return kInvalidImage;
  if (findCapability(text) > getCapability() ||
      (findCapability(text) < getCapability() && isForOneCapability(text)))
    return kNoBinaryForGpu;
  return answer<Handle>(module, new Program(parse(text)));
}
int cuModuleUnload(Handle module) {
  delete static_cast<Program *>(module);
  return kSuccess;
}
int cuModuleGetFunction(Handle *function, Handle module, const char *name) {
  auto &program = *static_cast<Program *>(module);
  auto found = program.find(name);
  // compute-sanitizer counts every failed call as an error.
  if (found == program.end())
    fault("a module has no kernel " + std::string(name));
  return answer<Handle>(function, &found->second);
}
int cuFuncSetAttribute(Handle function, int attribute, int value) {
  constexpr int kMaxDynamicSharedBytes = 8;
  if (attribute != kMaxDynamicSharedBytes)
    return kSuccess;
  static_cast<Kernel *>(function)->maxSharedBytes = value;
  return value <= getModel().kibibytes * 1024 ? kSuccess : kInvalidValue;
}

int cuLaunchKernelEx(const LaunchConfig *config, Handle function,
                     void **arguments, void **) {
  if (!getCurrentContext())
    return kInvalidContext;
  Stream &stream = getStream(config->stream);
  if (!stream.context->runsKernels)
    return kInvalidHandle;
  std::optional<Launch> launch = prepare({function,
                                          {config->grid[0]},
                                          {config->block[0]},
                                          config->sharedBytes,
                                          arguments});
  if (!launch)
    return kInvalidValue;
  launch->isEarly = config->numAttributes > 0;
  stream.add([ready = *launch] { execute(ready); });
  return kSuccess;
}

/// Takes only what we use: three dimensions of 16-bit values, in boxes of
/// 128-byte rows with the 128-byte swizzle.
int cuTensorMapEncodeTiled(void *into, int type, uint32_t rank, void *base,
                           const uint64_t *shape, const uint64_t *strides,
                           const uint32_t *box, const uint32_t *, int,
                           int swizzle, int, int) {
  TensorMap map{
      reinterpret_cast<uint64_t>(base), {}, {}, {2}, rank, swizzle == 3};
  if (type != 1 || rank < 1 || rank > TensorMap::kMaxRank ||
      (map.isSwizzled ? box[0] != 64 : swizzle != 0 || box[0] % 8 != 0) ||
      reinterpret_cast<uint64_t>(into) % 64 != 0 || map.base % 16 != 0)
    return kInvalidValue;
  for (uint32_t i = 0; i < rank; ++i) {
    if (box[i] < 1 || box[i] > 256 || shape[i] < 1 || shape[i] > UINT32_MAX ||
        (i > 0 && (strides[i - 1] % 16 != 0 || strides[i - 1] >> 40 != 0)))
      return kInvalidValue;
    map.shape[i] = shape[i];
    map.box[i] = box[i];
    map.strideBytes[i] = i > 0 ? strides[i - 1] : 2;
  }
  std::memcpy(into, &map, sizeof(map));
  return kSuccess;
}

int cuStreamBeginCapture_v2(Handle, int) {
  capture = std::make_unique<Graph>();
  return kSuccess;
}
int cuStreamEndCapture(Handle, Handle *graph) {
  return answer<Handle>(graph, capture.release());
}
int cuStreamIsCapturing(Handle, int *status) {
  return answer(status, capture ? 1 : 0);
}
int cuThreadExchangeStreamCaptureMode(int *mode) {
  std::swap(*mode, captureMode);
  return kSuccess;
}
int cuGraphCreate(Handle *graph, unsigned) {
  return answer<Handle>(graph, new Graph);
}
int cuGraphAddKernelNode_v2(Handle *handle, Handle graph, const Handle *,
                            size_t numDependencies, const KernelNode *kernel) {
  std::optional<Launch> launch = prepare(*kernel);
  if (!launch || numDependencies > 0)
    return kInvalidValue;
  auto &works = *static_cast<Graph *>(graph);
  auto node =
      std::make_shared<Node>(Node{*launch, works.size(), works.empty()});
  works.emplace_back([node] {
    if (!node->isOrdered)
      fault("a graph's kernel does not follow the one before it");
    // Whichever stream has launched the graph.
    ++getPrimaryContext().numWorks;
    execute(node->launch);
  });
  return answer<Handle>(handle, node.get());
}
int cuGraphAddDependencies_v2(Handle, const Handle *from, const Handle *to,
                              const GraphEdge *edge, size_t count) {
  auto *node = static_cast<Node *>(*to);
  if (count != 1 || static_cast<Node *>(*from)->index + 1 != node->index ||
      edge->fromPort != edge->type || edge->toPort != 0)
    return kInvalidValue;
  node->isOrdered = true;
  node->launch.isEarly = edge->type != 0;
  return kSuccess;
}
int cuGraphInstantiateWithFlags(Handle *executable, Handle graph, uint64_t) {
  ++numExecutables;
  return answer<Handle>(executable, new Graph(*static_cast<Graph *>(graph)));
}
int cuGraphExecKernelNodeSetParams_v2(Handle, Handle handle,
                                      const KernelNode *kernel) {
  Launch &old = static_cast<Node *>(handle)->launch;
  std::optional<Launch> launch = prepare(*kernel);
  if (!launch)
    return kInvalidValue;
  launch->isEarly = old.isEarly;
  return answer(&old, *launch);
}
int cuGraphLaunch(Handle executable, Handle) {
  ++numGraphLaunches;
  for (const Work &work : *static_cast<Graph *>(executable))
    work();
  return kSuccess;
}
int cuGraphDestroy(Handle graph) {
  delete static_cast<Graph *>(graph);
  return kSuccess;
}
int cuGraphExecDestroy(Handle executable) {
  --numExecutables;
  return cuGraphDestroy(executable);
}
// NOLINTEND(readability-identifier-naming)

// For tests; NVIDIA's driver has no such functions.
int countExecutableGraphs() { return numExecutables; }
int countGraphLaunches() { return numGraphLaunches; }

} // extern "C"
