//===- GpuSpec.cpp - The table of GPU targets -----------------------------===//

#include "MoeTarget/GpuSpec.h"

#include <algorithm>
#include <cmath>

using namespace moert;

const std::vector<GpuArch> &moert::listGpuArchs() {
  using F = GpuFeature;
  // Each has the oldest PTX with all that its kernels use, from 8.0 on, which
  // any CUDA 12 driver takes.
  static const std::vector<GpuArch> kArchs{
      {"sm_90a",
       "sm_90a",
       "A Hopper GPU",
       /*capability=*/90,
       /*isForwardCompatible=*/false,
       /*ptxVersion=*/80,
       /*maxSharedBytes=*/232448,
       /*tensorFlopsPerCycle=*/4096,
       {F::MmaSync, F::Fp8Mma, F::Wgmma, F::Tma, F::Clusters, F::Pdl,
        F::Stmatrix, F::Redux, F::Fp8Convert, F::Discard},
       "h100"},
      {"sm_120",
       "sm_120",
       "A Blackwell GPU such as the RTX 5090, or any later one",
       /*capability=*/120,
       /*isForwardCompatible=*/true,
       /*ptxVersion=*/87,
       /*maxSharedBytes=*/101376,
       /*tensorFlopsPerCycle=*/1024,
       {F::MmaSync, F::Fp8Mma, F::Pdl, F::Stmatrix, F::Redux, F::Fp8Convert,
        F::Discard},
       "rtx-pro-6000"},
      // Its `mma.sync` on e4m3 converts both operands to f16 each time.
      {"sm_100",
       "sm_100",
       "A Blackwell GPU such as the B200",
       /*capability=*/100,
       /*isForwardCompatible=*/true,
       /*ptxVersion=*/86,
       /*maxSharedBytes=*/232448,
       /*tensorFlopsPerCycle=*/2048,
       {F::MmaSync, F::Pdl, F::Stmatrix, F::Redux, F::Fp8Convert, F::Discard},
       "b200"},
      {"sm_89",
       "sm_89",
       "An Ada GPU such as the L40S or the RTX 4090",
       /*capability=*/89,
       /*isForwardCompatible=*/true,
       /*ptxVersion=*/84,
       /*maxSharedBytes=*/101376,
       /*tensorFlopsPerCycle=*/1024,
       {F::MmaSync, F::Fp8Mma, F::Redux, F::Fp8Convert, F::Discard},
       "l40s"},
      {"sm_86",
       "sm_86",
       "An Ampere GPU such as the A10 or the RTX 3090",
       /*capability=*/86,
       /*isForwardCompatible=*/true,
       /*ptxVersion=*/80,
       /*maxSharedBytes=*/101376,
       /*tensorFlopsPerCycle=*/1024,
       {F::MmaSync, F::Redux, F::Discard},
       "a10"},
      {"sm_80",
       "sm_80",
       "An Ampere GPU such as the A100",
       /*capability=*/80,
       /*isForwardCompatible=*/true,
       /*ptxVersion=*/80,
       /*maxSharedBytes=*/166912,
       /*tensorFlopsPerCycle=*/2048,
       {F::MmaSync, F::Redux, F::Discard},
       "a100"},
      {"sm_75",
       "gpu",
       "Plain kernels, for any GPU from Turing on",
       /*capability=*/75,
       /*isForwardCompatible=*/true,
       /*ptxVersion=*/80,
       /*maxSharedBytes=*/65536,
       /*tensorFlopsPerCycle=*/0,
       {},
       "h100"}};
  return kArchs;
}

/// What an H100 sustains of its highest clock.
constexpr double kClockShare = 1750.0 / 1980;

namespace {
struct DataSheet {
  int64_t processors;
  int64_t l2Mb;
  double memoryGb;
  double memoryGbps;
  double tflops;
  double linkGbps;
  double mhz;
  double mmaSyncFlopsPerCycle;
};
} // namespace

/// A GPU that has not been measured is taken to reach the H100's shares of its
/// own peaks.
static GpuDevice scale(const GpuDevice &h100, std::string_view name,
                       std::string_view arch, const DataSheet &sheet) {
  return {name,
          arch,
          sheet.processors,
          sheet.l2Mb * 1'000'000,
          sheet.memoryGb,
          sheet.memoryGbps,
          sheet.tflops,
          sheet.linkGbps,
          kClockShare * sheet.mhz,
          h100.sustainedMemoryGbps * sheet.memoryGbps / h100.memoryGbps,
          h100.readShare,
          h100.tensorCoreShare,
          sheet.mmaSyncFlopsPerCycle};
}

