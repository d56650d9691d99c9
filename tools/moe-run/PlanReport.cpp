//===- PlanReport.cpp - The planner's reasons -----------------------------===//

#include "PlanReport.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir::moe;
using llvm::formatv;
namespace json = llvm::json;

static bool usesPeerMemory(const Sharding &sharding) {
  return sharding.peerLimit > 0 ||
         (sharding.usesPeerMemory &&
          llvm::is_contained(sharding.dispatchers, Dispatcher::LowLatency));
}

json::Object moerun::toJson(const Sharding &sharding) {
  return json::Object{
      {"ep", sharding.ep},
      {"tp", sharding.tp},
      {"token_layout", stringifyTokenLayout(sharding.tokens)},
      {"dispatcher", sharding.describeDispatchers()},
      {"peer_memory", usesPeerMemory(sharding)},
      {"pipelined_above", sharding.pipelinedAbove
                              ? json::Value(sharding.pipelinedAbove)
                              : nullptr},
      {"chunk_tokens", sharding.chunkTokens}};
}

json::Object moerun::toJson(const Forecast &forecast) {
  json::Object object{{"tokens", forecast.tokens},
                      {"fill", forecast.fill},
                      {"compute_us", forecast.compute},
                      {"mean_compute_us", forecast.meanCompute},
                      {"modelled_link_us", forecast.link},
                      {"modelled_total_us", forecast.total},
                      {"bytes", forecast.traffic.getBytes()},
                      {"fixed_bytes", forecast.traffic.fixedBytes},
                      {"rows", forecast.traffic.rows},
                      {"row_bytes", forecast.traffic.rowBytes}};
  if (forecast.measured)
    object["measured_us"] = *forecast.measured;
  return object;
}

static std::string getVerdict(const ShardingPlan &plan, size_t index) {
  const Candidate &candidate = plan.candidates[index];
  if (!candidate.rejection.empty())
    return "rejected: " + candidate.rejection;
  if (index == plan.chosen)
    return "chosen";
  const Candidate &chosen = plan.candidates[*plan.chosen];
  if (std::optional<double> best = chosen.getMeasuredScore()) {
    std::optional<double> own = candidate.getMeasuredScore();
    return own ? formatv("not chosen: {0:f2} times the measured time",
                         *own / *best)
                     .str()
               : "not chosen: not measured";
  }
  double ratio = candidate.getScore() / chosen.getScore();
  if (ratio < 1)
    return "not chosen: it has one dispatcher for batches of all sizes";
  return formatv("not chosen: {0:f2} times the time", ratio);
}

json::Array moerun::toJson(const ShardingPlan &plan) {
  json::Array candidates;
  for (auto [index, candidate] : llvm::enumerate(plan.candidates)) {
    json::Array forecasts;
    for (const Forecast &forecast : candidate.forecasts)
      forecasts.push_back(toJson(forecast));
    json::Object object = toJson(candidate.sharding);
    object["weight_bytes"] = candidate.weightBytes;
    object["workspace_bytes"] = candidate.workspaceBytes;
    object["verdict"] = getVerdict(plan, index);
    object["forecasts"] = std::move(forecasts);
    candidates.push_back(std::move(object));
  }
  return candidates;
}

json::Object moerun::toJson(const ShardingPlan &plan, const Advice &advice) {
  json::Array leaders;
  for (const Advice::Leader &leader : advice.leaders) {
    json::Object object = toJson(leader.sharding);
    object["from_tokens"] = leader.tokens;
    leaders.push_back(std::move(object));
  }
  json::Object object{{"resident_layers", plan.numLayers},
                      {"leaders", std::move(leaders)}};
  if (plan.chosen)
    object["left_bytes"] =
        plan.memoryBytes -
        plan.candidates[*plan.chosen].getBytes(plan.numLayers);
  if (advice.neededRanks)
    object["needed_ranks"] = *advice.neededRanks;
  return object;
}

std::string moerun::describe(const Sharding &sharding) {
  return formatv("ep={0}, tp={1}, {2} tokens, {3}", sharding.ep, sharding.tp,
                 stringifyTokenLayout(sharding.tokens),
                 sharding.describeDispatchers());
}

void moerun::printOverlap(llvm::raw_ostream &os, const Sharding &sharding,
                          llvm::StringRef indent) {
  if (sharding.peerLimit)
    os << indent
       << formatv("Up to {0} token{1}, the ranks add their parts through peer "
                  "memory.\n",
                  sharding.peerLimit, sharding.peerLimit == 1 ? "" : "s");
  else if (sharding.pipelinedAbove)
    os << indent
       << formatv("Above {0} token{1}, a chunk runs as two halves, whose "
                  "exchanges overlap the experts.\n",
                  sharding.pipelinedAbove,
                  sharding.pipelinedAbove == 1 ? "" : "s");
}

void moerun::printDetails(llvm::raw_ostream &os, const ShardingPlan &plan) {
  constexpr double kMebibyte = 1 << 20;
  for (auto [index, candidate] : llvm::enumerate(plan.candidates)) {
    os << '\n'
       << describe(candidate.sharding) << "\n  " << getVerdict(plan, index)
       << '\n';
    if (candidate.forecasts.empty())
      continue;
    printOverlap(os, candidate.sharding, "  ");
    os << formatv("  memory: {0:f1} MiB of weights, {1:f1} MiB of workspace\n",
                  candidate.weightBytes / kMebibyte,
                  candidate.workspaceBytes / kMebibyte)
       << "    tokens  compute us     link us    total us    traffic KiB\n";
    for (const Forecast &f : candidate.forecasts)
      os << formatv("  {0,8}{1,12:f1}{2,12:f1}{3,12:f1}{4,15:f1}\n",
                    f.describeTokens(), f.compute, f.link, f.total,
                    f.traffic.getBytes() / 1024);
  }
}
