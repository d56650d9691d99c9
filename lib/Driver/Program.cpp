//===- Program.cpp - A layer, sharded and compiled ------------------------===//

#include "MoeDialect/Driver/Program.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::driver;

Status Program::plan(const ProgramRequest &request) {
  std::lock_guard<std::recursive_mutex> lock(mutex);
  if (plans)
    return {};
  MoeShardOptions sharding = request.sharding;
  isBatchInvariant = sharding.batchInvariant;
  if (ArrayRef<int64_t> counts = sharding.tokenCounts;
      sharding.maxTokens == 0 && !counts.empty()) {
    plannedCounts = counts;
    sharding.maxTokens = std::max<int64_t>(1, *llvm::max_element(counts));
  }
  sharded = ModuleOp(*model.module).clone();
  if (request.numSlots) {
    PassManager passes(sharded->getContext());
    passes.addPass(createMoePlaceExperts({*request.numSlots}));
    if (failed(passes.run(*sharded)))
      return moert::fail("cannot put the layer's experts in slots");
  }
  MOE_ASSIGN(plans, planSharding(*sharded, sharding, request.routing));
  return {};
}

Result<ModuleOp> Program::getShardedLayer() {
  std::lock_guard<std::recursive_mutex> lock(mutex);
  if (!isSharded) {
    MOE_ASSIGN(Sharding sharding, plans->getSharding());
    MOE_TRY(applySharding(*sharded, sharding));
    isSharded = true;
  }
  return *sharded;
}

CompileOptions Program::specialise(CompileOptions options) const {
  int64_t chunk = plans->candidates[*plans->chosen].sharding.chunkTokens;
  options.schedule.batchInvariant = isBatchInvariant;
  options.schedule.tokenCounts.clear();
  for (int64_t count : plannedCounts)
    options.schedule.tokenCounts.push_back(
        count > chunk ? (count - 1) % chunk + 1 : count);
  return options;
}

Result<CompiledLayer> Program::compile(const CompileOptions &options) {
  std::lock_guard<std::recursive_mutex> lock(mutex);
  MOE_ASSIGN(ModuleOp layer, getShardedLayer());
  const std::string &key = options.schedule.force;
  if (!compiled.count(key))
    compiled.emplace(key, moe::compile(layer, specialise(options)));
  return compiled.at(key);
}
