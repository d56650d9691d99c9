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

#include "Codegen/Kernels/Ranking.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::moe;
using Kind = vector::CombiningKind;

namespace {
/// A token's logits, in one run if registers hold them. Longer vectors would
/// take far more than linear time to compile.
class Logits {
public:
  Logits(TileBuilder &b, Val values, int64_t count)
      : b(b), count(count), whole(values) {}
  Logits(TileBuilder &b, Value buffer, Val token, int64_t count)
      : b(b), count(count), buffer(buffer), token(token) {
    constexpr int64_t kMostInOneRun = 1024;
    if (count <= kMostInOneRun)
      whole = b.load(buffer, {token, b.i32(0)}, padToWarp(count));
  }

  struct Part {
    Val values;
    Val indices;
    Val exists;
  };
  bool isOneRun() const { return static_cast<bool>(whole); }
  int64_t getRunLength() const { return whole ? whole.length() : 256; }
  Part getRun(Val first) const {
    Val indices = b.iota(getRunLength()) + first;
    return {whole ? whole : b.load(buffer, {token, first}, getRunLength()),
            indices, indices < count};
  }

  /// Reduces what `term` gives for all runs.
  Val reduce(Kind kind, function_ref<Val(const Part &)> term) const {
    Val first = b.reduce(kind, term(getRun(b.i32(0))));
    if (whole)
      return first;
    Val step = b.i32(getRunLength());
    auto addRun = [&](Val at, ArrayRef<Val> total) -> Vals {
      Val own = b.reduce(kind, term(getRun(at)));
      return {b.wrap(
          vector::makeArithReduction(b, b.getLoc(), kind, total[0], own))};
    };
    return b.loop(step, b.i32(count), step, first, addRun)[0];
  }

private:
  TileBuilder &b;
  int64_t count;
  Val whole;
  Value buffer;
  Val token;
};
} // namespace

/// The function from a token's logits to its scores.
static std::function<Val(Val)> makeScorer(TileBuilder &b, Scoring scoring,
                                          const Logits &logits) {
  if (scoring == Scoring::Sigmoid)
    return [&b](Val z) { return b.f32(1) / (exp(b.f32(0) - z) + 1); };
  if (scoring == Scoring::SqrtSoftplus)
    return [&b](Val z) {
      Val tail = b.make<math::Log1pOp>(exp(b.f32(0) - b.make<math::AbsFOp>(z)));
      return b.make<math::SqrtOp>(select(z > 0, z + tail, tail));
    };
  Val peak = fromKey(logits.reduce(Kind::MAXSI, [&](const Logits::Part &run) {
    return toKeys(b, run.values, run.exists);
  }));
  Val sum = logits.reduce(Kind::ADD, [&](const Logits::Part &run) {
    return select(run.exists, exp(run.values - peak), b.f32(0));
  });
  return [peak, sum](Val z) { return exp(z - peak) / sum; };
}

namespace {
/// The work on one token.
class Router {
public:
  Router(HostFunction &host, RouteOp op, Val token)
      : host(host), b(host.builder()), op(op), token(token),
        numExperts(getWidth(op.getLogits().getType())),
        topK(op.getTopKAttr().getInt()),
        logits(b, host.bufferOf(op.getLogits()), token, numExperts),
        score(makeScorer(b, op.getScoring(), logits)) {}

  void emit();

private:
  Val choose();
  Val mixSparsely(Val ids, Val chosen);
  Val weigh(Val ids, Val isChoice);

  HostFunction &host;
  TileBuilder &b;
  RouteOp op;
  Val token;
  int64_t numExperts;
  int64_t topK;
  Logits logits;
  std::function<Val(Val)> score;
};
} // namespace

Val Router::choose() {
  GroupsAttr groups = op.getGroupsAttr();
  bool dropsGroups = groups && groups.getKeep() < groups.getCount();
  auto getKeys = [&](Val first) {
    Logits::Part run = logits.getRun(first);
    Val ranking = op.getBias() || dropsGroups ? score(run.values) : run.values;
    if (op.getBias())
      ranking = ranking + b.load(host.weight(op.getBiasAttr()), {first},
                                 logits.getRunLength());
    return toKeys(b, ranking, run.exists);
  };
  if (logits.isOneRun())
    return chooseExperts(b, getKeys(b.i32(0)), numExperts, topK, groups);
  return chooseExpertsByRuns(b, getKeys, logits.getRunLength(), numExperts,
                             topK, groups);
}

