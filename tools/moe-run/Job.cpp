//===- Job.cpp - One rank's work, from input to report --------------------===//

#include "Job.h"

#include "PlanReport.h"
#include "Report.h"
#include "Target.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BuryPointer.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

#include <chrono>

using namespace mlir;
using namespace moerun;
using moert::fail;

static void notePlainKernels(const moert::Manifest &manifest) {
  SetVector<StringRef> plain;
  for (const auto &variant : manifest.variants)
    for (const auto &launch : variant.launches)
      if (launch.unit == "fma")
        plain.insert(launch.label);
  if (manifest.target == "cpu" || plain.empty())
    return;
  note(
      "the plain lowering, without tensor cores, runs " +
      llvm::join(plain, ", ") +
      (manifest.target == "gpu"
           ? ": the target is not Hopper"
           : ": wgmma needs bf16 or f16, and a depth that is a multiple of 8"));
}

namespace {
class Job {
public:
  Job(Program &program, moert::Group *group)
      : program(program), model(program.model), options(program.options),
        team(options, group) {}

  Status run();

private:
  Status prepareInputs();
  Batch getBatch(int64_t count, int64_t index) const;
  Status compareSettings();
  Run describe(const moert::Manifest &manifest, int64_t count,
               const std::string &schedule);
  Status measure(Run &run);
  Status addResult(Run run, const Batch &input);
  void addLoads(ArrayRef<int64_t> loads);
  Status runBatch(const Batch &input, const std::string &schedule);
  Status writeFiles();
  Status runBatches(const std::string &schedule);
  Status runReferenceOnly();
  Status runCompiled();
  Result<moe::CompiledLayer> compile(const std::string &schedule);
  void add(Run run);

  Program &program;
  const Model &model;
  const Options &options;
  Team team;
  std::optional<Batch> given;
  std::vector<int64_t> counts;
  /// Declared before what it holds the memory of.
  Target target;
  std::optional<Runner> runner;
  /// By token count. Every schedule is timed on the same one.
  std::map<int64_t, Workload> workloads;
  Report report;
  Batch output{};
};
} // namespace

Status Job::prepareInputs() {
  constexpr int64_t kSmallBatch = 16;
  int64_t limit = options.maxTokens ? options.maxTokens : model.maxTokens;
  counts = options.tokens;
  if (!options.input.empty()) {
    MOE_ASSIGN(Batch batch, readBatch(options, model));
    if (counts.empty())
      counts = {batch.getNumTokens()};
    if (int64_t most = *llvm::max_element(counts); most > batch.getNumTokens())
      return fail("cannot cut ", most, " tokens from ", options.input,
                  ", which holds ", batch.getNumTokens());
    given = std::move(batch);
  }
  if (int64_t total = llvm::sum_of(options.rankTokens);
      !options.rankTokens.empty() && counts[0] != total)
    return fail("--rank-tokens adds up to ", total, ", but ", options.input,
                " holds ", counts[0], " tokens");
  if (counts.empty())
    counts = {limit ? std::min(limit, kSmallBatch) : kSmallBatch};
  if (int64_t most = *llvm::max_element(counts); limit && most > limit)
    return fail("cannot run ", most, " tokens: ",
                options.maxTokens ? "--max-tokens" : "moe.max_tokens", " is ",
                limit);
  return {};
}

void Job::add(Run run) {
  if (!options.json && team.leads()) {
    if (report.runs.empty())
      printHeading(llvm::outs(), report);
    printRun(llvm::outs(), run, options.explain);
    llvm::outs().flush();
  }
  report.runs.push_back(std::move(run));
}

/// The input of the forward `index` among those of `count` tokens.
Batch Job::getBatch(int64_t count, int64_t index) const {
  if (!given)
    return makeRandomBatch(model, count, options.seed + index);
  return given->cut(index * count, count);
}

template <typename Range>
static std::string list(const Range &values) {
  return llvm::formatv("{0}", llvm::make_range(values.begin(), values.end()));
}

static std::string digest(StringRef bytes) {
  return llvm::utohexstr(llvm::xxh3_64bits(bytes));
}

