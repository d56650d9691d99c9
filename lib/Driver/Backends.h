//===- Backends.h - From the LLVM dialect to machine code -------*- C++ -*-===//

#ifndef DRIVER_BACKENDS_H
#define DRIVER_BACKENDS_H

#include "MoeDialect/Driver/Compiler.h"

namespace llvm {
class LLVMContext;
class Module;
class TargetMachine;
} // namespace llvm

namespace mlir::moe {

/// Translates `module` and optimises it for `machine`.
moert::Result<std::unique_ptr<llvm::Module>>
translateAndOptimise(ModuleOp module, llvm::LLVMContext &context,
                     llvm::TargetMachine &machine);

/// Compiles the host code of `lowered` into this process.
moert::Result<CompiledLayer> loadHostCode(ModuleOp lowered);

/// Assembles Hopper PTX with `ptxas`. Returns nothing if there is none or it
/// fails, which leaves the work to the driver.
std::string assemble(StringRef ptx);

} // namespace mlir::moe

#endif // DRIVER_BACKENDS_H
