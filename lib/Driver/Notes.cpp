//===- Notes.cpp - What a user may not expect of a compilation ------------===//

#include "MoeDialect/Driver/Program.h"
#include "MoeDialect/Moe/Moe.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::driver;

static void notePlainKernels(const moert::Manifest &manifest,
                             Observer &observer) {
  SetVector<StringRef> plain;
  for (const auto &variant : manifest.variants)
    for (const auto &launch : variant.launches)
      if (const auto *unit = moert::findGemmUnit(launch.unit);
          unit && !unit->usesTensorCores)
        plain.insert(launch.label);
  const moert::GpuArch *arch = manifest.arch;
  if (!arch || plain.empty())
    return;
  std::string reason =
      arch->tensorFlopsPerCycle > 0
          ? "they need bf16, f16 or 8 bits, rows that fill a multiple of 16 "
            "bytes, and scales for a power of two of values, from 32 on" +
                std::string(manifest.parameters.empty()
                                ? ""
                                : "; in place also aligned strides, and for 8 "
                                  "bits no transposition")
          : "no back end uses them on " + std::string(arch->name);
  observer.note("the plain lowering, without tensor cores, runs " +
                llvm::join(plain, ", ") + ": " + reason);
}

static void noteWideInputs(const Model &model, const moert::GpuArch *arch,
                           Observer &observer) {
  if (arch && arch->widensFp8() &&
      llvm::any_of(model.module.get().getOps<WeightOp>(),
                   [](WeightOp weight) { return weight.asksForFp8(); }))
    observer.note(
        "the activations keep their 16 bits, as no fp8 ones reach the "
        "tensor cores on " +
        std::string(arch->name));
}

void driver::noteCompilation(const Model &model,
                             const moert::Manifest &manifest,
                             const CompileOutcome &outcome,
                             Observer &observer) {
  notePlainKernels(manifest, observer);
  noteWideInputs(model, manifest.arch, observer);
  if (!outcome.assemblerProblem.empty())
    observer.note(
        "the driver has to assemble the kernels, and they are not cached: " +
        outcome.assemblerProblem);
  if (!outcome.cacheProblem.empty())
    observer.note("the compiled layer is not cached: " + outcome.cacheProblem);
}
