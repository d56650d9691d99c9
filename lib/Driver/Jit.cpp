//===- Jit.cpp - Host code, compiled into this process --------------------===//

#include "Driver/Backends.h"
#include "Driver/Host.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"

using namespace mlir;
using namespace mlir::moe;
using moert::Result;
namespace orc = llvm::orc;

static moert::Error toError(llvm::Error error) {
  return moert::fail("cannot compile for this CPU: ",
                     llvm::toString(std::move(error)));
}

template <typename T>
static Result<T> toResult(llvm::Expected<T> expected) {
  if (!expected)
    return toError(expected.takeError());
  return std::move(*expected);
}

Result<std::string> moe::compileHostCode(ModuleOp lowered,
                                         const CompileOptions &options) {
  MOE_ASSIGN(auto machine, toResult(getHost(options).createTargetMachine()));
  llvm::LLVMContext context;
  MOE_ASSIGN(auto module, translate(lowered, context));
  return generateCode(*module, *machine, llvm::CodeGenFileType::ObjectFile);
}

Result<CompiledLayer> moe::load(Artifact artifact) {
  orc::LLJITBuilder builder;
  builder.setJITTargetMachineBuilder(getHost({}))
      .setPlatformSetUp(orc::setUpInactivePlatform);
  MOE_ASSIGN(std::shared_ptr<orc::LLJIT> jit, toResult(builder.create()));
  if (llvm::Error error = jit->addObjectFile(
          llvm::MemoryBuffer::getMemBufferCopy(artifact.object)))
    return toError(std::move(error));
  MOE_ASSIGN(auto forward, toResult(jit->lookup(moert::kForwardSymbol)));
  MOE_ASSIGN(auto text, toResult(jit->lookup(moert::kManifestSymbol)));

  CompiledLayer layer;
  layer.code = jit;
  layer.module.images = std::move(artifact.images);
  layer.module.forward = forward.toPtr<moert::Forward>();
  MOE_ASSIGN(layer.module.manifest,
             moert::Manifest::parse(text.toPtr<char *>()));
  return layer;
}
