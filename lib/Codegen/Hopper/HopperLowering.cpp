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
//===----------------------------------------------------------------------===//

#include "Codegen/Hopper/HopperLowering.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Hopper/Epilogue.h"
#include "Codegen/Hopper/Producers.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

namespace {

class Pipeline {
public:
  Pipeline(tile::KernelOp kernel, LLVM::LLVMFuncOp function, TargetAttr target,
           ArrayRef<Value> captures);
  void emit(bool fetchWeightsEarly);

private:
  using Role = function_ref<Ring::Position(const WorkItem &, Ring::Position)>;
  void runRole(Role role);
  void emitProducers(Val warp, bool fetchWeightsEarly);
  void emitConsumers(Val warp);
  Ring::Position multiply(const WorkItem &item, Val consumer, int64_t numRows,
                          Ring::Position position);
  Ring::Position multiplyAnyRows(const WorkItem &item, Val consumer,
                                 int64_t fewestSteps, int64_t mostSteps,
                                 Ring::Position position);
  void shareOutRegisters(NVVM::SetMaxRegisterAction action);

  tile::KernelOp kernel;
  tile::MatmulOp matmul;
  Schedule schedule;
  GpuBuilder b;
  IRMapping outer;
  Vals tensorMaps;
  Val sharedBase;
  Ring ring;
  Accumulators accumulators;
};

} // namespace

Pipeline::Pipeline(tile::KernelOp kernel, LLVM::LLVMFuncOp function,
                   TargetAttr target, ArrayRef<Value> captures)
    : kernel(kernel), matmul(kernel.getMatmul()),
      schedule(Schedule::from(matmul.getSchedule())), b(function, target),
      outer(mapCaptures(b, kernel, captures, function.getArguments())),
      tensorMaps(b.wrap(function.getArguments().drop_front(captures.size()))),
      sharedBase(b.make<LLVM::PtrToIntOp>(b.getI32Type(), b.sharedMemory())),
      ring(b, sharedBase, schedule),
      accumulators(b, schedule, matmul.getInput().getType().getElementType()) {}

void Pipeline::runRole(Role role) {
  forEachItem(b, kernel, outer, Vals(ring.start()),
              [&](const WorkItem &item, Ring::Position position) -> Vals {
                return role(item, position);
              });
}

/// Three warpgroups start with 168 registers a thread. Where that is too few
/// for the consumers, the producers hand theirs over.
void Pipeline::shareOutRegisters(NVVM::SetMaxRegisterAction action) {
  constexpr int64_t kInAll = int64_t{3} * 168;
  int64_t accumulators = getNumAccumulators(schedule);
  if (schedule.consumers == 1 || accumulators <= 96)
    return;
  // The tallest tiles have few accumulators, but many rows to gather.
  int64_t consumer = accumulators <= 128 ? 208 : 224;
  bool isConsumer = action == NVVM::SetMaxRegisterAction::increase;
  NVVM::SetMaxRegisterOp::create(
      b, isConsumer ? consumer : kInAll - 2 * consumer, action);
}

void Pipeline::emitProducers(Val warp, bool fetchWeightsEarly) {
  shareOutRegisters(NVVM::SetMaxRegisterAction::decrease);
  b.when(b.threadId() == 0, [&] {
    for (Val tensorMap : tensorMaps)
      b.ptx("prefetch.tensormap [$0];", tensorMap);
    if (!fetchWeightsEarly)
      b.waitForPreviousKernel();
    runRole([&](const WorkItem &item, Ring::Position position) {
      return copyWeights(b, ring, item, tensorMaps[0], position);
    });
    // Without the wait, nothing has dropped an earlier forward's work list from
    // this multiprocessor's cache.
    if (fetchWeightsEarly)
      b.getBlock()->walk([](LLVM::LoadOp load) { load.setVolatile_(true); });
  });

  Val thread = b.threadId() - kWarpSize;
  bool gathers = static_cast<bool>(matmul.getRowSources());
  b.when(gathers ? warp > 0 : thread == 0, [&] {
    b.waitForPreviousKernel();
    runRole([&](const WorkItem &item, Ring::Position position) {
      return gathers ? gatherRows(b, ring, item, thread, position)
                     : copyRows(b, ring, item, tensorMaps[1], position);
    });
    // A thread must not exit while its copies still owe a barrier an arrival.
    if (gathers)
      b.ptx("cp.async.wait_all;");
  });
}

Ring::Position Pipeline::multiply(const WorkItem &item, Val consumer,
                                  int64_t numRows, Ring::Position position) {
  Val ownWeights =
      consumer * (getSharedLayout(schedule).rowsOffset / schedule.consumers);
  Val isLeader = b.laneId() == 0;
  Val begin = item.beginDepth();
  auto multiplyStage = [&](Val k, ArrayRef<Val> carried) {
    Ring::Position at = carried;
    ring.waitUntilFull(at);
    // Orders cp.async's writes of the rows before wgmma's reads of them.
    if (matmul.getRowSources())
      b.ptx("fence.proxy.async.shared::cta;");
    accumulators.multiply(ring.weightsAddress(at.stage) + ownWeights,
                          ring.rowsAddress(at.stage), numRows, k != begin);
    // The stage before this one is free once its products have finished.
    accumulators.wait(1);
    ring.release(carried[2], isLeader & (k != begin));
    Vals next = ring.next(at);
    next.push_back(at.stage);
    return next;
  };
  Vals last =
      b.loop(begin, item.endDepth(), b.i32(schedule.depth),
             {position.stage, position.parity, b.i32(0)}, multiplyStage);
  accumulators.wait(0);
  ring.release(last[2], isLeader);
  return ArrayRef<Val>(last);
}

