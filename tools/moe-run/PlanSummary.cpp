//===- PlanSummary.cpp - The planner's answer, on one screen --------------===//

#include "PlanSummary.h"

#include "PlanReport.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir::moe;
using namespace moerun;
using llvm::formatv;
using llvm::raw_ostream;

using Ranking = llvm::ArrayRef<const Candidate *>;

static std::string getName(const Sharding &sharding) {
  return formatv("ep={0}, tp={1}, {2}", sharding.ep, sharding.tp,
                 sharding.limits.empty() ? sharding.describeDispatchers()
                                         : "mixed");
}

/// A few of the forecasts, from the first to the last.
static std::vector<Forecast> getColumns(const Candidate &candidate) {
  constexpr size_t kMostColumns = 5;
  const std::vector<Forecast> &all = candidate.forecasts;
  if (all.size() <= kMostColumns)
    return all;
  std::vector<Forecast> some;
  some.reserve(kMostColumns);
  for (size_t column = 0; column < kMostColumns; ++column)
    some.push_back(all[column * (all.size() - 1) / (kMostColumns - 1)]);
  return some;
}

/// Measured, if it has been.
static double getScore(const Candidate &candidate) {
  return candidate.getMeasuredScore().value_or(candidate.getScore());
}

static void printTable(raw_ostream &os, Ranking ranking) {
  constexpr size_t kMostRows = 8;
  os << formatv("\n{0,-30}", "Tokens of a rank:");
  for (const Forecast &forecast : getColumns(*ranking[0]))
    os << formatv("{0,9}", forecast.describeTokens());
  os << "  Relative\n";
  for (auto [index, own] : llvm::enumerate(ranking.take_front(kMostRows))) {
    os << formatv("{0,2} {1,-27}", index + 1, getName(own->sharding));
    for (const Forecast &forecast : getColumns(*own))
      os << formatv("{0,9:f1}", forecast.measured.value_or(forecast.total));
    double ratio = getScore(*own) / getScore(*ranking[0]);
    os << formatv("{0,10:f2}{1}\n", ratio,
                  !own->rejection.empty() ? "  does not fit"
                  : index == 0            ? "  chosen"
                  : ratio <= kTie         ? "  tie"
                                          : "");
  }
  if (ranking.size() > kMostRows)
    os << formatv("   and {0} more\n", ranking.size() - kMostRows);
  os << '\n';
}

static void printReason(raw_ostream &os, Ranking ranking) {
  if (ranking.size() == 1 || !ranking[1]->rejection.empty()) {
    os << "It is the only plan that "
       << (ranking.size() == 1 ? "the options and the layer allow" : "fits")
       << ".\n";
    return;
  }
  const Candidate &first = *ranking[0];
  const Candidate &second = *ranking[1];
  bool isMeasured = first.getMeasuredScore().has_value();
  if (getScore(second) <= kTie * getScore(first)) {
    os << "It ties with " << getName(second.sharding) << ": "
       << (isMeasured ? "times" : "forecasts")
       << " within 5% do not tell which is faster.\n";
    return;
  }
  if (isMeasured) {
    os << formatv("The next, {0}, took {1:f2} times as long.\n",
                  getName(second.sharding), getScore(second) / getScore(first));
    return;
  }
  auto getLead = [&](size_t index) {
    return second.forecasts[index].total / first.forecasts[index].total;
  };
  size_t widest = 0;
  for (size_t index = 1; index < first.forecasts.size(); ++index)
    widest = getLead(index) > getLead(widest) ? index : widest;
  const Forecast &own = first.forecasts[widest];
  const Forecast &other = second.forecasts[widest];
  double ownWait = own.total - own.compute;
  double otherWait = other.total - other.compute;
  bool isByKernels = other.compute - own.compute > otherWait - ownWait;
  os << formatv("It leads {0} most at {1} token{2}, where its {3} {4:f1} us "
                "against {5:f1}.\n",
                getName(second.sharding), own.describeTokens(),
                own.isSameSize({1}) ? "" : "s",
                isByKernels ? "busiest rank computes for" : "transfers add",
                isByKernels ? own.compute : ownWait,
                isByKernels ? other.compute : otherWait);
}

