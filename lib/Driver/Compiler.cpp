//===- Compiler.cpp - From a layer to code that runs ----------------------===//

#include "MoeDialect/Driver/Compiler.h"

#include "Driver/Backends.h"

using namespace mlir;
using namespace mlir::moe;
using moert::Result;

Result<OwningOpRef<ModuleOp>> moe::lower(ModuleOp layer,
                                         const CompileOptions &options) {
  PassManager passes(layer.getContext());
  buildKernelPipeline(passes, options.schedule);
  if (options.forGpu)
    buildNvvmLowering(passes);
  else
    buildCpuLowering(passes);
  OwningOpRef<ModuleOp> copy = layer.clone();
  if (failed(passes.run(*copy)))
    return moert::fail("cannot compile the layer");
  return copy;
}

Result<CompiledLayer> moe::compile(ModuleOp layer,
                                   const CompileOptions &options) {
  MOE_ASSIGN(OwningOpRef<ModuleOp> lowered, lower(layer, options));
  std::string ptx;
  if (options.forGpu) {
    MOE_ASSIGN(ptx, extractPtx(*lowered));
  }
  MOE_ASSIGN(CompiledLayer compiled, loadHostCode(*lowered));
  if (options.forGpu && compiled.module.manifest.target == "sm_90a")
    compiled.module.cubin = assemble(ptx);
  compiled.module.ptx = std::move(ptx);
  return compiled;
}
