//===- Route.cpp - The routing kernel -------------------------------------===//
//
//   for each token:
//     keys    = the ranking values, as integers in the same order
//     keys    = only those in the best groups
//     ids     = top_k times: the lowest index that holds the largest key
//     weights = the scores at those ids, normalised and scaled
//
//===----------------------------------------------------------------------===//

#include "Codegen/Kernels/Kernels.h"

#include <limits>

using namespace mlir;
using namespace mlir::moe;
using Kind = vector::CombiningKind;

/// The key of a candidate that cannot be chosen. NaN comes just above it.
constexpr int32_t kExcluded = std::numeric_limits<int32_t>::min();
constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();

/// Maps the bits of floats to integers in the same order, and back.
static Val flipNegatives(Val bits) {
  return select(bits < 0, bits ^ kLargest, bits);
}

static Val toKeys(TileBuilder &b, Val values, Val eligible) {
  // Adding zero turns -0 into +0, so that the two tie.
  Val bits = b.cast<arith::BitcastOp>(values + 0, b.getI32Type());
  Val isNumber =
      b.make<arith::CmpFOp>(arith::CmpFPredicate::ORD, values, values);
  Val keys = select(isNumber, flipNegatives(bits), b.i32(kExcluded + 1));
  return select(eligible, keys, b.i32(kExcluded));
}

static Val fromKey(TileBuilder &b, Val key) {
  return b.cast<arith::BitcastOp>(flipNegatives(key), b.getF32Type());
}

namespace {
struct Best {
  Val key;
  Val index;
  /// The keys, with that one excluded.
  Val rest;
};
} // namespace

static Best takeBest(TileBuilder &b, Val keys) {
  Val indices = b.iota(keys.length());
  Val key = b.reduce(Kind::MAXSI, keys);
  Val index =
      b.reduce(Kind::MINSI, select(keys == key, indices, b.i32(kLargest)));
  return {key, index, select(indices == index, b.i32(kExcluded), keys)};
}

static Val keepBestGroups(TileBuilder &b, Val keys, GroupsAttr groups,
                          int64_t numExperts) {
  Val groupOf = b.iota(keys.length()) / (numExperts / groups.getCount());
  Val groupIds = b.iota(padToWarp(groups.getCount()));
  auto scoreGroup = [&](Val group, ArrayRef<Val> scores) -> Vals {
    Best first = takeBest(b, select(groupOf == group, keys, b.i32(kExcluded)));
    Val score = fromKey(b, first.key);
    if (groups.getScore() == GroupScore::Top2Sum)
      score = score + fromKey(b, b.reduce(Kind::MAXSI, first.rest));
    return {select(groupIds == group, score, scores[0])};
  };
  Val scores = b.fold(groups.getCount(), {b.splat(b.f32(0), groupIds.length())},
                      scoreGroup)[0];

  auto keepGroup = [&](Val, ArrayRef<Val> state) -> Vals {
    Best best = takeBest(b, state[0]);
    return {best.rest, select(groupOf == best.index, keys, state[1])};
  };
  return b.loop(b.i32(0), b.i32(groups.getKeep()), b.i32(1),
                {toKeys(b, scores, groupIds < groups.getCount()),
                 b.splat(b.i32(kExcluded), keys.length())},
                keepGroup)[1];
}

static Val chooseTopK(TileBuilder &b, Val keys, int64_t topK) {
  Val choices = b.iota(padToWarp(topK));
  auto choose = [&](Val choice, ArrayRef<Val> state) -> Vals {
    Best best = takeBest(b, state[0]);
    return {best.rest, select(choices == choice, best.index, state[1])};
  };
  return b.loop(b.i32(0), b.i32(topK), b.i32(1),
                {keys, b.splat(b.i32(0), choices.length())}, choose)[1];
}

/// The function from a token's logits to its scores. Softmax is taken over the
/// `valid` elements of `logits`.
static std::function<Val(Val)> makeScorer(TileBuilder &b, Scoring scoring,
                                          Val logits, Val valid) {
  if (scoring == Scoring::Sigmoid)
    return [&b](Val z) { return b.f32(1) / (exp(b.f32(0) - z) + 1); };
  Val peak = fromKey(b, b.reduce(Kind::MAXSI, toKeys(b, logits, valid)));
  Val sum = b.reduce(Kind::ADD, select(valid, exp(logits - peak), b.f32(0)));
  return [peak, sum](Val z) { return exp(z - peak) / sum; };
}

void moe::emitKernels(HostFunction &host, RouteOp op) {
  TileBuilder &b = host.builder();
  int64_t numExperts = getWidth(op.getLogits().getType());
  int64_t topK = op.getTopKAttr().getInt();
  GroupsAttr groups = op.getGroupsAttr();
  if (groups && groups.getKeep() == groups.getCount())
    groups = {};
  bool isSoftmax = op.getScoring() == Scoring::Softmax;
  bool ranksByLogit = isSoftmax && !op.getBias() && !groups;

  b.kernel("route", host.numTokensOf(op.getIds()), 1, [&](Val token) {
    Value buffer = host.bufferOf(op.getLogits());
    int64_t length = padToWarp(numExperts);
    Val logits = b.load(buffer, {token, b.i32(0)}, length);
    Val isExpert = b.iota(length) < numExperts;
    auto score = makeScorer(b, op.getScoring(), logits, isExpert);

    Val ranking = ranksByLogit ? logits : score(logits);
    if (op.getBias())
      ranking =
          ranking + b.load(host.weight(op.getBiasAttr()), {b.i32(0)}, length);
    Val keys = toKeys(b, ranking, isExpert);
    if (groups)
      keys = keepBestGroups(b, keys, groups, numExperts);
    Val ids = chooseTopK(b, keys, topK);

    Val isChoice = b.iota(ids.length()) < topK;
    Val chosen = b.load(buffer, {token, ids}, ids.length(), isChoice);
    // A softmax that is normalised again is the softmax of the chosen logits.
    bool overChosen = ranksByLogit && op.getNormalize();
    Val weights = overChosen
                      ? makeScorer(b, op.getScoring(), chosen, isChoice)(chosen)
                      : score(chosen);
    if (op.getNormalize() && !overChosen) {
      Val sum = b.reduce(Kind::ADD, select(isChoice, weights, b.f32(0)));
      weights = weights / (sum + 1e-20);
    }
    if (FloatAttr scale = op.getScaleAttr())
      weights = weights * scale.getValueAsDouble();
    b.store(ids, host.bufferOf(op.getIds()), {token, b.i32(0)});
    b.store(weights, host.bufferOf(op.getWeights()), {token, b.i32(0)});
  });
}
