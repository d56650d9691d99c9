//===- Compiler.h - From a layer to code that runs --------------*- C++ -*-===//
//
// Faults in the IR go to the context's diagnostic handler; the errors returned
// here then only say which step failed.
//
//===----------------------------------------------------------------------===//

#ifndef MOEDIALECT_DRIVER_COMPILER_H
#define MOEDIALECT_DRIVER_COMPILER_H

#include "MoeDialect/Transforms/Passes.h"
#include "MoeRuntime/Device.h"
#include "mlir/IR/BuiltinOps.h"

namespace mlir::moe {

struct CompileOptions {
  MoeSelectScheduleOptions schedule;
  /// Whether the kernels are lowered for a GPU. If not, even those that were
  /// scheduled for one run on the CPU.
  bool forGpu = false;
};

/// Registers the dialects, and their translations to LLVM IR.
void registerCompiler(DialectRegistry &registry);

/// The width of this CPU's vector registers.
int64_t getHostVectorBits();

/// Returns a copy of `layer` in the LLVM and NVVM dialects.
moert::Result<OwningOpRef<ModuleOp>> lower(ModuleOp layer,
                                           const CompileOptions &options);

/// Takes the GPU kernels out of a lowered module, and returns them as PTX.
moert::Result<std::string> extractPtx(ModuleOp lowered);

struct CompiledLayer {
  moert::Module module;
  /// Keeps the module's host code in memory.
  std::shared_ptr<void> code;
};

moert::Result<CompiledLayer> compile(ModuleOp layer,
                                     const CompileOptions &options);

} // namespace mlir::moe

#endif // MOEDIALECT_DRIVER_COMPILER_H
