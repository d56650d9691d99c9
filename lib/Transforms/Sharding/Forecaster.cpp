//===- Forecaster.cpp - One rank's time and memory ------------------------===//

#include "Transforms/Sharding/Forecaster.h"

#include "MoeDialect/Tile/Tile.h"
#include "MoeRuntime/Halves.h"
#include "Transforms/Layer.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::moe;

static Speed getSpeed(const Machine &machine) {
  const Machine reference(machine.arch->getReferenceDevice());
  return {machine.memoryGbps / reference.memoryGbps,
          machine.tflops / machine.processors /
              (reference.tflops / reference.processors)};
}

Forecaster::Forecaster(MLIRContext *context, const Machine &machine,
                       const ExpectedRouting &routing)
    : machine(machine), routing(routing),
      target(TargetAttr::get(
          context, machine.arch, static_cast<int64_t>(machine.processors),
          int64_t{128}, CpuUnit::Simd, StringRef(), 0, 0, 0)),
      speed(getSpeed(machine)) {
  context->loadDialect<GemmDialect>();
}

void Forecaster::schedule(FusedGemmOp op, int64_t numTokens) {
  if (op.isDot())
    return;
  OperandTypes types = op.getGemmTypes();
  PlanShape plan = op.getPlan() ? *getPlanShape(op.getPlan()) : PlanShape{0, 0};
  Builder b(op);
  GemmScheduleAttr &found =
      known[{op.getInput().getType(), op.getType(), op.getWeightType(),
             op.getFirstWeight().getFormatAttr(),
             b.getDenseI64ArrayAttr({getMaxTokensOf(op, numTokens),
                                     types.numProjections, types.inputGroup,
                                     op.getQuantiser() != nullptr, plan.topK,
                                     std::llround(1 / plan.share)})}];
  KnownSchedules none;
  if (!found && succeeded(chooseSchedule(op, numTokens, target, {}, none)))
    found = op.getScheduleAttr();
  op.setScheduleAttr(found);
}

/// Kernels without a GEMM wait for their launch, and then for memory.
double Forecaster::timeKernels(Operation *op, int64_t numTokens) {
  constexpr double kLaunchMicroseconds = 1.3;
  constexpr double kMemoryShare = 0.85;
  /// Choosing and sorting take about as long as moving this many bytes.
  constexpr double kBytesPerLogit = 12;
  constexpr double kBytesPerChoice = 400;
  constexpr double kSortLaunches = 3;
  if (auto gemm = dyn_cast<FusedGemmOp>(op); gemm && !gemm.isDot()) {
    schedule(gemm, numTokens);
    return estimateMicroseconds(gemm, numTokens, target, speed);
  }
  auto countRows = [&](Value value) {
    double tokens = getMaxTokensOf(value, numTokens);
    Value plan = getPlanOf(value);
    if (!plan)
      return tokens;
    if (auto send = plan.getDefiningOp<SendOp>())
      return send.getDispatcherFor(tokens) == Dispatcher::AllGather
                 ? tokens
                 : tokens * estimateDestinations(send);
    return tokens * getPlanShape(plan)->topK * getPlanShape(plan)->share;
  };
  double launches = 1;
  double bytes = 0;
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    if (!isa<PlanType>(value.getType()) && !value.getDefiningOp<BroadcastOp>())
      bytes += countRows(value) * getRowBytes(value);
  Value first = op->getOperand(0);
  llvm::TypeSwitch<Operation *>(op)
      .Case([&](RouteOp) {
        bytes = kBytesPerLogit * countRows(first) * getWidth(first.getType());
      })
      .Case([&](SortOp) {
        launches = kSortLaunches;
        bytes = kBytesPerChoice * countRows(first) * getWidth(first.getType());
      })
      .Case([&](SendOp send) {
        double tokens = countRows(first);
        Dispatcher dispatcher = send.getDispatcherFor(tokens);
        double copies = dispatcher == Dispatcher::AllGather
                            ? 1
                            : estimateDestinations(send);
        bytes *= (1 + copies) / (1 + getMesh(op).getNumRanks());
        launches += dispatcher == Dispatcher::AllToAll ? kSortLaunches : 0;
      })
      .Case([&](AllReduceOp reduction) {
        // A join, and the sum of the parts. The link model has the launches of
        // peer memory.
        bool isOwn = reduction.addsInOrder(numTokens);
        bool isDirect = reduction.usesPeerMemoryFor(numTokens);
        launches = isOwn && !isDirect ? 2 : 0;
        bytes *= isDirect ? real(getMesh(op).getNumRanks() + 1) / 2
                 : isOwn  ? 1.5
                          : 0;
      })
      .Case<ReplyOp, BroadcastOp, SpreadOp>(
          [&](auto) { launches = bytes = 0; });
  return launches * kLaunchMicroseconds +
         bytes / (machine.memoryGbps * kMemoryShare * 1e3);
}

