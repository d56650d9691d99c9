//===- Planner.cpp - Choosing how to shard a layer ------------------------===//

#include "MoeDialect/Transforms/Planner.h"

#include "Transforms/Layer.h"
#include "Transforms/Sharding/Forecaster.h"
#include "Transforms/Sharding/Request.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;
using moert::fail;
using moert::Result;

std::string Sharding::describeDispatchers() const {
  if (dispatchers.empty())
    return "local";
  std::string text;
  for (auto [dispatcher, limit] : llvm::zip(dispatchers, limits))
    text +=
        llvm::formatv("{0} to {1}, then ", getOptionName(dispatcher), limit);
  return text + getOptionName(dispatchers.back());
}

std::string BatchSize::describeTokens() const {
  return tokens == 1 ? llvm::formatv("{0}", llvm::format("%.3g", fill)).str()
                     : std::to_string(tokens);
}

double Candidate::getScore() const {
  double sum = 0;
  for (const Forecast &forecast : forecasts)
    sum += std::log(forecast.total);
  return std::exp(sum / static_cast<double>(forecasts.size()));
}

std::optional<double> Candidate::getMeasuredScore() const {
  double sum = 0;
  for (const Forecast &forecast : forecasts) {
    if (!forecast.measured)
      return std::nullopt;
    sum += std::log(*forecast.measured);
  }
  return std::exp(sum / static_cast<double>(forecasts.size()));
}

/// A single dispatcher is listed for comparison, and yields to a mix that also
/// serves the counts that were not asked about.
static bool competes(const Candidate &candidate, ArrayRef<Candidate> all) {
  const Sharding &own = candidate.sharding;
  auto isItsMix = [&](const Candidate &other) {
    return other.sharding.ep == own.ep && !other.sharding.limits.empty() &&
           (other.rejection.empty() || !candidate.rejection.empty());
  };
  return !candidate.forecasts.empty() &&
         (own.dispatchers.size() != 1 || llvm::none_of(all, isItsMix));
}

std::vector<const Candidate *> ShardingPlan::rank() const {
  std::vector<const Candidate *> ranking;
  for (const Candidate &candidate : candidates)
    if (competes(candidate, candidates))
      ranking.push_back(&candidate);
  auto getPlace = [](const Candidate *own) {
    return std::tuple(!own->rejection.empty(),
                      own->getMeasuredScore().value_or(INFINITY),
                      own->getScore(), own);
  };
  llvm::sort(ranking,
             [&](auto *a, auto *b) { return getPlace(a) < getPlace(b); });
  return ranking;
}

const Candidate *ShardingPlan::findSmallest() const {
  const Candidate *smallest = nullptr;
  for (const Candidate &own : candidates)
    if (!own.forecasts.empty() &&
        (!smallest || own.getBytes(numLayers) < smallest->getBytes(numLayers)))
      smallest = &own;
  return smallest;
}

Result<Sharding> ShardingPlan::getSharding() const {
  if (chosen)
    return candidates[*chosen].sharding;
  const Candidate *smallest = findSmallest();
  const Candidate &nearest = smallest ? *smallest : candidates.front();
  return fail("no sharding is possible: with ep=", nearest.sharding.ep,
              ", tp=", nearest.sharding.tp, " and ",
              nearest.sharding.describeDispatchers(), ", ", nearest.rejection);
}

namespace {
class Planner {
public:
  Planner(ModuleOp layer, const MoeShardOptions &options,
          const Request &request, const Machine &machine,
          const ExpectedRouting &routing);

  void weighAll(std::vector<Candidate> &candidates);

private:
  /// A copy of the layer, sharded and fused.
  Result<OwningOpRef<ModuleOp>> prepare(const Sharding &sharding);
  Sharding mixDispatchers(Sharding sharding, SendOp send);
  int64_t choosePeerLimit(func::FuncOp function);
  int64_t choosePipelining(func::FuncOp function, SendOp send);
  Candidate weigh(const Sharding &sharding, ModuleOp prepared);
  Candidate weighLocal(Sharding sharding);
  void weighExchanges(Sharding sharding, std::vector<Candidate> &candidates);

