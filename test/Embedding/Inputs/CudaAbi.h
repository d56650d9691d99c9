//===- CudaAbi.h - Our declarations against cuda.h --------------*- C++ -*-===//
//
// test_nvidia_abi.py compiles this file. It is no part of the build.
//
//===----------------------------------------------------------------------===//

// With this, cuda.h declares each version of a function under the name that the
// driver exports, and not just the newest under the plain name.
#define __CUDA_API_VERSION_INTERNAL

#include "Runtime/Cuda/Driver.h"
#include "SameAbi.h"

using namespace moert::cuda;

// The runtime writes these as plain zeros.
CHECK_CONSTANT(0, CUDA_SUCCESS);
CHECK_CONSTANT(0, CU_STREAM_DEFAULT);
CHECK_CONSTANT(0, CU_STREAM_CAPTURE_STATUS_NONE);
CHECK_CONSTANT(0, CU_EVENT_DEFAULT);
CHECK_CONSTANT(0, CU_EVENT_WAIT_DEFAULT);
CHECK_CONSTANT(0, CU_GRAPH_DEPENDENCY_TYPE_DEFAULT);
CHECK_CONSTANT(0, CU_GRAPH_KERNEL_NODE_PORT_DEFAULT);

CHECK_CONSTANT(kInvalidValue, CUDA_ERROR_INVALID_VALUE);
CHECK_CONSTANT(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
CHECK_CONSTANT(kNoDevice, CUDA_ERROR_NO_DEVICE);
CHECK_CONSTANT(kNotReady, CUDA_ERROR_NOT_READY);
CHECK_CONSTANT(kPeerAccessAlreadyEnabled,
               CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
CHECK_CONSTANT(kNonBlocking, CU_STREAM_NON_BLOCKING);
CHECK_CONSTANT(kWithoutTiming, CU_EVENT_DISABLE_TIMING);
CHECK_CONSTANT(kEnablePeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
CHECK_CONSTANT(kGlobalMode, CU_STREAM_CAPTURE_MODE_GLOBAL);
CHECK_CONSTANT(kRelaxedMode, CU_STREAM_CAPTURE_MODE_RELAXED);
CHECK_CONSTANT(kMaxDynamicSharedBytes,
               CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
CHECK_CONSTANT(kPreferredSharedPercent,
               CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
CHECK_CONSTANT(kProgrammaticSerialization,
               CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
CHECK_CONSTANT(kProgrammaticEdge, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
CHECK_CONSTANT(kProgrammaticPort, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC);
CHECK_CONSTANT(kUint16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
CHECK_CONSTANT(kNoInterleave, CU_TENSOR_MAP_INTERLEAVE_NONE);
CHECK_CONSTANT(kNoSwizzle, CU_TENSOR_MAP_SWIZZLE_NONE);
CHECK_CONSTANT(kSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B);
CHECK_CONSTANT(kFetch256Bytes, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
CHECK_CONSTANT(kFillWithZeros, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

CHECK_CONSTANT(ClockKilohertz, CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
CHECK_CONSTANT(Multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
CHECK_CONSTANT(L2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
CHECK_CONSTANT(SharedBytesOfProcessor,
               CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
CHECK_CONSTANT(SharedBytesOfBlock,
               CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
CHECK_CONSTANT(MemoryClockKilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
CHECK_CONSTANT(MemoryBusBits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
CHECK_CONSTANT(CapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
CHECK_CONSTANT(CapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);

// The default streams are numbers cast to `CUstream`. They are constant
// expressions only where that name is an integer's.
namespace numbers {
using CUstream = uintptr_t;
CHECK_CONSTANT(kPerThreadStream, CU_STREAM_PER_THREAD);
static_assert(CU_STREAM_LEGACY < CU_STREAM_PER_THREAD);
} // namespace numbers

// Generated code aligns a tensor map to its size.
CHECK_CONSTANT(moert::kTensorMapBytes, sizeof(CUtensorMap));
static_assert(moert::kTensorMapBytes % alignof(CUtensorMap) == 0);

CHECK_STRUCT(LaunchAttribute, CUlaunchAttribute);
CHECK_FIELD(LaunchAttribute, id, CUlaunchAttribute, id);
CHECK_FIELD(LaunchAttribute, value[0], CUlaunchAttribute,
            value.programmaticStreamSerializationAllowed);

CHECK_STRUCT(LaunchConfig, CUlaunchConfig);
CHECK_FIELD(LaunchConfig, grid[0], CUlaunchConfig, gridDimX);
CHECK_FIELD(LaunchConfig, grid[1], CUlaunchConfig, gridDimY);
CHECK_FIELD(LaunchConfig, grid[2], CUlaunchConfig, gridDimZ);
CHECK_FIELD(LaunchConfig, block[0], CUlaunchConfig, blockDimX);
CHECK_FIELD(LaunchConfig, block[1], CUlaunchConfig, blockDimY);
CHECK_FIELD(LaunchConfig, block[2], CUlaunchConfig, blockDimZ);
CHECK_FIELD(LaunchConfig, sharedBytes, CUlaunchConfig, sharedMemBytes);
CHECK_FIELD(LaunchConfig, stream, CUlaunchConfig, hStream);
CHECK_FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs);
CHECK_FIELD(LaunchConfig, numAttributes, CUlaunchConfig, numAttrs);

using NodeParams = CUDA_KERNEL_NODE_PARAMS_v2;
CHECK_STRUCT(KernelNode, NodeParams);
CHECK_FIELD(KernelNode, function, NodeParams, func);
CHECK_FIELD(KernelNode, grid[0], NodeParams, gridDimX);
CHECK_FIELD(KernelNode, grid[1], NodeParams, gridDimY);
CHECK_FIELD(KernelNode, grid[2], NodeParams, gridDimZ);
CHECK_FIELD(KernelNode, block[0], NodeParams, blockDimX);
CHECK_FIELD(KernelNode, block[1], NodeParams, blockDimY);
CHECK_FIELD(KernelNode, block[2], NodeParams, blockDimZ);
CHECK_FIELD(KernelNode, sharedBytes, NodeParams, sharedMemBytes);
CHECK_FIELD(KernelNode, arguments, NodeParams, kernelParams);
CHECK_FIELD(KernelNode, extra, NodeParams, extra);
CHECK_FIELD(KernelNode, kernel, NodeParams, kern);
CHECK_FIELD(KernelNode, context, NodeParams, ctx);

CHECK_STRUCT(GraphEdge, CUgraphEdgeData);
CHECK_FIELD(GraphEdge, fromPort, CUgraphEdgeData, from_port);
CHECK_FIELD(GraphEdge, toPort, CUgraphEdgeData, to_port);
CHECK_FIELD(GraphEdge, type, CUgraphEdgeData, type);
CHECK_FIELD(GraphEdge, reserved, CUgraphEdgeData, reserved);

CHECK_STRUCT(IpcHandle, CUipcMemHandle);
CHECK_FIELD(IpcHandle, bytes, CUipcMemHandle, reserved);

#define CHECK(name, symbol, ...) CHECK_FUNCTION(Driver::name, symbol, #symbol);
MOE_CUDA_FUNCTIONS(CHECK)
MOE_CUDA_OPTIONAL_FUNCTIONS(CHECK)
