//===- Quantise.cpp - Floats to quantised values, while loading -----------===//

#include "MoeRuntime/MatrixView.h"
#include "MoeRuntime/Rounding.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

using namespace moert;

static uint32_t toBits(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

static float fromBits(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

/// Adding a number whose last place is the step rounds to nearest even.
static void encodeFloats(const float *values, int64_t count,
                         const CodecSpec &codec, float factor, uint8_t *into) {
  const uint32_t least = 128 - codec.getExponentBias();
  const uint32_t limit = toBits(codec.peak);
  const int mantissaBits = codec.getMantissaBits();
  const int signPlace = codec.bits - 1;
  for (int64_t j = 0; j < count; ++j) {
    float value = values[j] * factor;
    uint32_t bits = std::min(toBits(std::abs(value)), limit);
    uint32_t exponent = std::max(bits >> 23, least);
    uint32_t large = (exponent + 23 - mantissaBits) << 23;
    uint32_t steps = toBits(fromBits(bits) + fromBits(large)) - large;
    into[j] = (toBits(value) >> 31 << signPlace) |
              (((exponent - least) << mantissaBits) + steps);
  }
}

static void encodeIntegers(const float *values, int64_t count,
                           const CodecSpec &codec, float factor,
                           uint8_t *into) {
  constexpr float kWithoutFraction = 3 << 22;
  const bool isSigned = codec.kind == CodecSpec::Kind::Signed;
  const auto zero = static_cast<float>(codec.zeroPoint);
  const float least = isSigned ? -codec.peak : 0;
  const float most = isSigned ? codec.peak : float((1 << codec.bits) - 1);
  for (int64_t j = 0; j < count; ++j) {
    float value = values[j] * factor;
    into[j] = toBits(std::min(std::max(least, value + zero), most) +
                     kWithoutFraction);
  }
}

static void encode(const float *values, int64_t count, const CodecSpec &codec,
                   float scale, uint8_t *into) {
  (codec.kind == CodecSpec::Kind::Float ? encodeFloats : encodeIntegers)(
      values, count, codec, scale > 0 ? 1 / scale : 0, into);
}

/// Of `numRows` rows of `count` values. Magnitudes are compared by their bits,
/// which lets a NaN through.
static float findPeak(const float *values, int64_t numRows, int64_t stride,
                      int64_t count) {
  uint32_t peak = 0;
  for (int64_t n = 0; n < numRows; ++n)
    for (int64_t j = 0; j < count; ++j)
      peak = std::max(peak, toBits(std::abs(values[n * stride + j])));
  return fromBits(peak);
}

/// The scale of values up to `peak`, exact in its type.
static float findScale(const WeightFormat &format, float peak) {
  constexpr uint32_t kMantissa = (1 << 23) - 1;
  float scale = peak / format.getCodec().peak;
  if (format.scales == ScaleType::F32 || !std::isfinite(scale))
    return scale;
  if (format.scales == ScaleType::E4M3) {
    uint8_t bits = 0;
    encodeFloats(&scale, 1, getSpec(Codec::E4M3), 1, &bits);
    return getSpec(Codec::E4M3).decode(bits);
  }
  if (format.scales == ScaleType::E8M0)
    return fromBits(std::max(toBits(scale) + kMantissa, kMantissa + 1) &
                    ~kMantissa);
  DType type = *parseDType(getName(format.scales));
  uint16_t narrow = 0;
  convert(&scale, DType::F32, &narrow, type, 1);
  convert(&narrow, type, &scale, DType::F32, 1);
  return scale;
}

static Status readFloats(const TensorSource &source, const MatrixView &matrix,
                         Range rows, Range columns, std::vector<float> &into) {
  MatrixView::Values stored;
  MOE_TRY(matrix.read(source, rows, columns, DType::F32, stored));
  const auto *from = reinterpret_cast<const float *>(stored.bytes.data());
  into.resize(rows.count * columns.count);
  for (int64_t n = 0; n < rows.count; ++n)
    for (int64_t j = 0; j < columns.count; ++j)
      into[n * columns.count + j] =
          from[n * stored.rowStride + j * stored.depthStride];
  return {};
}

/// Reads the whole blocks that the request reaches into, so that a weight is
/// quantised alike in every part of the matrix.
Status TensorSource::readQuantised(const QuantisedRequest &request,
                                   QuantisedPart &result) const {
  constexpr int64_t kRowsAtOnce = 32;
  const auto &[matrix, format, rows, columns, needsValues] = request;
  const int64_t group = format.group ? format.group : matrix.depth;
  const int64_t left = result.prepare(request) * group;
  Range read{left, std::min(result.numGroups * group, matrix.depth - left)};
  if (format.hasSecondScales())
    read = {0, matrix.depth};
  const int64_t end =
      std::min(roundUp(rows.getEnd(), format.rows), matrix.numRows);
  const int64_t batch = roundUp(kRowsAtOnce, format.rows);

  std::vector<float> values;
  for (int64_t top = rows.first / format.rows * format.rows, held = top;
       top < end; top += format.rows) {
    if (values.empty() || top == held + batch) {
      held = top;
      MOE_TRY(readFloats(*this, matrix, {top, std::min(batch, end - top)}, read,
                         values));
    }
    auto at = [&](int64_t row, int64_t column) {
      return values.data() + (row - held) * read.count + column - read.first;
    };
    int64_t bottom = std::min(top + format.rows, end);
    float second = 1;
    if (format.hasSecondScales())
      result.secondScales[top - rows.first] = second =
          std::max(findPeak(at(top, 0), 1, 0, matrix.depth) /
                       (format.getCodec().peak * getSpec(Codec::E4M3).peak),
                   FLT_MIN);
    for (int64_t g = 0; g < result.numGroups; ++g) {
      int64_t start = left + g * group;
      int64_t stop = std::min(start + group, matrix.depth);
      float peak =
          findPeak(at(top, start), bottom - top, read.count, stop - start);
      float scale = findScale(format, peak / second);
      start = std::max(start, columns.first);
      stop = std::min(stop, columns.getEnd());
      for (int64_t row = std::max(top, rows.first);
           row < std::min(bottom, rows.getEnd()); ++row) {
        int64_t n = row - rows.first;
        result.scales[n * result.numGroups + g] = scale;
        if (needsValues && start < stop)
          encode(at(row, start), stop - start, format.getCodec(),
                 scale * second,
                 &result.values[n * columns.count + start - columns.first]);
      }
    }
  }
  return {};
}

Result<float> TensorSource::readInputScale(const MatrixView &matrix) const {
  return fail("expected tensor '", matrix.name,
              "' to be quantised and to have an input_scale");
}
