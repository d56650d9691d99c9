//===- Target.h - What to compile for, and where to run ---------*- C++ -*-===//

#ifndef MOEDIALECT_DRIVER_TARGET_H
#define MOEDIALECT_DRIVER_TARGET_H

#include "MoeDialect/Driver/Compiler.h"
#include "MoeDialect/Driver/Observer.h"
#include "MoeTarget/GpuSpec.h"

namespace mlir::moe::driver {

/// `Auto` is a GPU if one can be opened, and else the CPU.
enum class DeviceChoice : uint8_t { Auto, Cpu, Gpu };

/// What the code is for.
enum class CodeUse : uint8_t {
  /// Running in this process.
  Run,
  /// Reading as text.
  Inspect,
  /// A module, which other hosts may run.
  Export
};

struct TargetRequest {
  DeviceChoice device = DeviceChoice::Auto;
  CodeUse use = CodeUse::Run;
  /// With `DeviceChoice::Gpu`. Null asks for the best that this machine's GPU
  /// runs. Otherwise a GPU is opened only for `CodeUse::Run`.
  const moert::GpuArch *arch = nullptr;
  /// Whether the CPU runs the schedules of `arch`.
  bool emulate = false;
  /// What is known of a GPU that is not opened. Its capability is by default
  /// that of `arch`.
  moert::GpuFigures gpu;
  /// The row of such a GPU, if it is not to follow from those figures.
  const moert::GpuDevice *model = nullptr;
  /// The newest that a CPU may use; empty for all that it has.
  std::string instructions;
  /// As in moe-select-schedule.
  std::string compression = "auto";
  /// Empty for no cache.
  std::string cacheFolder;
};

struct Target {
  /// Null when compiling for a GPU that has not been opened.
  std::unique_ptr<moert::Device> device;
  /// Why the GPU that was asked for could not be opened; empty if nothing
  /// failed. Code can be compiled all the same.
  std::string gpuProblem;
  /// A `Program` adds what follows from its plan.
  CompileOptions compile;
};

/// The best for a GPU. One that is too old for all gets the least demanding,
/// which the runtime refuses with the GPU's name.
const moert::GpuArch &getArchFor(const moert::GpuFigures &gpu);

/// Whether the kernels will run on a GPU. Opens none.
bool runsOnGpu(const TargetRequest &request);

/// `localRank` picks among the GPUs.
moert::Result<Target> chooseTarget(const TargetRequest &request,
                                   Observer &observer, int localRank = 0);

} // namespace mlir::moe::driver

#endif // MOEDIALECT_DRIVER_TARGET_H
