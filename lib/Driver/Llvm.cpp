//===- Llvm.cpp - Translation and optimisation ----------------------------===//

#include "Driver/Backends.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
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
moe::translateAndOptimise(ModuleOp module, llvm::LLVMContext &context,
                          llvm::TargetMachine &machine) {
  std::unique_ptr<llvm::Module> result =
      translateModuleToLLVMIR(module, context);
  if (!result)
    return moert::fail("cannot translate the layer to LLVM IR");
  result->setDataLayout(machine.createDataLayout());
  result->setTargetTriple(machine.getTargetTriple());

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
  passes.run(*result, modules);
  return result;
}
