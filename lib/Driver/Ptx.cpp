//===- Ptx.cpp - GPU kernels as PTX and as cubins -------------------------===//

#include "Driver/Backends.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeRuntime/ThreadPool.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Parallel.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

#include <mutex>
#include <unistd.h>

using namespace mlir;
using namespace mlir::moe;
using moert::GpuArch;

static std::unique_ptr<llvm::TargetMachine> createMachine(const GpuArch &arch) {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string error;
  return std::unique_ptr<llvm::TargetMachine>(
      llvm::TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple, arch.name,
                                "+ptx" + std::to_string(arch.ptxVersion),
                                llvm::TargetOptions(), std::nullopt));
}

static llvm::ErrorOr<std::string> findAssembler() {
  auto program = llvm::sys::findProgramByName("ptxas");
  return program
             ? program
             : llvm::sys::findProgramByName("ptxas", {"/usr/local/cuda/bin"});
}

/// Its size tells versions apart, and is the same on every host that has one.
std::string moe::describeAssembler() {
  auto program = findAssembler();
  uint64_t size = 0;
  return program && !llvm::sys::fs::file_size(*program, size)
             ? std::to_string(size)
             : "none";
}

/// Assembles PTX with `ptxas`. Returns nothing if there is none.
static moert::Result<std::string> assemble(StringRef ptx, const GpuArch &arch) {
  namespace sys = llvm::sys;
  auto program = findAssembler();
  if (!program)
    return std::string();
  SmallString<128> input;
  SmallString<128> output;
  int descriptor = -1;
  std::error_code error = sys::fs::createTemporaryFile("moe", "cubin", output);
  llvm::FileRemover removeOutput(output, !error);
  if (!error)
    error = sys::fs::createTemporaryFile("moe", "ptx", descriptor, input);
  llvm::FileRemover removeInput(input, !error);
  if (!error) {
    llvm::raw_fd_ostream stream(descriptor, /*shouldClose=*/true);
    stream << ptx;
    stream.close();
    error = stream.error();
    stream.clear_error();
  }
  if (error)
    return moert::fail("cannot write a temporary file for ptxas: ",
                       error.message());

  // Huge pages save ptxas a twentieth of its time.
  SmallVector<StringRef> environment{
      "GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000"};
  for (char **entry = environ; *entry; ++entry)
    environment.push_back(*entry);
  const std::optional<StringRef> discard[] = {"", "", ""};
  int status = sys::ExecuteAndWait(
      *program, {*program, "-arch", arch.name, input, "-o", output},
      environment, discard);
  auto cubin = llvm::MemoryBuffer::getFile(output);
  if (status != 0 || !cubin)
    return moert::fail(*program, " has failed with status ", status);
  return (*cubin)->getBuffer().str();
}

/// The time to compile `kernel`, in that of a plain op. For ptxas, a wgmma
/// costs about the square of its operands.
static size_t estimateCost(Operation &kernel) {
  constexpr size_t kPairsPerOp = 200;
  size_t cost = 0;
  kernel.walk([&](Operation *op) {
    auto text = dyn_cast<LLVM::InlineAsmOp>(op);
    size_t operands = text ? text.getAsmString().count(',') : 0;
    cost += 1 + operands * operands / kPairsPerOp;
  });
  return cost;
}

/// Moves the kernels into at most `count` modules. The costliest come first and
/// stand alone, so that the small ones even out the cores' work at the end.
static SmallVector<OwningOpRef<ModuleOp>> takeKernels(ModuleOp lowered,
                                                      size_t count) {
  SmallVector<std::pair<size_t, Operation *>> kernels;
  SmallVector<Operation *> globals;
  auto containers = llvm::to_vector(lowered.getOps<gpu::GPUModuleOp>());
  for (gpu::GPUModuleOp container : containers) {
    for (Operation &op : container.getOps()) {
      if (isa<LLVM::LLVMFuncOp>(op))
        kernels.emplace_back(estimateCost(op), &op);
      else
        globals.push_back(&op);
    }
  }
  if (count > 1)
    llvm::sort(kernels, [](auto a, auto b) {
      return a.first != b.first ? a.first > b.first
                                : a.second->isBeforeInBlock(b.second);
    });

  size_t share =
      llvm::divideCeil(llvm::sum_of(llvm::make_first_range(kernels)), count);
  size_t filled = share;
  SmallVector<OwningOpRef<ModuleOp>> parts;
  for (auto [cost, kernel] : kernels) {
    if (filled >= share) {
      filled = 0;
      parts.emplace_back(ModuleOp::create(lowered.getLoc()));
      for (Operation *global : globals)
        parts.back()->push_back(global->clone());
    }
    filled += cost;
    Block *body = parts.back()->getBody();
    kernel->moveBefore(body, body->end());
  }
  for (gpu::GPUModuleOp container : containers)
    container.erase();
  return parts;
}

namespace {
/// Kernels in LLVM IR. Each part has its own context, and so its own thread.
struct Part {
  std::unique_ptr<llvm::TargetMachine> machine;
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> module;

  moert::Status prepare(ModuleOp kernels, const GpuArch &arch) {
    machine = createMachine(arch);
    MOE_ASSIGN(module, translate(kernels, context));
    // Inline PTX has barriers and wgmma, which LLVM must not copy into the arms
    // of a branch. MLIR's op cannot say so.
    for (llvm::Function &function : *module)
      for (llvm::Instruction &instruction : llvm::instructions(function))
        if (auto *call = dyn_cast<llvm::CallInst>(&instruction);
            call && call->isInlineAsm())
          call->setConvergent();
    return {};
  }
  moert::Result<std::string> writePtx() const {
    return generateCode(*module, *machine, llvm::CodeGenFileType::AssemblyFile);
  }
};
} // namespace

moert::Result<std::string> moe::extractPtx(ModuleOp lowered) {
  Part part;
  MOE_TRY(part.prepare(*takeKernels(lowered, 1).front(),
                       *getTarget(lowered).getArch()));
  return part.writePtx();
}

moert::Result<GpuCode> moe::compileGpuCode(ModuleOp lowered) {
  const GpuArch &arch = *getTarget(lowered).getArch();
  // Each part costs a start of ptxas, and later a call to load it.
  constexpr size_t kParts = 32;
  size_t cores = moert::getNumWorkers();
  auto modules = takeKernels(lowered, cores == 1 ? 1 : kParts);
  std::vector<Part> parts(modules.size());
  GpuCode code{std::vector<moert::GpuImage>(parts.size()), {}};
  std::vector<moert::Status> outcomes(parts.size());
  std::mutex mutex;
  auto compilePart = [&](size_t index) -> moert::Status {
    {
      std::lock_guard<std::mutex> lock(mutex);
      MOE_TRY(parts[index].prepare(*modules[index], arch));
    }
    moert::GpuImage &image = code.images[index];
    MOE_ASSIGN(image.ptx, parts[index].writePtx());
    // Plain kernels are for whichever GPU loads them, and its driver compiles
    // them.
    if (!arch.has(GpuFeature::MmaSync))
      return {};
    moert::Result<std::string> cubin = assemble(image.ptx, arch);
    std::lock_guard<std::mutex> lock(mutex);
    if (cubin.ok())
      image.cubin = std::move(*cubin);
    else
      code.assemblerProblem = cubin.error().message;
    return {};
  };
  std::atomic<size_t> next = 0;
  llvm::parallelFor(0, cores, [&](size_t) {
    for (size_t index = 0; (index = next++) < parts.size();)
      outcomes[index] = compilePart(index);
  });
  for (const moert::Status &outcome : outcomes)
    MOE_TRY(outcome);
  return code;
}
