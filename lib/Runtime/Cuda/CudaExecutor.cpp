//===- CudaExecutor.cpp - Launching a module's kernels --------------------===//

#include "Runtime/Cuda/Driver.h"
#include "Runtime/Cuda/KernelChain.h"

#include <algorithm>

using namespace moert;
using namespace moert::cuda;

namespace {

class CudaExecutor : public Executor {
public:
  CudaExecutor(Device &device, const Stream &stream, const Module &module)
      : Executor(module, device), driver(stream.driver), stream(stream),
        usesPdl(module.manifest.arch->has(GpuFeature::Pdl)) {}
  ~CudaExecutor() override {
    for (Handle image : images)
      driver.unloadModule(image);
  }

  Status load(bool takesCubins);
  bool canRecord() const { return driver.addEdges && !stream.isForeign; }
  Status record(const ForwardArguments &arguments, KernelChain &into) {
    chain = &into;
    Status status = forward(arguments);
    chain = nullptr;
    return status;
  }

private:
  using Executor::launch;
  Status launch(int32_t kernel, int32_t blocks, void **arguments,
                bool followsKernel) override;
  Status encodeTensorMap(void *map, const TensorMap &tensor) override;

  const Driver &driver;
  const Stream &stream;
  /// With PDL, kernels wait for their predecessor themselves.
  bool usesPdl;
  std::vector<Handle> images;
  std::vector<Handle> functions;
  /// If set, it takes the kernels in the stream's place.
  KernelChain *chain = nullptr;
};

} // namespace

Status CudaExecutor::load(bool takesCubins) {
  for (const GpuImage &source : module.images) {
    Handle image = nullptr;
    // An assembler that is newer than the driver makes cubins that it refuses.
    if (!takesCubins || source.cubin.empty() ||
        driver.loadModule(&image, source.cubin.data()) != 0)
      MOE_TRY(driver.check(driver.loadModule(&image, source.ptx.c_str()),
                           "loading the kernels"));
    images.push_back(image);
  }
  for (const Manifest::GpuKernel &kernel : module.manifest.gpuKernels) {
    Handle &function = functions.emplace_back();
    std::string doing = "preparing " + kernel.name;
    // Asking each image in turn would show as errors in CUDA's tools.
    auto holder = std::find_if(
        module.images.begin(), module.images.end(), [&](const GpuImage &image) {
          return image.ptx.find(".entry " + kernel.name + "(") !=
                 std::string::npos;
        });
    if (holder == module.images.end())
      return fail("the module has no code for ", kernel.name);
    MOE_TRY(driver.check(
        driver.getFunction(&function, images[holder - module.images.begin()],
                           kernel.name.c_str()),
        doing));
    MOE_TRY(driver.check(driver.setFunctionAttribute(function,
                                                     kMaxDynamicSharedBytes,
                                                     kernel.sharedBytes),
                         doing));
    // Kernels share a multiprocessor only if they split its cache alike.
    if (usesPdl)
      MOE_TRY(driver.check(
          driver.setFunctionAttribute(function, kPreferredSharedPercent, 100),
          doing));
  }
  return {};
}

Status CudaExecutor::launch(int32_t kernel, int32_t blocks, void **arguments,
                            bool followsKernel) {
  const Manifest::GpuKernel &info = module.manifest.gpuKernels[kernel];
  bool startsEarly = usesPdl && followsKernel;
  LaunchAttribute early{kProgrammaticSerialization, {1}};
  LaunchConfig config{{static_cast<unsigned>(blocks), 1, 1},
                      {static_cast<unsigned>(info.threads), 1, 1},
                      static_cast<unsigned>(info.sharedBytes),
                      stream.handle,
                      &early,
                      startsEarly ? 1U : 0U};
  int result =
      chain ? chain->append(config, functions[kernel], arguments,
                            info.argumentBytes, startsEarly)
            : driver.launch(&config, functions[kernel], arguments, nullptr);
  if (result == 0)
    return {};
  return fail(driver.check(result, "launching " + info.name).error().message,
              stream.isForeign ? "; the stream must be of this GPU's primary "
                                 "context, or of a green context on it"
                               : "");
}

Status CudaExecutor::encodeTensorMap(void *map, const TensorMap &tensor) {
  // The driver lists dimensions from the innermost.
  const int32_t rank = tensor.rank;
  uint64_t shape[kMaxTensorMapRank];
  uint64_t strideBytes[kMaxTensorMapRank];
  uint32_t box[kMaxTensorMapRank];
  uint32_t steps[kMaxTensorMapRank];
  std::reverse_copy(tensor.shape, tensor.shape + rank, shape);
  std::reverse_copy(tensor.strides, tensor.strides + rank - 1, strideBytes);
  std::reverse_copy(tensor.box, tensor.box + rank, box);
  std::fill_n(steps, rank, 1);
  return driver.check(
      driver.encodeTensorMap(map, kUint16, rank, tensor.buffer, shape,
                             strideBytes, box, steps, kNoInterleave,
                             tensor.isLinear ? kNoSwizzle : kSwizzle128,
                             kFetch256Bytes, kFillWithZeros),
      "describing a tensor for TMA");
}

Result<std::unique_ptr<Executor>>
cuda::loadExecutor(Device &device, const Stream &stream, const Module &module) {
  auto executor = std::make_unique<CudaExecutor>(device, stream, module);
  MOE_TRY(executor->load(
      module.manifest.arch->isNativeTo(device.getInfo().gpu.capability)));
  return executor;
}

bool cuda::canRecordForward(const Executor &executor) {
  return static_cast<const CudaExecutor &>(executor).canRecord();
}

Status cuda::recordForward(Executor &executor,
                           const ForwardArguments &arguments,
                           KernelChain &chain) {
  return static_cast<CudaExecutor &>(executor).record(arguments, chain);
}
