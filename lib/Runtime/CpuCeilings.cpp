//===- CpuCeilings.cpp - The rates that a CPU can reach -------------------===//

#include "Runtime/CpuCeilings.h"

#include "MoeRuntime/ThreadPool.h"

#include <chrono>
#include <numeric>

#ifdef __x86_64__
#include <immintrin.h>
#endif

using namespace moert;

constexpr int64_t kSteps = 1 << 19;
/// Enough to hide the latency, and few enough for 16 registers.
constexpr int kChains = 12;

template <int Bytes>
using Floats [[gnu::vector_size(Bytes)]] = float;

/// Keeps a result from being optimised away.
template <typename T>
[[gnu::always_inline]] static inline void keep(const T &value) {
  asm volatile("" : : "m"(value));
}

static void readAll(const void *data, size_t bytes) {
  // One value of each cache line brings all of it.
  constexpr size_t kLineBytes = 64;
  for (size_t at = 0; at < bytes; at += kLineBytes)
    static_cast<const volatile char *>(data)[at];
}

/// Each of these keeps one unit busy, and returns the operations that it did.
template <int Bytes>
[[gnu::always_inline]] static inline double runSimd() {
  volatile float seed = 1;
  Floats<Bytes> chains[kChains];
  for (auto &chain : chains)
    chain = Floats<Bytes>{} + seed;
  for (int64_t step = 0; step < kSteps; ++step)
#pragma GCC unroll kChains
    for (auto &chain : chains)
      chain = chain * 0.5F + 1.0F;
  keep(chains);
  return 2.0 * Bytes / sizeof(float) * kChains * kSteps;
}

#ifdef __x86_64__
[[gnu::target("avx2,fma")]] static double runAvx2() { return runSimd<32>(); }
[[gnu::target("avx512f")]] static double runAvx512() { return runSimd<64>(); }

[[gnu::target("avx512bf16")]] static double runDot() {
  volatile float seed = 1;
  auto pairs = (__m512bh)_mm512_set1_ps(seed);
  __m512 chains[kChains];
  for (__m512 &chain : chains)
    chain = _mm512_set1_ps(seed);
  for (int64_t step = 0; step < kSteps; ++step)
#pragma GCC unroll kChains
    for (__m512 &chain : chains)
      chain = _mm512_dpbf16_ps(chain, pairs, pairs);
  keep(chains);
  return 2.0 * 32 * kChains * kSteps;
}

[[gnu::target("amx-tile,amx-bf16")]] static double runAmx() {
  struct {
    uint8_t palette[16] = {1};
    uint16_t widths[16] = {64, 64, 64, 64, 64, 64};
    uint8_t heights[16] = {16, 16, 16, 16, 16, 16};
  } configuration;
  keep(configuration);
  _tile_loadconfig(&configuration);
  constexpr int64_t kRounds = kSteps / 8;
  for (int64_t round = 0; round < kRounds; ++round) {
    _tile_dpbf16ps(0, 4, 5);
    _tile_dpbf16ps(1, 4, 5);
    _tile_dpbf16ps(2, 4, 5);
    _tile_dpbf16ps(3, 4, 5);
  }
  _tile_release();
  return 2.0 * 16 * 16 * 32 * 4 * kRounds;
}
#endif

static double run(std::string_view unit) {
#ifdef __x86_64__
  if (unit == "amx")
    return runAmx();
  if (unit == "dot")
    return runDot();
  if (__builtin_cpu_supports("avx512f"))
    return runAvx512();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return runAvx2();
#endif
  return runSimd<16>();
}

/// The best of a few runs of `task` on every worker, in its units a second.
static Result<double> measureRate(const std::function<double(int64_t)> &task) {
  double best = 0;
  for (int round = 0; round < 5; ++round) {
    std::vector<double> done(getNumWorkers());
    auto start = std::chrono::steady_clock::now();
    MOE_TRY(parallelFor(getNumWorkers(), [&](int64_t worker) {
      done[worker] = task(worker);
      return Status();
    }));
    std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    best = std::max(best, std::accumulate(done.begin(), done.end(), 0.0) /
                              time.count());
  }
  return best;
}

Result<Ceilings> moert::measureCpuCeilings(Device &cpu, std::string_view unit) {
  constexpr size_t kBytes = size_t{192} << 20;
  size_t share = kBytes / getNumWorkers();
  MOE_ASSIGN(Buffer memory,
             cpu.allocate(kBytes, "measuring the memory's rate"));
  MOE_TRY(cpu.fill(memory.get(), 0, kBytes));
  auto read = [&](int64_t worker) {
    readAll(static_cast<char *>(memory.get()) + worker * share, share);
    return static_cast<double>(share);
  };
  MOE_ASSIGN(double reading, measureRate(read));
  MOE_ASSIGN(double multiplying,
             measureRate([&](int64_t) { return run(unit); }));
  return Ceilings{reading, multiplying};
}
