//===- moe-run.cpp - Compiles one layer and runs it -----------------------===//

#include "Report.h"
#include "Target.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringExtras.h"

#include <chrono>
#include <csignal>
#include <map>
#include <new>

using namespace mlir;
using namespace moerun;
using moert::fail;

/// With `--max-tokens` the layer is compiled for every count up to that.
/// Otherwise it is compiled for just the counts that will run.
static void setTokenCounts(moe::CompileOptions &compile, const Options &options,
                           ArrayRef<int64_t> counts) {
  compile.schedule.maxTokens = options.maxTokens;
  if (options.maxTokens != 0 || counts.empty())
    return;
  compile.schedule.tokenCounts.assign(counts.begin(), counts.end());
  compile.schedule.maxTokens = std::max<int64_t>(1, *llvm::max_element(counts));
}

static Result<std::string> emitText(const Model &model,
                                    const Options &options) {
  OwningOpRef<ModuleOp> module = ModuleOp(*model.module).clone();
  // On one rank, the sharded layer is the layer.
  if (options.emit != Level::Moe && options.emit != Level::Sharded) {
    MOE_ASSIGN(Target target, chooseTarget(options));
    setTokenCounts(target.compile, options, options.tokens);
    target.compile.schedule.force = options.schedules[0];
    if (options.emit == Level::Tile) {
      PassManager passes(module->getContext());
      moe::buildKernelPipeline(passes, target.compile.schedule);
      if (failed(passes.run(*module)))
        return fail("cannot compile the layer");
    } else {
      MOE_ASSIGN(module, moe::lower(*module, target.compile));
    }
  }
  if (options.emit == Level::Ptx)
    return moe::extractPtx(*module);
  std::string text;
  llvm::raw_string_ostream stream(text);
  module->print(stream);
  return text;
}

static Status emit(const Model &model, const Options &options) {
  MOE_ASSIGN(std::string text, emitText(model, options));
  if (!options.emitPath.empty() && options.emitPath != "-")
    return moert::writeFileAtomically(options.emitPath, {text});
  llvm::outs() << text;
  return {};
}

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
/// Runs every batch under every schedule.
class Job {
public:
  Job(const Model &model, const Options &options)
      : model(model), options(options) {}

  Status run();

private:
  Status prepareInputs();
  Batch getBatch(int64_t count, int64_t index) const;
  Status runBatches(Runner *runner, const std::string &schedule);
  Status runCompiled();
  Status compileOnly();
  Result<moe::CompiledLayer> compile(const std::string &schedule);
  void add(Run run);

  const Model &model;
  const Options &options;
  std::optional<Batch> given;
  std::vector<int64_t> counts;
  /// Declared before what it holds the memory of.
  Target target;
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
    MOE_ASSIGN(Batch batch, readBatch(options.input, model));
    if (counts.empty())
      counts = {batch.getNumTokens()};
    if (int64_t most = *llvm::max_element(counts); most > batch.getNumTokens())
      return fail("cannot cut ", most, " tokens from ", options.input,
                  ", which holds ", batch.getNumTokens());
    given = std::move(batch);
  }
  if (counts.empty())
    counts = {limit ? std::min(limit, kSmallBatch) : kSmallBatch};
  if (int64_t most = *llvm::max_element(counts); limit && most > limit)
    return fail("cannot run ", most, " tokens: ",
                options.maxTokens ? "--max-tokens" : "moe.max_tokens", " is ",
                limit);
  return {};
}

