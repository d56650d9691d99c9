//===- Host.cpp - The processor that host code is for ---------------------===//

#include "Driver/Host.h"

#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"

using namespace mlir;
using namespace mlir::moe;

namespace {
struct InstructionSet {
  StringLiteral name;
  /// LLVM's name for what it adds to the one before.
  StringLiteral feature;
  int64_t vectorBits;
  StringLiteral unit;
};
} // namespace

constexpr InstructionSet kInstructionSets[] = {
    {"avx2", "avx2", 256, "simd"},
    {"avx512", "avx512bw", 512, "simd"},
    {"avx512-bf16", "avx512bf16", 512, "dot"},
    {"amx", "amx-bf16", 512, "amx"}};

moert::Status moe::targetThisCpu(CompileOptions &options, StringRef limit) {
  auto isLimit = [&](const InstructionSet &set) { return set.name == limit; };
  if (!limit.empty() && llvm::none_of(kInstructionSets, isLimit))
    return moert::fail(
        "expected the instructions avx2, avx512, avx512-bf16 or amx, got '",
        limit.str(), "'");
  llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  options.schedule.target = "cpu";
  options.schedule.vectorBits = 128;
  for (const InstructionSet &set : kInstructionSets) {
    if (!features.lookup(set.feature) ||
        (set.unit == "amx" && !moert::enableAmx()))
      break;
    options.schedule.vectorBits = set.vectorBits;
    options.schedule.unit = set.unit;
    if (isLimit(set))
      return {};
  }

  if (!limit.empty())
    return moert::fail("this CPU or its operating system does not offer ",
                       limit.str());
  return {};
}

llvm::orc::JITTargetMachineBuilder moe::getHost(const CompileOptions &options) {
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();
  llvm::orc::JITTargetMachineBuilder host{
      llvm::Triple(llvm::sys::getProcessTriple())};
  host.setRelocationModel(llvm::Reloc::PIC_)
      .setCodeModel(llvm::CodeModel::Small);
  if (options.forGpu)
    return host;
  host.setCPU(llvm::sys::getHostCPUName().str());
  llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  for (const auto &[feature, isPresent] : features)
    host.getFeatures().AddFeature(feature, isPresent);
  if (options.schedule.vectorBits < 512 && features.lookup("avx512f"))
    host.getFeatures().AddFeature("avx512f", false);

  return host;
}
