//===- Emit.cpp - Writing a level, in place of running --------------------===//

#include "Emit.h"

#include "Console.h"
#include "MoeRuntime/OutputFiles.h"
#include "Report.h"

using namespace mlir;
using namespace moerun;

/// For what plans without compiling. It needs no GPU, even if one is named.
static Status findMachine(const Options &options,
                          driver::ProgramRequest &request) {
  driver::Target target;
  if (request.sharding.machine.empty() && request.sharding.ranks > 1) {
    Console console;
    MOE_ASSIGN(target, chooseTarget(options.target, console, /*localRank=*/0));
  }
  request.completeMachine(target.compile);
  return {};
}

Status moerun::emit(const Layer &layer) {
  const Options &options = layer.options;
  MOE_ASSIGN(driver::ProgramRequest request, layer.makeRequest(options.tokens));
  driver::Target target;
  if (options.getMode() == Mode::EmitSharded)
    MOE_TRY(findMachine(options, request));
  if (options.getMode() == Mode::EmitCode) {
    MOE_ASSIGN(target, findTarget(options));
    target.compile.schedule.force = options.schedules[0];
  }
  Console console;
  MOE_ASSIGN(std::string text, driver::emit(layer.model, *options.emit, request,
                                            target.compile, console));
  const std::string &path = options.emitPath;
  if (!path.empty() && path != "-")
    return moert::writeFileAtomically(path, {text});
  llvm::outs() << text;
  return {};
}

Status moerun::explainPlans(Layer &layer) {
  const Options &options = layer.options;
  MOE_ASSIGN(driver::ProgramRequest request, layer.makeRequest(options.tokens));
  MOE_TRY(findMachine(options, request));
  MOE_TRY(layer.program.plan(request));
  Report report;
  report.device = "no device";
  report.target = moert::getDefaultGpuArch().label;
  report.dtype = layer.model.inputs[0].type;
  report.isCached = false;
  report.plan = &layer.program.getPlan();
  report.showsDetails = options.details;
  MOE_ASSIGN(report.advice, advise(layer, request, *report.plan));
  if (options.json)
    printJson(llvm::outs(), report);
  else
    printPlans(llvm::outs(), report);
  llvm::outs().flush();
  MOE_TRY(report.plan->getSharding());
  return {};
}
