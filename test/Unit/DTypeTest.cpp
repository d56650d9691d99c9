//===- DTypeTest.cpp - Conversions and random values ----------------------===//

#include "MoeRuntime/TensorSource.h"
#include "Support.h"

#include <cmath>
#include <cstring>

using namespace moert;
using namespace moert::test;

static double widen(uint16_t bits, DType type) {
  double value = 0;
  convert(&bits, type, &value, DType::F64, 1);
  return value;
}

template <typename T>
static uint16_t narrow(T value, DType type) {
  uint16_t bits = 0;
  convert(&value, sizeof(T) == 4 ? DType::F32 : DType::F64, &bits, type, 1);
  return bits;
}

/// Tries every finite value, the midpoint above it, and that point's
/// neighbours.
template <typename T>
static void checkRounding(DType type, int infinity) {
  for (int bits = 0; bits < infinity; ++bits) {
    double value = widen(bits, type);
    double step = bits + 1 < infinity ? widen(bits + 1, type) - value
                                      : value - widen(bits - 1, type);
    auto middle = T(value + step / 2);
    ASSERT_EQ(narrow(T(value), type), bits);
    ASSERT_EQ(narrow(T(-value), type), bits | 0x8000);
    ASSERT_EQ(narrow(middle, type), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, T(0)), type), bits);
    ASSERT_EQ(narrow(std::nextafter(middle, T(INFINITY)), type), bits + 1);
  }
  EXPECT_EQ(narrow(std::numeric_limits<T>::max(), type), infinity);
  EXPECT_EQ(narrow(T(INFINITY), type), infinity);
}

TEST(DType, RoundsOnceToNearestEven) {
  checkRounding<float>(DType::BF16, 0x7f80);
  checkRounding<double>(DType::BF16, 0x7f80);
  checkRounding<float>(DType::F16, 0x7c00);
  checkRounding<double>(DType::F16, 0x7c00);
}

TEST(DType, DecodesLandmarks) {
  EXPECT_EQ(widen(0x3f80, DType::BF16), 1);
  EXPECT_EQ(widen(0xc000, DType::F16), -2);
  EXPECT_EQ(widen(0x0001, DType::F16), 0x1p-24);
  EXPECT_EQ(widen(0x7bff, DType::F16), 65504);
  EXPECT_EQ(widen(0xfc00, DType::F16), -HUGE_VAL);
}

TEST(DType, KeepsNaN) {
  for (uint32_t bits : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    float value = 0;
    std::memcpy(&value, &bits, sizeof(value));
    for (DType type : {DType::BF16, DType::F16}) {
      EXPECT_TRUE(std::isnan(widen(narrow(value, type), type)));
      EXPECT_TRUE(std::isnan(widen(narrow(double(value), type), type)));
    }
  }
}

TEST(DType, NeedsNoAlignment) {
  std::string from = "x" + bytesOf(std::vector<float>(99, 1));
  std::string to(1 + 99 * 2, 'x');
  convert(&from[1], DType::F32, &to[1], DType::F16, 99);
  EXPECT_EQ(to, "x" + bytesOf(std::vector<uint16_t>(99, 0x3c00)));
}

static std::vector<float> draw(uint64_t seed, const std::string &name,
                               int64_t first, int64_t count) {
  std::vector<float> values(count);
  EXPECT_TRUE(succeeds(makeRandomSource(seed)->read(
      name, {1000, 100}, first, count, DType::F32, values.data())));
  return values;
}

TEST(RandomSource, DependsOnSeedNameAndPositionAlone) {
  std::vector<float> all = draw(1, "a", 0, 3000);
  for (int first : {1, 2, 3, 511, 1025})
    EXPECT_EQ(draw(1, "a", first, 1500),
              std::vector<float>(&all[first], &all[first + 1500]));
  EXPECT_NE(draw(2, "a", 0, 3000), all);
  EXPECT_NE(draw(1, "b", 0, 3000), all);

  uint16_t bits = 0;
  ASSERT_TRUE(succeeds(
      makeRandomSource(1)->read("a", {1000, 100}, 7, 1, DType::BF16, &bits)));
  EXPECT_EQ(bits, narrow(all[7], DType::BF16));
}

static void expectMoments(const std::vector<float> &values, double variance) {
  double sum = 0, squares = 0;
  for (double value : values) {
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / values.size(), 0, 0.02 * std::sqrt(variance));
  EXPECT_NEAR(squares / values.size(), variance, 0.02 * variance);
}

TEST(RandomSource, HasTheStatedMoments) {
  std::vector<float> values = draw(1, "a", 0, 100000);
  expectMoments(values, 0.01);
  fillRandom(1, values.size(), DType::F32, values.data());
  expectMoments(values, 1);
}
