//===- Compiler.cpp - From a layer to code that runs ----------------------===//

#include "MoeDialect/Driver/Compiler.h"

#include "Driver/Cache.h"
#include "MoeDialect/Moe/Moe.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using namespace mlir::moe;
using moert::ModuleImage;
using moert::Result;

std::unique_ptr<MLIRContext> moe::createContext() {
  DialectRegistry registry;
  registerCompiler(registry);
  auto context =
      std::make_unique<MLIRContext>(registry, MLIRContext::Threading::DISABLED);
  context->printOpOnDiagnostic(false);
  return context;
}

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

static Result<CompiledImage> build(ModuleOp layer,
                                   const CompileOptions &options) {
  MOE_ASSIGN(OwningOpRef<ModuleOp> lowered, lower(layer, options));
  CompiledImage result;
  if (options.forGpu) {
    MOE_ASSIGN(GpuCode code, compileGpuCode(*lowered));
    result.image.gpuImages = std::move(code.images);
    result.assemblerProblem = code.assemblerProblem;
  }
  MOE_ASSIGN(result.image.host, compileHostCode(*lowered, options));
  return result;
}

/// Layers of one shape differ only in where their weights come from. Numbers
/// the sources, and returns what each number stands for.
static std::vector<std::string> numberSources(ModuleOp layer) {
  std::vector<std::string> sources;
  for (WeightOp weight : layer.getOps<WeightOp>()) {
    sources.emplace_back(weight.getSourceName());
    weight.setSource(std::to_string(sources.size() - 1));
  }
  return sources;
}

static uint64_t getDigest(ModuleOp layer) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  layer.print(stream, OpPrintingFlags().printGenericOpForm());
  return llvm::xxh3_64bits(text);
}

Result<CompiledImage> moe::compileImage(ModuleOp layer,
                                        const CompileOptions &options) {
  OwningOpRef<ModuleOp> shape = layer.clone();
  std::vector<std::string> sources = numberSources(*shape);

  std::optional<CacheEntry> entry;
  std::optional<ModuleImage> image;
  CompiledImage result;
  std::string key = options.schedule.force;
  if (options.images) {
    llvm::raw_string_ostream stream(key);
    llvm::interleaveComma(options.schedule.tokenCounts, stream << '\n');
    shape->print(stream, OpPrintingFlags().printGenericOpForm());
    result.isRepeated = options.images->count(key);
  }
  if (result.isRepeated)
    image = options.images->at(key);
  else if (!options.cacheFolder.empty())
    image = entry.emplace(*shape, options).read();
  if (image) {
    result.isCached = true;
    result.image = std::move(*image);
  } else {
    MOE_ASSIGN(result, build(*shape, options));
    // The assembler may succeed the next time.
    if (entry && result.assemblerProblem.empty())
      result.cacheProblem = entry->write(result.image).error().message;
  }
  if (options.images)
    options.images->emplace(std::move(key), result.image);
  result.image.tensorNames = std::move(sources);
  if (options.isPortable)
    result.image.layerDigest = getDigest(*shape);
  return result;
}

Result<CompiledLayer> moe::compile(ModuleOp layer,
                                   const CompileOptions &options) {
  MOE_ASSIGN(CompiledImage compiled, compileImage(layer, options));
  MOE_ASSIGN(moert::Module module, moert::loadModule(compiled.image));
  return CompiledLayer{compiled, std::move(module)};
}
