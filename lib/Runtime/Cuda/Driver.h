//===- Driver.h - The CUDA driver, loaded on first use ----------*- C++ -*-===//
//
// The few types and constants of the driver's stable ABI that we use are
// declared here, so the project builds without the CUDA toolkit. Handles and
// device addresses are all pointer-sized.
//
// test/Embedding/Inputs/CudaAbi.h checks each of them against cuda.h.
//
//===----------------------------------------------------------------------===//

#ifndef RUNTIME_CUDA_DRIVER_H
#define RUNTIME_CUDA_DRIVER_H

#include "MoeRuntime/Executor.h"

namespace moert::cuda {

using Handle = void *;

// Results.
constexpr int kInvalidValue = 1;
constexpr int kOutOfMemory = 2;
constexpr int kNoDevice = 100;
constexpr int kNotReady = 600;
constexpr int kPeerAccessAlreadyEnabled = 704;

// Flags of a stream, of an event and of imported memory.
constexpr unsigned kNonBlocking = 1;
constexpr unsigned kWithoutTiming = 2;
constexpr unsigned kEnablePeerAccess = 1;

/// The highest handle that names a default stream.
constexpr uintptr_t kPerThreadStream = 2;

// Modes of stream capture.
constexpr int kGlobalMode = 0;
constexpr int kRelaxedMode = 2;

// Attributes of a function.
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kPreferredSharedPercent = 9;

// Programmatic dependent launch (PDL): a launch's attribute, and in a graph an
// edge's type and the port that it leaves from.
constexpr int kProgrammaticSerialization = 6;
constexpr uint8_t kProgrammaticEdge = 1;
constexpr uint8_t kProgrammaticPort = 1;

// Settings of a tensor map.
constexpr int kUint16 = 1;
constexpr int kNoInterleave = 0;
constexpr int kNoSwizzle = 0;
constexpr int kSwizzle128 = 3;
constexpr int kFetch256Bytes = 3;
constexpr int kFillWithZeros = 0;

enum DeviceAttribute : uint8_t {
  ClockKilohertz = 13,
  Multiprocessors = 16,
  MemoryClockKilohertz = 36,
  MemoryBusBits = 37,
  L2Bytes = 38,
  CapabilityMajor = 75,
  CapabilityMinor = 76,
  SharedBytesOfProcessor = 81,
  SharedBytesOfBlock = 97,
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned sharedBytes;
  Handle stream;
  LaunchAttribute *attributes;
  unsigned numAttributes;
};

struct KernelNode {
  Handle function;
  unsigned grid[3];
  unsigned block[3];
  unsigned sharedBytes;
  void **arguments;
  void **extra = nullptr;
  Handle kernel = nullptr;
  Handle context = nullptr;
};

struct GraphEdge {
  uint8_t fromPort = 0;
  uint8_t toPort = 0;
  uint8_t type = 0;
  uint8_t reserved[5] = {};
};

struct IpcHandle {
  char bytes[64];
};

// X(name, symbol, parameters...)
#define MOE_CUDA_FUNCTIONS(X)                                                  \
  X(getErrorString, cuGetErrorString, int, const char **)                      \
  X(getVersion, cuDriverGetVersion, int *)                                     \
  X(init, cuInit, unsigned)                                                    \
  X(countDevices, cuDeviceGetCount, int *)                                     \
  X(getBusId, cuDeviceGetPCIBusId, char *, int, int)                           \
  X(getDevice, cuDeviceGet, int *, int)                                        \
  X(getName, cuDeviceGetName, char *, int, int)                                \
  X(getAttribute, cuDeviceGetAttribute, int *, int, int)                       \
  X(retainContext, cuDevicePrimaryCtxRetain, Handle *, int)                    \
  X(releaseContext, cuDevicePrimaryCtxRelease_v2, int)                         \
  X(getContext, cuCtxGetCurrent, Handle *)                                     \
  X(setContext, cuCtxSetCurrent, Handle)                                       \
  X(getContextDevice, cuCtxGetDevice, int *)                                   \
  X(getStreamContext, cuStreamGetCtx, Handle, Handle *)                        \
  X(getMemoryInfo, cuMemGetInfo_v2, size_t *, size_t *)                        \
  X(allocate, cuMemAlloc_v2, void **, size_t)                                  \
  X(free, cuMemFree_v2, void *)                                                \
  X(upload, cuMemcpyHtoD_v2, void *, const void *, size_t)                     \
  X(download, cuMemcpyDtoH_v2, void *, const void *, size_t)                   \
  X(fill, cuMemsetD8_v2, void *, unsigned char, size_t)                        \
  X(copy, cuMemcpyDtoDAsync_v2, void *, const void *, size_t, Handle)          \
  X(enablePeerAccess, cuCtxEnablePeerAccess, Handle, unsigned)                 \
  X(exportMemory, cuIpcGetMemHandle, IpcHandle *, void *)                      \
  X(importMemory, cuIpcOpenMemHandle_v2, void **, IpcHandle, unsigned)         \
  X(closeImport, cuIpcCloseMemHandle, void *)                                  \
  X(queryStream, cuStreamQuery, Handle)                                        \
  X(orderAfter, cuStreamWaitEvent, Handle, Handle, unsigned)                   \
  X(createStream, cuStreamCreate, Handle *, unsigned)                          \
  X(destroyStream, cuStreamDestroy_v2, Handle)                                 \
  X(loadModule, cuModuleLoadData, Handle *, const void *)                      \
  X(unloadModule, cuModuleUnload, Handle)                                      \
  X(getFunction, cuModuleGetFunction, Handle *, Handle, const char *)          \
  X(setFunctionAttribute, cuFuncSetAttribute, Handle, int, int)                \
  X(launch, cuLaunchKernelEx, const LaunchConfig *, Handle, void **, void **)  \
  X(encodeTensorMap, cuTensorMapEncodeTiled, void *, int, uint32_t, void *,    \
    const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *,    \
    int, int, int, int)                                                        \
  X(beginCapture, cuStreamBeginCapture_v2, Handle, int)                        \
  X(endCapture, cuStreamEndCapture, Handle, Handle *)                          \
  X(getCaptureStatus, cuStreamIsCapturing, Handle, int *)                      \
  X(exchangeCaptureMode, cuThreadExchangeStreamCaptureMode, int *)             \
  X(createGraph, cuGraphCreate, Handle *, unsigned)                            \
  X(addKernel, cuGraphAddKernelNode_v2, Handle *, Handle, const Handle *,      \
    size_t, const KernelNode *)                                                \
  X(instantiate, cuGraphInstantiateWithFlags, Handle *, Handle, uint64_t)      \
  X(updateKernel, cuGraphExecKernelNodeSetParams_v2, Handle, Handle,           \
    const KernelNode *)                                                        \
  X(launchGraph, cuGraphLaunch, Handle, Handle)                                \
  X(destroyGraph, cuGraphDestroy, Handle)                                      \
  X(destroyExecutable, cuGraphExecDestroy, Handle)                             \
  X(createEvent, cuEventCreate, Handle *, unsigned)                            \
  X(destroyEvent, cuEventDestroy_v2, Handle)                                   \
  X(recordEvent, cuEventRecord, Handle, Handle)                                \
  X(waitForEvent, cuEventSynchronize, Handle)                                  \
  X(getElapsedTime, cuEventElapsedTime, float *, Handle, Handle)

// These are null with a driver for CUDA 12.2 or earlier.
#define MOE_CUDA_OPTIONAL_FUNCTIONS(X)                                         \
  X(addEdges, cuGraphAddDependencies_v2, Handle, const Handle *,               \
    const Handle *, const GraphEdge *, size_t)

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define MOE_DECLARE(name, symbol, ...) int (*name)(__VA_ARGS__);
  MOE_CUDA_FUNCTIONS(MOE_DECLARE)
  MOE_CUDA_OPTIONAL_FUNCTIONS(MOE_DECLARE)
#undef MOE_DECLARE

