//===- Ptx.cpp - GPU kernels as PTX and as cubins -------------------------===//

#include "Driver/Backends.h"
#include "MoeDialect/Moe/Moe.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;
using namespace mlir::moe;

/// PTX 8.0 has all that we use, and any CUDA 12 driver takes it. Plain kernels
/// are written for Turing, so that later GPUs can compile them too.
static std::unique_ptr<llvm::TargetMachine> createMachine(DeviceKind kind) {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string error;
  return std::unique_ptr<llvm::TargetMachine>(
      llvm::TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple,
                                kind == DeviceKind::Hopper ? "sm_90a" : "sm_75",
                                "+ptx80", llvm::TargetOptions(), std::nullopt));
}

moert::Result<std::string> moe::extractPtx(ModuleOp lowered) {
  OwningOpRef<ModuleOp> kernels = ModuleOp::create(lowered.getLoc());
  for (auto container : llvm::to_vector(lowered.getOps<gpu::GPUModuleOp>())) {
    kernels->getBody()->getOperations().splice(
        kernels->getBody()->end(), container.getBody()->getOperations());
    container.erase();
  }

  auto machine = createMachine(getTarget(lowered).getKind());
  llvm::LLVMContext context;
  MOE_ASSIGN(auto module, translateAndOptimise(*kernels, context, *machine));
  SmallString<0> text;
  llvm::raw_svector_ostream stream(text);
  llvm::legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, stream, nullptr,
                                   llvm::CodeGenFileType::AssemblyFile))
    return moert::fail("this LLVM cannot write PTX");
  passes.run(*module);
  return std::string(text);
}

std::string moe::assemble(StringRef ptx) {
  namespace sys = llvm::sys;
  auto program = sys::findProgramByName("ptxas");
  if (!program)
    program = sys::findProgramByName("ptxas", {"/usr/local/cuda/bin"});
  SmallString<128> input;
  SmallString<128> output;
  int descriptor = -1;
  if (!program || sys::fs::createTemporaryFile("moe", "cubin", output))
    return {};
  llvm::FileRemover removeOutput(output);
  if (sys::fs::createTemporaryFile("moe", "ptx", descriptor, input))
    return {};
  llvm::FileRemover removeInput(input);
  llvm::raw_fd_ostream stream(descriptor, /*shouldClose=*/true);
  stream << ptx;
  stream.close();
  bool isWritten = !stream.has_error();
  stream.clear_error();

  const std::optional<StringRef> discard[] = {"", "", ""};
  if (!isWritten ||
      sys::ExecuteAndWait(*program,
                          {*program, "-arch=sm_90a", input, "-o", output},
                          std::nullopt, discard) != 0)
    return {};
  auto cubin = llvm::MemoryBuffer::getFile(output);
  return cubin ? (*cubin)->getBuffer().str() : std::string();
}
