//===- CpuCeilings.cpp - The rates that a CPU can reach -------------------===//

#include "Runtime/CpuCeilings.h"

#include "MoeRuntime/ThreadPool.h"

#include <chrono>

using namespace moert;

#if defined(__x86_64__)
#define MOE_FOR_EACH_VECTOR_WIDTH                                              \
  __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define MOE_FOR_EACH_VECTOR_WIDTH
#endif

using Floats = float __attribute__((vector_size(64)));
constexpr int64_t kLanes = sizeof(Floats) / sizeof(float);
constexpr int64_t kChains = 8;
constexpr int64_t kSteps = 1 << 20;

MOE_FOR_EACH_VECTOR_WIDTH static float addUp(const void *data, size_t bytes) {
  const auto *values = static_cast<const Floats *>(data);
  Floats sum = {};
  for (size_t i = 0; i < bytes / sizeof(Floats); ++i)
    sum += values[i];
  return sum[0] + sum[kLanes / 2] + sum[kLanes - 1];
}

MOE_FOR_EACH_VECTOR_WIDTH static float
multiplyAndAdd(const volatile float *seed) {
  Floats chains[kChains];
  for (Floats &chain : chains)
    for (int64_t lane = 0; lane < kLanes; ++lane)
      chain[lane] = *seed;
  for (int64_t step = 0; step < kSteps; ++step)
#pragma GCC unroll 8
    for (Floats &chain : chains)
      chain = chain * 0.5F + 1.0F;
  float sum = 0;
  for (Floats &chain : chains)
    for (int64_t lane = 0; lane < kLanes; ++lane)
      sum += chain[lane];
  return sum;
}

/// The shortest of a few runs of `task` on every worker.
static Result<double>
measureSeconds(const std::function<float(int64_t)> &task) {
  double best = std::numeric_limits<double>::infinity();
  for (int run = 0; run < 5; ++run) {
    auto start = std::chrono::steady_clock::now();
    MOE_TRY(parallelFor(getNumWorkers(), [&](int64_t worker) {
      [[maybe_unused]] volatile float kept = task(worker);
      return Status();
    }));
    std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    best = std::min(best, time.count());
  }
  return best;
}

Result<Ceilings> moert::measureCpuCeilings(Device &cpu) {
  constexpr size_t kBytes = size_t{192} << 20;
  auto workers = static_cast<double>(getNumWorkers());
  size_t share = kBytes / getNumWorkers() / sizeof(Floats) * sizeof(Floats);
  MOE_ASSIGN(Buffer memory,
             cpu.allocate(kBytes, "measuring the memory's rate"));
  MOE_TRY(cpu.fill(memory.get(), 0, kBytes));
  auto read = [&](int64_t worker) {
    return addUp(static_cast<char *>(memory.get()) + worker * share, share);
  };
  auto multiply = [](int64_t) {
    volatile float seed = 1;
    return multiplyAndAdd(&seed);
  };
  MOE_ASSIGN(double reading, measureSeconds(read));
  MOE_ASSIGN(double multiplying, measureSeconds(multiply));
  return Ceilings{workers * static_cast<double>(share) / reading,
                  workers * 2 * kLanes * kChains * kSteps / multiplying};
}