/// wgmma's width is part of the instruction, so each multiple of the step has
/// a K loop of its own, found by bisection.
Ring::Position Pipeline::multiplyAnyRows(const WorkItem &item, Val consumer,
                                         int64_t fewestSteps, int64_t mostSteps,
                                         Ring::Position position) {
  if (fewestSteps == mostSteps)
    return multiply(item, consumer, mostSteps * schedule.step, position);
  int64_t middle = (fewestSteps + mostSteps) / 2;
  // Through a shuffle, ptxas can tell that the warp does not diverge here.
  Val numRows =
      b.shuffle(NVVM::ShflKind::idx, item[matmul.getNumRows()], b.i32(0));
  return ArrayRef<Val>(b.choose(
      numRows > middle * schedule.step,
      [&]() -> Vals {
        return multiplyAnyRows(item, consumer, middle + 1, mostSteps, position);
      },
      [&]() -> Vals {
        return multiplyAnyRows(item, consumer, fewestSteps, middle, position);
      }));
}

void Pipeline::emitConsumers(Val warp) {
  shareOutRegisters(NVVM::SetMaxRegisterAction::increase);
  SharedLayout layout = getSharedLayout(schedule);
  ConsumerThread self;
  self.consumer = schedule.consumers == 1 ? b.i32(0) : warp / 4 - 1;
  self.thread = b.threadId() % kWarpgroupSize;
  self.stagingAddress = sharedBase + layout.stagingOffset +
                        self.consumer * layout.stagingBytesPerConsumer;
  b.waitForPreviousKernel();
  b.releaseNextKernel();
  runRole([&](const WorkItem &item, Ring::Position position) {
    Epilogue epilogue(b, item, self);
    position = multiplyAnyRows(item, self.consumer, 1,
                               schedule.rows / schedule.step, position);
    epilogue.emit(accumulators);
    return position;
  });
}

void Pipeline::emit(bool fetchWeightsEarly) {
  constexpr int64_t kWarpsPerGroup = kWarpgroupSize / kWarpSize;
  ring.initialise(1 + (matmul.getRowSources() ? kGatherThreads : 1),
                  schedule.consumers * kWarpsPerGroup);
  Val warp = b.warpId();
  b.choose(
      warp < kWarpsPerGroup,
      [&] {
        emitProducers(warp, fetchWeightsEarly);
        return Vals{};
      },
      [&] {
        emitConsumers(warp);
        return Vals{};
      });
  LLVM::ReturnOp::create(b, ValueRange());
}

/// The ops that work out an item, which every role repeats.
static SmallVector<Operation *> getLeadingOps(tile::KernelOp kernel) {
  tile::MatmulOp matmul = kernel.getMatmul();
  SmallVector<Operation *> ops;
  for (Operation *end : {matmul->getParentOp(), matmul.getOperation()})
    for (Operation &op :
         llvm::make_range(end->getBlock()->begin(), end->getIterator()))
      ops.push_back(&op);
  return ops;
}

bool moe::canFetchWeightsEarly(tile::KernelOp kernel) {
  Operation *previous = kernel->getPrevNode();
  while (previous && !isa<tile::KernelOp>(previous))
    previous = previous->getPrevNode();
  // The first kernel follows the caller's, which may be writing the weights.
  if (!previous)
    return false;
  return llvm::all_of(getLeadingOps(kernel), [&](Operation *op) {
    auto load = dyn_cast<tile::LoadOp>(op);
    return !load ||
           llvm::none_of(load.getBuffer().getUsers(), [&](Operation *user) {
             return isa<tile::StoreOp, tile::IncrementOp>(user) &&
                    previous->isAncestor(user);
           });
  });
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
  arguments.push_back(describeWeights(host, matmul));
  if (!matmul.getRowSources())
    arguments.push_back(describeRows(host, matmul));

  Schedule schedule = Schedule::from(matmul.getSchedule());
  LaunchShape shape{std::min(matmul.getParentOp().getMaxCountAttr().getInt(),
                             target.getProcessors()),
                    (1 + schedule.consumers) * kWarpgroupSize,
                    getSharedLayout(schedule).totalBytes};
  LLVM::LLVMFuncOp function =
      createGpuKernel(kernel, table, captures, shape.threads,
                      static_cast<int64_t>(arguments.size() - captures.size()));
  Pipeline(kernel, function, target, captures).emit(fetchWeightsEarly);
  table.launch(kernel, function, arguments, shape);
  return success();
}
