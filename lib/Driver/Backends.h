//===- Backends.h - From the LLVM dialect to machine code -------*- C++ -*-===//

#ifndef DRIVER_BACKENDS_H
#define DRIVER_BACKENDS_H

#include "MoeDialect/Driver/Compiler.h"
#include "llvm/Support/CodeGen.h"

namespace llvm {
class LLVMContext;
class Module;
class TargetMachine;
} // namespace llvm

namespace mlir::moe {

/// All that compiling a layer gives.
struct Artifact {
  /// The host code, as an object file.
  std::string object;
  std::vector<moert::GpuImage> images;
};

void buildPipeline(OpPassManager &passes, const CompileOptions &options);

moert::Result<std::unique_ptr<llvm::Module>>
translate(ModuleOp module, llvm::LLVMContext &context);

/// Optimises `module` for `machine`, and returns its code.
moert::Result<std::string> generateCode(llvm::Module &module,
                                        llvm::TargetMachine &machine,
                                        llvm::CodeGenFileType type);

/// Returns an object file.
moert::Result<std::string> compileHostCode(ModuleOp lowered,
                                           const CompileOptions &options);

/// Links the host code into this process.
moert::Result<CompiledLayer> load(Artifact artifact);

/// Changes with the `ptxas` that would be used.
std::string describeAssembler();

/// Takes the GPU kernels out of a lowered module, and compiles them on all
/// cores.
moert::Result<std::vector<moert::GpuImage>> compileGpuCode(ModuleOp lowered);

} // namespace mlir::moe

#endif // DRIVER_BACKENDS_H
