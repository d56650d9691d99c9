//===- Compiler.h - From a layer to code that runs --------------*- C++ -*-===//
//
// Faults in the IR go to the context's diagnostic handler; the errors returned
// here then only say which step failed.
//
//===----------------------------------------------------------------------===//

#ifndef MOEDIALECT_DRIVER_COMPILER_H
#define MOEDIALECT_DRIVER_COMPILER_H

#include "MoeDialect/Transforms/Passes.h"
#include "MoeRuntime/ModuleImage.h"
#include "mlir/IR/BuiltinOps.h"

#include <map>

namespace mlir::moe {

struct CompileOptions {
  MoeSelectScheduleOptions schedule;
  /// Whether the kernels are lowered for a GPU. If not, even those that were
  /// scheduled for one run on the CPU.
  bool forGpu = false;
  /// Whether the code may run on other hosts, and so is not for this CPU's
  /// model.
  bool isPortable = false;
  /// What `targetCpu` has chosen.
  std::string instructions;
  /// Where compiled layers are kept; empty for nowhere.
  std::string cacheFolder;
  /// The same in memory, by shape and schedule, for layers that are compiled
  /// in turn with otherwise the same options.
  std::map<std::string, moert::ModuleImage> *images = nullptr;
};

/// `MOE_CACHE_DIR`, or a folder in the user's cache.
std::string getDefaultCacheFolder();

/// Registers the dialects, and their translations to LLVM IR.
void registerCompiler(DialectRegistry &registry);

/// A context that has those, and that starts no threads.
std::unique_ptr<MLIRContext> createContext();

/// Makes `options` ones for a CPU. `limit` is `avx2`, `avx512`, `avx512-bf16`
/// or `amx` for the newest instructions to use, which this CPU must have unless
/// the code is portable; or empty for all that it has.
moert::Status targetCpu(CompileOptions &options, StringRef limit);

/// Returns a copy of `layer` in the LLVM and NVVM dialects.
moert::Result<OwningOpRef<ModuleOp>> lower(ModuleOp layer,
                                           const CompileOptions &options);

/// Takes the GPU kernels out of a lowered module, and returns them as PTX.
moert::Result<std::string> extractPtx(ModuleOp lowered);

struct CompileOutcome {
  bool isCached = false;
  /// Whether it was among the options' `images`.
  bool isRepeated = false;
  /// Why the layer could not be added to the cache; empty if nothing failed.
  std::string cacheProblem;
  /// Why `ptxas` has left kernels to the driver.
  std::string assemblerProblem;
};
struct CompiledImage : CompileOutcome {
  moert::ModuleImage image;
};
struct CompiledLayer : CompileOutcome {
  moert::Module module;
};

moert::Result<CompiledImage> compileImage(ModuleOp layer,
                                          const CompileOptions &options);

/// Also loads the host code into this process.
moert::Result<CompiledLayer> compile(ModuleOp layer,
                                     const CompileOptions &options);

} // namespace mlir::moe

#endif // MOEDIALECT_DRIVER_COMPILER_H
