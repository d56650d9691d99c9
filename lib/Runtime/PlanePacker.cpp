//===- PlanePacker.cpp - From quantised values to a plane -----------------===//

#include "Runtime/PlanePacker.h"

#include <algorithm>
#include <cmath>
#include <cstring>

using namespace moert;

/// Writes a scale in its type, in which it must be exact.
static void writeScale(float scale, ScaleType type, void *into) {
  if (std::optional<DType> stored = parseDType(getName(type)))
    return convert(&scale, DType::F32, into, *stored, 1);
  uint32_t bits = 0;
  std::memcpy(&bits, &scale, sizeof(bits));
  // E8M0 is the exponent of an f32, also for 2^-127 and NaN.
  uint32_t byte = bits >> 23;
  if (type == ScaleType::E4M3) {
    const float size = std::abs(scale);
    byte = std::isnan(size) ? 0x7f
           : size < 0x1p-6F ? static_cast<uint32_t>(size * 0x1p9F)
                            : (bits >> 20 & 0x7ff) - (120 << 3);
    byte |= bits >> 31 << 7;
  }
  *static_cast<uint8_t *>(into) = static_cast<uint8_t>(byte);
}

/// The largest scale of a row's values of e2m1 that are not zero.
static float findPeak(const QuantisedPart &quantised, int64_t row) {
  const auto count = static_cast<int64_t>(quantised.groups.size());
  float peak = 0;
  for (int64_t k = 0; k < count; ++k)
    if (float scale =
            quantised.scales[row * quantised.numGroups + quantised.groups[k]];
        quantised.values[row * count + k] % 8 != 0 &&
        (scale > peak || std::isnan(scale)))
      peak = scale;
  return peak;
}

/// Tabulates the layout's index functions, whose divisions are too slow to do
/// for each value.
PlanePacker::PlanePacker(const PackedWeight &weight, Plane plane,
                         size_t panelBytes)
    : weight(weight), format(*weight.format), plane(plane),
      panelBytes(panelBytes) {
  if (plane != Plane::Values)
    return;
  const WeightLayout &layout = weight.layout;
  const CodecSpec &codec = format.getCodec();
  const int64_t rowWords = layout.depth / codec.getValuesPerWord();
  for (int64_t at = 0; at < layout.rows * layout.depth; ++at) {
    auto place =
        layout.locateValue(at / layout.depth, at % layout.depth, &codec);
    places.push_back((place.row * rowWords + place.element) * 32 + place.shift);
  }
  patterns.resize(size_t{32} << codec.bits);
  for (int shift = 0; shift < 32; shift += codec.bits) {
    std::vector<int> bits = layout.locateBits(codec, shift);
    for (uint32_t value = 0; value < 1U << codec.bits; ++value)
      for (int bit = 0; bit < codec.bits; ++bit)
        patterns[(shift << codec.bits) + value] |= (value >> bit & 1)
                                                   << bits[bit];
  }
}

void PlanePacker::placeValues(const QuantisedPart &quantised, int64_t row,
                              int64_t packedRow, std::byte *into) const {
  const WeightLayout &layout = weight.layout;
  const int bits = format.getCodec().bits;
  const auto count = static_cast<int64_t>(quantised.groups.size());
  const uint8_t *from = &quantised.values[row * count];
  const uint32_t *own = &places[packedRow * layout.depth];
  const uint8_t zero =
      quantised.zeros[row * quantised.numGroups + quantised.groups.back()];
  const bool isCopy = bits == 8 && !layout.fragment;
  for (int64_t k = 0; k < weight.depth; k += layout.depth) {
    auto *block =
        reinterpret_cast<uint8_t *>(into) + k * layout.rows * bits / 8;
    if (isCopy && k + layout.depth <= count) {
      std::copy_n(from + k, layout.depth, block + own[0] / 8);
      continue;
    }
    for (int64_t j = 0, end = std::min(layout.depth, weight.depth - k); j < end;
         ++j) {
      uint8_t value = k + j < count ? from[k + j] : zero;
      reinterpret_cast<uint32_t *>(block)[own[j] / 32] |=
          patterns[(own[j] % 32 << bits) + value];
    }
  }
}

Status PlanePacker::placeScales(const QuantisedPart &quantised, int64_t row,
                                int64_t packedRow, std::byte *into) const {
  const WeightLayout &layout = weight.layout;
  const int64_t bytes =
      plane == Plane::Zeros ? 1 : getSpec(format.scales).bytes;
  // A decoder puts a power of two into the scale, which could overflow.
  const bool isDecoded = layout.fragment && !layout.keepsPeaks(format);
  const int limit = format.getCodec().kind == CodecSpec::Kind::Float ? 50 : 43;
  for (int64_t g = 0; g < quantised.numGroups; ++g) {
    std::byte *to =
        into + (g * layout.rows + packedRow) / layout.scaleRows * bytes;
    std::byte value[sizeof(float)]{
        std::byte{quantised.zeros[row * quantised.numGroups + g]}};
    if (plane != Plane::Zeros) {
      float scale = quantised.scales[row * quantised.numGroups + g];
      if (isDecoded && std::isfinite(scale) && std::ilogb(scale) >= limit)
        return fail("a GPU needs scales below 2^", limit, ", found 2^",
                    std::ilogb(scale));
      writeScale(scale, format.scales, value);
    }
    if (packedRow % layout.scaleRows != 0 && std::memcmp(to, value, bytes) != 0)
      return fail("the rows of a block have different scales");
    std::memcpy(to, value, bytes);
  }
  if (layout.keepsPeaks(format))
    writeScale(findPeak(quantised, row), format.scales,
               into + (format.getGroupOf(weight.depth - 1) + 1) * layout.rows +
                   packedRow);
  return {};
}

Status PlanePacker::fill(const TensorSource &source, const MatrixView &matrix,
                         Range rows, Range columns, int64_t count,
                         int64_t projection, std::byte *panels) const {
  QuantisedPart quantised;
  rows.count = plane == Plane::Groups ? 1 : rows.count;
  bool needsValues = plane == Plane::Values || weight.layout.keepsPeaks(format);
  MOE_TRY(source.readQuantised({matrix, format, rows, columns, needsValues},
                               quantised));
  if (plane == Plane::Groups) {
    const int64_t depth = weight.depth;
    quantised.groups.resize(depth, quantised.groups.back());
    std::memcpy(panels + projection * depth * sizeof(int32_t),
                quantised.groups.data(), depth * sizeof(int32_t));
    return {};
  }
  for (int64_t row = 0; row < count; ++row) {
    int64_t from = std::min(row, rows.count - 1);
    auto [panel, packedRow] =
        weight.layout.locateRow(row, projection, weight.numProjections);
    std::byte *into = panels + panel * panelBytes;
    if (plane == Plane::Values)
      placeValues(quantised, from, packedRow, into);
    else if (plane == Plane::SecondScales)
      std::memcpy(into + packedRow * sizeof(float),
                  &quantised.secondScales[from], sizeof(float));
    else if (Status placed = placeScales(quantised, from, packedRow, into);
             !placed.ok())
      return fail("cannot pack '", matrix.name, "': ", placed.error().message);
  }
  return {};
}