/// Threads have the same by construction, and may not print the layer together.
Status Job::compareSettings() {
  if (!team.hasOthers() || team.group->sharesMemory())
    return {};
  const moe::MoeShardOptions &s = options.sharding;
  std::string layer;
  llvm::raw_string_ostream(layer) << *model.module;
  MOE_ASSIGN(moe::Sharding sharding, program.getPlan().getSharding());
  auto text = [](auto value) { return std::to_string(value); };
  std::string bytes = given ? given->getBytes() : "";
  std::string placements;
  for (const moert::Placement &placement : model.placements)
    placements += placement.toJson();
  return team.agreeOn(
      {{"the version", MOE_VERSION},
       {"the type", moert::nameOf(model.inputs[0].type)},
       {"the layer's digest", digest(layer)},
       {"the target",
        target.compile.schedule.target + (options.emulate ? ", emulated" : "")},
       {"--tokens", list(counts)},
       {"--rank-tokens", list(options.rankTokens)},
       {"the input's digest", digest(bytes)},
       {"the placements' digest", digest(placements)},
       {"--record-loads", text(!options.recordLoads.empty())},
       {"--seed", text(options.seed)},
       {"having random weights", text(model.hasRandomWeights)},
       {"the sharding", moerun::describe(sharding)},
       {"--chunk-tokens", text(sharding.chunkTokens)},
       {"--max-tokens", text(options.maxTokens)},
       {"using peer memory", text(sharding.usesPeerMemory)},
       {"--separate-shared", text(!s.foldShared)},
       {"--no-reduce", text(!s.reduce)},
       {"--batch-invariant", text(options.batchInvariant)},
       {"--schedule", list(options.schedules)},
       {"--check", text(options.check)},
       {"--replays", text(options.replays)},
       {"--bench", text(options.bench)}});
}

Run Job::describe(const moert::Manifest &manifest, int64_t count,
                  const std::string &schedule) {
  int64_t groupTokens = team.getGroupTokens(count);
  const moert::Manifest::Variant &variant = *manifest.findVariant(groupTokens);
  Run run{count, schedule, variant.launches, {}, {}, {}};
  if (!report.plan)
    return run;
  run.dispatcher = variant.dispatcher;
  llvm::replace(run.dispatcher, '_', '-');
  for (const moe::Forecast &forecast :
       report.plan->candidates[*report.plan->chosen].forecasts)
    if (forecast.tokens == groupTokens)
      run.forecast = forecast;
  return run;
}

Status Job::measure(Run &run) {
  int64_t count = run.numTokens;
  auto batches = [&](int64_t index) { return getBatch(count, index); };
  if (options.replays > 0 && count > 0)
    MOE_TRY(runner->replay(count, options.replays, batches));
  if (!options.bench)
    return {};
  auto [workload, isNew] = workloads.try_emplace(count);
  if (isNew) {
    MOE_ASSIGN(workload->second, makeWorkload(*runner, count, batches));
  }
  MOE_ASSIGN(run.bench, bench(*runner, workload->second, options.quick));
  return {};
}

Status Job::addResult(Run run, const Batch &input) {
  if (team.leads() && !options.solo)
    run.outputRms = getRms(output);
  if (team.leads() && options.check) {
    MOE_ASSIGN(run.check, check(model, input, output));
  }
  add(std::move(run));
  return {};
}

void Job::addLoads(ArrayRef<int64_t> loads) {
  if (!report.loads)
    report.loads = {std::vector<int64_t>(loads.size()), {}};
  for (auto [sum, load] : llvm::zip(report.loads->experts, loads))
    sum += load;
  moert::Placement placement = model.placements.empty()
                                   ? moert::Placement::inOrder(model.numExperts)
                                   : model.placements[0];
  report.loads->ranks = placement.getRankLoads(report.loads->experts,
                                               runner->getManifest().mesh.ep);
}

