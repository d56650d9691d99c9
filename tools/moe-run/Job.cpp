//===- Job.cpp - One rank's work, from input to report --------------------===//

#include "Job.h"

#include "Console.h"
#include "PlanTrials.h"
#include "Report.h"
#include "Settings.h"
#include "Survey.h"
#include "TensorFiles.h"
#include "llvm/Support/BuryPointer.h"

#include <chrono>

using namespace mlir;
using namespace moerun;
using driver::Task;
using execution::Runner;
using moert::fail;

namespace {
class Job {
public:
  Job(Layer &layer, moert::Group *group)
      : layer(layer), model(layer.model), options(layer.options),
        ranks(options.layout, group), console(ranks.leads()), inputs{layer} {}

  Status run();

private:
  Run describe(const moert::Manifest &manifest, int64_t count,
               const std::string &schedule);
  Status measure(Run &run);
  Status addResult(Run run, const Batch &input);
  void addLoads(ArrayRef<int64_t> loads);
  Status runBatch(const Batch &input, size_t schedule);
  Status checkFiles() const;
  Status writeFiles();
  Status runBatches(size_t schedule);
  Status runReferenceOnly();
  Status plan();
  Status openRunner();
  Status tryPlans();
  Status runCompiled();
  Result<moe::CompiledLayer> compile(const std::string &schedule);
  void add(Run run);

  Layer &layer;
  const Model &model;
  const Options &options;
  execution::RankGroup ranks;
  Console console;
  Inputs inputs;
  /// Declared before what it holds the memory of.
  driver::Target target;
  std::optional<Runner> runner;
  /// By token count. Every schedule is timed on the same one.
  std::map<int64_t, execution::Workload> workloads;
  Report report;
  Batch output{};
  /// The text of `--write-machine`.
  std::string machine;
};
} // namespace

void Job::add(Run run) {
  if (!options.json && !layer.survey && ranks.leads()) {
    if (report.runs.empty())
      printHeading(llvm::outs(), report);
    printRun(llvm::outs(), run, options.explain);
    llvm::outs().flush();
  }
  report.runs.push_back(std::move(run));
}

Run Job::describe(const moert::Manifest &manifest, int64_t count,
                  const std::string &schedule) {
  int64_t groupTokens = options.layout.getGroupTokens(count);
  const moert::Manifest::Variant &variant = *manifest.findVariant(groupTokens);
  Run run{count, schedule, variant.launches, {}, {}, {}};
  if (!report.plan)
    return run;
  run.dispatcher = variant.dispatcher;
  llvm::replace(run.dispatcher, '_', '-');
  for (const moe::Forecast &forecast :
       report.plan->candidates[*report.plan->chosen].forecasts)
    // A batch-invariant plan has only forecasts for full batches.
    if (forecast.isSameSize({groupTokens, options.sharding.batchInvariant
                                              ? 1
                                              : options.layout.getFill(count)}))
      run.forecast = forecast;
  return run;
}

Status Job::measure(Run &run) {
  int64_t count = run.numTokens;
  bool isTimed = options.bench || options.timesRanks;
  if (!isTimed && options.replays == 0)
    return {};
  auto batches = [&](int64_t index) { return inputs.getBatch(count, index); };
  Task task(console, "timing a batch of " + Twine(count));
  if (options.replays > 0 && count > 0)
    MOE_TRY(runner->replay(count, options.replays, batches));
  if (!isTimed)
    return {};
  auto [workload, isNew] = workloads.try_emplace(count);
  if (isNew) {
    MOE_ASSIGN(workload->second,
               makeWorkload(*runner, count, batches, options.bench));
  }
  if (options.bench) {
    MOE_ASSIGN(run.bench, bench(*runner, workload->second, options.quick));
  }
  if (options.timesRanks) {
    MOE_ASSIGN(run.rankTimes,
               timeRanks(*runner, workload->second, options.quick));
  }
  return {};
}

Status Job::addResult(Run run, const Batch &input) {
  if (ranks.leads() && !options.solo)
    run.outputRms = output.getRms();
  if (ranks.leads() && options.check) {
    Task task(console, "checking a batch of " + Twine(run.numTokens));
    MOE_ASSIGN(run.check,
               checking::check(model, input, output, options.checkTokens));
  }
  add(std::move(run));
  return {};
}

