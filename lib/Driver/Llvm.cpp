//===- Llvm.cpp - Translation, optimisation and code generation -----------===//

#include "Driver/Backends.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;

void moe::registerCompiler(DialectRegistry &registry) {
  registerDialects(registry);
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

moert::Result<std::unique_ptr<llvm::Module>>
moe::translate(ModuleOp module, llvm::LLVMContext &context) {
  std::unique_ptr<llvm::Module> result =
      translateModuleToLLVMIR(module, context);
  if (!result)
    return moert::fail("cannot translate the layer to LLVM IR");
  return result;
}

static void optimise(llvm::Module &module, llvm::TargetMachine &machine) {
  // The emitters have already vectorised and unrolled what gains from it, so a
  // short pipeline of scalar clean-ups does as well as -O3.
  constexpr StringLiteral kPipeline =
      "function(early-cse,simplifycfg,instcombine<no-verify-fixpoint>,"
      "reassociate,loop-mssa(loop-rotate,licm),gvn,"
      "instcombine<no-verify-fixpoint>,adce,simplifycfg)";
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager components;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  llvm::ModulePassManager passes;
  llvm::cantFail(builder.parsePassPipeline(passes, kPipeline));
  passes.run(module, modules);
}

moert::Result<std::string> moe::generateCode(llvm::Module &module,
                                             llvm::TargetMachine &machine,
                                             llvm::CodeGenFileType type) {
  module.setDataLayout(machine.createDataLayout());
  module.setTargetTriple(machine.getTargetTriple());
  optimise(module, machine);
  SmallString<0> code;
  llvm::raw_svector_ostream stream(code);
  llvm::legacy::PassManager passes;
  if (machine.addPassesToEmitFile(passes, stream, nullptr, type))
    return moert::fail("this LLVM cannot write code for ",
                       machine.getTargetTriple().str());
  passes.run(module);
  return std::string(code);
}
