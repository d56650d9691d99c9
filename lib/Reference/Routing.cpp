//===- Routing.cpp - moe.route for one token ------------------------------===//
//
// Each ranking value carries a bound on how far f32 arithmetic may move it. A
// choice is a near tie if the bounds of a winner and a loser overlap.
//
//===----------------------------------------------------------------------===//

#include "Routing.h"

#include <cmath>
#include <limits>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::reference;

namespace {

/// An expert or a group.
struct Candidate {
  int64_t index;
  double rank;
  double error;
};
using Candidates = std::vector<Candidate>;

} // namespace

static bool ranksAbove(const Candidate &a, const Candidate &b) {
  if (std::isnan(a.rank) != std::isnan(b.rank))
    return std::isnan(b.rank);
  if (std::isnan(a.rank) || a.rank == b.rank)
    return a.index < b.index;
  return a.rank > b.rank;
}

/// Keeps the `count` best, best first, and returns whether that was a near tie.
/// All pairs count, since an exact tie at the boundary can hide a near one.
static bool keepBest(Candidates &candidates, int64_t count) {
  llvm::sort(candidates, ranksAbove);
  bool isNearTie = false;
  for (const Candidate &winner : ArrayRef(candidates).take_front(count)) {
    for (const Candidate &loser : ArrayRef(candidates).drop_front(count)) {
      double margin = winner.rank - loser.rank;
      isNearTie |= margin > 0 && margin < winner.error + loser.error;
    }
  }
  candidates.resize(count);
  return isNearTie;
}

static std::vector<double> getScores(Scoring scoring, ArrayRef<double> logits) {
  std::vector<double> scores;
  if (scoring == Scoring::Sigmoid) {
    for (double logit : logits)
      scores.push_back(1 / (1 + std::exp(-logit)));
    return scores;
  }
  double largest = -HUGE_VAL, sum = 0;
  for (double logit : logits)
    largest = std::fmax(largest, logit);
  for (double logit : logits)
    sum += scores.emplace_back(std::exp(logit - largest));
  for (double &score : scores)
    score /= sum;
  return scores;
}

/// A logit near zero is the difference of large sums and is no more exact than
/// a typical one. The median stands for that, as one huge logit leaves it be.
static Candidates rankByLogits(ArrayRef<double> logits, double logitError) {
  std::vector<double> sizes;
  for (double logit : logits)
    sizes.push_back(std::isfinite(logit) ? std::fabs(logit) : 0);
  std::vector<double> sorted = sizes;
  llvm::sort(sorted);
  double typical = sorted[sorted.size() / 2];
  Candidates experts;
  for (auto [index, logit] : llvm::enumerate(logits))
    experts.push_back(
        {int64_t(index), logit, logitError * (sizes[index] + typical)});
  return experts;
}

/// Turns a ranking by logits into one by `scores + bias`.
static void rankByScores(Candidates &experts, Scoring scoring,
                         ArrayRef<double> scores, ArrayRef<double> bias) {
  using F32 = std::numeric_limits<float>;
  // A fast exponential and a fast division lose a few bits.
  constexpr double kScoreError = 8 * F32::epsilon();
  // Softmax's denominator passes the other logits' errors on.
  double sharedError = 0;
  if (scoring == Scoring::Softmax)
    for (const Candidate &expert : experts)
      sharedError += scores[expert.index] * expert.error;
  for (Candidate &expert : experts) {
    double score = scores[expert.index];
    double slope = score * (1 - score);
    expert.rank = score + (bias.empty() ? 0 : bias[expert.index]);
    expert.error = slope * expert.error + score * (sharedError + kScoreError) +
                   F32::epsilon() * std::fabs(expert.rank) + F32::min();
  }
}

/// Drops the experts of rejected groups; returns whether that was a near tie.
static bool keepBestGroups(Candidates &experts, GroupsAttr rule) {
  int64_t size = experts.size() / rule.getCount();
  int64_t numSummed = rule.getScore() == GroupScore::Top2Sum ? 2 : 1;
  auto getMembers = [&](int64_t group) {
    return ArrayRef(experts).slice(group * size, size);
  };
  Candidates groups;
  for (int64_t index = 0; index < rule.getCount(); ++index) {
    Candidates members = getMembers(index);
    llvm::sort(members, ranksAbove);
    Candidate &group = groups.emplace_back(Candidate{index, 0, 0});
    for (const Candidate &member : ArrayRef(members).take_front(numSummed)) {
      group.rank += member.rank;
      group.error += member.error;
    }
  }
  bool isNearTie = keepBest(groups, rule.getKeep());
  Candidates kept;
  for (const Candidate &group : groups)
    llvm::append_range(kept, getMembers(group.index));
  experts = std::move(kept);
  return isNearTie;
}

Choices reference::routeToken(RouteOp op, ArrayRef<double> logits,
                              ArrayRef<double> bias, double logitError) {
  std::vector<double> scores = getScores(op.getScoring(), logits);
  Candidates experts = rankByLogits(logits, logitError);
  GroupsAttr groups = op.getGroupsAttr();
  if (op.getScoring() != Scoring::Softmax || !bias.empty() || groups)
    rankByScores(experts, op.getScoring(), scores, bias);

  Choices choices;
  if (groups)
    choices.isNearTie = keepBestGroups(experts, groups);
  choices.isNearTie |= keepBest(experts, op.getTopK());

  double sum = 0;
  for (const Candidate &expert : experts)
    sum += scores[expert.index];
  double divisor = op.getNormalize() ? sum + 1e-20 : 1;
  double scale = op.getScaleAttr() ? op.getScaleAttr().getValueAsDouble() : 1;
  for (const Candidate &expert : experts) {
    choices.ids.push_back(expert.index);
    choices.weights.push_back(scale * (scores[expert.index] / divisor));
  }
  return choices;
}
