//===- Numbers.cpp - Narrow numbers, by bit arithmetic --------------------===//

#include "Codegen/Builder/Numbers.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;

constexpr int64_t kBias = 127;
constexpr int64_t kNanBits = 0x7f;

Val moe::toBits(Val value) {
  KernelBuilder &b = value.builder();
  return b.cast<arith::BitcastOp>(value, b.getI32Type());
}

Val moe::fromBits(Val bits) {
  KernelBuilder &b = bits.builder();
  return b.cast<arith::BitcastOp>(bits, b.getF32Type());
}

static Val isNan(Val value) {
  return value.builder().make<arith::CmpFOp>(arith::CmpFPredicate::UNO, value,
                                             value);
}

Val moe::roundToBf16Bits(Val value) {
  Val bits = toBits(value);
  return select(isNan(value), bits.constant(0x7fc0),
                (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

Val moe::widenFloat(Val stored, Type element) {
  KernelBuilder &b = stored.builder();
  if (element.isF16())
    return b.cast<arith::ExtFOp>(stored, b.getF32Type());
  if (!element.isBF16())
    return stored;
  return fromBits(b.cast<arith::ExtUIOp>(stored, b.getI32Type()) << 16);
}

Val moe::unpackBf16(Val pairs, int64_t half) {
  return fromBits(half == 0 ? pairs << 16 : pairs & -(1 << 16));
}

static const CodecSpec &getCodec(Type element) {
  return moert::getSpec(element.isInteger() ? Codec::Int8 : Codec::E4M3);
}

double moe::getLimit(Type element) { return getCodec(element).peak; }

static Val toFloat(Val integer) {
  KernelBuilder &b = integer.builder();
  return b.cast<arith::SIToFPOp>(integer, b.getF32Type());
}

/// No step sees a subnormal f32, which a CPU is slow with.
static Val decodeFloat(Val encoded, const CodecSpec &codec) {
  int mantissaBits = codec.getMantissaBits();
  int bias = codec.getExponentBias();
  int width = codec.bits - 1;
  Val magnitude = encoded & ((1 << width) - 1);
  Val normal = (magnitude << (kMantissaBits - mantissaBits)) +
               ((kBias - bias) << kMantissaBits);
  Val subnormal = toFloat(magnitude) * std::ldexp(1, 1 - bias - mantissaBits);
  Val bits = select(magnitude < (1 << mantissaBits), toBits(subnormal), normal);
  return fromBits(bits | (encoded >> width << 31));
}

/// The quantised value is the lowest bits of an i32.
static Val decode(Val bits, const CodecSpec &codec) {
  int signBit = 1 << (codec.bits - 1);
  if (codec.kind == CodecSpec::Kind::Float)
    return codec.hasNan
               ? select((bits & (signBit - 1)) == signBit - 1,
                        bits.builder().f32(NAN), decodeFloat(bits, codec))
               : decodeFloat(bits, codec);
  Val value = bits & (2 * signBit - 1);
  return toFloat(codec.kind == CodecSpec::Kind::Signed
                     ? (value ^ signBit) - signBit
                     : value);
}

Val moe::widenByte(Val byte, Type element) {
  KernelBuilder &b = byte.builder();
  Val bits = b.cast<arith::ExtUIOp>(byte, b.getI32Type());
  if (isa<Float8E8M0FNUType>(element))
    return fromBits(bits << kMantissaBits);
  return decode(bits, getCodec(element));
}

/// Adding a number whose last place is the step rounds to nearest even.
Val moe::encodeWeight(Val value, const CodecSpec &codec) {
  KernelBuilder &b = value.builder();
  double limit = codec.peak;
  Val bits;
  if (codec.kind == CodecSpec::Kind::Unsigned) {
    bits = toBits(min(max(value + codec.zeroPoint, 0), (1 << codec.bits) - 1) +
                  (3 << (kMantissaBits - 1)));
  } else if (codec.kind == CodecSpec::Kind::Signed) {
    // The last step must be an integer's: asked to store a byte of a float's
    // bits, ptxas 13.0 converts the float.
    bits = toBits(min(max(value, -limit), limit) +
                  ((3 << (kMantissaBits - 1)) + 0x80)) ^
           0x80;
  } else {
    constexpr int64_t kLeastExponent = kBias - 6;
    Val magnitude = min(b.make<math::AbsFOp>(value.get()), limit);
    Val exponent = max(toBits(magnitude) >> kMantissaBits, kLeastExponent);
    Val large = (exponent + (kMantissaBits - 3)) << kMantissaBits;
    bits = ((exponent - kLeastExponent) << 3) +
           (toBits(magnitude + fromBits(large)) - large);
    bits = select(isNan(value), b.i32(kNanBits), bits) |
           (toBits(value) >> 31 << 7);
  }
  return bits;
}

Val moe::narrowToByte(Val value, Type element) {
  KernelBuilder &b = value.builder();
  return b.cast<arith::TruncIOp>(encodeWeight(value, getCodec(element)),
                                 b.getI8Type());
}

Val moe::widenInteger(Val stored) {
  KernelBuilder &b = stored.builder();
  unsigned bits =
      getElementTypeOrSelf(stored.getType()).getIntOrFloatBitWidth();
  if (bits > 32)
    return b.cast<arith::TruncIOp>(min(max(stored, INT32_MIN), INT32_MAX),
                                   b.getI32Type());
  return bits < 32 ? b.cast<arith::ExtUIOp>(stored, b.getI32Type()) : stored;
}

Val moe::narrowInteger(Val value, Type element) {
  KernelBuilder &b = value.builder();
  unsigned bits = element.getIntOrFloatBitWidth();
  return bits < 32 ? b.cast<arith::TruncIOp>(value, b.getIntegerType(bits))
                   : value;
}

Val moe::extractValue(Val words, Val shift, const moert::WeightLayout &layout,
                      const CodecSpec &codec) {
  if (!layout.scattersBits(codec))
    return words >> shift;
  KernelBuilder &b = words.builder();
  int64_t period = layout.getScatterPeriod(codec);
  Val own = words >> (shift & -period);
  Val value = b.i32(0);
  for (int64_t first = 0; first < period; first += codec.bits)
    for (auto [bit, place] : llvm::enumerate(layout.locateBits(codec, first)))
      value = value | select(shift % period == first,
                             ((own >> place) & 1) << bit, b.i32(0));
  return value;
}

Val moe::decodeWeight(Val words, Val shift, QuantAttr format) {
  const CodecSpec &codec = format.getCodec();
  Val value = decode(words >> shift, codec);
  return codec.zeroPoint && !format.getZeros() ? value - codec.zeroPoint
                                               : value;
}