  ModuleOp layer;
  const MoeShardOptions &options;
  const Request &request;
  const Machine &machine;
  Forecaster forecaster;
  int64_t chunkTokens;
  SmallVector<BatchSize> batches;
};
} // namespace

/// Enough rows that weights are used well, and few enough for the workspace.
static int64_t getDefaultChunk(int64_t ranks, TokenLayout tokens) {
  constexpr int64_t kMost = 8192;
  constexpr int64_t kFewest = 128;
  constexpr int64_t kMostReceived = 32768;
  if (tokens == TokenLayout::Replicated)
    return kMost;
  return std::clamp<int64_t>(llvm::bit_floor<uint64_t>(kMostReceived / ranks),
                             kFewest, kMost);
}

static int64_t getLimit(ModuleOp layer, const MoeShardOptions &options) {
  return options.maxTokens ? options.maxTokens
                           : getMaxTokens(getFunction(layer)).value_or(0);
}

static int64_t chooseChunk(ModuleOp layer, const MoeShardOptions &options,
                           TokenLayout tokens) {
  int64_t chunk = options.chunkTokens ? options.chunkTokens
                                      : getDefaultChunk(options.ranks, tokens);
  int64_t limit = getLimit(layer, options);
  return limit ? std::min(limit, chunk) : chunk;
}

Planner::Planner(ModuleOp layer, const MoeShardOptions &options,
                 const Request &request, const Machine &machine,
                 const ExpectedRouting &routing)
    : layer(layer), options(options), request(request), machine(machine),
      forecaster(layer.getContext(), machine, routing),
      chunkTokens(chooseChunk(layer, options, request.tokens)) {
  for (auto [index, count] : llvm::enumerate(options.tokenCounts)) {
    BatchSize batch{count, routing.fills.empty() ? 1 : routing.fills[index]};
    auto isSame = [&](const BatchSize &own) { return own.isSameSize(batch); };
    if (count > 0 && llvm::none_of(batches, isSame))
      batches.push_back(batch);
  }
  if (!batches.empty())
    return;
  int64_t limit = getLimit(layer, options);
  limit = std::min(limit ? limit : chunkTokens, kMaxChoices);
  for (int64_t count = 1; 2 * count <= limit; count *= 16)
    batches.push_back({count});
  batches.push_back({limit});
}

Result<OwningOpRef<ModuleOp>> Planner::prepare(const Sharding &sharding) {
  OwningOpRef<ModuleOp> copy = layer.clone();
  MOE_TRY(applySharding(*copy, sharding));
  PassManager passes(layer.getContext());
  passes.addPass(createMoeFuse());
  passes.addPass(createMoeQuantizeInputs({std::string(machine.arch->name)}));
  if (failed(passes.run(*copy)))
    return fail("the sharded layer is not valid");
  return copy;
}

/// The largest power of two up to which peer memory beats NCCL, or 0.
int64_t Planner::choosePeerLimit(func::FuncOp function) {
  // Beyond this, the places take too much memory.
  constexpr int64_t kMostTokens = 64;
  auto time = [&](int64_t tokens, bool usesPeerMemory) {
    double sum = 0;
    for (AllReduceOp op : function.getOps<AllReduceOp>()) {
      op.setPeerLimit(usesPeerMemory ? std::optional<uint64_t>(tokens)
                                     : std::nullopt);
      sum += forecaster.timeReduction(op, tokens);
    }
    return sum;
  };
  int64_t limit = 0;
  for (int64_t tokens = 1;
       tokens <= kMostTokens && time(tokens, true) < time(tokens, false);
       tokens *= 2)
    limit = tokens;
  return limit;
}