const std::vector<GpuDevice> &moert::listGpuDevices() {
  // On Hopper and on the B200, `mma.sync` does not reach the tensor cores'
  // rate. Its own is an estimate there.
  static const GpuDevice kH100{"h100",
                               "sm_90a",
                               /*processors=*/132,
                               /*l2Bytes=*/50'000'000,
                               /*memoryGb=*/80,
                               /*memoryGbps=*/3350,
                               /*tflops=*/989,
                               /*linkGbps=*/450,
                               /*sustainedMhz=*/1750,
                               /*sustainedMemoryGbps=*/3150,
                               /*readShare=*/0.922,
                               /*tensorCoreShare=*/0.738,
                               /*mmaSyncFlopsPerCycle=*/2731};
  static const std::vector<GpuDevice> kDevices{
      kH100,
      scale(kH100, "h200", "sm_90a",
            {132, 50, 141, 4800, 989, 450, 1980, 2731}),
      scale(kH100, "a100", "sm_80", {108, 40, 80, 2039, 312, 300, 1410, 2048}),
      scale(kH100, "a10", "sm_86", {72, 6, 24, 600, 125, 32, 1695, 1024}),
      scale(kH100, "rtx-3090", "sm_86", {82, 6, 24, 936, 71, 32, 1695, 512}),
      scale(kH100, "l40s", "sm_89", {142, 96, 48, 864, 362, 32, 2520, 1024}),
      scale(kH100, "rtx-4090", "sm_89",
            {128, 72, 24, 1008, 165, 32, 2520, 512}),
      scale(kH100, "b200", "sm_100",
            {148, 126, 180, 7700, 2250, 900, 1965, 2048}),
      scale(kH100, "rtx-pro-6000", "sm_120",
            {188, 128, 96, 1792, 504, 64, 2617, 1024}),
      scale(kH100, "rtx-5090", "sm_120",
            {170, 96, 32, 1792, 210, 64, 2407, 512})};
  return kDevices;
}

template <typename Row, typename Predicate>
static const Row *findRow(const std::vector<Row> &rows, Predicate matches) {
  auto found = std::find_if(rows.begin(), rows.end(), matches);
  return found == rows.end() ? nullptr : &*found;
}

GpuDevice GpuDevice::with(int64_t peakMhz, int64_t peakMemoryGbps,
                          int64_t l2) const {
  GpuDevice other = *this;
  if (peakMhz)
    other.sustainedMhz = kClockShare * static_cast<double>(peakMhz);
  if (peakMemoryGbps)
    other.memoryGbps = static_cast<double>(peakMemoryGbps);
  other.sustainedMemoryGbps *= other.memoryGbps / memoryGbps;
  other.l2Bytes = l2 ? l2 : l2Bytes;
  return other;
}

bool GpuArch::has(GpuFeature feature) const {
  return std::find(features.begin(), features.end(), feature) != features.end();
}

bool GpuArch::runsOn(int64_t deviceCapability) const {
  return isForwardCompatible ? deviceCapability >= capability
                             : deviceCapability == capability;
}

bool GpuArch::isNativeTo(int64_t deviceCapability) const {
  return runsOn(deviceCapability) && deviceCapability / 10 == capability / 10;
}

const GpuDevice &GpuArch::getReferenceDevice() const {
  return *findGpuDevice(referenceDevice);
}

const GpuArch *moert::findGpuArch(std::string_view name) {
  return findRow(listGpuArchs(), [&](const GpuArch &arch) {
    return arch.name == name || arch.label == name;
  });
}

const GpuArch *moert::chooseGpuArch(const GpuFigures &gpu) {
  return findRow(listGpuArchs(), [&](const GpuArch &arch) {
    return arch.runsOn(gpu.capability) &&
           (gpu.sharedBytes == 0 || gpu.sharedBytes >= arch.maxSharedBytes);
  });
}

const GpuArch &moert::getDefaultGpuArch() {
  return *findGpuArch(listGpuDevices().front().arch);
}

std::string moert::describeGpuArchs() {
  std::string text;
  for (const GpuArch &arch : listGpuArchs()) {
    if (!text.empty())
      text += &arch == &listGpuArchs().back() ? " or " : ", ";
    text += arch.name;
  }
  return text;
}

const GpuDevice *moert::findGpuDevice(std::string_view name) {
  return findRow(listGpuDevices(),
                 [&](const GpuDevice &device) { return device.name == name; });
}

const GpuDevice *moert::identifyGpu(const GpuFigures &gpu) {
  constexpr double kTolerance = 0.05;
  return findRow(listGpuDevices(), [&](const GpuDevice &device) {
    double ratio = static_cast<double>(gpu.memoryGbps) / device.memoryGbps;
    return findGpuArch(device.arch)->capability == gpu.capability &&
           device.processors == gpu.processors &&
           (gpu.memoryGbps == 0 || std::abs(ratio - 1) < kTolerance);
  });
}
