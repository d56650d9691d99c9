//===- GpuSpec.h - The table of GPU targets ---------------------*- C++ -*-===//
//
// All that the compiler, the runtime and the planner know about a GPU. Code
// asks a row for a feature or a size, and never compares its name.
//
//===----------------------------------------------------------------------===//

#ifndef MOETARGET_GPUSPEC_H
#define MOETARGET_GPUSPEC_H

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace moert {

enum class GpuFeature : uint8_t {
  /// `mma.sync` on bf16, f16 and int8, with `ldmatrix` and `cp.async`.
  MmaSync,
  /// Tensor cores that multiply e4m3, through instructions that a back end has.
  Fp8Mma,
  /// Asynchronous MMA by a warpgroup, with `setmaxnreg`.
  Wgmma,
  /// The tensor memory accelerator, with transaction barriers.
  Tma,
  /// Thread block clusters, with each other's shared memory.
  Clusters,
  /// Programmatic dependent launch.
  Pdl,
  Stmatrix,
  /// `redux.sync`, which reduces integers over a warp.
  Redux,
  /// `cvt` to and from pairs of e4m3.
  Fp8Convert,
  /// `discard.L2`.
  Discard,
};

constexpr int64_t kL2LineBytes = 128;
/// From Ampere on, what each block takes of its multiprocessor's shared memory
/// beyond its own.
constexpr int64_t kReservedSharedBytes = 1024;

/// One model of GPU.
struct GpuDevice {
  /// As `--machine` takes it.
  std::string_view name;
  /// The name of the best `GpuArch` that it runs.
  std::string_view arch;
  int64_t processors;
  int64_t l2Bytes;

  /// The data sheet's figures; `tflops` is for dense bf16.
  double memoryGb;
  double memoryGbps;
  double tflops;
  /// To each other GPU of a node, in one direction.
  double linkGbps;

  /// What it keeps up under a large GEMM: the clock, the rate of the memory,
  /// and the shares of the nominal rates that reads and tensor cores reach.
  double sustainedMhz;
  double sustainedMemoryGbps;
  double readShare;
  double tensorCoreShare;
  /// What `mma.sync` reaches on one multiprocessor, in bf16 with sums of f32.
  double mmaSyncFlopsPerCycle;

  /// A like GPU with other peaks; 0 keeps a figure.
  GpuDevice with(int64_t peakMhz, int64_t peakMemoryGbps, int64_t l2) const;
};

/// What a driver says of a GPU. All but the first are 0 if they are unknown.
struct GpuFigures {
  /// Such as 90 for 9.0.
  int64_t capability = 0;
  int64_t processors = 0;
  /// Of one multiprocessor.
  int64_t sharedBytes = 0;
  int64_t l2Bytes = 0;
  /// The peaks.
  int64_t mhz = 0;
  int64_t memoryGbps = 0;
};

/// An architecture that kernels are compiled for.
struct GpuArch {
  /// As `--target`, LLVM and `ptxas` take it. A NUL follows it.
  std::string_view name;
  /// As modules, reports and `moe-opt`'s pipelines have it.
  std::string_view label;
  std::string_view summary;
  /// Such as 90 for 9.0.
  int capability;
  /// Whether later GPUs can compile its PTX.
  bool isForwardCompatible;
  /// Such as 80 for PTX ISA 8.0.
  int ptxVersion;
  /// The most shared memory that one block can have.
  int64_t maxSharedBytes;
  /// Of one multiprocessor, in dense bf16; 0 if no back end uses tensor cores.
  int64_t tensorFlopsPerCycle;
  std::vector<GpuFeature> features;
  /// The name of the `GpuDevice` that stands for GPUs of which nothing more is
  /// known.
  std::string_view referenceDevice;

  bool has(GpuFeature feature) const;
  /// Whether such a GPU has its instructions, and whether it takes its cubins.
  bool runsOn(int64_t deviceCapability) const;
  bool isNativeTo(int64_t deviceCapability) const;
  /// Whether GEMMs that ask for fp8 activations keep those of 16 bits instead,
  /// as only those reach its tensor cores.
  bool widensFp8() const {
    return has(GpuFeature::MmaSync) && !has(GpuFeature::Fp8Mma);
  }
  const GpuDevice &getReferenceDevice() const;
};

/// The best comes first.
const std::vector<GpuArch> &listGpuArchs();
/// By its name or its label; null if there is none.
const GpuArch *findGpuArch(std::string_view name);
/// The best that a GPU runs; null if it is too old.
const GpuArch *chooseGpuArch(const GpuFigures &gpu);
/// What is compiled for when there is no GPU to ask.
const GpuArch &getDefaultGpuArch();
/// As in "sm_90a, sm_80 or sm_75".
std::string describeGpuArchs();

const std::vector<GpuDevice> &listGpuDevices();
const GpuDevice *findGpuDevice(std::string_view name);
/// The row that has the GPU's architecture, multiprocessors and rate of memory;
/// null if there is none.
const GpuDevice *identifyGpu(const GpuFigures &gpu);

} // namespace moert

#endif // MOETARGET_GPUSPEC_H