static RoutingShape describeRouting(FusedGemmOp op, int64_t numTokens,
                                    const ExpectedRouting &routing) {
  PlanShape plan = *getPlanShape(op.getPlan());
  int64_t ep = std::llround(1 / plan.share);
  int64_t places = getMaxTokensOf(op, numTokens);
  RoutingShape shape{
      places,
      places,
      plan.topK,
      routing.numExperts ? routing.numExperts : plan.numGroups * ep,
      plan.numGroups,
      ep};
  auto routes = op->getBlock()->getOps<RouteOp>();
  if (!llvm::hasSingleElement(routes))
    return shape;
  RouteOp route = *routes.begin();
  shape.topK = getWidth(route.getIds().getType());
  shape.numExperts = getWidth(route.getLogits().getType());
  if (GroupsAttr limit = route.getGroupsAttr(); limit && !route.getGiven()) {
    shape.numGroups = limit.getCount();
    shape.numKeptGroups = limit.getKeep();
  }
  return shape;
}

std::pair<double, double>
Forecaster::timeRanks(Operation *op, int64_t numTokens, int64_t numPresent) {
  double mean = timeKernels(op, numTokens);
  auto gemm = dyn_cast<FusedGemmOp>(op);
  if (!gemm || gemm.isDot() || !gemm.getPlan())
    return {mean, mean};
  auto time = [&](EvenChoices choices) {
    return estimateMicroseconds(gemm, numTokens, target, speed, choices);
  };
  PlanShape plan = *getPlanShape(gemm.getPlan());
  RoutingShape shape = describeRouting(gemm, numTokens, routing);
  shape.numTokens = std::min(shape.numPlaces, numPresent);
  double fill = real(shape.numTokens) / real(shape.numPlaces);
  if (fill < 1)
    mean = time({plan.numGroups, real(plan.topK) * plan.share * fill});
  if (plan.share == 1 && routing.loads.empty())
    return {mean, mean};

  // Any further choices are those of a shared expert that is folded in.
  int64_t folded = std::max<int64_t>(0, plan.topK - shape.topK);
  auto [entry, isNew] = busiest.try_emplace(shape);
  if (isNew)
    entry->second = estimateBusiest(shape, routing);
  return {mean, time({entry->second.numGroups + folded,
                      entry->second.topK + real(folded)})};
}

double Forecaster::timeReduction(AllReduceOp op, int64_t numTokens) {
  return timeKernels(op, numTokens) +
         estimateCollective(op, numTokens, machine).microseconds;
}

Forecaster::Stages Forecaster::addRuns(func::FuncOp layer, int64_t numTokens,
                                       int64_t numChunks, Forecast &sum) {
  Stages stages;
  MeshAttr mesh = getMesh(layer);
  int64_t copies =
      mesh.getTokens() == TokenLayout::Split ? mesh.getNumRanks() : 1;
  int64_t present =
      std::max<int64_t>(1, std::llround(real(numTokens * copies) * sum.fill));
  // The link time that the kernels since the send may still hide.
  double open = 0;
  for (Operation &op : layer.front().without_terminator()) {
    int64_t own = getMaxTokensOf(op.getOperand(0), numTokens);
    bool isReceived = getDomain(op.getOperand(0)) == Domain::Received;
    if (isReceived)
      stages.out += std::exchange(open, 0);
    auto [mean, compute] = timeRanks(&op, numTokens, present);
    double hidden = std::min(open, compute);
    open -= hidden;
    stages.experts += isReceived ? compute : 0;

    LinkCost link;
    if (auto send = dyn_cast<SendOp>(op))
      link = estimateExchange(send, send.getDispatcherFor(own), own, machine);
    else if (isa<AllReduceOp, JoinOp>(op))
      link = estimateCollective(&op, own, machine);
    open += link.overlappable;
    stages.back += link.back;

    sum.compute += numChunks * compute;
    sum.meanCompute += numChunks * mean;
    sum.link += numChunks * link.microseconds;
    sum.total += numChunks * (compute + link.microseconds - hidden);
    sum.traffic.fixedBytes += numChunks * link.traffic.fixedBytes;
    // Chunks of different dispatchers count their rows at the first one's size.
    if (sum.traffic.rowBytes == 0)
      sum.traffic.rowBytes = link.traffic.rowBytes;
    if (link.traffic.rows > 0)
      sum.traffic.rows += numChunks * link.traffic.rows *
                          link.traffic.rowBytes / sum.traffic.rowBytes;
  }
  return stages;
}

