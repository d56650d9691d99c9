//===- Program.cpp - The layer, sharded and compiled ----------------------===//

#include "Program.h"

using namespace mlir;
using namespace moerun;
using moert::fail;

std::vector<int64_t> moerun::shareOut(const Options &options, int64_t count) {
  if (!options.rankTokens.empty())
    return options.rankTokens;
  int64_t ranks = options.sharding.ranks;
  std::vector<int64_t> shares(ranks, count);
  for (int64_t rank = 0; rank < ranks && options.splitsTokens; ++rank)
    shares[rank] = count / ranks + (rank < count % ranks);
  return shares;
}

std::vector<int64_t> moerun::getGroupTokens(const Options &options,
                                            ArrayRef<int64_t> counts) {
  std::vector<int64_t> result;
  for (int64_t count : counts)
    result.push_back(*llvm::max_element(shareOut(options, count)));
  return result;
}

Status Program::checkCounts(ArrayRef<int64_t> counts) const {
  for (int64_t count : counts)
    if (model.maxTokens && count > model.maxTokens)
      return fail("cannot run ", count, " tokens",
                  options.splitsTokens ? " on a rank: " : ": ",
                  options.maxTokens ? "--max-tokens" : "moe.max_tokens", " is ",
                  model.maxTokens);
  return {};
}

Status Program::plan(moe::MoeShardOptions sharding, ArrayRef<int64_t> counts) {
  std::lock_guard<std::recursive_mutex> lock(mutex);
  if (plans)
    return {};
  MOE_TRY(checkCounts(counts));
  sharding.maxTokens = options.maxTokens;
  sharding.tokenCounts.assign(counts.begin(), counts.end());
  if (options.maxTokens == 0 && !counts.empty()) {
    plannedCounts = counts;
    sharding.maxTokens = std::max<int64_t>(1, *llvm::max_element(counts));
  }
  sharded = ModuleOp(*model.module).clone();
  if (!model.placements.empty() || !options.recordLoads.empty()) {
    int64_t slots =
        model.placements.empty() ? 0 : model.placements[0].getNumSlots();
    PassManager passes(sharded->getContext());
    passes.addPass(moe::createMoePlaceExperts({slots}));
    if (failed(passes.run(*sharded)))
      return fail("cannot put the layer's experts in slots");
  }
  MOE_ASSIGN(plans, moe::planSharding(*sharded, sharding));
  return {};
}

Result<ModuleOp> Program::getShardedLayer() {
  std::lock_guard<std::recursive_mutex> lock(mutex);
  if (!isSharded) {
    MOE_ASSIGN(moe::Sharding sharding, plans->getSharding());
    MOE_TRY(moe::applySharding(*sharded, sharding));
    isSharded = true;
  }
  return *sharded;
}

void Program::selectVariants(moe::CompileOptions &compile) const {
  int64_t chunk = plans->candidates[*plans->chosen].sharding.chunkTokens;
  compile.schedule.tokenCounts.clear();
  for (int64_t count : plannedCounts)
    compile.schedule.tokenCounts.push_back(
        count > chunk ? (count - 1) % chunk + 1 : count);
}

Result<moe::CompiledLayer> Program::compile(moe::CompileOptions compile) {
  std::lock_guard<std::recursive_mutex> lock(mutex);
  MOE_ASSIGN(ModuleOp layer, getShardedLayer());
  selectVariants(compile);
  const std::string &key = compile.schedule.force;
  if (!compiled.count(key))
    compiled.emplace(key, moe::compile(layer, compile));
  return compiled.at(key);
}
