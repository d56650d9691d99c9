//===- Combinations.cpp - Which options go together -----------------------===//

#include "Combinations.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"

using namespace moerun;
using llvm::StringRef;
using moert::fail;
namespace cl = llvm::cl;

static const char *describeLimit(Mode mode) {
  switch (mode) {
  case Mode::Reference:
    return "--target reference compiles nothing";
  case Mode::Plan:
    return "--explain alone only plans for several ranks";
  case Mode::Balance:
    return "--balance runs nothing, and writes only a placement";
  case Mode::EmitLayer:
    return "--emit moe runs nothing, and writes the layer as it is stated";
  case Mode::EmitSharded:
    return "--emit sharded runs nothing, and schedules no kernels";
  default:
    return "--emit runs nothing";
  }
}

static bool isGiven(StringRef name) {
  return cl::getRegisteredOptions().lookup(name)->getNumOccurrences() > 0;
}

static Status checkMode(const Options &o) {
  using M = Mode;
  // The flags that only some modes can honour.
  const std::pair<StringRef, std::vector<Mode>> uses[] = {
      {"check check-tokens bench replays quick solo emulate record-loads "
       "time-ranks measure-plans write-machine",
       {M::Run}},
      {"input output record-routing", {M::Run, M::Reference}},
      {"explain", {M::Run, M::Plan}},
      {"json", {M::Run, M::Reference, M::Plan, M::Balance}},
      {"schedule instructions compression", {M::Run, M::EmitCode}},
      {"placement loads chunk-tokens separate-shared",
       {M::Run, M::Plan, M::EmitSharded, M::EmitCode}},
      {"outputs routing",
       {M::Run, M::Reference, M::Plan, M::EmitLayer, M::EmitSharded,
        M::EmitCode}},
      {"tokens rank-tokens max-tokens batch-invariant",
       {M::Run, M::Reference, M::Plan, M::EmitSharded, M::EmitCode}},
      {"ranks",
       {M::Run, M::Reference, M::Plan, M::Balance, M::EmitSharded,
        M::EmitCode}},
      {"parallel dispatcher token-layout no-reduce capturable "
       "no-peer-memory pipelining machine ranks-per-node resident-layers",
       {M::Run, M::Plan, M::Balance, M::EmitSharded, M::EmitCode}},
      {"emit", {M::EmitLayer, M::EmitSharded, M::EmitCode}}};
  Mode mode = o.getMode();
  for (const auto &[names, modes] : uses)
    for (StringRef name : llvm::split(names, ' '))
      if (isGiven(name) && !llvm::is_contained(modes, mode))
        return fail(describeLimit(mode), ", so it takes no --", name.str());
  if (!o.usesReference)
    return {};
  if (mode != Mode::Reference)
    return fail(describeLimit(Mode::Reference),
                ", so it takes no --emit or --balance");
  return o.sharding.ranks > 1 ? fail("--target reference runs on one rank")
                              : Status();
}

static Status checkRouting(const Options &o) {
  if (o.runs() && !o.outputs.empty() && o.output.empty())
    return fail("--outputs needs --output");
  if (o.runs() && !o.routing.empty() && o.input.empty())
    return fail("--routing needs --input");
  if (o.expertsOnly &&
      (!o.outputs.empty() || !o.routing.empty() || !o.recordRouting.empty()))
    return fail("--experts-only leaves no router, so it takes no --outputs, "
                "--routing or --record-routing");
  if (!o.loads.empty() && o.sharding.ranks == 1)
    return fail("--loads needs --ranks");
  if (o.solo && (!o.placements.empty() || !o.recordLoads.empty()))
    return fail("--solo takes no --placement or --record-loads");
  return {};
}

static Status checkResults(const Options &o) {
  bool isOneResult = o.tokens.size() <= 1 && o.schedules.size() == 1 &&
                     o.placements.size() <= 1;
  if (!o.recordRouting.empty() && (!isOneResult || o.solo))
    return fail("--record-routing takes one result, of all ranks");
  if (!o.output.empty() && !isOneResult)
    return fail("--output takes one result; give one token count, one "
                "--schedule and one --placement");
  return {};
}