void Job::add(Run run) {
  if (!options.json) {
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

/// Without a runner, the reference computes the output.
Status Job::runBatches(Runner *runner, const std::string &schedule) {
  bool takesWholeFile = given && options.tokens.empty();
  for (int64_t count : counts) {
    Batch own = takesWholeFile ? Batch() : getBatch(count, 0);
    const Batch &input = takesWholeFile ? *given : own;
    Run run{count, schedule, {}, {}, {}, {}};
    MOE_ASSIGN(output, runner ? runner->run(input, options.check)
                              : runReference(model, input));
    run.outputRms = getRms(output);
    if (runner)
      run.kernels = runner->getManifest().findVariant(count)->launches;
    if (options.check) {
      MOE_ASSIGN(run.check, check(model, input, output));
    }
    if (runner && options.bench) {
      auto [workload, isNew] = workloads.try_emplace(count);
      if (isNew) {
        auto batches = [&](int64_t index) { return getBatch(count, index); };
        MOE_ASSIGN(workload->second, makeWorkload(*runner, count, batches));
      }
      MOE_ASSIGN(run.bench, bench(*runner, workload->second, options.quick));
    }
    add(std::move(run));
  }
  return {};
}

Status Job::compileOnly() {
  report.device = "no device";
  for (const std::string &schedule : options.schedules) {
    MOE_ASSIGN(moe::CompiledLayer layer, compile(schedule));
    for (int64_t count : counts)
      add({count,
           schedule,
           layer.module.manifest.findVariant(count)->launches,
           {},
           {},
           {}});
  }
  return {};
}

Result<moe::CompiledLayer> Job::compile(const std::string &schedule) {
  target.compile.schedule.force = schedule;
  auto start = std::chrono::steady_clock::now();
  MOE_ASSIGN(auto layer, moe::compile(*model.module, target.compile));
  std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  report.compileSeconds += time.count();
  report.isCached &= layer.isCached;

  const moert::Manifest &manifest = layer.module.manifest;
  if (report.runs.empty()) {
    notePlainKernels(manifest);
    if (!layer.cacheProblem.empty())
      note("the compiled layer is not cached: " + layer.cacheProblem);
  }
  report.target = manifest.target;
  report.weightBytes = moert::getWeightBytes(manifest.weights);
  report.workspaceBytes =
      std::max(report.workspaceBytes, manifest.getWorkspaceBytes());
  return layer;
}

Status Job::runCompiled() {
  MOE_ASSIGN(target, chooseTarget(options));
  setTokenCounts(target.compile, options, counts);
  if (!target.device)
    return compileOnly();
  const moert::DeviceInfo &info = target.device->getInfo();
  report.device = info.name;
  if (!target.compile.forGpu)
    report.device += " (" + std::to_string(info.processors) + " threads)";

  Runner runner(model, *target.device);
  for (const std::string &schedule : options.schedules) {
    MOE_ASSIGN(moe::CompiledLayer layer, compile(schedule));
    MOE_TRY(runner.prepare(std::move(layer)));
    MOE_TRY(runBatches(&runner, schedule));
  }
  return {};
}

Status Job::run() {
  if (!options.output.empty())
    MOE_TRY(moert::checkTensorFilePath(options.output));
  MOE_TRY(prepareInputs());
  if (model.hasRandomWeights)
    note("using random weights, from seed " + std::to_string(options.seed));

  report.dtype = model.input.type;
  report.emulated = options.emulate;
  if (options.target == TargetChoice::Reference) {
    report.device = "CPU";
    report.target = "reference";
    report.isCached = false;
    MOE_TRY(runBatches(nullptr, ""));
  } else {
    MOE_TRY(runCompiled());
  }
  if (options.json)
    printJson(llvm::outs(), report);

  for (const Run &run : report.runs)
    if (run.check && !run.check->passed())
      return fail("the check failed at ", run.numTokens,
                  " tokens: the relative error is ", run.check->error,
                  ", and the limit ", run.check->limit);
  if (options.output.empty())
    return {};
  return moert::writeTensorFile(options.output, "output", output);
}

static Status runTool(int argc, char **argv) {
  MOE_ASSIGN(Options options, parseOptions(argc, argv));
  DialectRegistry registry;
  moe::registerCompiler(registry);
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  context.printOpOnDiagnostic(false);
  llvm::SourceMgr sources;
  SourceMgrDiagnosticHandler diagnostics(sources, &context);
  // An imported layer has no text to point into.
  ScopedDiagnosticHandler unlocated(&context, [](Diagnostic &diagnostic) {
    if (diagnostic.getLocation()->findInstanceOf<FileLineColLoc>())
      return failure();
    llvm::errs() << "moe-run: error: " << diagnostic << '\n';
    for (Diagnostic &remark : diagnostic.getNotes())
      note(remark.str());
    return success();
  });

  MOE_ASSIGN(Model model, loadModel(context, sources, options));
  return options.emit == Level::None ? Job(model, options).run()
                                     : emit(model, options);
}

int main(int argc, char **argv) {
  // Failures end with a message and status 1, never with a signal.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::set_new_handler([] {
    llvm::errs() << "moe-run: error: out of host memory\n";
    std::_Exit(1);
  });

  Status status = runTool(argc, argv);
  llvm::outs().flush();
  if (status.ok() && llvm::outs().has_error())
    status = fail("cannot write to standard output: ",
                  llvm::outs().error().message());
  llvm::outs().clear_error();
  if (status.ok())
    return 0;
  llvm::errs() << "moe-run: error: " << status.error().message << '\n';
  return 1;
}
