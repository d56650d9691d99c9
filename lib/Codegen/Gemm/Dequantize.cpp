//===- Dequantize.cpp - Weights to MMA fragments --------------------------===//

#include "Codegen/Gemm/Dequantize.h"

#include "Codegen/Gpu/Isa.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;

/// `bits` in both halves of an i32, or in its four bytes.
static int32_t inHalves(uint32_t bits) {
  return static_cast<int32_t>(bits * 0x10001);
}
static int32_t inBytes(uint32_t bits) {
  return static_cast<int32_t>(bits * 0x1010101);
}

/// The power of two by which a value's bits fall short of it, when they are
/// read as a number of the rows' type.
static int getMissingExponent(const MmaTypes &types) {
  constexpr int kLeastBf16Exponent = -133;
  if (types.takesIntegersAsSubnormals())
    return -kLeastBf16Exponent;
  return (types.rowType.isBF16() ? 127 : 15) -
         types.format->getCodec().getExponentBias();
}

/// Floats of 4 bits become e4m3 as high in its range as they fit, which leaves
/// room for folded exponents.
constexpr int kHeadroom = 6;

int moe::getDeferredExponent(const MmaTypes &types) {
  if (!types.dequantises())
    return 0;
  bool isFloat = types.format->getCodec().kind == CodecSpec::Kind::Float;
  if (types.rowType.isInteger())
    return types.format->hasZeros ? 0 : -4;
  // The bits of an integer below 16 are an e4m3 of 2^-9 times as much.
  if (isQuantisedType(types.rowType))
    return isFloat ? -kHeadroom : 9;
  // In bf16 a scale can supply most of what is missing, and so save a
  // multiplication. It then overflows from 2^50 on, or from 2^43 on for
  // integers, and weights under 2^-78 lose bits.
  bool isSmall = isFloat || types.takesIntegersAsSubnormals();
  return types.rowType.isBF16() && types.hasScales() && isSmall ? 48 : 0;
}

Val Dequantizer::getWord(int64_t panel, int64_t block, int64_t index) {
  Vals &own = words[{panel, block}];
  if (own.empty())
    own = loadWords(panel, block);
  return own[index];
}

Val Dequantizer::makePair(Val low, Val high) {
  return ptx::roundToPair(b, types.rowType, low, high);
}

Val Dequantizer::multiply(Val pair, double factor) {
  return factor == 1
             ? pair
             : ptx::multiplyPairs(b, types.rowType, pair,
                                  makePair(b.f32(factor), b.f32(factor)));
}

Val Dequantizer::getZeroPoint(Val zero) {
  return zero ? b.cast<arith::FPToSIOp>(zero, b.getI32Type())
              : b.i32(codec.zeroPoint);
}

/// Without a zero point, a value in a byte's upper half needs only its first
/// bit flipped. Otherwise 128 is added, so that no byte borrows from its
/// neighbour.
Val Dequantizer::toInt8(Val word, int64_t shift, Val zero) {
  if (!zero)
    return ptx::maskAndFlip(b, word << (4 - shift), inBytes(0xf0),
                            inBytes(128));
  return (((word >> shift) & inBytes(15)) +
          (b.i32(128) - getZeroPoint(zero)) * inBytes(1)) ^
         inBytes(128);
}

Val Dequantizer::integersToE4m3(Val word, int64_t shift, Val zero) {
  Val values = (word >> shift) & inBytes(15);
  Val zeros = getZeroPoint(zero) * inBytes(1);
  return ptx::getByteDistances(b, values, zeros) |
         ((zeros + inBytes(127) - values) & inBytes(128));
}

/// A byte permutation looks the magnitudes up, in a table that is lower by
/// `gap` powers of two. It stops falling where its least would no longer be
/// normal.
Val Dequantizer::lookUpE4m3(Val word, int64_t shift, Val gap) {
  const CodecSpec &e4m3 = moert::getSpec(Codec::E4M3);
  int step = 1 << e4m3.getMantissaBits();
  std::array<uint32_t, 2> entries{}, steps{};
  for (uint8_t value = 1, code = 0; value < 8; ++value) {
    while (e4m3.decode(code) < std::ldexp(codec.decode(value), kHeadroom))
      ++code;
    entries[value / 4] |= uint32_t{code} << value % 4 * 8;
    steps[value / 4] |= step << value % 4 * 8;
  }
  int leastExponent = static_cast<int>(entries[0] >> 8 & 0xff) / step;
  Vals table;
  for (auto [bytes, perGap] : llvm::zip(entries, steps))
    table.push_back(min(gap, leastExponent - 1) *
                        -static_cast<int32_t>(perGap) +
                    static_cast<int32_t>(bytes));
  std::vector<int> places = layout.locateBits(codec, shift);
  return ptx::permuteBytes(b, table[0], table[1],
                           (word & 0x77777777) >> places[0]) |
         ((word << (7 - places.back())) & inBytes(128));
}

/// With its fields in their places, a value is itself over a power of two,
/// even if it is subnormal.
Val Dequantizer::widenFloats(Val word, int64_t shift) {
  std::vector<int> places = layout.locateBits(codec, shift);
  // The bits that move by each distance.
  std::map<int, uint32_t> masks;
  int to = (isBf16() ? 7 : 10) - codec.getMantissaBits();
  for (int from : ArrayRef(places).drop_back()) {
    masks[to - from] |= 1U << to;
    ++to;
  }
  masks[15 - places.back()] |= 1U << 15;
  Val small = b.i32(0);
  for (auto [distance, mask] : masks)
    small = small | ((distance > 0 ? word << distance : word >> -distance) &
                     inHalves(mask));
  if (getDeferredExponent(types))
    return small;
  return multiply(small, std::ldexp(1, getMissingExponent(types)));
}

