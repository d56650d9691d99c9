//===- Emit.cpp - A level as text, or a module as bytes -------------------===//

#include "MoeDialect/Driver/Program.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::driver;

static std::string print(ModuleOp module) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  module.print(stream);
  return text;
}

static Result<std::string> emitKernels(ModuleOp layer,
                                       const CompileOptions &options) {
  OwningOpRef<ModuleOp> module = layer.clone();
  PassManager passes(layer.getContext());
  buildKernelPipeline(passes, options.schedule);
  if (failed(passes.run(*module)))
    return moert::fail("cannot compile the layer");
  return print(*module);
}

static Result<std::string> emitModule(const Model &model, ModuleOp layer,
                                      const CompileOptions &options,
                                      Observer &observer) {
  Task task(observer, "compiling");
  MOE_ASSIGN(CompiledImage compiled, compileImage(layer, options));
  MOE_ASSIGN(moert::Manifest manifest, compiled.image.readManifest());
  noteCompilation(model, manifest, compiled, observer);
  compiled.image.record(model.formula, model.isExpertsOnly);
  return compiled.image.serialize();
}

Result<std::string> driver::emit(const Model &model, Level level,
                                 ProgramRequest request,
                                 const CompileOptions &options,
                                 Observer &observer) {
  if (level == Level::Moe)
    return print(*model.module);
  // The C library's ranks on CPUs share no memory.
  if (level == Level::Module)
    request.sharding.peerMemory &= options.forGpu;
  request.completeMachine(options);
  Program program(model);
  MOE_TRY(program.plan(request));
  MOE_ASSIGN(ModuleOp layer, program.getShardedLayer());
  if (level == Level::Sharded)
    return print(layer);
  CompileOptions planned = program.specialise(options);
  if (level == Level::Tile)
    return emitKernels(layer, planned);
  if (level == Level::Module)
    return emitModule(model, layer, planned, observer);
  MOE_ASSIGN(OwningOpRef<ModuleOp> lowered, lower(layer, planned));
  if (level == Level::Ptx)
    return extractPtx(*lowered);
  return print(*lowered);
}