/// The second half goes out beside the first one's experts, and the first comes
/// back beside the second one's.
void Forecaster::addChunks(func::FuncOp layer, int64_t numTokens,
                           int64_t numChunks, Forecast &sum) {
  /// NCCL takes multiprocessors from the kernels beside it.
  constexpr double kHiddenShare = 0.8;
  if (int64_t most = getPipelinedAbove(layer); most == 0 || numTokens <= most) {
    addRuns(layer, numTokens, numChunks, sum);
    return;
  }
  moert::Halves halves(numTokens);
  Stages first = addRuns(layer, halves.first, numChunks, sum);
  Stages second = addRuns(layer, halves.second, numChunks, sum);
  sum.total -= real(numChunks) * kHiddenShare *
               (std::min(second.out, first.experts) +
                std::min(first.back, second.experts));
}

Forecast Forecaster::forecast(func::FuncOp layer, BatchSize batch) {
  Forecast sum{batch};
  int64_t numTokens = batch.tokens;
  int64_t chunk = getMaxTokens(layer).value_or(numTokens);
  if (numTokens >= chunk)
    addChunks(layer, chunk, numTokens / chunk, sum);
  if (numTokens % chunk != 0)
    addChunks(layer, numTokens % chunk, 1, sum);
  return sum;
}

int64_t Forecaster::measureVariant(ModuleOp layer, int64_t bound) {
  OwningOpRef<ModuleOp> copy = layer.clone();
  copy.get()->setAttr(kTargetAttrName, target);
  func::FuncOp function = getFunction(*copy);
  setMaxTokens(function, bound);
  for (FusedGemmOp op : function.getOps<FusedGemmOp>())
    schedule(op, bound);
  for (SendOp send : function.getOps<SendOp>())
    send.select(send.getDispatcherFor(getMaxTokensOf(send.getIds(), bound)));

  PassManager passes(layer.getContext());
  passes.enableVerifier(false);
  passes.addPass(createMoePackWeights());
  passes.addPass(createConvertMoeToTile());
  passes.addPass(createMoePlanWorkspace());
  if (failed(passes.run(*copy)))
    return 0;
  return MoeDialect::WorkspaceBytesAttrHelper(layer.getContext())
      .getAttr(getFunction(*copy))
      .getInt();
}

/// That for small batches stays when a large one runs.
static int64_t countSymmetricBytes(func::FuncOp function, int64_t chunk,
                                   const Machine &machine) {
  int64_t ranks = getMesh(function).getNumRanks();
  int64_t bytes = 0;
  for (SendOp send : function.getOps<SendOp>()) {
    int64_t most = getMaxTokensOf(send.getIds(), chunk);
    int64_t places = 0;
    for (int64_t tokens = 1; tokens < 2 * most; tokens *= 2)
      if (send.getPeerMemory() &&
          send.getDispatcherFor(tokens) == Dispatcher::LowLatency)
        places = ranks * std::min(tokens, most);
    Traffic all =
        estimateExchange(send, Dispatcher::AllGather, 1, machine).traffic;
    bytes += static_cast<int64_t>(all.fixedBytes) / (ranks - 1) * places;
  }
  for (AllReduceOp op : function.getOps<AllReduceOp>())
    bytes +=
        2 * ranks * getRowBytes(op) *
        std::min(chunk, static_cast<int64_t>(op.getPeerLimit().value_or(0)));
  return bytes;
}

int64_t Forecaster::measureWorkspace(ModuleOp layer) {
  func::FuncOp function = getFunction(layer);
  int64_t chunk = getMaxTokens(function).value_or(1);
  int64_t most = getPipelinedAbove(function);
  auto half =
      static_cast<int64_t>(llvm::PowerOf2Ceil(moert::Halves(chunk).first));
  int64_t bytes = most > 0 && chunk > most ? 2 * measureVariant(layer, half)
                                           : measureVariant(layer, chunk);
  return bytes + countSymmetricBytes(function, chunk, machine);
}

int64_t moe::getWeightBytes(ModuleOp layer) {
  constexpr int64_t kUsualBlockDepth = 64;
  int64_t bytes = 0;
  for (WeightOp weight : layer.getOps<WeightOp>()) {
    if (SymbolTable::symbolKnownUseEmpty(weight, getFunction(layer)))
      continue;
    auto type = cast<ShapedType>(weight.getType());
    auto shape = llvm::to_vector(type.getShape());
    if (shape.size() > 1 && shape.back() > 1 &&
        !type.getElementType().isInteger())
      shape.back() = llvm::alignTo(shape.back(), kUsualBlockDepth);
    bytes += static_cast<int64_t>(
        static_cast<double>(ShapedType::getNumElements(shape)) *
        weight.getBitsPerValue() / 8);
  }
  return bytes;
}
