//===- Settings.cpp - What all ranks must agree on ------------------------===//

#include "Settings.h"

#include "PlanReport.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using namespace moerun;

template <typename Range>
static std::string list(const Range &values) {
  return llvm::formatv("{0}", llvm::make_range(values.begin(), values.end()));
}

static std::string digest(StringRef bytes) {
  return llvm::utohexstr(llvm::xxh3_64bits(bytes));
}

/// Threads have the same by construction, and may not print the layer together.
Status moerun::compareSettings(execution::RankGroup &ranks,
                               const Inputs &inputs,
                               const std::string &target) {
  if (!ranks.hasOthers() || ranks.group->sharesMemory())
    return {};
  const Model &model = inputs.layer.model;
  const Options &options = inputs.layer.options;
  const moe::MoeShardOptions &s = options.sharding;
  std::string layer;
  llvm::raw_string_ostream(layer) << *model.module;
  MOE_ASSIGN(moe::Sharding sharding,
             inputs.layer.program.getPlan().getSharding());
  auto text = [](auto value) { return std::to_string(value); };
  std::string bytes = inputs.given ? inputs.given->getBytes() : "";
  std::string placements;
  for (const moert::Placement &placement : inputs.layer.placements)
    placements += placement.toJson();
  return ranks.agreeOn(
      {{"the version", MOE_VERSION},
       {"the type", moert::nameOf(model.inputs[0].type)},
       {"the layer's digest", digest(layer)},
       {"the target", target + (options.target.emulate ? ", emulated" : "")},
       {"--tokens", list(inputs.counts)},
       {"--rank-tokens", list(options.layout.rankTokens)},
       {"the input's digest", digest(bytes)},
       {"the placements' digest", digest(placements)},
       {"the loads' digest", digest(moert::loadsToJson(inputs.layer.loads))},
       {"--record-loads", text(!options.recordLoads.empty())},
       {"--seed", text(options.seed)},
       {"having random weights", text(model.hasRandomWeights)},
       {"the sharding", describe(sharding)},
       {"--chunk-tokens", text(sharding.chunkTokens)},
       {"--max-tokens", text(s.maxTokens)},
       {"using peer memory", text(sharding.usesPeerMemory)},
       {"the limit of its reduction", text(sharding.peerLimit)},
       {"the count above which chunks are pipelined",
        text(sharding.pipelinedAbove)},
       {"--measure-plans", text(options.measuresPlans)},
       {"--write-machine", text(!options.machinePath.empty())},
       {"--separate-shared", text(!s.foldShared)},
       {"--no-reduce", text(!s.reduce)},
       {"--batch-invariant", text(s.batchInvariant)},
       {"--compression", options.target.compression},
       {"--schedule", list(options.schedules)},
       {"--check", text(options.check)},
       {"--replays", text(options.replays)},
       {"--time-ranks", text(options.timesRanks)},
       {"--bench", text(options.bench)}});
}