void Job::addLoads(ArrayRef<int64_t> loads) {
  if (!report.loads)
    report.loads = {std::vector<int64_t>(loads.size()), {}};
  for (auto [sum, load] : llvm::zip(report.loads->experts, loads))
    sum += load;
  moert::Placement placement = layer.placements.empty()
                                   ? moert::Placement::inOrder(model.numExperts)
                                   : layer.placements[0];
  report.loads->ranks = placement.getRankLoads(report.loads->experts,
                                               runner->getManifest().mesh.ep);
}

Status Job::runBatch(const Batch &input, size_t schedule) {
  Run run = describe(runner->getManifest(), input.getNumTokens(),
                     options.schedules[schedule]);
  Run rearranged = run;
  MOE_ASSIGN(Runner::Outcome outcome, runner->run(input));
  output = std::move(outcome.output);
  double numRanks = ranks.hasOthers() ? options.sharding.ranks : 1;
  if (report.plan)
    run.bytesAndRows = {outcome.traffic.bytes / numRanks,
                        outcome.traffic.rows / numRanks};
  if (!outcome.loads.empty() && schedule == 0)
    addLoads(outcome.loads);
  if (!options.placements.empty())
    run.placement = options.placements[0];
  MOE_TRY(measure(run));
  MOE_TRY(addResult(std::move(run), input));
  if (options.placements.size() <= 1)
    return {};

  MOE_ASSIGN(std::vector<Batch> outputs, runner->rearrange(input));
  for (auto [path, result] :
       llvm::zip(llvm::drop_begin(options.placements), outputs)) {
    rearranged.placement = path;
    output = std::move(result);
    MOE_TRY(addResult(rearranged, input));
  }
  return {};
}

Status Job::runBatches(size_t schedule) {
  bool takesWholeFile = inputs.given && options.tokens.empty();
  for (int64_t count : inputs.counts) {
    Batch own = takesWholeFile ? Batch() : inputs.getBatch(count, 0);
    const Batch &input = takesWholeFile ? *inputs.given : own;
    if (runner) {
      MOE_TRY(runBatch(input, schedule));
      continue;
    }
    MOE_ASSIGN(output, checking::runReference(model, input));
    MOE_TRY(addResult({count, "", {}, {}, {}, {}}, input));
  }
  return {};
}

Result<moe::CompiledLayer> Job::compile(const std::string &schedule) {
  target.compile.schedule.force = schedule;
  target.compile.images = layer.survey ? &layer.survey->images : nullptr;
  Task task(console, "compiling");
  // One rank on each host compiles, and the others find it in the cache.
  if (ranks.localRank > 0)
    MOE_TRY(ranks.meet("compiling"));
  auto start = std::chrono::steady_clock::now();
  MOE_ASSIGN(auto compiled, layer.program.compile(target.compile));
  std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (ranks.localRank == 0)
    MOE_TRY(ranks.meet("compiling"));
  report.compileSeconds += time.count();
  report.isCached &= compiled.isCached;
  report.isRepeated &= compiled.isRepeated;

  const moert::Manifest &manifest = compiled.module.manifest;
  if (report.runs.empty() && ranks.leads())
    noteCompilation(model, manifest, compiled, console);
  report.target = manifest.getTargetLabel();
  report.weightBytes = moert::getWeightBytes(manifest.weights);
  report.workspaceBytes =
      std::max(report.workspaceBytes, manifest.getWorkspaceBytes());
  report.symmetricBytes = manifest.getSymmetricBytes();
  return compiled;
}

Status Job::plan() {
  MOE_TRY(ranks.findHosts());
  MOE_ASSIGN(target, findTarget(options, ranks.localRank));
  bool isOnGpu = target.compile.forGpu;
  MOE_TRY(ranks.findPeerAccess(
      isOnGpu && options.sharding.peerMemory ? target.device.get() : nullptr));
  MOE_ASSIGN(driver::ProgramRequest request, layer.makeRequest(inputs.counts));
  request.sharding = ranks.restrict(request.sharding, isOnGpu);
  request.completeMachine(target.compile);
  MOE_TRY(layer.program.plan(request));
  if (options.sharding.ranks > 1)
    report.plan = &layer.program.getPlan();
  if (report.plan && report.plan->chosen && options.explain && ranks.leads()) {
    MOE_ASSIGN(report.advice, advise(layer, request, *report.plan));
  }
  return compareSettings(ranks, inputs, target.compile.schedule.target);
}

