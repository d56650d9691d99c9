//===- Compiler.cpp - From a layer to code that runs ----------------------===//

#include "MoeDialect/Driver/Compiler.h"

#include "Driver/Cache.h"
#include "MoeDialect/Moe/Moe.h"

using namespace mlir;
using namespace mlir::moe;
using moert::Result;

static void buildLowering(OpPassManager &passes,
                          const CompileOptions &options) {
  if (options.forGpu)
    buildNvvmLowering(passes);
  else
    buildCpuLowering(passes);
}

void moe::buildPipeline(OpPassManager &passes, const CompileOptions &options) {
  buildKernelPipeline(passes, options.schedule);
  buildLowering(passes, options);
}

Result<OwningOpRef<ModuleOp>> moe::lower(ModuleOp layer,
                                         const CompileOptions &options) {
  PassManager kernels(layer.getContext());
  buildKernelPipeline(kernels, options.schedule);
  // Lowered code is large, and no input can make it invalid. moe-opt verifies
  // it.
  PassManager lowering(layer.getContext());
  lowering.enableVerifier(false);
  buildLowering(lowering, options);
  OwningOpRef<ModuleOp> copy = layer.clone();
  if (failed(kernels.run(*copy)) || failed(lowering.run(*copy)))
    return moert::fail("cannot compile the layer");
  return copy;
}

static Result<Artifact> build(ModuleOp layer, const CompileOptions &options) {
  MOE_ASSIGN(OwningOpRef<ModuleOp> lowered, lower(layer, options));
  Artifact artifact;
  if (options.forGpu) {
    MOE_ASSIGN(artifact.images, compileGpuCode(*lowered));
  }
  MOE_ASSIGN(artifact.object, compileHostCode(*lowered, options));
  return artifact;
}

/// Layers of one shape differ only in where their weights come from. Numbers
/// the sources, and returns what each number stands for.
static llvm::StringMap<std::string> numberSources(ModuleOp layer) {
  llvm::StringMap<std::string> sources;
  for (WeightOp weight : layer.getOps<WeightOp>()) {
    std::string number = std::to_string(sources.size());
    sources[number] = weight.getSourceName();
    weight.setSource(number);
  }
  return sources;
}

Result<CompiledLayer> moe::compile(ModuleOp layer,
                                   const CompileOptions &options) {
  OwningOpRef<ModuleOp> shape = layer.clone();
  llvm::StringMap<std::string> sources = numberSources(*shape);

  std::optional<CacheEntry> entry;
  std::optional<Artifact> artifact;
  if (!options.cacheFolder.empty())
    artifact = entry.emplace(*shape, options).read();
  bool isCached = artifact.has_value();
  moert::Status stored;
  if (!isCached) {
    MOE_ASSIGN(artifact, build(*shape, options));
    if (entry)
      stored = entry->write(*artifact);
  }

  MOE_ASSIGN(CompiledLayer compiled, load(std::move(*artifact)));
  for (moert::WeightRecipe &recipe : compiled.module.manifest.weights)
    for (moert::WeightRecipe::Source &source : recipe.sources)
      for (std::string *name : {&source.name, &source.appended})
        *name = sources.lookup(*name);
  compiled.isCached = isCached;
  if (!stored.ok())
    compiled.cacheProblem = stored.error().message;
  return compiled;
}
