//===- Machine.h - The GPUs and links that a plan is for --------*- C++ -*-===//

#ifndef TRANSFORMS_SHARDING_MACHINE_H
#define TRANSFORMS_SHARDING_MACHINE_H

#include "MoeRuntime/Result.h"
#include "MoeTarget/GpuSpec.h"

#include <cstdint>

namespace mlir::moe {

/// Nodes of GPUs. Rates are peaks for one GPU, in one direction.
struct Machine {
  explicit Machine(const moert::GpuDevice &device);

  /// The text of a machine file.
  std::string toJson() const;

  std::string name;
  std::string device;
  const moert::GpuArch *arch;
  double memoryGb;
  double memoryGbps;
  double tflops;
  double processors;
  double ranksPerNode = 8;
  double linkGbps;
  double linkLatencyUs = 8;
  double networkGbps = 50;
  double networkLatencyUs = 20;
};

/// `name` is that of a device in the table of targets, or the path of a JSON
/// file, which changes the figures of such a device.
moert::Result<Machine> findMachine(const std::string &name);

} // namespace mlir::moe

#endif // TRANSFORMS_SHARDING_MACHINE_H
