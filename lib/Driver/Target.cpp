//===- Target.cpp - What to compile for, and where to run -----------------===//

#include "MoeDialect/Driver/Target.h"

using namespace mlir::moe;
using namespace mlir::moe::driver;
using moert::GpuArch;

const GpuArch &driver::getArchFor(const moert::GpuFigures &gpu) {
  const GpuArch *best = moert::chooseGpuArch(gpu);
  return best ? *best : moert::listGpuArchs().back();
}

bool driver::runsOnGpu(const TargetRequest &request) {
  return request.device != DeviceChoice::Cpu && !request.emulate &&
         moert::countGpus().ok();
}

/// Opens a GPU if the request has use for one. Returns the architecture to
/// schedule for, or null for the CPU.
static const GpuArch *findGpu(const TargetRequest &request, Observer &observer,
                              int localRank, Target &target) {
  if (request.device == DeviceChoice::Cpu)
    return nullptr;
  const GpuArch *unasked =
      request.arch ? request.arch : &moert::getDefaultGpuArch();
  if (request.emulate || (request.arch && request.use != CodeUse::Run))
    return unasked;
  auto gpu = moert::openGpu(localRank);
  if (gpu.ok()) {
    target.device = std::move(*gpu);
    return request.arch ? request.arch
                        : &getArchFor(target.device->getInfo().gpu);
  }
  if (request.device == DeviceChoice::Gpu) {
    target.gpuProblem = gpu.error().message;
    return unasked;
  }
  if (!moert::lacksGpu())
    observer.note("using the CPU: " + gpu.error().message);
  return nullptr;
}

/// A GPU that has no row is taken to be like the usual one of its kind, but for
/// what is known of it.
static void describeGpu(const moert::GpuFigures &gpu,
                        const moert::GpuDevice *row,
                        MoeSelectScheduleOptions &options) {
  options.processors = gpu.processors;
  row = row ? row : moert::identifyGpu(gpu);
  if (row) {
    options.device = row->name;
    // As with that GPU present, so that both find one entry in the cache.
    if (gpu.processors == 0)
      options.processors = row->processors;
    return;
  }
  options.device = getArchFor(gpu).referenceDevice;
  options.mhz = gpu.mhz;
  options.memoryGbps = gpu.memoryGbps;
  options.l2Bytes = gpu.l2Bytes;
}

moert::Result<Target> driver::chooseTarget(const TargetRequest &request,
                                           Observer &observer, int localRank) {
  Target target;
  CompileOptions &compile = target.compile;
  compile.cacheFolder = request.cacheFolder;
  compile.schedule.compression = request.compression;
  compile.isPortable = request.use == CodeUse::Export;
  if (const GpuArch *arch = findGpu(request, observer, localRank, target)) {
    moert::GpuFigures gpu =
        target.device ? target.device->getInfo().gpu : request.gpu;
    if (gpu.capability == 0)
      gpu.capability = arch->capability;
    compile.schedule.target = arch->label;
    describeGpu(gpu, target.device ? nullptr : request.model, compile.schedule);
    compile.forGpu = !request.emulate;
  } else {
    MOE_TRY(targetCpu(compile, request.instructions));
  }
  if (!compile.forGpu)
    target.device = moert::openCpu();
  return target;
}
