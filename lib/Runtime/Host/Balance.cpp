//===- Balance.cpp - A placement from recorded loads ----------------------===//
//
// The greedy method of DeepSeek's EPLB: groups onto nodes, replicas within a
// node, and those onto its ranks. Exchanges of two items then improve each
// packing.
//
//===----------------------------------------------------------------------===//

#include "MoeRuntime/Placement.h"

#include <algorithm>
#include <numeric>
#include <tuple>

using namespace moert;

namespace {
struct Item {
  int64_t id;
  double load;
};
using Bin = std::vector<Item>;
} // namespace

static double getLoad(const Bin &bin) {
  return std::accumulate(
      bin.begin(), bin.end(), 0.0,
      [](double sum, const Item &item) { return sum + item.load; });
}

/// Makes the exchange that most lightens the heaviest bin, if there is one.
static bool relieveHeaviest(std::vector<Bin> &bins) {
  Bin &heaviest = *std::max_element(
      bins.begin(), bins.end(),
      [](const Bin &a, const Bin &b) { return getLoad(a) < getLoad(b); });
  double peak = getLoad(heaviest);
  double bestGain = peak * 1e-6;
  std::pair<Item *, Item *> best;
  for (Bin &bin : bins) {
    double gap = peak - getLoad(bin);
    for (Item &heavy : heaviest)
      for (Item &light : bin)
        if (double moved = heavy.load - light.load,
            gain = std::min(moved, gap - moved);
            gain > bestGain) {
          bestGain = gain;
          best = {&heavy, &light};
        }
  }
  if (best.first)
    std::swap(*best.first, *best.second);
  return best.first != nullptr;
}

/// Bins of equal counts: the heaviest item goes to the lightest bin with room.
static std::vector<Bin> pack(Bin items, int64_t numBins) {
  std::stable_sort(items.begin(), items.end(),
                   [](const Item &a, const Item &b) {
                     return std::tie(b.load, a.id) < std::tie(a.load, b.id);
                   });
  size_t room = items.size() / numBins;
  std::vector<Bin> bins(numBins);
  auto getCost = [&](const Bin &bin) {
    return std::pair(bin.size() == room, getLoad(bin));
  };
  for (const Item &item : items)
    std::min_element(bins.begin(), bins.end(), [&](const Bin &a, const Bin &b) {
      return getCost(a) < getCost(b);
    })->push_back(item);
  constexpr int kMostExchanges = 256;
  for (int count = 0; count < kMostExchanges && relieveHeaviest(bins);)
    ++count;
  return bins;
}

/// Each spare slot goes to the expert with the most load for each of its slots.
static Bin replicate(const Bin &experts, int64_t numSlots) {
  Bin shares = experts;
  std::vector<int64_t> counts(experts.size(), 1);
  for (auto used = static_cast<int64_t>(experts.size()); used < numSlots;
       ++used) {
    size_t index = std::max_element(shares.begin(), shares.end(),
                                    [](const Item &a, const Item &b) {
                                      return a.load < b.load;
                                    }) -
                   shares.begin();
    shares[index].load =
        experts[index].load / static_cast<double>(++counts[index]);
  }
  Bin replicas;
  for (size_t index = 0; index < shares.size(); ++index)
    replicas.insert(replicas.end(), counts[index], shares[index]);
  return replicas;
}

Result<Placement> moert::balance(const std::vector<int64_t> &loads,
                                 const BalanceOptions &options) {
  Placement placement{static_cast<int64_t>(loads.size()), {}};
  auto [numSlots, ranks, nodes, groups] = options;
  if (numSlots < placement.numExperts || numSlots % ranks != 0)
    return fail("expected the slots (", numSlots, ") to hold ",
                placement.numExperts, " experts, and to be a multiple of the ",
                ranks, " ranks");
  if (ranks % nodes != 0 || groups % nodes != 0 ||
      placement.numExperts % groups != 0)
    return fail("expected the nodes (", nodes, ") to divide the ranks (", ranks,
                ") and the groups (", groups, "), and those the experts (",
                placement.numExperts, ")");
  int64_t groupSize = placement.numExperts / groups;
  Bin groupLoads;
  for (int64_t group = 0; group < groups; ++group)
    groupLoads.push_back(
        {group, std::accumulate(&loads[group * groupSize],
                                &loads[group * groupSize] + groupSize, 0.0)});
  for (const Bin &node : pack(groupLoads, nodes)) {
    Bin experts;
    for (const Item &group : node)
      for (int64_t expert = group.id * groupSize;
           expert < (group.id + 1) * groupSize; ++expert)
        experts.push_back({expert, static_cast<double>(loads[expert])});
    for (const Bin &rank :
         pack(replicate(experts, numSlots / nodes), ranks / nodes))
      for (const Item &replica : rank)
        placement.slots.push_back(replica.id);
  }
  MOE_TRY(placement.check());
  return placement;
}
