//===- Imbalance.cpp - What the busiest rank gets -------------------------===//
//
// The positions' loads depend on each other, so batches are drawn. The seed is
// fixed, as all ranks must arrive at the same plan.
//
//===----------------------------------------------------------------------===//

#include "Transforms/Sharding/Imbalance.h"

#include <cmath>
#include <random>

using namespace mlir;
using namespace mlir::moe;

/// That a token chooses each expert. What a load has beyond one choice of every
/// token goes to the others. Experts without a load have the average one.
static std::vector<double> getChances(const RoutingShape &shape,
                                      ArrayRef<int64_t> loads) {
  std::vector<double> chances(loads.begin(), loads.end());
  double sum = llvm::sum_of(chances, 0.0);
  chances.resize(shape.numExperts,
                 loads.empty() ? 1 : sum / real(llvm::range_size(loads)));
  std::vector<double> sorted = chances;
  llvm::sort(sorted, std::greater<>());
  double rest = llvm::sum_of(sorted, 0.0);
  double left = real(shape.topK);
  for (size_t index = 0; index < sorted.size() && sorted[index] * left > rest;
       ++index) {
    rest -= sorted[index];
    left -= 1;
  }
  for (double &chance : chances)
    if (chance > 0)
      chance = rest > 0 ? std::min(1.0, chance * left / rest) : 1;
  return chances;
}

namespace {
struct Load {
  double rows = 0;
  /// Those with any row.
  double slots = 0;
};

class Sampler {
public:
  Sampler(const RoutingShape &shape, const ExpectedRouting &expected)
      : shape(shape), hasLoads(!expected.loads.empty()),
        groupSize(shape.numExperts / shape.numGroups),
        chances(getChances(shape, expected.loads)), copies(shape.numExperts),
        experts(llvm::to_vector(llvm::seq(shape.numExperts))),
        groups(llvm::to_vector(llvm::seq(shape.numGroups))),
        places(llvm::to_vector(llvm::seq(shape.numKeptGroups * groupSize))) {
    ArrayRef<int64_t> slots = expected.slots;
    for (auto [slot, expert] :
         llvm::enumerate((slots.empty() ? ArrayRef<int64_t>(experts) : slots)
                             .take_front(shape.ep * shape.numSlots)))
      if (expert >= 0 && expert < shape.numExperts)
        copies[expert].push_back(static_cast<int64_t>(slot));
  }

  /// A token's choices in the position that gets the most in the long run.
  double getHighestMean() const {
    std::vector<double> means(shape.ep);
    for (auto [chance, slots] : llvm::zip(chances, copies))
      for (int64_t slot : slots)
        means[slot / shape.numSlots] += chance / real(llvm::range_size(slots));
    return *llvm::max_element(means);
  }

  std::vector<Load> drawBatch(int64_t numTokens) {
    std::vector<Load> loads(shape.ep);
    std::vector<bool> isRead(shape.ep * shape.numSlots);
    for (int64_t token = 0; token < numTokens; ++token)
      for (int64_t expert : hasLoads ? drawByLoads(token) : drawEvenly()) {
        if (copies[expert].empty())
          continue;
        int64_t slot = copies[expert][random() % copies[expert].size()];
        Load &load = loads[slot / shape.numSlots];
        load.rows += 1;
        load.slots += isRead[slot] ? 0 : 1;
        isRead[slot] = true;
      }
    return loads;
  }

private:
  /// Moves `count` random entries to the front.
  ArrayRef<int64_t> draw(MutableArrayRef<int64_t> pool, size_t count) {
    count = std::min(count, pool.size());
    for (size_t index = 0; index < count; ++index)
      std::swap(pool[index], pool[index + random() % (pool.size() - index)]);
    return pool.take_front(count);
  }

  SmallVector<int64_t, 16> drawEvenly() {
    SmallVector<int64_t, 16> chosen;
    ArrayRef<int64_t> kept = draw(groups, shape.numKeptGroups);
    for (int64_t place : draw(places, shape.topK))
      chosen.push_back(kept[place / groupSize] * groupSize + place % groupSize);
    return chosen;
  }

  /// Systematic sampling: the chances lie end to end in a random order, and a
  /// comb with teeth one apart picks among them.
  SmallVector<int64_t, 16> drawByLoads(int64_t token) {
    if (token % (shape.numExperts / shape.topK + 1) == 0) {
      ends.clear();
      for (int64_t expert : draw(experts, experts.size()))
        ends.push_back((ends.empty() ? 0 : ends.back()) + chances[expert]);
    }
    SmallVector<int64_t, 16> chosen;
    double offset = std::ldexp(static_cast<double>(random() >> 11), -53);
    for (int64_t tooth : llvm::seq(shape.topK))
      if (auto found = llvm::upper_bound(ends, offset + real(tooth));
          found != ends.end())
        chosen.push_back(experts[found - ends.begin()]);
    return chosen;
  }

  const RoutingShape &shape;
  bool hasLoads;
  int64_t groupSize;
  std::vector<double> chances;
  /// Each expert's slots.
  std::vector<SmallVector<int64_t, 1>> copies;
  /// What is drawn from. The places are those within the kept groups.
  SmallVector<int64_t> experts;
  SmallVector<int64_t> groups;
  SmallVector<int64_t> places;
  std::vector<double> ends;
  std::mt19937_64 random{static_cast<uint64_t>(shape.numExperts)};
};
} // namespace

/// The expected maximum over the positions.
static Load drawBusiest(Sampler &sampler, int64_t numTokens, int64_t topK) {
  constexpr int64_t kChoicesToDraw = 1 << 16;
  constexpr int64_t kFewestBatches = 8;
  int64_t numBatches =
      std::max(kFewestBatches, kChoicesToDraw / (numTokens * topK));
  Load mean;
  for (int64_t batch = 0; batch < numBatches; ++batch) {
    Load most;
    for (const Load &load : sampler.drawBatch(numTokens))
      most = {std::max(most.rows, load.rows), std::max(most.slots, load.slots)};
    mean.rows += most.rows / real(numBatches);
    mean.slots += most.slots / real(numBatches);
  }
  return mean;
}

EvenChoices moe::estimateBusiest(const RoutingShape &shape,
                                 const ExpectedRouting &expected) {
  // With this many rows for each on average, nearly every expert is read.
  int64_t enoughRows = expected.loads.empty() ? 8 : 32;
  /// Reading the very last expert would take any number of rows.
  constexpr double kMostRead = 0.98;
  int64_t drawn =
      std::min(shape.numTokens, enoughRows * shape.numExperts / shape.topK + 1);
  Sampler sampler(shape, expected);
  Load most = drawBusiest(sampler, drawn, shape.topK);

  // The excess over the mean grows with the root of the tokens.
  double tokens = real(shape.numTokens);
  double mean = sampler.getHighestMean();
  double byRows =
      mean + (most.rows / real(drawn) - mean) * std::sqrt(real(drawn) / tokens);
  double places = real(shape.numPlaces);
  byRows *= tokens / places;
  // Rows that crowd into a few experts are as if there were fewer.
  auto getRead = [&](int64_t slots) {
    double chance = std::min(1.0, byRows / real(slots));
    return real(slots) * (1 - std::pow(1 - chance, places));
  };
  int64_t slots = shape.numSlots;
  while (slots > 1 && real(slots - 1) >= byRows &&
         kMostRead * getRead(slots - 1) > most.slots)
    --slots;
  double read = std::min(most.slots / real(slots), kMostRead);
  double byReads = real(slots) * (1 - std::pow(1 - read, 1 / places));
  return {slots, std::max(byRows, byReads)};
}
