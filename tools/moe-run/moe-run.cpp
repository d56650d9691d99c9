//===- moe-run.cpp - Compiles one layer and runs it -----------------------===//

#include "Console.h"
#include "Destinations.h"
#include "Emit.h"
#include "Job.h"
#include "Loads.h"
#include "Survey.h"
#include "mlir/IR/Diagnostics.h"

#include <csignal>
#include <new>

using namespace mlir;
using namespace moerun;

/// Ends a process that is one rank, without waiting for its GPU. Whichever
/// thread comes second waits for the first to do so.
[[noreturn]] static void stopRank(const Options &options,
                                  const moert::Error &cause) {
  static std::mutex once;
  once.lock();
  if (options.membership.socket < 0)
    printError(cause.message);
  std::_Exit(1);
}

/// Calls `body` for the layer, or for each in turn if this process `runsThem`.
static Status withLayers(const Options &options, bool runsThem,
                         function_ref<Status(Layer &)> body) {
  if (options.membership.rank == 0)
    MOE_TRY(checkDestinations(options));
  std::unique_ptr<MLIRContext> context = moe::createContext();
  llvm::SourceMgr sources;
  SourceMgrDiagnosticHandler diagnostics(sources, context.get());
  // An imported layer has no text to point into.
  ScopedDiagnosticHandler unlocated(context.get(), [](Diagnostic &diagnostic) {
    clearProgress();
    if (diagnostic.getLocation()->findInstanceOf<FileLineColLoc>())
      return failure();
    printError(diagnostic.str());
    for (Diagnostic &remark : diagnostic.getNotes())
      note(remark.str());
    return success();
  });

  Layer layer(options);
  MOE_TRY(layer.load(*context, sources));
  return options.allLayers && runsThem ? Survey().run(layer, sources, body)
                                       : body(layer);
}

/// Joins first, so that the others hear of anything that goes wrong here.
static Status runLaunchedRank(const Options &options) {
  auto joined = moert::joinGroup(options.membership, options.timeoutSeconds);
  if (!joined.ok())
    stopRank(options, joined.error());
  moert::Group &group = **joined;
  group.onStop([&](const moert::Error &cause) { stopRank(options, cause); });
  Status status = withLayers(options, /*runsThem=*/true, [&](Layer &layer) {
    return runJob(layer, &group);
  });
  // Only the rank that leads knows whether the checks of all layers passed.
  if (status.ok() && options.allLayers)
    status = group.agree("writing the table", status);
  if (!status.ok())
    stopRank(options, group.abort(status.error()));
  return {};
}

static Status runRanks(Layer &layer, char **argv) {
  const Options &options = layer.options;
  int ranks = static_cast<int>(options.sharding.ranks);
  if (runsOnGpu(options.target))
    return moert::runRanksAsProcesses(ranks, options.timeoutSeconds, argv);
  if (options.target.device == DeviceChoice::Gpu && !options.target.emulate)
    return runJob(layer, nullptr);
  return moert::runRanksAsThreads(
      ranks, options.timeoutSeconds,
      [&](moert::Group &group) { return runJob(layer, &group); });
}

static Status runTool(int argc, char **argv) {
  // Python's way in. It is not stable, so it is not among the flags.
  if (argc == 3 && StringRef(argv[1]) == "--internal-request") {
    llvm::outs() << driver::answerRequest(argv[2]) << '\n';
    return {};
  }
  MOE_ASSIGN(Options options, parseOptions(argc, argv));
  Mode mode = options.getMode();
  if (options.membership.size > 1 && options.runs())
    return runLaunchedRank(options);
  if (options.membership.rank > 0) {
    if (mode != Mode::Plan)
      note("only rank 0 writes, and this is rank " +
           Twine(options.membership.rank) + " of the launcher's " +
           options.membership.origin);
    return {};
  }
  const bool startsProcesses = options.sharding.ranks > 1 && !options.solo &&
                               options.runs() && runsOnGpu(options.target);
  return withLayers(options, !startsProcesses, [&](Layer &layer) {
    if (mode == Mode::Balance)
      return balance(layer);
    if (!options.runs())
      return mode == Mode::Plan ? explainPlans(layer) : emit(layer);
    if (options.sharding.ranks == 1 || options.solo)
      return runJob(layer, nullptr);
    return runRanks(layer, argv);
  });
}

/// A new-handler is not told how much was asked for.
void *operator new(size_t bytes) {
  if (void *memory = std::malloc(std::max<size_t>(bytes, 1)))
    return memory;
  llvm::errs() << "moe-run: error: not enough host memory: "
               << llvm::divideCeil(bytes, 1 << 20) << " MiB are needed\n";
  std::_Exit(1);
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
  if (Status flushed = flushStandardOutput(); status.ok())
    status = flushed;
  if (status.ok())
    return 0;
  printError(status.error().message);
  return 1;
}
