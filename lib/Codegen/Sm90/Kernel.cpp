//===- Kernel.cpp - A GEMM kernel for Hopper ------------------------------===//
//
// One persistent block for each multiprocessor, whose warps are specialised
// into three roles that meet at a multi-stage pipeline:
//
//   warp 0:       for each tile, for each step of K: copy weights by TMA
//   warps 1 to 3: for each tile, for each step of K: gather or copy rows
//   consumers:    for each tile:
//                   for each step of K: wgmma
//                   epilogue
//
//===----------------------------------------------------------------------===//

#include "Codegen/Sm90/Kernel.h"
#include "Codegen/Gemm/PersistentKernel.h"
#include "Codegen/Sm90/Consumer.h"
#include "Codegen/Sm90/Prefetch.h"
#include "Codegen/Sm90/Producers.h"
#include "Codegen/Sm90/WeightCopies.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;

namespace {
class KernelEmitter {
public:
  KernelEmitter(tile::KernelOp kernel, LLVM::LLVMFuncOp function,
                TargetAttr target, ArrayRef<Value> captures,
                size_t numWeightMaps);

  LogicalResult emit(LaunchShape &shape);

private:
  using Role =
      function_ref<Pipeline::Position(const GemmTile &, Pipeline::Position)>;
  TileScheduler::End runRole(Role role, LoadKind kind = LoadKind::Cached);
  void emitWeightProducer();
  void emitRowProducers(Val warp);
  void emitConsumers(Val warp);
  void setRegisters(int64_t count, NVVM::SetMaxRegisterAction action);

  tile::KernelOp kernel;
  tile::MatmulOp matmul;
  Schedule schedule;
  MmaTypes types;
  GpuBuilder b;
  IRMapping outer;
  /// Those of the weights, then any of the rows.
  Vals tensorMaps;
  size_t numWeightMaps;
  Val sharedBase;
  Pipeline pipeline;
  TileScheduler scheduler;
  Prefetch prefetch;
  Accumulators accumulators;
};
} // namespace

KernelEmitter::KernelEmitter(tile::KernelOp kernel, LLVM::LLVMFuncOp function,
                             TargetAttr target, ArrayRef<Value> captures,
                             size_t numWeightMaps)
    : kernel(kernel), matmul(kernel.getMatmul()),
      schedule(Schedule::of(matmul)), types(matmul.getGemmTypes()),
      b(function, target),
      outer(mapCaptures(b, kernel, captures, function.getArguments())),
      tensorMaps(b.wrap(function.getArguments().drop_front(captures.size()))),
      numWeightMaps(numWeightMaps),
      sharedBase(b.make<LLVM::PtrToIntOp>(b.getI32Type(), b.sharedMemory())),
      pipeline(b, sharedBase, schedule, types),
      scheduler(b, kernel, outer,
                sharedBase + pipeline.getLayout().schedulerOffset,
                schedule.stages),
      prefetch(b, sharedBase + pipeline.getLayout().stopOffset,
               target.describeGpu().l2Bytes),
      accumulators(b, schedule, types) {}

TileScheduler::End KernelEmitter::runRole(Role role, LoadKind kind) {
  return scheduler.forEachTile(
      scheduler.findTiles(kind), Vals(pipeline.start()),
      [&](const GemmTile &tile, ArrayRef<Val> position) -> Vals {
        return role(tile, position);
      });
}

void KernelEmitter::setRegisters(int64_t count,
                                 NVVM::SetMaxRegisterAction action) {
  if (schedule.consumerRegisters)
    NVVM::SetMaxRegisterOp::create(b, count, action);
}

void KernelEmitter::emitWeightProducer() {
  if (!kernel.getEarlyFetch())
    b.waitForPreviousKernel();
  auto copy = [&](const GemmTile &tile, Pipeline::Position position) {
    return copyWeights(b, pipeline, scheduler, tile,
                       ArrayRef(tensorMaps).take_front(numWeightMaps),
                       position);
  };
  TileScheduler::End end = runRole(
      copy, kernel.getEarlyFetch() ? LoadKind::Volatile : LoadKind::Cached);
  pipeline.drain(ArrayRef(end.carried));
}

