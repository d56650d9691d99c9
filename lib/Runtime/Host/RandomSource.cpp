//===- RandomSource.cpp - Seeded random tensors ---------------------------===//

#include "MoeRuntime/TensorSource.h"
#include "Shape.h"

#include <algorithm>
#include <cmath>
#include <cstring>

using namespace moert;

/// The fractional part of the golden ratio; it spreads consecutive counters.
static constexpr uint64_t kCounterStep = 0x9e3779b97f4a7c15;

/// The output function of SplitMix64, a bijection.
static uint64_t scramble(uint64_t word) {
  word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
  word = (word ^ word >> 27) * 0x94d049bb133111eb;
  return word ^ word >> 31;
}

static uint64_t makeKey(uint64_t seed, std::string_view name) {
  uint64_t key = scramble(seed + kCounterStep);
  for (unsigned char character : name)
    key = scramble(key + kCounterStep + character);
  return key;
}

/// Writes `count` uniform values of the sequence `key`, from `first` on. Each
/// hash is cut into four 16-bit draws, which is what makes this fast.
static void generate(uint64_t key, double mean, double deviation, int64_t first,
                     int64_t count, DType type, void *into) {
  constexpr int64_t kDrawsPerHash = 4;
  constexpr int64_t kBlock = 512;
  auto scale = static_cast<float>(deviation * std::sqrt(3.0) / 32768);
  auto *out = static_cast<char *>(into);
  int16_t draws[kBlock];
  float values[kBlock];
  for (int64_t end = first + count; first < end;) {
    int64_t skipped = first % kDrawsPerHash;
    int64_t used = std::min(kBlock, skipped + end - first);
    uint64_t counter = key + uint64_t(first / kDrawsPerHash) * kCounterStep;
    for (int64_t i = 0; i < used; i += kDrawsPerHash) {
      uint64_t hash = scramble(counter += kCounterStep);
      std::memcpy(&draws[i], &hash, sizeof(hash));
    }
    for (int64_t i = 0; i < used; ++i)
      values[i] = (float(draws[i]) + 0.5F) * scale + float(mean);
    convert(values + skipped, DType::F32, out, type, used - skipped);
    out += (used - skipped) * sizeOf(type);
    first += used - skipped;
  }
}

static void generateIds(uint64_t key, int64_t limit, int64_t first,
                        int64_t count, DType type, void *into) {
  for (int64_t i = 0; i < count; ++i) {
    uint64_t id = scramble(key + uint64_t(first + i) * kCounterStep) % limit;
    convert(&id, DType::I64, static_cast<char *>(into) + i * sizeOf(type), type,
            1);
  }
}

namespace {

class RandomSource : public TensorSource {
public:
  RandomSource(uint64_t seed, int64_t idLimit) : seed(seed), idLimit(idLimit) {}

  Status check(const std::string &name, const Shape &shape) const override {
    return checkRange(name, shape, 0, 0);
  }

  Status readRuns(const std::string &name, const Shape &shape, const Runs &runs,
                  DType type, void *into) const override {
    for (int64_t run = 0; run < runs.numRuns; ++run)
      MOE_TRY(
          draw(name, shape, runs.first + run * runs.stride, runs.count, type,
               static_cast<char *>(into) + run * runs.count * sizeOf(type)));
    return {};
  }

  /// It suits inputs up to 56 in e4m3, and up to 16 in int8.
  Result<float> readInputScale(const MatrixView &) const override {
    return 0.125F;
  }

private:
  Status draw(const std::string &name, const Shape &shape, int64_t first,
              int64_t count, DType type, void *into) const {
    MOE_TRY(checkRange(name, shape, first, count));
    if (count == 0)
      return {};
    if (isInteger(type)) {
      generateIds(makeKey(seed, name), idLimit, first, count, type, into);
      return {};
    }
    // A correction bias of this size changes choices but starves no expert.
    constexpr double kVectorDeviation = 0.01;
    double deviation = shape.size() < 2 ? kVectorDeviation
                                        : 1 / std::sqrt(double(shape.back()));
    auto says = [&](const char *word) {
      return name.find(word) != std::string::npos;
    };
    bool multiplies = shape.size() < 2 && (says("scale") || says("norm"));
    generate(makeKey(seed, name), multiplies ? 1 : 0, deviation, first, count,
             type, into);
    return {};
  }

  uint64_t seed;
  int64_t idLimit;
};

} // namespace

std::unique_ptr<TensorSource> moert::makeRandomSource(uint64_t seed,
                                                      int64_t idLimit) {
  return std::make_unique<RandomSource>(seed, idLimit);
}

void moert::fillRandomIds(uint64_t seed, int64_t count, int64_t limit,
                          int32_t *into) {
  generateIds(makeKey(seed, ""), limit, 0, count, DType::I32, into);
}

void moert::fillRandom(uint64_t seed, int64_t count, DType type, void *into) {
  generate(makeKey(seed, ""), 0, 1, 0, count, type, into);
}
