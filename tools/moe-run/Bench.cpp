//===- Bench.cpp - Timing a layer -----------------------------------------===//
//
// Several forwards are recorded, as one CUDA graph on a GPU, and the median
// replay counts. Kernels overlap, and an event between two would keep them
// apart. So a kernel's time is the difference between forwards that stop after
// it and before it.
//
//===----------------------------------------------------------------------===//

#include "Bench.h"

#include "MoeDialect/Reference/Reference.h"

using namespace moerun;
using moert::Buffer;

static int64_t countForwards(const Runner &runner, int64_t numTokens) {
  if (runner.getManifest().gpuKernels.empty())
    return std::max<int64_t>(1, 16 / numTokens);
  return numTokens <= 256 ? 16 : 4;
}

static Result<double> measureMedian(const moert::Replay &replay,
                                    double budgetMicroseconds) {
  constexpr size_t kFewest = 5;
  constexpr size_t kMost = 101;
  MOE_TRY(replay());
  std::vector<double> times;
  for (double spent = 0; times.size() < kFewest ||
                         (times.size() < kMost && spent < budgetMicroseconds);
       spent += times.back()) {
    MOE_ASSIGN(times.emplace_back(), replay());
  }
  llvm::sort(times);
  return times[times.size() / 2];
}

Result<BenchResult> moerun::bench(Runner &runner, const Batch &input,
                                  std::optional<uint64_t> seed) {
  BenchResult result;
  int64_t numTokens = input.getNumTokens();
  const auto &launches = runner.getManifest().findVariant(numTokens)->launches;
  result.kernels.resize(launches.size());
  if (numTokens == 0)
    return result;

  const Model &model = runner.model;
  int64_t numForwards = countForwards(runner, numTokens);
  auto share = 1 / static_cast<double>(numForwards);
  mlir::moe::LayerCost cost{0, 0};
  std::vector<Buffer> inputs;
  for (int64_t i = 0; i < numForwards; ++i) {
    Batch batch = seed ? makeRandomBatch(model, numTokens, *seed + i) : input;
    MOE_ASSIGN(inputs.emplace_back(), runner.upload(batch));
    MOE_ASSIGN(auto one, mlir::moe::measureCost(*model.module, *model.weights,
                                                batch.getTokens(0, numTokens),
                                                numTokens));
    cost = {cost.flops + one.flops * share, cost.bytes + one.bytes * share};
  }
  MOE_ASSIGN(Buffer output, runner.allocateOutput(numTokens));

  auto measure = [&](int64_t numLaunches, double budget) -> Result<double> {
    auto enqueue = [&]() -> Status {
      for (const Buffer &in : inputs)
        MOE_TRY(runner.forward(
            {numTokens, in.get(), output.get(), {}, {}, numLaunches}));
      return {};
    };
    MOE_ASSIGN(moert::Replay replay, runner.device.record(enqueue));
    MOE_ASSIGN(double median, measureMedian(replay, budget));
    return median * share;
  };
  auto numLaunches = static_cast<int64_t>(launches.size());
  MOE_ASSIGN(result.median, measure(numLaunches, 2e5));
  double before = 0;
  for (int64_t i = 0; i < numLaunches; ++i) {
    double after = result.median;
    if (i + 1 < numLaunches) {
      MOE_ASSIGN(after, measure(i + 1, 5e4));
    }
    after = std::clamp(after, before, result.median);
    result.kernels[i] = after - before;
    before = after;
  }

  bool usesTensorCores = !runner.getManifest().gpuKernels.empty() &&
                         llvm::any_of(launches, [](const auto &launch) {
                           return launch.unit == "wgmma";
                         });
  MOE_ASSIGN(auto ceilings, runner.device.getCeilings(usesTensorCores));
  result.floor = 1e6 * std::max(cost.bytes / ceilings.bytesPerSecond,
                                cost.flops / ceilings.flopsPerSecond);
  result.teraflops = cost.flops / result.median / 1e6;
  result.gigabytesPerSecond = cost.bytes / result.median / 1e3;
  return result;
}