void KernelEmitter::emitRowProducers(Val warp) {
  // The last `numThreads` of the warpgroup.
  auto copyByThreads = [&](int64_t numThreads, decltype(&gatherRows) copy) {
    int64_t first = kWarpgroupSize - numThreads;
    b.when(warp >= first / kWarpSize, [&] {
      b.waitForPreviousKernel();
      runRole([&](const GemmTile &tile, Pipeline::Position position) {
        return copy(b, pipeline, tile, b.threadId() - first, position);
      });
      // A thread must not exit while its copies still owe a barrier an arrival.
      ptx::waitForCpAsync(b);
    });
  };
  if (matmul.getRowSources())
    return copyByThreads(kGatherThreads, gatherRows);
  b.when(warp == 1, [&] {
    ptx::inOneLane(b, [&] {
      b.waitForPreviousKernel();
      runRole([&](const GemmTile &tile, Pipeline::Position position) {
        return copyRows(b, pipeline, tile,
                        ArrayRef(tensorMaps).drop_front(numWeightMaps),
                        position);
      });
    });
  });
  if (types.inputGroup)
    copyByThreads(kScaleThreads, copyInputScales);
}

void KernelEmitter::emitConsumers(Val warp) {
  Consumer consumer(b, pipeline, accumulators, sharedBase,
                    schedule.consumers == 1 ? b.i32(0)
                                            : warp / kWarpsPerGroup - 1);
  passOnLaunch(b, kernel);
  TileScheduler::End end =
      runRole([&](const GemmTile &tile, Pipeline::Position position) {
        return consumer.consume(tile, position);
      });
  consumer.finish(end.numTiles);
}

LogicalResult KernelEmitter::emit(LaunchShape &shape) {
  // By the last warp, as the first sets the barriers up.
  b.when(b.threadId() == shape.threads - 1, [&] {
    for (Val tensorMap : tensorMaps)
      ptx::prefetchTensorMap(b, tensorMap);
  });
  scheduler.initialise();
  if (schedule.prefetch)
    prefetch.initialise();
  int64_t rowArrivals = 1 + (types.inputGroup ? kScaleThreads : 0);
  pipeline.initialise(
      1 + (matmul.getRowSources() ? kGatherThreads : rowArrivals),
      schedule.getConsumersPerTile() * kWarpsPerGroup);
  if (schedule.prefetch)
    prefetch.emit(outer.lookup(matmul.getWeights()));
  if (failed(emitEarlierPhases(b, kernel, outer, shape)))
    return failure();

  Val warp = b.warpId();
  b.choose(
      warp < kWarpsPerGroup,
      [&] {
        setRegisters(3 * kEntryRegisters - 2 * schedule.consumerRegisters,
                     NVVM::SetMaxRegisterAction::decrease);
        b.when(warp == 0,
               [&] { ptx::inOneLane(b, [&] { emitWeightProducer(); }); });
        emitRowProducers(warp);
        return Vals{};
      },
      [&] {
        setRegisters(schedule.consumerRegisters,
                     NVVM::SetMaxRegisterAction::increase);
        emitConsumers(warp);
        return Vals{};
      });
  LLVM::ReturnOp::create(b, ValueRange());
  return success();
}

LogicalResult sm90::lowerKernel(tile::KernelOp kernel, KernelTable &table,
                                TargetAttr target) {
  tile::MatmulOp matmul = kernel.getMatmul();
  FailureOr<SmallVector<Value>> found = prepareGemmKernel(kernel);
  if (failed(found))
    return failure();
  SmallVector<Value> &captures = *found;

  OpBuilder host(kernel);
  SmallVector<Value> arguments(captures);
  arguments.append(describeWeights(host, matmul));
  size_t numWeightMaps = arguments.size() - captures.size();
  if (!matmul.getRowSources())
    arguments.append(describeRows(host, matmul));

  LaunchShape shape = getGemmLaunchShape(kernel, target);
  LLVM::LLVMFuncOp function =
      createGpuKernel(kernel, table, captures, shape.threads,
                      static_cast<int64_t>(arguments.size() - captures.size()));
  if (auto clusterSize = static_cast<int32_t>(matmul.getTiling().clusterSize);
      clusterSize > 1)
    function->setAttr(NVVM::NVVMDialect::getClusterDimAttrName(),
                      host.getDenseI32ArrayAttr({clusterSize, 1, 1}));
  if (failed(KernelEmitter(kernel, function, target, captures, numWeightMaps)
                 .emit(shape)))
    return failure();
  table.launch(kernel, function, arguments, shape);
  return success();
}