Val Router::mixSparsely(Val ids, Val chosen) {
  auto extract = [&](Val values, Val choice) {
    return b.reduce(Kind::ADD, select(b.iota(ids.length()) == choice, values,
                                      values.constant(0)));
  };
  auto mix = [&](Val choice, ArrayRef<Val> weights) -> Vals {
    Val own = extract(chosen, choice);
    Val sum = logits.reduce(Kind::ADD, [&](const Logits::Part &run) {
      Val gap = (own - run.values) / max(b.make<math::AbsFOp>(run.values), own);
      Val terms = select(gap > op.getMarginAttr().getValueAsDouble(), b.f32(0),
                         exp(run.values - own));
      auto dropEarlier = [&](Val earlier, ArrayRef<Val> left) -> Vals {
        return {
            select(run.indices == extract(ids, earlier), b.f32(0), left[0])};
      };
      return b.loop(b.i32(0), choice, b.i32(1),
                    select(run.exists, terms, b.f32(0)), dropEarlier)[0];
    });
    return {select(b.iota(ids.length()) == choice, b.f32(1) / max(sum, 1),
                   weights[0])};
  };
  return b.fold(topK, {b.splat(b.f32(0), ids.length())}, mix)[0];
}

Val Router::weigh(Val ids, Val isChoice) {
  Val chosen = b.load(host.bufferOf(op.getLogits()), {token, ids}, ids.length(),
                      isChoice);
  // A softmax that is normalised again is the softmax of the chosen logits.
  if (op.getScoring() == Scoring::Softmax && op.getNormalize() &&
      !op.getBias() && !op.getGroups() && !op.getGiven() && !op.getFloor())
    return makeScorer(b, op.getScoring(), {b, chosen, topK})(chosen);
  Val weights = op.getMargin() ? mixSparsely(ids, chosen) : score(chosen);
  if (!op.getNormalize())
    return weights;
  Val sum = b.reduce(Kind::ADD, select(isChoice, weights, b.f32(0)));
  return weights / (op.getFloor()
                        ? max(sum, op.getFloorAttr().getValueAsDouble())
                        : sum + 1e-20);
}

void Router::emit() {
  Val isChoice = b.iota(padToWarp(topK)) < topK;
  Val ids;
  if (op.getGiven()) {
    ids = b.load(host.bufferOf(op.getGiven()), {token, b.i32(0)},
                 isChoice.length());
    isChoice = isChoice & (ids >= 0) & (ids < numExperts);
    ids = select(isChoice, ids, b.i32(-1));
  } else {
    ids = choose();
  }
  Val weights = weigh(ids, isChoice);
  if (FloatAttr scale = op.getScaleAttr())
    weights = weights * scale.getValueAsDouble();
  if (FlatSymbolRefAttr scales = op.getExpertScaleAttr())
    weights =
        weights * b.load(host.weight(scales), {ids}, ids.length(), isChoice);
  if (op.getGiven())
    weights = select(isChoice, weights, b.f32(0));
  b.store(ids, host.bufferOf(op.getIds()), {token, b.i32(0)});
  b.store(weights, host.bufferOf(op.getWeights()), {token, b.i32(0)});
}

void moe::emitKernels(HostFunction &host, RouteOp op) {
  host.builder().kernel("route", host.numTokensOf(op.getIds()), 1,
                        [&](Val token) { Router(host, op, token).emit(); });
}

void moe::emitKernels(HostFunction &host, WeightSumOp op) {
  TileBuilder &b = host.builder();
  int64_t length = padToWarp(getWidth(op.getIds().getType()));
  b.kernel("weight_sum", host.numTokensOf(op), 1, [&](Val token) {
    auto load = [&](Value from) {
      return b.load(host.bufferOf(from), {token, b.i32(0)}, length);
    };
    Val terms = select(load(op.getIds()) >= op.getFirstAttr().getInt(),
                       load(op.getWeights()), b.f32(0));
    b.store(b.reduce(Kind::ADD, terms), host.bufferOf(op), {token, b.i32(0)});
  });
}

void moe::emitKernels(HostFunction &host, AlwaysOp op) {
  TileBuilder &b = host.builder();
  int64_t topK = getWidth(op.getIds().getType());
  int64_t length = padToWarp(getWidth(op.getAllIds().getType()));
  b.kernel("always", host.numTokensOf(op.getIds()), 1, [&](Val token) {
    Val added = b.iota(length) - topK;
    auto extend = [&](Value from, Val rest, Value to) {
      Val own = b.load(host.bufferOf(from), {token, b.i32(0)}, length);
      b.store(select(added < 0, own, rest), host.bufferOf(to),
              {token, b.i32(0)});
    };
    extend(op.getIds(), added + op.getFirst(), op.getAllIds());
    extend(op.getWeights(),
           op.getFactor()
               ? b.load(host.bufferOf(op.getFactor()), {token, b.i32(0)})
               : b.f32(1),
           op.getAllWeights());
  });
}
