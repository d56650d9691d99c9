//===- Target.cpp - What to compile for, and where to run -----------------===//

#include "MoeDialect/Driver/Target.h"

using namespace mlir::moe;
using namespace mlir::moe::driver;
using moert::GpuArch;

const GpuArch &driver::getArchFor(int capability) {
  const GpuArch *best = moert::chooseGpuArch(capability);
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
    return request.arch
               ? request.arch
               : &getArchFor(target.device->getInfo().computeCapability);
  }
  if (request.device == DeviceChoice::Gpu) {
    target.gpuProblem = gpu.error().message;
    return unasked;
  }
  if (!moert::lacksGpu())
    observer.note("using the CPU: " + gpu.error().message);
  return nullptr;
}

moert::Result<Target> driver::chooseTarget(const TargetRequest &request,
                                           Observer &observer, int localRank) {
  Target target;
  CompileOptions &compile = target.compile;
  compile.cacheFolder = request.cacheFolder;
  compile.schedule.compression = request.compression;
  compile.isPortable = request.use == CodeUse::Export;
  if (const GpuArch *arch = findGpu(request, observer, localRank, target)) {
    int64_t usual = target.device ? target.device->getInfo().processors
                                  : arch->getReferenceDevice().processors;
    compile.schedule.target = arch->label;
    compile.schedule.processors =
        request.multiprocessors ? request.multiprocessors : usual;
    compile.forGpu = !request.emulate;
  } else {
    MOE_TRY(targetCpu(compile, request.instructions));
  }
  if (!compile.forGpu)
    target.device = moert::openCpu();
  return target;
}