Status Job::runBatch(const Batch &input, const std::string &schedule) {
  Run run = describe(runner->getManifest(), input.getNumTokens(), schedule);
  Run rearranged = run;
  MOE_ASSIGN(Runner::Outcome outcome, runner->run(input, options.check));
  output = std::move(outcome.output);
  double ranks = team.hasOthers() ? options.sharding.ranks : 1;
  if (report.plan)
    run.bytesAndRows = {outcome.traffic.bytes / ranks,
                        outcome.traffic.rows / ranks};
  if (!outcome.loads.empty() && &schedule == options.schedules.data())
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

Status Job::runBatches(const std::string &schedule) {
  bool takesWholeFile = given && options.tokens.empty();
  for (int64_t count : counts) {
    Batch own = takesWholeFile ? Batch() : getBatch(count, 0);
    const Batch &input = takesWholeFile ? *given : own;
    if (runner) {
      MOE_TRY(runBatch(input, schedule));
      continue;
    }
    MOE_ASSIGN(output, runReference(model, input));
    MOE_TRY(addResult({count, schedule, {}, {}, {}, {}}, input));
  }
  return {};
}

Result<moe::CompiledLayer> Job::compile(const std::string &schedule) {
  target.compile.schedule.force = schedule;
  // One rank on each host compiles, and the others find it in the cache.
  if (team.localRank > 0)
    MOE_TRY(team.meet("compiling"));
  auto start = std::chrono::steady_clock::now();
  MOE_ASSIGN(auto layer, program.compile(target.compile));
  std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (team.localRank == 0)
    MOE_TRY(team.meet("compiling"));
  report.compileSeconds += time.count();
  report.isCached &= layer.isCached;

  const moert::Manifest &manifest = layer.module.manifest;
  if (report.runs.empty() && team.leads()) {
    notePlainKernels(manifest);
    if (!layer.cacheProblem.empty())
      note("the compiled layer is not cached: " + layer.cacheProblem);
  }
  report.target = manifest.target;
  report.weightBytes = moert::getWeightBytes(manifest.weights);
  report.workspaceBytes =
      std::max(report.workspaceBytes, manifest.getWorkspaceBytes());
  report.windowBytes = manifest.getWindowBytes();
  return layer;
}

Status Job::runCompiled() {
  MOE_TRY(team.findHosts());
  MOE_ASSIGN(target, chooseTarget(options, team.localRank));
  MOE_TRY(program.plan(team.getSharding(target.compile.forGpu),
                       getGroupTokens(options, counts)));
  MOE_TRY(compareSettings());
  if (options.sharding.ranks > 1)
    report.plan = &program.getPlan();

  report.device = "no device";
  if (target.device) {
    const moert::DeviceInfo &info = target.device->getInfo();
    report.device = info.name;
    if (!target.compile.forGpu)
      report.device += " (" + std::to_string(info.processors) + " threads)";
    MOE_TRY(team.findDevices(info));
    report.sharesDevice = team.sharesDevice;
    if (team.leads() && team.sharesDevice &&
        (target.compile.forGpu || options.bench))
      note("ranks share a device and take turns on it, so times mean nothing");
    runner.emplace(model, *target.device, team);
  }
  for (const std::string &schedule : options.schedules) {
    MOE_ASSIGN(moe::CompiledLayer layer, compile(schedule));
    if (!runner) {
      for (int64_t count : counts)
        add(describe(layer.module.manifest, count, schedule));
      continue;
    }
    MOE_TRY(runner->prepare(std::move(layer)));
    MOE_TRY(runBatches(schedule));
  }
  return {};
}

Status Job::runReferenceOnly() {
  report.device = "CPU";
  report.target = "reference";
  report.isCached = false;
  return runBatches("");
}

Status Job::writeFiles() {
  if (report.loads)
    MOE_TRY(moert::writeFileAtomically(
        options.recordLoads, {moert::loadsToJson(report.loads->experts)}));
  return output.tensors.empty() ? Status() : writeBatch(output, options, model);
}

Status Job::run() {
  if (!options.output.empty() && team.leads())
    MOE_TRY(
        moert::checkTensorFilePath(options.output, options.outputs.empty()));
  if (!options.recordRouting.empty() && team.leads())
    MOE_TRY(
        moert::checkTensorFilePath(options.recordRouting, /*isPlain=*/false));
  MOE_TRY(prepareInputs());
  if (model.hasRandomWeights && team.leads())
    note("using random weights, from seed " + std::to_string(options.seed));
  if (model.quantisation && team.leads())
    note(std::string("quantised weights are expanded to ") +
         moert::nameOf(model.inputs[0].type) +
         (model.quantisation->quantisesActivations
              ? ", and activations are not quantised"
              : ""));

  report.dtype = model.inputs[0].type;
  report.emulated = options.emulate;
  report.explains = options.explain;
  MOE_TRY(options.target == TargetChoice::Reference ? runReferenceOnly()
                                                    : runCompiled());
  MOE_TRY(team.meet("finishing"));
  if (team.leads()) {
    if (options.json)
      printJson(llvm::outs(), report);
    else if (report.loads)
      printLoads(llvm::outs(), *report.loads);
    llvm::outs().flush();
    for (const Run &run : report.runs)
      if (run.check && !run.check->passed())
        return fail("the check failed at ", run.numTokens,
                    " tokens: the relative error is ", run.check->error,
                    ", and the limit ", run.check->limit);
    MOE_TRY(writeFiles());
  }
  // All ranks end with the same status.
  return team.meet("writing the result");
}

Status moerun::runJob(Program &program, moert::Group *group) {
  auto job = std::make_unique<Job>(program, group);
  Status status = job->run();
  if (status.ok() || !group)
    return status;
  status = group->abort(status.error());
  // A GPU may be waiting for the other ranks, and freeing its memory for it.
  if (!group->sharesMemory())
    llvm::BuryPointer(std::move(job));
  return status;
}

Status moerun::explainPlans(Program &program) {
  const Options &options = program.options;
  MOE_TRY(
      program.plan(options.sharding, getGroupTokens(options, options.tokens)));
  Report report;
  report.device = "no device";
  report.target = "sm_90a";
  report.dtype = program.model.inputs[0].type;
  report.isCached = false;
  report.plan = &program.getPlan();
  report.explains = true;
  if (options.json)
    printJson(llvm::outs(), report);
  else
    printPlan(llvm::outs(), *report.plan);
  MOE_ASSIGN(moe::Sharding sharding, report.plan->getSharding());
  if (!options.json)
    llvm::outs() << "Chosen: " << describe(sharding) << '\n';
  return {};
}
