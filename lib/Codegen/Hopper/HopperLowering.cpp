//===- HopperLowering.cpp - Products on Hopper's tensor cores -------------===//
//
// One persistent block for each multiprocessor, in three roles that meet at a
// ring of stages:
//
//   warp 0:       for each item, for each step of K: copy weights by TMA
//   warps 1 to 3: for each item, for each step of K: gather or copy rows
//   consumers:    for each item:
//                   for each step of K: wgmma
//                   epilogue
//
// Phases before the product run first, on all warps: of every block, or of
// spare blocks if the product does not need them.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Hopper/HopperLowering.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gpu/WarpLowering.h"
#include "Codegen/Hopper/Consumer.h"
#include "Codegen/Hopper/Prefetch.h"
#include "Codegen/Hopper/Producers.h"
#include "Codegen/Hopper/SpareBlocks.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

/// Whether every block runs the phases before the product.
static bool repeatsPhases(tile::KernelOp kernel, TargetAttr target) {
  return kernel.getRepeating() && countSpareBlocks(kernel, target) == 0;
}

namespace {

class Pipeline {
public:
  Pipeline(tile::KernelOp kernel, LLVM::LLVMFuncOp function, TargetAttr target,
           ArrayRef<Value> captures, size_t numWeightMaps);
  LogicalResult emit(bool fetchWeightsEarly, LaunchShape &shape);

private:
  using Role = function_ref<Ring::Position(const WorkItem &, Ring::Position)>;
  struct End {
    Ring::Position position;
    Val numItems;
  };
  /// Emits the persistent loop over this block's items.
  End runRole(Role role);
  LogicalResult emitSpareBlocks(LaunchShape &shape);
  void emitWeightProducer(bool fetchWeightsEarly);
  void emitRowProducers(Val warp);
  void emitConsumers(Val warp);
  void shareOutRegisters(NVVM::SetMaxRegisterAction action);

  tile::KernelOp kernel;
  tile::MatmulOp matmul;
  Schedule schedule;
  Factors factors;
  int64_t spareBlocks;
  bool repeats;
  GpuBuilder b;
  IRMapping outer;
  /// Those of the weights, then any of the rows.
  Vals tensorMaps;
  size_t numWeightMaps;
  Val sharedBase;
  Ring ring;
  Queue queue;
  Prefetch prefetch;
  Accumulators accumulators;
};

} // namespace

Pipeline::Pipeline(tile::KernelOp kernel, LLVM::LLVMFuncOp function,
                   TargetAttr target, ArrayRef<Value> captures,
                   size_t numWeightMaps)
    : kernel(kernel), matmul(kernel.getMatmul()),
      schedule(Schedule::from(matmul.getSchedule())),
      factors(matmul.getFactors()),
      spareBlocks(countSpareBlocks(kernel, target)),
      repeats(repeatsPhases(kernel, target)), b(function, target),
      outer(mapCaptures(b, kernel, captures, function.getArguments())),
      tensorMaps(b.wrap(function.getArguments().drop_front(captures.size()))),
      numWeightMaps(numWeightMaps),
      sharedBase(b.make<LLVM::PtrToIntOp>(b.getI32Type(), b.sharedMemory())),
      ring(b, sharedBase, schedule, factors),
      queue(b, sharedBase + ring.getLayout().queueOffset, matmul,
            outer.lookupOrNull(matmul.getParentOp().getQueue())),
      prefetch(b, sharedBase + ring.getLayout().stopOffset),
      accumulators(b, schedule, factors) {}

Pipeline::End Pipeline::runRole(Role role) {
  tile::ForEachOp items = matmul.getParentOp();
  SmallVector<Operation *> leadingOps = getLeadingOps(kernel);
  IRMapping beforeLoop = outer;
  emitOpsOf(b, kernel, leadingOps, beforeLoop);
  auto runItem = [&](ArrayRef<Val> carried) -> Vals {
    IRMapping values = beforeLoop;
    values.map(items.getBody()->getArgument(0), carried[0].get());
    emitOpsOf(b, items, leadingOps, values);
    WorkItem item(b, matmul, std::move(values), carried[1]);
    Ring::Position after = role(item, carried.drop_front(2));
    return {queue.getNext(item.ordinal, carried[0]), item.ordinal + 1,
            after.stage, after.parity};
  };
  Ring::Position start = ring.start();
  Vals last = b.loopWhileBelow(
      b.wrap(beforeLoop.lookup(items.getCount())),
      {queue.getFirst(), b.i32(0), start.stage, start.parity}, runItem);
  return {ArrayRef(last).drop_front(2), last[1]};
}