/// Scales of e4m3 are widened as weights are. A group is only one MMA deep, so
/// a detour through f32 would cost as much as the values.
Val Dequantizer::widenSmallScales(Val low, Val high) {
  const CodecSpec &e4m3 = moert::getSpec(Codec::E4M3);
  int shift = (isBf16() ? 7 : 10) - e4m3.getMantissaBits();
  // Each byte, with its sign extended over its half.
  Val both = ptx::permuteBytes(b, low, high, b.i32(0xc480));
  both = (both << shift) & inHalves(0x8000 | 0x7f << shift);
  return multiply(multiply(both, std::ldexp(1, (isBf16() ? 127 : 15) -
                                                   e4m3.getExponentBias())),
                  getScaleFactor());
}

/// What a scale supplies of the exponent that the values' bits leave out.
double Dequantizer::getScaleFactor() const {
  int deferred = getDeferredExponent(types);
  return deferred ? std::ldexp(1, getMissingExponent(types) - deferred) : 1;
}

/// A register's scale in both halves, times `factor` and `getScaleFactor`.
Val Dequantizer::getScale(const Place &place, double factor) {
  Val both =
      scales.ofBothRows(place.panel, place.depth, [&](Val low, Val high) {
        return types.format->hasSecondScales()
                   ? widenSmallScales(low, high)
                   : multiply(makePair(low, high), getScaleFactor());
      });
  Val &own = repeated[{both.get().getAsOpaquePointer(), place.half, factor}];
  if (!own)
    own = ptx::repeatHalf(b, multiply(both, factor), place.half);
  return own;
}

/// The low byte of a bf16 counts its least steps, so a mask alone makes a
/// number of either nibble. The zero point is a power of two, and so its
/// product with a scale is exact. One FMA then rounds as a subtraction and a
/// product would.
Val Dequantizer::scaleIntegers(Val word, int64_t shift, const Place &place) {
  int inByte = static_cast<int>(shift % 8);
  Val values =
      (word >> (shift - inByte)) & inHalves(((1U << codec.bits) - 1) << inByte);
  Val scale = getScale(place, std::ldexp(1, -inByte));
  Val offset =
      getScale(place, std::ldexp(-codec.zeroPoint, -getMissingExponent(types)));
  return ptx::multiplyAndAddPairs(b, types.rowType, values, scale, offset);
}

/// A small integer in the mantissa of 128 or 1024 is added to that. `zeros` has
/// been added to it likewise, unless the integers are signed.
Val Dequantizer::toPair(Val word, int64_t shift, Val zeros) {
  int32_t base = inHalves(isBf16() ? 0x4300 : 0x6400);
  auto take = [&](uint32_t mask) {
    return ptx::maskAndFlip(b, word >> shift, inHalves(mask), base);
  };
  uint32_t signBit = 1U << (codec.bits - 1);
  switch (codec.kind) {
  case CodecSpec::Kind::Float:
    return widenFloats(word, shift);
  case CodecSpec::Kind::Signed: {
    Val pair =
        ptx::subtractPairs(b, types.rowType, take(signBit - 1), take(signBit));
    return zeros ? ptx::subtractPairs(b, types.rowType, pair, zeros) : pair;
  }
  case CodecSpec::Kind::Unsigned:
    break;
  }
  return ptx::subtractPairs(b, types.rowType, take(2 * signBit - 1),
                            zeros ? zeros
                                  : b.i32(base | inHalves(codec.zeroPoint)));
}

Vals Dequantizer::getFragment(int64_t panel, int64_t depth) {
  int64_t fragment = types.getFragment();

  Vals registers;
  for (int64_t index = 0; index < 4; ++index) {
    // Every thread finds its values where the first finds its own.
    auto place = layout.locateValue(index % 2 * 8,
                                    depth + index / 2 * 4 * fragment, &codec);
    Val word = getWord(panel, place.block, place.element);
    int64_t shift = place.shift;
    auto getEntry = [&](int64_t element) {
      return scales.ofWeights(panel, index % 2, depth,
                              (b.laneId() % 4 + index / 2 * 4) * fragment +
                                  element);
    };
    if (fragment == 4 && codec.kind == CodecSpec::Kind::Float) {
      registers.push_back(
          lookUpE4m3(word, shift,
                     types.foldsExponents()
                         ? scales.getExponentGap(panel, index % 2, depth)
                         : b.i32(0)));
      continue;
    }
    if (types.takesIntegersAsSubnormals()) {
      registers.push_back(
          scaleIntegers(word, shift, {panel, index % 2, depth}));
      continue;
    }
    Scales::Entry low = getEntry(0);
    if (fragment == 4) {
      registers.push_back(types.rowType.isInteger()
                              ? toInt8(word, shift, low.zero)
                              : integersToE4m3(word, shift, low.zero));
      continue;
    }
    Scales::Entry high = getEntry(1);
    int base = codec.kind == CodecSpec::Kind::Signed ? 0
               : isBf16()                            ? 128
                                                     : 1024;
    Val pair =
        toPair(word, shift,
               low.zero ? makePair(low.zero + base, high.zero + base) : Val());
    if (low.scale)
      pair = ptx::multiplyPairs(
          b, types.rowType, pair,
          types.format->isActOrder
              ? multiply(makePair(low.scale, high.scale), getScaleFactor())
              : getScale({panel, index % 2, depth}));
    registers.push_back(pair);
  }
  return registers;
}
