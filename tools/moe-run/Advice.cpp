//===- Advice.cpp - What `--explain` adds to a plan -----------------------===//

#include "Advice.h"

using namespace mlir::moe;
using namespace moerun;

static Result<ShardingPlan> replan(const Layer &layer,
                                   const driver::ProgramRequest &request) {
  driver::Program program(layer.model);
  MOE_TRY(program.plan(request));
  return program.getPlan();
}

/// A leader stays until another is faster by more than a tie.
static Status findLeaders(const Layer &layer, driver::ProgramRequest request,
                          const Sharding &chosen, Advice &advice) {
  constexpr int64_t kMostTokens = 8192;
  MoeShardOptions &options = request.sharding;
  // Such a layer has one sharding for all counts.
  if (options.batchInvariant)
    return {};
  int64_t limit = layer.getMaxTokens() ? layer.getMaxTokens() : kMostTokens;
  limit = std::min(limit, std::max(kMostTokens, chosen.chunkTokens));
  options.tokenCounts.clear();
  request.routing.fills.clear();
  for (int64_t tokens = 1; tokens <= limit; tokens *= 2)
    options.tokenCounts.push_back(tokens);
  MOE_ASSIGN(ShardingPlan plan, replan(layer, request));
  if (!plan.chosen)
    return {};
  std::vector<const Candidate *> ranking = plan.rank();
  const Candidate *leader = nullptr;
  for (auto [index, tokens] : llvm::enumerate(options.tokenCounts)) {
    auto getTime = [index = index](const Candidate *candidate) {
      return candidate->rejection.empty() ? candidate->forecasts[index].total
                                          : INFINITY;
    };
    const Candidate *best = *llvm::min_element(
        ranking, [&](auto *a, auto *b) { return getTime(a) < getTime(b); });
    advice.mostTokens = tokens;
    if (leader && getTime(leader) <= kTie * getTime(best))
      continue;
    leader = best;
    advice.leaders.push_back({tokens, best->sharding});
  }
  return {};
}

/// Tries powers of two within a node, and then whole nodes.
static std::optional<int64_t> findNeededRanks(const Layer &layer,
                                              driver::ProgramRequest request,
                                              const ShardingPlan &plan) {
  /// Each rank's copy of the router is no part of the total.
  constexpr double kShardedShare = 0.9;
  constexpr int kMostTries = 8;
  const Candidate *smallest = plan.findSmallest();
  if (!smallest)
    return std::nullopt;
  MoeShardOptions &options = request.sharding;
  double least = kShardedShare * static_cast<double>(options.ranks) *
                 static_cast<double>(smallest->weightBytes) *
                 static_cast<double>(plan.numLayers) / plan.memoryBytes;
  // As they are for a number of ranks.
  options.parallel = "auto";
  request.numSlots.reset();
  request.routing.slots.clear();
  int64_t given = options.ranks;
  int tries = 0;
  for (int64_t ranks = 1; ranks <= kMaxRanks && tries < kMostTries;
       ranks = ranks < plan.ranksPerNode
                   ? std::min(2 * ranks, plan.ranksPerNode)
                   : ranks + plan.ranksPerNode) {
    if (ranks < given || static_cast<double>(ranks) < least)
      continue;
    ++tries;
    options.ranks = ranks;
    // Some options hold only for few ranks.
    if (auto larger = replan(layer, request); larger.ok() && larger->chosen)
      return ranks;
  }
  return std::nullopt;
}

Result<Advice> moerun::advise(const Layer &layer,
                              const driver::ProgramRequest &request,
                              const ShardingPlan &plan) {
  Advice advice;
  if (plan.chosen)
    MOE_TRY(findLeaders(layer, request, plan.candidates[*plan.chosen].sharding,
                        advice));
  else
    advice.neededRanks = findNeededRanks(layer, request, plan);
  return advice;
}
