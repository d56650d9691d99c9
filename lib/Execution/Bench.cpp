//===- Bench.cpp - Timing a layer -----------------------------------------===//
//
// Several forwards are recorded, as one CUDA graph on a GPU, and the median
// replay counts. Kernels overlap, and an event between two would keep them
// apart. So a kernel's time is the difference between forwards that stop after
// it and before it.
//
//===----------------------------------------------------------------------===//

#include "MoeDialect/Execution/Bench.h"

#include "MoeRuntime/Playback.h"

using namespace mlir::moe;
using namespace mlir::moe::execution;
using moert::Buffer;

static int64_t countForwards(const Runner &runner, int64_t numTokens) {
  if (runner.getManifest().gpuKernels.empty())
    return std::max<int64_t>(1, 16 / numTokens);
  return numTokens <= 256 ? 16 : 4;
}

/// The median time of each replay. They take turns, so that a device that slows
/// down as it heats up slows them all alike.
static Result<std::vector<double>>
measureMedians(llvm::ArrayRef<moert::Replay> replays, bool quick) {
  constexpr size_t kFewestRounds = 5;
  const size_t mostRounds = quick ? kFewestRounds : 31;
  constexpr double kBudgetMicroseconds = 1e5;
  for (const moert::Replay &replay : replays)
    MOE_TRY(replay());
  std::vector<std::vector<double>> times(replays.size());
  double spent = 0;
  for (size_t round = 0; round < kFewestRounds ||
                         (round < mostRounds && spent < kBudgetMicroseconds);
       ++round) {
    for (auto [replay, own] : llvm::zip(replays, times)) {
      MOE_ASSIGN(own.emplace_back(), replay());
      spent += own.back();
    }
  }
  std::vector<double> medians;
  for (std::vector<double> &own : times) {
    llvm::sort(own);
    medians.push_back(own[own.size() / 2]);
  }
  return medians;
}

/// Kernels may stream weights past what a GPU's cache holds. Without this, the
/// weights that were uploaded last could stay there, and flatter every forward.
static Status displaceCache(moert::Device &device) {
  constexpr size_t kBytes = size_t{256} << 20;
  MOE_ASSIGN(Buffer other, device.allocate(kBytes, "displacing the cache"));
  return device.fill(other.get(), 1, kBytes);
}

/// Shares out `total` by the steps between the times of ever longer forwards.
static std::vector<double> attributeTime(double total,
                                         llvm::ArrayRef<double> upTo) {
  std::vector<double> shares;
  double before = 0;
  for (double time : upTo) {
    double after = std::clamp(time, before, upTo.back());
    shares.push_back((after - before) / upTo.back() * total);
    before = after;
  }
  return shares;
}

Result<Workload> execution::makeWorkload(Runner &runner, int64_t numTokens,
                                         BatchSource getBatch, bool hasCost) {
  const Model &model = runner.model;
  Workload workload{numTokens, {}};
  int64_t numForwards = numTokens > 0 ? countForwards(runner, numTokens) : 0;
  for (int64_t i = 0; i < numForwards; ++i) {
    // The loopback communicator repeats what the first forward received.
    Batch batch = getBatch(runner.options.solo ? 0 : i);
    MOE_ASSIGN(workload.inputs.emplace_back(), runner.upload(batch));
    if (!hasCost || !runner.ranks.leads())
      continue;
    MOE_ASSIGN(auto cost, measureCost(*model.module, *model.weights,
                                      batch.getValues(), numTokens));
    workload.cost.flops += cost.flops / static_cast<double>(numForwards);
    workload.cost.narrowFlops +=
        cost.narrowFlops / static_cast<double>(numForwards);
    workload.cost.bytes += cost.bytes / static_cast<double>(numForwards);
  }
  return workload;
}

static Status measure(Runner &runner, const Workload &workload, bool quick,
                      BenchResult &result) {
  int64_t numTokens = workload.numTokens;
  MOE_ASSIGN(DeviceBatch output, runner.allocateOutputs(numTokens));
  auto recordUpTo = [&](int64_t launches) {
    return runner.record(numTokens, [&, launches]() -> Status {
      for (const DeviceBatch &in : workload.inputs)
        MOE_TRY(runner.forward(in, output, launches));
      return {};
    });
  };
  std::vector<moert::Replay> replays;
  for (size_t count = 1; count < result.kernels.size(); ++count) {
    MOE_ASSIGN(replays.emplace_back(), recordUpTo(count));
  }
  MOE_ASSIGN(replays.emplace_back(), recordUpTo(INT64_MAX));
  if (!runner.getManifest().gpuKernels.empty())
    MOE_TRY(displaceCache(runner.device));
  MOE_ASSIGN(auto whole, measureMedians(replays.back(), quick));
  // The loopback communicator's copies are no part of the rank's work.
  double copying = 0;
  if (runner.options.solo) {
    MOE_ASSIGN(moert::Replay copies, recordUpTo(0));
    MOE_ASSIGN(auto time, measureMedians(copies, quick));
    copying = time[0];
  }
  result.median =
      (whole[0] - copying) / static_cast<double>(workload.inputs.size());
  if (!result.kernels.empty()) {
    MOE_ASSIGN(auto upTo, measureMedians(replays, quick));
    result.kernels = attributeTime(result.median, upTo);
  }
  return {};
}

