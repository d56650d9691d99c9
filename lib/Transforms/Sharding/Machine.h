//===- Machine.h - The GPUs and links that a plan is for --------*- C++ -*-===//

#ifndef TRANSFORMS_SHARDING_MACHINE_H
#define TRANSFORMS_SHARDING_MACHINE_H

#include "MoeRuntime/Result.h"

#include <cstdint>

namespace mlir::moe {

/// The defaults are those of a node of H100 SXM GPUs, each with a 400 Gb/s
/// network card. Rates are peaks for one GPU, in one direction.
struct Machine {
  std::string name = "h100";
  double memoryGb = 80;
  double memoryGbps = 3350;
  double tflops = 989;
  double processors = 132;
  double ranksPerNode = 8;
  double linkGbps = 450;
  double linkLatencyUs = 8;
  double networkGbps = 50;
  double networkLatencyUs = 20;
};

/// `name` is that of a built-in machine, or the path of a JSON file.
moert::Result<Machine> findMachine(const std::string &name);

} // namespace mlir::moe

#endif // TRANSFORMS_SHARDING_MACHINE_H
