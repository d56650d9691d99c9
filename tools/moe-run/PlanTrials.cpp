//===- PlanTrials.cpp - The leading plans, timed on the ranks -------------===//

#include "PlanTrials.h"

#include <cstring>

using namespace mlir::moe;
using namespace moerun;
using execution::RankGroup;
using execution::Runner;

/// Threads share one program, which only their leader changes.
static Status changeProgram(RankGroup &ranks,
                            llvm::function_ref<void()> change) {
  MOE_TRY(ranks.meet("measuring plans"));
  if (ranks.leads() || !ranks.group->sharesMemory())
    change();
  return ranks.meet("choosing a plan");
}

/// A forward takes as long as its slowest rank.
static Result<double> findLongest(RankGroup &ranks, double own) {
  std::vector<double> times(ranks.layout.numRanks);
  times[ranks.getRank()] = own;
  MOE_TRY(ranks.addUp(times));
  // No clock is finer, and ratios need times above 0.
  return std::max(1e-3, *llvm::max_element(times));
}

/// Ranks on unlike GPUs could rank the plans differently, so rank 0 decides.
static Result<std::vector<int64_t>> listLeaders(const ShardingPlan &plan,
                                                RankGroup &ranks) {
  constexpr size_t kMostPlans = 4;
  // Each is one more than its index, or 0.
  std::vector<int64_t> leaders(kMostPlans);
  if (ranks.leads())
    for (auto [leader, candidate] : llvm::zip(leaders, plan.rank()))
      if (candidate->rejection.empty())
        leader = candidate - plan.candidates.data() + 1;
  MOE_TRY(ranks.addUp(leaders));
  llvm::erase(leaders, 0);
  for (int64_t &leader : leaders)
    --leader;
  return leaders;
}

Status moerun::measurePlans(Layer &layer, Runner &runner, const Inputs &inputs,
                            llvm::function_ref<Status()> prepare) {
  driver::Program &program = layer.program;
  const ShardingPlan &plan = program.getPlan();
  RankGroup &ranks = runner.ranks;
  MOE_TRY(plan.getSharding());
  if (*llvm::max_element(inputs.counts) == 0)
    return moert::fail("--measure-plans needs a batch that has tokens");
  MOE_ASSIGN(std::vector<int64_t> leaders, listLeaders(plan, ranks));
  for (int64_t index : leaders) {
    MOE_TRY(changeProgram(ranks, [&] { program.choose(index); }));
    MOE_TRY(prepare());
    for (int64_t count : inputs.counts) {
      auto batches = [&](int64_t number) {
        return inputs.getBatch(count, number);
      };
      MOE_ASSIGN(auto workload,
                 makeWorkload(runner, count, batches, /*hasCost=*/false));
      MOE_ASSIGN(auto result, bench(runner, workload, /*quick=*/true));
      MOE_ASSIGN(double time, findLongest(ranks, result.median));
      MOE_TRY(changeProgram(ranks, [&] {
        program.setMeasured(
            index,
            {ranks.layout.getGroupTokens(count), ranks.layout.getFill(count)},
            time);
      }));
    }
  }
  return changeProgram(
      ranks, [&] { program.choose(plan.rank()[0] - plan.candidates.data()); });
}

Result<std::string> moerun::measureMachine(const Layer &layer, Runner &runner) {
  constexpr int64_t kFewBytes = 256;
  constexpr int64_t kGatheredBytes = int64_t{32} << 20;
  int64_t numRanks = runner.ranks.layout.numRanks;
  std::vector<GatherTime> times;
  for (int64_t bytes :
       {kFewBytes, kGatheredBytes / numRanks / kFewBytes * kFewBytes}) {
    MOE_ASSIGN(double own, timeAllGather(runner, bytes));
    MOE_ASSIGN(double longest, findLongest(runner.ranks, own));
    times.push_back({static_cast<double>(bytes), longest});
  }
  const ShardingPlan &plan = layer.program.getPlan();
  return describeMeasuredMachine(plan.machine, numRanks, plan.ranksPerNode,
                                 times[0], times[1]);
}