  /// Turns a `CUresult` into a status that says what was being done.
  Status check(int result, std::string_view doing) const;

  /// Also true if the driver cannot tell.
  bool isCapturing(Handle stream) const {
    int status = 0;
    return getCaptureStatus(stream, &status) != 0 || status != 0;
  }
};

Result<const Driver *> loadDriver();

/// Gives the calling thread its current context back at the end of a scope.
class ContextKeeper {
public:
  explicit ContextKeeper(bool isNeeded);
  ContextKeeper(const ContextKeeper &) = delete;
  ~ContextKeeper();

private:
  const Driver *driver = nullptr;
  Handle context = nullptr;
};

/// The stream that a device's work goes to.
struct Stream {
  const Driver &driver;
  Handle handle = nullptr;
  /// If set, waits poll it, and end when it fails.
  std::function<Status()> watch{};
  /// Whether it belongs to another context than the GPU's primary one. That of
  /// a green context runs our kernels, on some of the multiprocessors. Any
  /// other refuses them.
  bool isForeign = false;

  /// NULL, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` name a stream of
  /// whichever context is current.
  bool isDefault() const {
    return reinterpret_cast<uintptr_t>(handle) <= kPerThreadStream;
  }
};

/// Loads `module` into the current context.
Result<std::unique_ptr<Executor>>
loadExecutor(Device &device, const Stream &stream, const Module &module);

/// What another rank needs to open `memory`, a whole allocation of the current
/// context. That rank may be another process, or a thread of this one.
Result<std::string> exportMemory(const Driver &driver, void *memory);
/// Fails if the current context's GPU has no access to the memory's.
Result<Buffer> importMemory(const Driver &driver, const std::string &exported);

Result<std::unique_ptr<Communicator>>
connectWithoutNccl(Device &device, Stream &stream, Group &group);
/// Makes a communicator of its own unless one is `given`.
Result<std::unique_ptr<Communicator>>
connectWithNccl(Device &device, Stream &stream, Group &group, bool sharesDevice,
                Handle given);
Result<Peers> findNcclPeers(Device &device, int ordinal, const Stream &stream,
                            Handle communicator);

} // namespace moert::cuda

#endif // RUNTIME_CUDA_DRIVER_H
