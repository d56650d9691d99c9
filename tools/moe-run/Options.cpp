//===- Options.cpp - The command line -------------------------------------===//

#include "Options.h"

#include "Combinations.h"
#include "Flags.h"
#include "HubCache.h"
#include "MoeDialect/Execution/Secret.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Config/llvm-config.h"

using namespace moerun;
using moert::fail;

Flags::Flags() {
  targets = {{"auto", "A GPU if there is one", DeviceChoice::Auto},
             {"cpu", "This CPU", DeviceChoice::Cpu},
             {"cuda", "The first visible GPU", DeviceChoice::Gpu}};
  for (const moert::GpuArch &arch : moert::listGpuArchs())
    targets.push_back({arch.name, arch.summary, DeviceChoice::Gpu, &arch});
  targets.push_back({"reference", "The scalar reference", DeviceChoice::Cpu,
                     nullptr, /*isReference=*/true});
  for (const TargetChoice &choice : targets)
    target.getParser().addLiteralOption(choice.name, &choice, choice.help);
  target.setInitialValue(targets.data());

  for (const moert::GpuDevice &device : moert::listGpuDevices())
    machineNames.append(device.name) += '|';
  machine.setValueStr(machineNames += "file");
}

static void printVersion(llvm::raw_ostream &os) {
  auto describe = [](Result<std::string> version) {
    return version.ok() ? *version : "none (" + version.error().message + ")";
  };
  os << "moe-run " MOE_VERSION "\nLLVM " LLVM_VERSION_STRING "\nCUDA driver "
     << describe(moert::getCudaVersion()) << "\nNCCL "
     << describe(moert::getNcclVersion()) << '\n';
}

/// LLVM registers thousands of options for its own tools.
static void removeLlvmOptions() {
  std::vector<cl::Option *> foreign;
  for (auto &[name, option] : cl::getRegisteredOptions())
    if (name != "help" && name != "h" && name != "version")
      foreign.push_back(option);
  for (cl::Option *option : foreign)
    option->removeArgument();
}

static void readTarget(const Flags &flags, Options &o) {
  const TargetChoice &choice = *flags.target.getValue();
  o.usesReference = choice.isReference;
  driver::TargetRequest &t = o.target;
  t.device = choice.device;
  t.arch = choice.arch;
  if (o.emit)
    t.use = o.emit == Level::Module ? driver::CodeUse::Export
                                    : driver::CodeUse::Inspect;
  t.emulate = flags.emulate;
  t.gpu.processors = flags.multiprocessors;
  t.model = moert::findGpuDevice(flags.machine);
  t.instructions = flags.instructions;
  t.compression = flags.compression;
  t.cacheFolder = flags.cacheFolder.getNumOccurrences()
                      ? flags.cacheFolder.getValue()
                      : mlir::moe::getDefaultCacheFolder();
}

static Status readRanks(const Flags &flags, Options &o) {
  MOE_ASSIGN(o.membership, moert::findMembership(flags.rendezvous));
  o.membership.findSecret = execution::findSecret;
  bool isLaunched = o.membership.size > 1;
  if (isLaunched && flags.ranks.getNumOccurrences() &&
      flags.ranks != o.membership.size)
    return fail("--ranks is ", flags.ranks.getValue(), ", but the launcher's ",
                o.membership.origin, " is ", o.membership.size);
  if (!flags.rendezvous.empty() && !isLaunched)
    return fail("--rendezvous is for ranks that a launcher starts");
  o.timeoutSeconds = flags.timeout;
  if (!(o.timeoutSeconds > 0))
    return fail("--timeout must be positive");
  o.solo = flags.solo;
  o.timesRanks = flags.timeRanks;
  o.measuresPlans = flags.measurePlans;
  o.machinePath = flags.writeMachine;

  mlir::moe::MoeShardOptions &s = o.sharding;
  s.ranks = isLaunched ? o.membership.size : flags.ranks;
  s.parallel = flags.parallel;
  s.dispatcher = flags.dispatcher;
  std::vector<int64_t> parts(flags.rankTokens.begin(), flags.rankTokens.end());
  s.tokenLayout = !parts.empty() && flags.tokenLayout == "auto"
                      ? "split"
                      : flags.tokenLayout.getValue();
  s.reduce = !flags.noReduce;
  s.capturable = flags.capturable;
  s.batchInvariant = flags.batchInvariant;
  s.peerMemory = !flags.noPeerMemory && !o.solo && !o.timesRanks;
  s.foldShared = !flags.separateShared;
  s.machine = flags.machine;
  s.pipelining = flags.pipelining;
  s.ranksPerNode = flags.ranksPerNode;
  s.residentLayers = flags.residentLayers;
  s.maxTokens = flags.maxTokens;
  s.chunkTokens = flags.chunkTokens;
  MOE_ASSIGN(auto layout, mlir::moe::checkShardOptions(s));
  o.layout = {s.ranks, layout == mlir::moe::TokenLayout::Split, parts,
              s.reduce};
  return {};
}