Status Job::openRunner() {
  const moert::DeviceInfo &info = target.device->getInfo();
  report.device = info.name;
  if (!target.compile.forGpu)
    report.device += " (" + std::to_string(info.processors) + " threads)";
  MOE_TRY(ranks.findDevices(info));
  report.sharesDevice = ranks.sharesDevice;
  if (ranks.leads() && ranks.sharesDevice &&
      ((target.compile.forGpu && !options.timesRanks) || options.bench ||
       options.measuresPlans))
    note("ranks share a device and take turns on it, so times mean nothing");
  execution::RunnerOptions running;
  running.placements = layer.placements;
  running.countsLoads = !options.recordLoads.empty();
  running.solo = options.solo;
  // Only launched ranks can have been given different folders.
  running.comparesWeights =
      options.membership.size > 1 && options.membership.socket < 0;
  running.isStrict = options.check;
  runner.emplace(model, *target.device, ranks, std::move(running));
  return {};
}

Status Job::tryPlans() {
  MOE_TRY(measurePlans(layer, *runner, inputs, [&]() -> Status {
    MOE_ASSIGN(moe::CompiledLayer compiled, compile(options.schedules[0]));
    return runner->prepare(std::move(compiled), console);
  }));
  // That of the chosen plan alone is reported.
  report.workspaceBytes = 0;
  if (!options.machinePath.empty()) {
    MOE_ASSIGN(machine, measureMachine(layer, *runner));
  }
  return {};
}

Status Job::runCompiled() {
  MOE_TRY(plan());
  report.device = "no device";
  if (target.device)
    MOE_TRY(openRunner());
  if (options.measuresPlans)
    MOE_TRY(tryPlans());
  for (auto [index, schedule] : llvm::enumerate(options.schedules)) {
    MOE_ASSIGN(moe::CompiledLayer compiled, compile(schedule));
    if (!runner) {
      for (int64_t count : inputs.counts)
        add(describe(compiled.module.manifest, count, schedule));
      continue;
    }
    MOE_TRY(runner->prepare(std::move(compiled), console));
    MOE_ASSIGN(report.usedWeightBytes, runner->countUsedWeightBytes());
    MOE_TRY(runBatches(index));
  }
  return {};
}

Status Job::runReferenceOnly() {
  report.device = "CPU";
  report.target = "reference";
  report.isCached = false;
  MOE_TRY(layer.makeRequest(inputs.counts));
  return runBatches(0);
}

Status Job::writeFiles() {
  MOE_TRY(flushStandardOutput());
  moert::OutputFiles files;
  if (report.loads)
    MOE_TRY(files.add(options.recordLoads,
                      {moert::loadsToJson(report.loads->experts)}));
  if (!machine.empty())
    MOE_TRY(files.add(options.machinePath, {machine}));
  if (!output.tensors.empty())
    MOE_TRY(addBatch(files, output, options, model));
  return files.commit();
}

Status Job::checkFiles() const {
  if (!options.output.empty())
    MOE_TRY(moert::checkTensorFilePath(
        options.output, countWantedOutputs(options, model) == 1));
  if (!options.recordRouting.empty())
    MOE_TRY(
        moert::checkTensorFilePath(options.recordRouting, /*isPlain=*/false));
  return {};
}

Status Job::run() {
  if (ranks.leads())
    MOE_TRY(checkFiles());
  MOE_TRY(inputs.prepare());
  if (ranks.leads()) {
    if (model.hasRandomWeights)
      note("using random weights, from seed " + Twine(options.seed));
    noteInputs(model, options);
  }

  report.layer = model.decoderLayer;
  report.dtype = model.inputs[0].type;
  report.emulated = options.target.emulate;
  report.showsDetails = options.details;
  MOE_TRY(options.usesReference ? runReferenceOnly() : runCompiled());
  MOE_TRY(ranks.meet("finishing"));
  if (ranks.leads() && layer.survey) {
    layer.survey->add(std::move(report));
  } else if (ranks.leads()) {
    if (options.json)
      printJson(llvm::outs(), report);
    else if (report.loads)
      printLoads(llvm::outs(), *report.loads);
    llvm::outs().flush();
    for (const Run &run : report.runs)
      if (run.check && !run.check->passed())
        return fail("the check failed at ", run.numTokens,
                    " tokens: ", run.check->failure);
    MOE_TRY(writeFiles());
  }
  // All ranks end with the same status.
  return ranks.meet("writing the result");
}

Status moerun::runJob(Layer &layer, moert::Group *group) {
  auto job = std::make_unique<Job>(layer, group);
  Status status = job->run();
  if (status.ok() || !group)
    return status;
  status = group->abort(status.error());
  // A GPU may be waiting for the other ranks, and freeing its memory for it.
  if (!group->sharesMemory())
    llvm::BuryPointer(std::move(job));
  return status;
}
