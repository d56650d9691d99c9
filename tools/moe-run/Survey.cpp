//===- Survey.cpp - Every MoE layer in turn -------------------------------===//

#include "Survey.h"

#include "Console.h"
#include "TensorFiles.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"

using namespace moerun;
using moert::fail;

void Survey::add(Report report) {
  if (report.plan)
    report.plan = &plans.emplace_back(*report.plan);
  reports.push_back(std::move(report));
}

/// Those that a folder of inputs has a file for.
static Result<std::vector<int64_t>> listLayers(const Layer &first) {
  const Options &options = first.options;
  std::vector<int64_t> layers, lacking;
  for (int64_t layer : first.model.moeLayers)
    (llvm::sys::fs::is_directory(options.input) &&
             !llvm::sys::fs::exists(locateInputs(options.input, layer))
         ? lacking
         : layers)
        .push_back(layer);
  if (layers.empty())
    return fail(options.input, " has the inputs of no MoE layer, such as ",
                locateInputs(options.input, lacking[0]));
  if (!lacking.empty() && options.membership.rank == 0)
    note(llvm::formatv("leaving out the layers without inputs in {0}: {1}",
                       options.input,
                       llvm::make_range(lacking.begin(), lacking.end())));
  return layers;
}

Status Survey::finish(const Options &options) {
  if (reports.empty())
    return {};
  if (options.json)
    printJson(llvm::outs(), reports);
  else
    printTable(llvm::outs(), reports);
  llvm::outs().flush();
  for (const Report &report : reports)
    for (const Run &run : report.runs)
      if (run.check && !run.check->passed())
        return fail("the check of layer ", *report.layer, " failed at ",
                    run.numTokens, " tokens: ", run.check->failure);
  return {};
}

Status Survey::run(const Layer &first, llvm::SourceMgr &sources,
                   llvm::function_ref<Status(Layer &)> runLayer) {
  MOE_ASSIGN(std::vector<int64_t> layers, listLayers(first));
  giveNotesOnce();
  Status status;
  for (auto [index, number] : llvm::enumerate(layers)) {
    Options options = first.options;
    options.import.layer = number;
    if (options.membership.rank == 0)
      printProgress(llvm::formatv("layer {0}, {1} of {2}", number, index + 1,
                                  layers.size()));
    Layer layer(options);
    layer.survey = this;
    status = layer.load(*first.model.module.get().getContext(), sources);
    if (status.ok())
      status = runLayer(layer);
    if (!status.ok()) {
      status = fail("layer ", number, ": ", status.error().message);
      break;
    }
  }
  // The layers that have run are shown even if a later one could not.
  Status checked = finish(first.options);
  return status.ok() ? checked : status;
}
