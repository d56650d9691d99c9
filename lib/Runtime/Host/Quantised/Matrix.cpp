//===- Matrix.cpp - The values of a quantised matrix ----------------------===//

#include "Matrix.h"

#include <algorithm>
#include <array>
#include <cmath>

using namespace moert;
using namespace moert::quantised;

/// A sign, an exponent and a mantissa, without infinities.
static float decodeFloat(int bits, int exponentBits, int mantissaBits) {
  int mantissa = bits & ((1 << mantissaBits) - 1);
  int exponent = (bits >> mantissaBits) & ((1 << exponentBits) - 1);
  int bias = (1 << (exponentBits - 1)) - 1;
  float magnitude =
      std::ldexp(float(exponent ? mantissa + (1 << mantissaBits) : mantissa),
                 std::max(exponent, 1) - bias - mantissaBits);
  return bits >> (exponentBits + mantissaBits) ? -magnitude : magnitude;
}

static float decodeCode(Code code, int bits) {
  switch (code) {
  case Code::E4M3:
    return bits % 128 == 127 ? NAN : decodeFloat(bits, 4, 3);
  case Code::E8M0:
    return bits == 255 ? NAN : std::ldexp(1.0F, bits - 127);
  case Code::Int8:
    return float(bits < 128 ? bits : bits - 256);
  case Code::E2M1:
    return decodeFloat(bits, 2, 1);
  default:
    return float(bits);
  }
}

/// The groups of 2^`shift` indices that `range` touches.
static Range coarsen(Range range, int shift) {
  int64_t first = range.first >> shift;
  return {first, ((range.first + range.count - 1) >> shift) - first + 1};
}

Status Plane::read(const Checkpoint &checkpoint, Range rows, Range columns,
                   std::vector<float> &values) const {
  const int64_t pack = getPack();
  const int shift = __builtin_ctzll(pack);
  const int rowShift = storage.packing == Storage::OfRows ? shift : 0;
  const int columnShift = shift - rowShift;
  const Range storedRows = coarsen(rows, rowShift);
  const Range storedColumns = coarsen(columns, columnShift);
  const Range outer = storage.isTransposed ? storedColumns : storedRows;
  const Range inner = storage.isTransposed ? storedRows : storedColumns;
  const int64_t rowStride = storage.isTransposed ? 1 : inner.count;
  const int64_t columnStride = storage.isTransposed ? inner.count : 1;
  const int64_t first = outer.first * shape[1] + inner.first;

  values.resize(rows.count * columns.count);
  auto fill = [&](auto getValue) {
    float *value = values.data();
    for (int64_t n = rows.first; n < rows.first + rows.count; ++n)
      for (int64_t j = columns.first; j < columns.first + columns.count; ++j)
        *value++ = getValue(((n >> rowShift) - storedRows.first) * rowStride +
                                ((j >> columnShift) - storedColumns.first) *
                                    columnStride,
                            (rowShift ? n : j) & (pack - 1));
  };
  if (storage.code == Code::Float) {
    std::vector<float> stored(outer.count * inner.count);
    MOE_TRY(checkpoint.readRuns(tensor, shape,
                                {first, inner.count, outer.count, shape[1]},
                                DType::F32, stored.data()));
    fill([&](int64_t element, int64_t) { return stored[element]; });
    return {};
  }

  std::vector<uint8_t> bytes(outer.count * inner.count * elementBytes);
  MOE_TRY(checkpoint.readRaw(tensor,
                             {first * elementBytes, inner.count * elementBytes,
                              outer.count, shape[1] * elementBytes},
                             bytes.data()));
  std::array<float, 256> table{};
  for (int bits = 0; bits < (pack == 1 ? 256 : 16); ++bits)
    table[bits] = decodeCode(storage.code, bits);
  if (pack == 1) {
    fill([&](int64_t element, int64_t) { return table[bytes[element]]; });
    return {};
  }
  fill([&](int64_t element, int64_t place) {
    if (storage.isShuffled)
      place = place / 2 + place % 2 * pack / 2;
    return table[bytes[element * elementBytes + place / 2] >> place % 2 * 4 &
                 15];
  });
  return {};
}

Status Matrix::decode(const Checkpoint &checkpoint, Range rows, Range columns,
                      std::vector<float> &values) const {
  const int32_t *groupOf = groups.data() + columns.first;
  auto [least, most] = std::minmax_element(groupOf, groupOf + columns.count);
  const Range used{*least, *most - *least + 1};
  const int64_t firstBlock = rows.first / blockRows;
  const Range blocks{firstBlock, (rows.first + rows.count - 1) / blockRows -
                                     firstBlock + 1};
  std::vector<float> factors;
  std::vector<float> origins(blocks.count * used.count);
  MOE_TRY(codes.read(checkpoint, rows, columns, values));
  MOE_TRY(scales.read(checkpoint, blocks, used, factors));
  if (zeros)
    MOE_TRY(zeros->read(checkpoint, blocks, used, origins));
  for (int64_t n = 0; n < rows.count; ++n) {
    int64_t block = (rows.first + n) / blockRows - firstBlock;
    for (int64_t j = 0; j < columns.count; ++j) {
      int64_t at = block * used.count + groupOf[j] - used.first;
      float &value = values[n * columns.count + j];
      value = (value - origins[at] - offset) * factors[at];
    }
  }
  return {};
}