/// The time of each forward's kernels is what all forwards take less without
/// them. That leaves out the copies, and keeps other weights in the caches.
static Result<std::vector<double>> timeAlone(Runner &runner,
                                             moert::Playback &playback,
                                             llvm::ArrayRef<DeviceBatch> inputs,
                                             const DeviceBatch &output,
                                             bool quick) {
  std::vector<moert::Replay> replays;
  for (size_t leftOut = 0; leftOut <= inputs.size(); ++leftOut) {
    auto repeatAll = [&, leftOut]() -> Status {
      for (auto [index, in] : llvm::enumerate(inputs)) {
        playback.repeat(index);
        MOE_TRY(runner.forward(in, output, index == leftOut ? 0 : INT64_MAX));
      }
      return {};
    };
    MOE_ASSIGN(replays.emplace_back(), runner.device.record(repeatAll, true));
  }
  if (!runner.getManifest().gpuKernels.empty())
    MOE_TRY(displaceCache(runner.device));
  MOE_ASSIGN(std::vector<double> times, measureMedians(replays, quick));
  double whole = times.back();
  times.pop_back();
  for (double &time : times)
    time = std::max(whole - time, 0.0);
  return times;
}

Result<RankTimes> execution::timeRanks(Runner &runner, const Workload &workload,
                                       bool quick) {
  RankGroup &ranks = runner.ranks;
  RankTimes result{std::vector<double>(ranks.layout.numRanks)};
  llvm::ArrayRef<DeviceBatch> inputs = workload.inputs;
  if (inputs.empty())
    return result;
  MOE_ASSIGN(DeviceBatch output, runner.allocateOutputs(workload.numTokens));
  moert::Playback playback(runner.device, runner.getCommunicator());
  MOE_TRY(runner.connect(playback));
  auto keepAll = [&]() -> Status {
    for (const DeviceBatch &in : inputs) {
      playback.keepNext();
      MOE_TRY(runner.forward(in, output));
    }
    return {};
  };
  MOE_ASSIGN(moert::Replay keepAndWait, runner.device.record(keepAll, false));
  MOE_TRY(ranks.step([&] { return keepAndWait().getStatus(); }));
  std::vector<double> slowest(inputs.size());
  auto count = static_cast<double>(inputs.size());
  for (auto [rank, mean] : llvm::enumerate(result.means)) {
    std::vector<double> times(inputs.size());
    if (static_cast<int>(rank) == ranks.getRank()) {
      MOE_ASSIGN(times, timeAlone(runner, playback, inputs, output, quick));
    }
    MOE_TRY(ranks.addUp(times));
    mean = llvm::sum_of(times) / count;
    for (auto [most, time] : llvm::zip(slowest, times))
      most = std::max(most, time);
  }
  result.slowest = llvm::sum_of(slowest) / count;
  MOE_TRY(runner.connect(runner.getCommunicator()));
  return result;
}

Result<double> execution::timeAllGather(Runner &runner, int64_t bytes) {
  constexpr int kRepeats = 8;
  moert::Communicator &communicator = runner.getCommunicator();
  MOE_ASSIGN(Buffer own, runner.device.allocate(bytes, "timing the links"));
  MOE_ASSIGN(Buffer all, runner.device.allocate(bytes * communicator.getSize(),
                                                "timing the links"));
  MOE_TRY(runner.device.fill(own.get(), 1, bytes));
  moert::Transfer transfer{own.get(), all.get(), bytes,
                           static_cast<int64_t>(moert::DType::I8)};
  auto gather = [&]() -> Status {
    for (int i = 0; i < kRepeats; ++i) {
      MOE_TRY(communicator.start({moert::CollectiveKind::AllGather, &transfer,
                                  1, 1, nullptr, nullptr, 0}));
      MOE_TRY(communicator.await(0));
    }
    return {};
  };
  std::vector<double> medians;
  MOE_TRY(runner.ranks.step([&]() -> Status {
    // NCCL connects on first use, which a graph cannot hold.
    MOE_TRY(gather());
    MOE_ASSIGN(moert::Replay replay, runner.device.record(gather, true));
    MOE_ASSIGN(medians, measureMedians(replay, /*quick=*/true));
    return {};
  }));
  return medians[0] / kRepeats;
}

Result<BenchResult> execution::bench(Runner &runner, const Workload &workload,
                                     bool quick) {
  BenchResult result;
  int64_t ranks = runner.ranks.layout.numRanks;
  const auto &launches = runner.getVariant(workload.numTokens).launches;
  result.kernels.resize(quick || ranks > 1 ? 0 : launches.size());
  if (workload.numTokens == 0)
    return result;
  MOE_TRY(runner.ranks.step([&] {
    return measure(runner, workload, quick || runner.ranks.hasOthers(), result);
  }));
  if (!runner.ranks.leads())
    return result;

  const LayerCost &cost = workload.cost;
  // A floor must hold for the fastest unit in use.
  moert::GemmUnit unit = moert::kGemmUnits[0];
  for (const moert::GemmUnit &faster : moert::kGemmUnits)
    if (llvm::any_of(launches, [&](const auto &launch) {
          return launch.unit == faster.name;
        }))
      unit = faster;
  MOE_ASSIGN(auto ceilings, runner.device.getCeilings(unit));
  // Tensor cores are twice as fast on 8 bits.

  double flops = cost.flops - (unit.usesTensorCores ? cost.narrowFlops / 2 : 0);
  result.floor = 1e6 / static_cast<double>(ranks) *
                 std::max(cost.bytes / ceilings.bytesPerSecond,
                          flops / ceilings.flopsPerSecond);
  result.teraflops = cost.flops / result.median / 1e6;
  result.gigabytesPerSecond = cost.bytes / result.median / 1e3;
  return result;
}