/// The count above which all chunks gain by running as two halves, or 0.
int64_t Planner::choosePipelining(func::FuncOp function, SendOp send) {
  constexpr double kLeastGain = 1.05;
  using Pipelining = Request::Pipelining;
  auto time = [&](int64_t tokens, int64_t above) {
    setPipelinedAbove(function, above);
    return forecaster.forecast(function, {tokens}).total;
  };
  int64_t above = 0;
  for (int64_t tokens = chunkTokens;
       tokens > 1 && request.pipelining != Pipelining::Never; tokens = above) {
    auto below = static_cast<int64_t>(llvm::bit_floor<uint64_t>(tokens - 1));
    if (send.getDispatcherFor(getMaxTokensOf(send.getIds(), below)) ==
            Dispatcher::LowLatency ||
        (request.pipelining == Pipelining::Auto &&
         time(tokens, 0) < kLeastGain * time(tokens, below)))
      break;
    above = below;
  }
  return above;
}

Candidate Planner::weigh(const Sharding &sharding, ModuleOp prepared) {
  Candidate candidate{sharding};
  func::FuncOp function = getFunction(prepared);
  for (SendOp send : function.getOps<SendOp>()) {
    send.select(sharding.dispatchers, sharding.limits);
    candidate.sharding.pipelinedAbove = choosePipelining(function, send);
    setPipelinedAbove(function, candidate.sharding.pipelinedAbove);
  }
  for (BatchSize batch : batches)
    candidate.forecasts.push_back(forecaster.forecast(function, batch));
  candidate.weightBytes = getWeightBytes(prepared);
  candidate.workspaceBytes = forecaster.measureWorkspace(prepared);
  double gigabytes = candidate.getBytes(options.residentLayers) / 1e9;
  if (gigabytes > machine.memoryGb)
    candidate.rejection =
        llvm::formatv("a rank needs {0:f2} GB of memory, and has {1:f2}",
                      gigabytes, machine.memoryGb);
  return candidate;
}

/// Gives each power of two the dispatcher with the shortest link time.
Sharding Planner::mixDispatchers(Sharding sharding, SendOp send) {
  // Beyond this, the fixed places of `low_latency` take too much memory.
  constexpr int64_t kMostPlaces = 256;
  sharding.dispatchers.clear();
  int64_t most = getMaxTokensOf(send.getIds(), chunkTokens);
  for (int64_t tokens = 1; tokens < 2 * most; tokens *= 2) {
    auto getCost = [&](Dispatcher dispatcher) {
      return std::pair(
          dispatcher == Dispatcher::LowLatency && tokens > kMostPlaces,
          estimateExchange(send, dispatcher, tokens, machine).microseconds);
    };
    Dispatcher best = *llvm::min_element(
        request.dispatchers,
        [&](Dispatcher a, Dispatcher b) { return getCost(a) < getCost(b); });
    if (!sharding.dispatchers.empty() && sharding.dispatchers.back() == best)
      continue;
    if (!sharding.dispatchers.empty())
      sharding.limits.push_back(tokens / 2);
    sharding.dispatchers.push_back(best);
  }
  return sharding;
}

Candidate Planner::weighLocal(Sharding sharding) {
  // Two terms have the same sum in any order.
  sharding.isOrdered = options.batchInvariant && options.ranks > 2;
  auto prepared = prepare(sharding);
  if (!prepared.ok())
    return {sharding, prepared.error().message};
  func::FuncOp function = getFunction(**prepared);
  if (sharding.usesPeerMemory)
    sharding.peerLimit = choosePeerLimit(function);
  for (AllReduceOp op : function.getOps<AllReduceOp>())
    op.setPeerLimit(sharding.peerLimit
                        ? std::optional<uint64_t>(sharding.peerLimit)
                        : std::nullopt);
  return weigh(sharding, **prepared);
}