static Status readRankTokens(Options &o) {
  const std::vector<int64_t> &parts = o.layout.rankTokens;
  if (parts.empty())
    return {};
  if (!o.layout.splitsTokens ||
      static_cast<int64_t>(parts.size()) != o.layout.numRanks ||
      *llvm::min_element(parts) < 0 || *llvm::max_element(parts) > INT32_MAX)
    return fail("--rank-tokens takes split tokens, and a count of 0 or more "
                "for each of the ",
                o.layout.numRanks, " ranks");
  int64_t total = llvm::sum_of(parts, int64_t{0});
  if (llvm::any_of(o.tokens, [&](int64_t count) { return count != total; }))
    return fail("--rank-tokens adds up to ", total,
                ", which --tokens does not");
  if (o.tokens.empty() && o.input.empty())
    o.tokens = {total};
  return {};
}

static Status checkValues(const Flags &flags) {
  for (const auto *flag :
       {&flags.maxTokens, &flags.chunkTokens, &flags.ranksPerNode,
        &flags.checkTokens, &flags.replays, &flags.multiprocessors})
    if (flag->getNumOccurrences() && *flag < 1)
      return fail("--", flag->ArgStr.str(), " must be at least 1");
  // As an unset shell variable gives.
  for (const auto *flag :
       {&flags.weights, &flags.input, &flags.output, &flags.routing,
        &flags.recordRouting, &flags.recordLoads, &flags.balance, &flags.loads,
        &flags.instructions, &flags.rendezvous, &flags.emitPath, &flags.machine,
        &flags.writeMachine})
    if (flag->getNumOccurrences() && flag->empty())
      return fail(flag->ArgStr.size() > 1 ? "--" : "-", flag->ArgStr.str(),
                  " is empty");
  for (int64_t count : flags.tokens)
    if (count < 0 || count > INT32_MAX)
      return fail("--tokens takes counts from 0 to ", INT32_MAX, ", not ",
                  count);
  return {};
}

Mode Options::getMode() const {
  if (!balance.empty())
    return Mode::Balance;
  if (emit)
    return emit == Level::Moe       ? Mode::EmitLayer
           : emit == Level::Sharded ? Mode::EmitSharded
                                    : Mode::EmitCode;
  if (usesReference)
    return Mode::Reference;
  return explain && sharding.ranks > 1 && input.empty() && !needsResult()
             ? Mode::Plan
             : Mode::Run;
}

Result<Options> moerun::parseOptions(int argc, char **argv) {
  removeLlvmOptions();
  Flags flags;
  cl::SetVersionPrinter(printVersion);
  cl::ParseCommandLineOptions(
      argc, argv, "Compiles one Mixture-of-Experts layer and runs it\n");

  MOE_TRY(checkValues(flags));

  Options o;
  MOE_ASSIGN(o.model, resolveModel(flags.model));
  MOE_ASSIGN(o.weights, resolveModel(flags.weights));
  o.allLayers = flags.layer == "all";
  if (flags.layer.getNumOccurrences() && !o.allLayers &&
      !llvm::to_integer(flags.layer, o.import.layer.emplace(), 10))
    return fail("expected --layer to be a number or all, got '",
                flags.layer.getValue(), "'");
  if (flags.families.getNumOccurrences())
    o.import.families = flags.families;
  if (flags.dtype.getNumOccurrences())
    o.import.dtype = flags.dtype;
  o.import.fp8Activations = flags.fp8Activations;
  o.import.quantize = moert::WeightFormat::fromName(flags.quantize);
  if (flags.quantize.getNumOccurrences() && !o.import.quantize)
    return fail("expected --quantize to be fp8, int8, w4a8 or w4a16, got '",
                flags.quantize.getValue(), "'");
  o.import.inPlace = flags.inPlace;
  o.seed = flags.seed;
  o.expertsOnly = flags.expertsOnly;
  o.input = flags.input;
  o.tokens = flags.tokens;
  o.output = flags.output;
  o.outputs = flags.outputs;
  o.routing = flags.routing;
  o.recordRouting = flags.recordRouting;
  o.placements = flags.placements;
  o.recordLoads = flags.recordLoads;
  o.balance = flags.balance;
  o.loads = flags.loads;
  o.spareSlots = flags.spareSlots;
  o.nodes = flags.nodes;
  o.schedules = flags.schedules;
  if (o.schedules.empty())
    o.schedules.emplace_back();
  if (flags.emit.getNumOccurrences())
    o.emit = flags.emit;
  o.emitPath = flags.emitPath;
  o.check = flags.check;
  o.checkTokens = flags.checkTokens;
  o.replays = flags.replays;
  o.bench = flags.bench;
  o.quick = flags.quick;
  o.json = flags.json;
  o.explain = flags.explain || flags.measurePlans;
  o.details = flags.details;
  readTarget(flags, o);
  MOE_TRY(readRanks(flags, o));
  MOE_TRY(readRankTokens(o));
  MOE_TRY(checkCombination(o));
  o.countsAllLayers =
      o.getMode() == Mode::Plan && !flags.residentLayers.getNumOccurrences();
  return o;
}