static void printLeaders(raw_ostream &os, const Advice &advice) {
  if (advice.leaders.size() == 1)
    os << formatv("From 1 to {0} tokens, no plan beats {1} by more than a "
                  "tie.\n",
                  advice.mostTokens, getName(advice.leaders[0].sharding));
  if (advice.leaders.size() <= 1)
    return;
  os << "The best for each size of batch: "
     << getName(advice.leaders[0].sharding);
  for (const Advice::Leader &leader : llvm::drop_begin(advice.leaders))
    os << formatv("; from {0} tokens on, {1}", leader.tokens,
                  getName(leader.sharding));
  os << ".\n";
}

static void printMemory(raw_ostream &os, const ShardingPlan &plan,
                        const Candidate &candidate, const Advice &advice) {
  double need = candidate.getBytes(plan.numLayers);
  os << formatv("Memory: {0} MoE layer{1} and the workspace take {2:f1} of a "
                "GPU's {3:f1} GB",
                plan.numLayers, plan.numLayers == 1 ? "" : "s", need / 1e9,
                plan.memoryBytes / 1e9);
  if (plan.chosen)
    os << formatv(", which leaves {0:f1} GB for the rest of the model.\n",
                  (plan.memoryBytes - need) / 1e9);
  else if (advice.neededRanks)
    os << formatv(". The model does not fit: they alone need {0} GPUs.\n",
                  *advice.neededRanks);
  else
    os << ". The model does not fit.\n";
}

/// vLLM cannot mix EP and TP in a layer, so it gets the best plan that does
/// not.
static void printVllmFlags(raw_ostream &os, Ranking ranking) {
  const auto *found = llvm::find_if(ranking, [](const Candidate *own) {
    return own->rejection.empty() &&
           (own->sharding.ep == 1 || own->sharding.tp == 1);
  });
  if (found == ranking.end()) {
    os << "vLLM:   none, as it cannot mix EP and TP\n";
    return;
  }
  const Sharding &sharding = (*found)->sharding;
  os << formatv("vLLM:   --{0}-parallel-size {1}{2}",
                sharding.tokens == TokenLayout::Split ? "data" : "tensor",
                sharding.ep * sharding.tp,
                sharding.ep > 1 ? " --enable-expert-parallel" : "");
  if (found != ranking.begin())
    os << formatv(" (plan {0}, as it cannot mix EP and TP)",
                  found - ranking.begin() + 1);
  os << '\n';
}

static void printSglangFlags(raw_ostream &os, const Sharding &sharding) {
  int64_t ranks = sharding.ep * sharding.tp;
  os << "SGLang: --tp-size " << ranks;
  if (sharding.tokens == TokenLayout::Split)
    os << " --attn-dp-size " << ranks;
  if (sharding.ep > 1)
    os << " --ep-size " << sharding.ep;
  os << '\n';
}

void moerun::printSummary(raw_ostream &os, const ShardingPlan &plan,
                          const Advice &advice) {
  std::vector<const Candidate *> ranking = plan.rank();
  if (ranking.empty())
    return;
  bool isMeasured = ranking[0]->getMeasuredScore().has_value();
  if (isMeasured) {
    llvm::erase_if(ranking, [](auto *own) { return !own->getMeasuredScore(); });
    os << "The leading plans for the machine " << plan.machine
       << ", in us as measured on these ranks.\n";
  } else {
    os << "Plans for the machine " << plan.machine
       << ", in us for the busiest rank; link and total times are modelled.\n";
  }
  printTable(os, ranking);
  if (!plan.chosen)
    return printMemory(os, plan, *plan.findSmallest(), advice);
  os << "Chosen: " << describe(ranking[0]->sharding) << '\n';
  printOverlap(os, ranking[0]->sharding);
  printReason(os, ranking);
  if (!isMeasured)
    printLeaders(os, advice);
  printMemory(os, plan, *ranking[0], advice);
  printVllmFlags(os, ranking);
  printSglangFlags(os, ranking[0]->sharding);
}
