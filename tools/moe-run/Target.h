//===- Target.h - What to compile for, and where to run ---------*- C++ -*-===//

#ifndef MOE_RUN_TARGET_H
#define MOE_RUN_TARGET_H

#include "MoeDialect/Driver/Compiler.h"
#include "Options.h"

namespace moerun {

struct Target {
  /// Null when compiling for a GPU that is not there.
  std::unique_ptr<moert::Device> device;
  /// All but the token counts and the forced schedule.
  mlir::moe::CompileOptions compile;
};

/// Whether the kernels will run on a GPU.
bool runsOnGpu(const Options &options);

/// `localRank` picks among the GPUs.
Result<Target> chooseTarget(const Options &options, int localRank = 0);

} // namespace moerun

#endif // MOE_RUN_TARGET_H