/// Three warpgroups start with 168 registers a thread. Where that is too few
/// for the consumers, the producers hand theirs over.
void Pipeline::shareOutRegisters(NVVM::SetMaxRegisterAction action) {
  constexpr int64_t kInAll = int64_t{3} * 168;
  int64_t accumulators = getNumRegisters(schedule, factors);
  if (schedule.consumers == 1 || accumulators <= 96)
    return;
  // The tallest tiles have few accumulators, but many rows to gather.
  int64_t consumer = accumulators <= 128 ? 208 : 224;
  // Producers that also copy scales need what expanding consumers can spare.
  // Those of 8-bit rows can spare more, unless they gather many or with scales.
  bool isBusy = matmul.getRowSources() &&
                (factors.getPromotionDepth() || accumulators <= 176);
  if (factors.expands() && accumulators <= 176)
    consumer = std::min<int64_t>(consumer, 216);
  else if (factors.format && !factors.expands() && accumulators > 128 &&
           !isBusy)
    consumer = 232;
  bool isConsumer = action == NVVM::SetMaxRegisterAction::increase;
  NVVM::SetMaxRegisterOp::create(
      b, isConsumer ? consumer : kInAll - 2 * consumer, action);
}

void Pipeline::emitWeightProducer(bool fetchWeightsEarly) {
  if (!fetchWeightsEarly)
    b.waitForPreviousKernel();
  End end = runRole([&](const WorkItem &item, Ring::Position position) {
    return copyWeights(b, ring, queue, item,
                       ArrayRef(tensorMaps).take_front(numWeightMaps),
                       position);
  });
  ring.drain(end.position);
  // Without the wait, nothing has dropped an earlier forward's work list from
  // this multiprocessor's cache.
  if (fetchWeightsEarly)
    b.getBlock()->walk([](LLVM::LoadOp load) { load.setVolatile_(true); });
}

void Pipeline::emitRowProducers(Val warp) {
  // The last `numThreads` of the warpgroup.
  auto copyByThreads = [&](int64_t numThreads, decltype(&gatherRows) copy) {
    int64_t first = kWarpgroupSize - numThreads;
    b.when(warp >= first / kWarpSize, [&] {
      b.waitForPreviousKernel();
      runRole([&](const WorkItem &item, Ring::Position position) {
        return copy(b, ring, item, b.threadId() - first, position);
      });
      // A thread must not exit while its copies still owe a barrier an arrival.
      b.ptx("cp.async.wait_all;");
    });
  };
  if (matmul.getRowSources())
    return copyByThreads(kGatherThreads, gatherRows);
  b.when(warp == 1, [&] {
    b.inOneLane([&] {
      b.waitForPreviousKernel();
      runRole([&](const WorkItem &item, Ring::Position position) {
        return copyRows(b, ring, item,
                        ArrayRef(tensorMaps).drop_front(numWeightMaps),
                        position);
      });
    });
  });
  if (factors.inputGroup)
    copyByThreads(kScaleThreads, copyInputScales);
}

void Pipeline::emitConsumers(Val warp) {
  Consumer consumer(b, ring, accumulators, schedule, sharedBase,
                    schedule.consumers == 1 ? b.i32(0)
                                            : warp / kWarpsPerGroup - 1);
  b.waitForPreviousKernel();
  // The next kernel may read what the earlier phases wrote as soon as it
  // starts. All blocks wrote the same, so one fence will do. It lasts until the
  // block's ring has filled, so it goes to the block with the fewest items.
  if (repeats)
    b.when(b.blockId() == b.numBlocks() - 1,
           [&] { b.ptx("fence.acq_rel.gpu;"); });
  b.releaseNextKernel();
  End end = runRole([&](const WorkItem &item, Ring::Position position) {
    return consumer.consume(item, position);
  });
  consumer.finish(end.numItems);
}