static Status checkAllLayers(const Options &o) {
  if (!o.allLayers)
    return {};
  if (!o.runs())
    return fail(describeLimit(o.getMode()), ", so it takes no --layer all");
  for (const char *name : {"output", "routing", "record-routing",
                           "record-loads", "loads", "explain", "measure-plans"})
    if (isGiven(name))
      return fail("--", name, " is for one layer, so it takes no --layer all");
  return {};
}

static Status checkBalancing(const Options &o) {
  if (o.balance.empty())
    return o.spareSlots == 0 && o.nodes == 1
               ? Status()
               : fail("--spare-slots and --nodes need --balance");
  if (o.emitPath.empty() || o.emitPath == "-" || o.spareSlots < 0 ||
      o.nodes < 1)
    return fail(
        "--balance needs -o with a file, 0 or more --spare-slots, and 1 "
        "or more --nodes");
  return {};
}

static Status checkEmitting(const Options &o) {
  if (o.target.gpu.processors &&
      (!o.target.arch || o.getMode() != Mode::EmitCode))
    return fail("--multiprocessors needs --target ", moert::describeGpuArchs(),
                ", and --emit tile, nvvm, ptx or module");
  if (!o.emit)
    return o.emitPath.empty() || !o.balance.empty()
               ? Status()
               : fail("-o goes with --emit; --output names the result's file");
  if (o.schedules.size() > 1)
    return fail("--emit runs nothing, so it takes no second --schedule");
  if (o.emit == Level::Module && o.emitPath.empty())
    return fail("--emit module writes a binary file, so it needs -o");
  if (o.emit == Level::Module && !o.placements.empty())
    return fail("--emit module takes no --placement: a module's experts lie "
                "in order");
  if (o.emitsGpuCode() && o.target.device == DeviceChoice::Cpu)
    return fail("--emit nvvm and --emit ptx need a GPU target, not cpu");
  return {};
}

static Status checkRunning(const Options &o) {
  if (o.target.emulate && !o.target.arch)
    return fail("--emulate needs --target ", moert::describeGpuArchs());
  if (o.checkTokens != 0 && !o.check)
    return fail("--check-tokens needs --check");
  if (o.replays != 0 && !o.check)
    return fail("--replays needs --check");
  if (o.solo && (!o.bench || o.check || !o.output.empty() ||
                 o.sharding.ranks == 1 || o.membership.size > 1))
    return fail("--solo computes no result: it needs --bench and --ranks, and "
                "takes no --check, --output or launcher");
  if (o.timesRanks && (o.sharding.ranks == 1 || o.solo))
    return fail("--time-ranks needs several ranks, and takes no --solo");
  if (o.quick && !o.bench && !o.timesRanks)
    return fail("--quick needs --bench or --time-ranks");
  if (o.details && (!o.explain || o.sharding.ranks == 1))
    return fail("--details needs --explain and --ranks");
  if (!o.target.instructions.empty() && o.target.device != DeviceChoice::Cpu)
    return fail("--instructions needs --target cpu");
  return {};
}

static Status checkMeasuring(const Options &o) {
  if (!o.measuresPlans)
    return o.machinePath.empty()
               ? Status()
               : fail("--write-machine needs --measure-plans");
  if (o.sharding.ranks == 1 || o.solo)
    return fail("--measure-plans needs several ranks, and takes no --solo");
  if (o.sharding.batchInvariant)
    return fail("--measure-plans takes no --batch-invariant, whose plan must "
                "not follow the batches");
  if (o.schedules.size() > 1)
    return fail("--measure-plans takes no second --schedule");
  return {};
}

Status moerun::checkCombination(const Options &options) {
  for (auto *check :
       {checkMode, checkAllLayers, checkRouting, checkResults, checkBalancing,
        checkRunning, checkMeasuring, checkEmitting})
    MOE_TRY(check(options));
  return {};
}
