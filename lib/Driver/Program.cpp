//===- Program.cpp - A layer, sharded and compiled ------------------------===//

#include "MoeDialect/Driver/Program.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::driver;

void ProgramRequest::completeMachine(const CompileOptions &options) {
  if (sharding.machine.empty())
    sharding.machine = options.schedule.device;
  if (sharding.machine.empty())
    sharding.machine = MoeShardOptions().machine;
}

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
  placed = ModuleOp(*model.module).clone();
  if (request.numSlots) {
    PassManager passes(placed->getContext());
    passes.addPass(createMoePlaceExperts({*request.numSlots}));
    if (failed(passes.run(*placed)))
      return moert::fail("cannot put the layer's experts in slots");
  }
  MOE_ASSIGN(plans, planSharding(*placed, sharding, request.routing));
  return {};
}

void Program::choose(size_t index) {
  std::lock_guard<std::recursive_mutex> lock(mutex);
  if (std::exchange(plans->chosen, index) == index)
    return;
  sharded = nullptr;
  compiled.clear();
}

void Program::setMeasured(size_t index, BatchSize batch, double microseconds) {
  std::lock_guard<std::recursive_mutex> lock(mutex);
  for (Forecast &forecast : plans->candidates[index].forecasts)
    if (forecast.isSameSize(batch))
      forecast.measured = microseconds;
}

Result<ModuleOp> Program::getShardedLayer() {
  std::lock_guard<std::recursive_mutex> lock(mutex);
  if (!sharded) {
    MOE_ASSIGN(Sharding sharding, plans->getSharding());
    OwningOpRef<ModuleOp> copy = placed->clone();
    MOE_TRY(applySharding(*copy, sharding));
    sharded = std::move(copy);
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
