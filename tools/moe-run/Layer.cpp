//===- Layer.cpp - The layer that the command line names ------------------===//

#include "Layer.h"

#include "Console.h"
#include "TensorFiles.h"
#include "llvm/Support/FileSystem.h"

using namespace moerun;
using moert::fail;

static Result<driver::ModelSource> getSource(const Options &o) {
  // The driver says that it is missing, which matters more than any flag.
  if (!llvm::sys::fs::exists(o.model))
    return driver::CheckpointFiles{o.model, o.import, o.runs()};
  if (!llvm::StringRef(o.model).ends_with(".mlir") ||
      llvm::sys::fs::is_directory(o.model)) {
    if (!o.weights.empty())
      return fail("--weights is for a .mlir model; for a checkpoint, name its "
                  "folder");
    return driver::CheckpointFiles{o.model, o.import, o.runs()};
  }
  if (o.import.layer || o.allLayers)
    return fail("--layer is for checkpoints; ", o.model, " is one layer");
  if (o.import.families)
    return fail("--families is for checkpoints; ", o.model,
                " states its own formula");
  if (o.import.quantize)
    return fail("--quantize is for checkpoints; in ", o.model,
                ", mark the weights as quantized");
  if (o.import.fp8Activations)
    return fail("--fp8-activations is for checkpoints; in ", o.model,
                ", give the weights inputs");
  if (o.import.inPlace)
    return fail("--in-place is for checkpoints; in ", o.model,
                ", put the weights in parameters");
  return driver::IrFile{o.model, o.weights};
}

static Result<driver::ModelRequest> makeModelRequest(const Options &o) {
  driver::ModelRequest request;
  MOE_ASSIGN(request.source, getSource(o));
  request.expertsOnly = o.expertsOnly;
  request.seed = o.seed;
  mlir::moe::MoeExposeRoutingOptions &routing = request.routing;
  routing.outputs.assign(o.outputs.begin(), o.outputs.end());
  if (!o.recordRouting.empty() && !llvm::is_contained(o.outputs, "topk_ids"))
    routing.outputs.push_back("topk_ids");
  routing.giveIds = !o.routing.empty();
  if (routing.giveIds) {
    MOE_ASSIGN(routing.giveWeights, hasRoutingWeights(o.routing));
  }
  return request;
}

Result<std::vector<int64_t>> Layer::readLoads(const std::string &path) const {
  MOE_ASSIGN(std::vector<int64_t> read, moert::readLoads(path));
  if (static_cast<int64_t>(read.size()) != model.numExperts)
    return fail(path, " has the loads of ", read.size(),
                " experts, but the layer has ", model.numExperts);
  return read;
}

Status Layer::load(mlir::MLIRContext &context, llvm::SourceMgr &sources) {
  MOE_ASSIGN(driver::ModelRequest request, makeModelRequest(options));
  MOE_ASSIGN(model, driver::loadModel(context, sources, request));
  for (const moert::Manifest::Tokens &input : model.inputs)
    if (input.type == moert::DType::I64 && !options.emit)
      return fail("only the C library runs a layer with ids of i64, such as '",
                  input.name, "'");
  if (!options.loads.empty()) {
    MOE_ASSIGN(loads, readLoads(options.loads));
    if (*llvm::max_element(loads) == 0)
      return fail(options.loads,
                  " counts no choices, so it says nothing of the routing");
  }
  // The layer has the slots of the largest placement.
  size_t numSlots = 0;
  for (const std::string &path : options.placements) {
    MOE_ASSIGN(placements.emplace_back(), moert::Placement::read(path));
    if (placements.back().numExperts != model.numExperts)
      return fail(path, " places ", placements.back().numExperts,
                  " experts, but the layer has ", model.numExperts);
    numSlots = std::max(numSlots, placements.back().slots.size());
  }
  for (moert::Placement &placement : placements)
    placement.slots.resize(numSlots, -1);
  if (auto type = options.import.dtype; type && *type != model.inputs[0].type)
    return fail("--dtype ", moert::nameOf(*type), " differs from the ",
                moert::nameOf(model.inputs[0].type), " that ", options.model,
                " states; change the types there");
  return {};
}

Result<driver::ProgramRequest>
Layer::makeRequest(llvm::ArrayRef<int64_t> counts) const {
  driver::ProgramRequest request{options.sharding};
  request.routing = {model.numExperts, loads};
  if (options.countsAllLayers)
    request.sharding.residentLayers =
        std::max<int64_t>(1, static_cast<int64_t>(model.moeLayers.size()));
  for (int64_t count : counts) {
    int64_t most = options.layout.getGroupTokens(count);
    if (getMaxTokens() && most > getMaxTokens())
      return fail("cannot run ", most, " tokens",
                  options.layout.splitsTokens ? " on a rank: " : ": ",
                  options.sharding.maxTokens ? "--max-tokens"
                                             : "moe.max_tokens",
                  " is ", getMaxTokens());
    request.sharding.tokenCounts.push_back(most);
    request.routing.fills.push_back(options.layout.getFill(count));
  }
  if (!placements.empty() || !options.recordLoads.empty())
    request.numSlots = placements.empty() ? 0 : placements[0].getNumSlots();
  if (!placements.empty())
    request.routing.slots = placements[0].slots;
  return request;
}

Result<driver::Target> moerun::findTarget(const Options &options,
                                          int localRank) {
  driver::TargetRequest request = options.target;
  if (options.emitsGpuCode())
    request.device = DeviceChoice::Gpu;
  Console console;
  MOE_ASSIGN(driver::Target target, chooseTarget(request, console, localRank));
  if (const auto *arch = moert::findGpuArch(target.compile.schedule.target);
      arch && arch->widensFp8() && options.import.fp8Activations)
    return fail("--fp8-activations needs tensor cores that take fp8, which ",
                arch->name, " lacks");
  const std::string &problem = target.gpuProblem;
  std::string usual(moert::getDefaultGpuArch().name);
  if (problem.empty() || options.target.device == DeviceChoice::Auto)
    return target;
  if (options.emit)
    note("compiling for " + usual + ", as there is no GPU: " + problem);
  else if (request.arch && !options.needsResult())
    note("compiling only, as there is no GPU to run on: " + problem);
  else
    return fail("no GPU to run on: ", problem, "; use --target cpu, or ",
                "--target ", usual, " with --emit or --emulate");
  return target;
}