/// These blocks follow those that have items, so they run their roles on none.
LogicalResult Pipeline::emitSpareBlocks(LaunchShape &shape) {
  LogicalResult result = success();
  Val index = b.numBlocks() - 1 - b.blockId();
  b.when(index < spareBlocks, [&] {
    b.waitForPreviousKernel();
    result = emitPhases(b, kernel, outer, shape, {index, spareBlocks});
    // Orders the phases' stores before the next kernel's early reads. The
    // barrier keeps any warp from releasing that kernel sooner.
    b.ptx("fence.acq_rel.gpu;");
    NVVM::Barrier0Op::create(b);
  });
  return result;
}

LogicalResult Pipeline::emit(bool fetchWeightsEarly, LaunchShape &shape) {
  // By the last warp, as the first sets the barriers up.
  b.when(b.threadId() == shape.threads - 1, [&] {
    for (Val tensorMap : tensorMaps)
      b.ptx("prefetch.tensormap [$0];", tensorMap);
  });
  queue.initialise();
  if (schedule.prefetch)
    prefetch.initialise();
  int64_t rowArrivals = 1 + (factors.inputGroup ? kScaleThreads : 0);
  ring.initialise(1 + (matmul.getRowSources() ? kGatherThreads : rowArrivals),
                  getTeamSize(schedule) * kWarpsPerGroup);
  if (schedule.prefetch)
    prefetch.emit(outer.lookup(matmul.getWeights()));
  if (spareBlocks > 0) {
    if (failed(emitSpareBlocks(shape)))
      return failure();
  } else if (repeats) {
    b.waitForPreviousKernel();
    if (failed(emitPhases(b, kernel, outer, shape)))
      return failure();
  }
  Val warp = b.warpId();
  b.choose(
      warp < kWarpsPerGroup,
      [&] {
        shareOutRegisters(NVVM::SetMaxRegisterAction::decrease);
        b.when(warp == 0, [&] {
          b.inOneLane([&] { emitWeightProducer(fetchWeightsEarly); });
        });
        emitRowProducers(warp);
        return Vals{};
      },
      [&] {
        shareOutRegisters(NVVM::SetMaxRegisterAction::increase);
        emitConsumers(warp);
        return Vals{};
      });
  LLVM::ReturnOp::create(b, ValueRange());
  return success();
}

LogicalResult moe::lowerToHopper(tile::KernelOp kernel, KernelTable &table,
                                 TargetAttr target, bool fetchWeightsEarly) {
  tile::MatmulOp matmul = kernel.getMatmul();
  for (Operation *op : getLeadingOps(kernel))
    if (!isScalarOp(op))
      return op->emitOpError("expected only scalar ops before a wgmma product");
  FailureOr<SmallVector<Value>> found = getCaptures(kernel);
  if (failed(found) || failed(Epilogue::verify(matmul)))
    return failure();
  SmallVector<Value> &captures = *found;

  OpBuilder host(kernel);
  SmallVector<Value> arguments(captures);
  arguments.append(describeWeights(host, matmul));
  size_t numWeightMaps = arguments.size() - captures.size();
  if (!matmul.getRowSources())
    arguments.append(describeRows(host, matmul));

  Schedule schedule = Schedule::from(matmul.getSchedule());
  int64_t clusterSize = schedule.blocks;
  // Where there is room, the block with the consumers' fence gets no item.
  int64_t clusters =
      std::min(matmul.getParentOp().getMaxCountAttr().getInt() +
                   (repeatsPhases(kernel, target) ? 1 : 0),
               std::max<int64_t>(target.getProcessors() / clusterSize, 1));
  LaunchShape shape{clusters * clusterSize + countSpareBlocks(kernel, target),
                    (1 + schedule.consumers) * kWarpgroupSize,
                    getSharedLayout(schedule, matmul.getFactors()).totalBytes};
  LLVM::LLVMFuncOp function =
      createGpuKernel(kernel, table, captures, shape.threads,
                      static_cast<int64_t>(arguments.size() - captures.size()));
  if (clusterSize > 1)
    function->setAttr(
        NVVM::NVVMDialect::getClusterDimAttrName(),
        host.getDenseI32ArrayAttr({static_cast<int32_t>(clusterSize), 1, 1}));
  if (failed(Pipeline(kernel, function, target, captures, numWeightMaps)
                 .emit(fetchWeightsEarly, shape)))
    return failure();
  table.launch(kernel, function, arguments, shape);
  return success();
}
