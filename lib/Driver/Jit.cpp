//===- Jit.cpp - Host code, compiled into this process --------------------===//

#include "Driver/Backends.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"

using namespace mlir;
using namespace mlir::moe;
using moert::Result;
namespace orc = llvm::orc;

int64_t moe::getHostVectorBits() {
  llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  if (features.lookup("avx512bw"))
    return 512;
  return features.lookup("avx") ? 256 : 128;
}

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

Result<CompiledLayer> moe::loadHostCode(ModuleOp lowered) {
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();
  MOE_ASSIGN(auto host, toResult(orc::JITTargetMachineBuilder::detectHost()));
  MOE_ASSIGN(auto machine, toResult(host.createTargetMachine()));
  auto context = std::make_unique<llvm::LLVMContext>();
  MOE_ASSIGN(auto module, translateAndOptimise(lowered, *context, *machine));

  orc::LLJITBuilder builder;
  builder.setJITTargetMachineBuilder(std::move(host))
      .setPlatformSetUp(orc::setUpInactivePlatform);
  MOE_ASSIGN(std::shared_ptr<orc::LLJIT> jit, toResult(builder.create()));
  if (llvm::Error error =
          jit->addIRModule({std::move(module), std::move(context)}))
    return toError(std::move(error));
  MOE_ASSIGN(auto forward, toResult(jit->lookup(moert::kForwardSymbol)));
  MOE_ASSIGN(auto text, toResult(jit->lookup(moert::kManifestSymbol)));

  CompiledLayer layer;
  layer.code = jit;
  layer.module.forward = forward.toPtr<moert::Forward>();
  MOE_ASSIGN(layer.module.manifest,
             moert::Manifest::parse(text.toPtr<char *>()));
  return layer;
}