void Planner::weighExchanges(Sharding sharding,
                             std::vector<Candidate> &candidates) {
  sharding.dispatchers = {request.dispatchers.front()};
  auto prepared = prepare(sharding);
  if (prepared.ok() && request.dispatchers.size() > 1) {
    Sharding mix = mixDispatchers(
        sharding, *getFunction(**prepared).getOps<SendOp>().begin());
    if (mix.dispatchers.size() > 1)
      candidates.push_back(weigh(mix, **prepared));
  }
  for (Dispatcher dispatcher : request.dispatchers) {
    sharding.dispatchers = {dispatcher};
    candidates.push_back(prepared.ok()
                             ? weigh(sharding, **prepared)
                             : Candidate{sharding, prepared.error().message});
  }
}

void Planner::weighAll(std::vector<Candidate> &candidates) {
  for (int64_t ep : request.epSizes) {
    Sharding sharding{ep, options.ranks / ep, request.tokens};
    sharding.reduces = options.reduce;
    sharding.foldsShared = options.foldShared;
    sharding.chunkTokens = chunkTokens;
    sharding.usesPeerMemory =
        options.peerMemory && options.ranks <= machine.ranksPerNode;
    if (request.allowsLocal)
      candidates.push_back(weighLocal(sharding));
    if (!request.dispatchers.empty())
      weighExchanges(sharding, candidates);
  }
}

Result<std::string> moe::describeMeasuredMachine(const std::string &machine,
                                                 int64_t numRanks,
                                                 int64_t ranksPerNode,
                                                 GatherTime small,
                                                 GatherTime large) {
  MOE_ASSIGN(Machine found, findMachine(machine));
  found.ranksPerNode = static_cast<double>(ranksPerNode);
  return fitLinks(found, numRanks, small, large).toJson();
}

Result<ShardingPlan> moe::planSharding(ModuleOp layer,
                                       const MoeShardOptions &options,
                                       const ExpectedRouting &routing) {
  MOE_ASSIGN(Request request, Request::parse(options));
  MOE_ASSIGN(Machine machine, findMachine(options.machine));
  if (options.ranksPerNode > 0)
    machine.ranksPerNode = options.ranksPerNode;
  ShardingPlan plan{machine.name, machine.memoryGb * 1e9,
                    options.residentLayers,
                    static_cast<int64_t>(machine.ranksPerNode)};
  if (options.ranks > 1 && isForEngine(layer))
    return fail(
        "a layer is not sharded if it reads its weights from parameters, or "
        "has ids or routing weights of another size than 32 bits");
  if (options.ranks == 1) {
    Sharding sharding;
    sharding.foldsShared = options.foldShared && !isForEngine(layer);
    sharding.chunkTokens = chooseChunk(layer, options, TokenLayout::Replicated);
    plan.candidates = {{sharding}};
    plan.chosen = 0;
    return plan;
  }
  if (layer->hasAttr(kMeshAttrName))
    return fail("the layer is sharded already");
  if (!getFunction(layer).getOps<AlwaysOp>().empty())
    return fail("a shared expert is folded already; run moe-shard only once");
  for (Operation &op : getFunction(layer).front())
    if (isa<SortOp, GatherOp, FusedGemmOp, FusedCombineOp>(op))
      return fail("a layer must be sharded before it is fused");

  // A token's bits depend on the sharding, which must then not follow the
  // counts.
  MoeShardOptions weighed = options;
  if (options.batchInvariant) {
    weighed.tokenCounts.clear();
    weighed.maxTokens = 0;
  }
  Planner(layer, weighed, request, machine, routing).weighAll(plan.candidates);
  for (Candidate &candidate : plan.candidates)
    candidate.sharding.chunkTokens =
        chooseChunk(layer, options, request.tokens);
  if (auto ranking = plan.rank();
      !ranking.empty() && ranking[0]->rejection.empty())
    plan.chosen = ranking[0] - plan.candidates.data();
  return plan;
}
