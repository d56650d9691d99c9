//===- Decoder.cpp - Quantised weights as vectors of f32 ------------------===//
//
// Integers become signed bytes, four to a word. One shuffle then puts a byte at
// the top of its word, which is converted as a whole. Floats of 4 bits become
// such bytes through a table, and those of 8 bits become bf16.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Cpu/Decoder.h"

#include "Codegen/Builder/Numbers.h"
#include "Codegen/Cpu/Schedule.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::cpu;

constexpr int64_t kWordBytes = 4;
constexpr int64_t kLowNibbles = 0x0f0f0f0f;
/// A table has this many entries, and its instruction works within so many
/// bytes.
constexpr int kChunkBytes = 16;

Decoder::Decoder(TileBuilder &b, tile::MatmulOp op)
    : b(b), format(op.getFormatAttr()), codec(format.getCodec()) {
  bool hasTables = Schedule::hasAvx2(op);
  if (codec.id == Codec::Int4 ||
      (codec.id == Codec::Int8 && !format.getZeros()))
    way = Way::Integers;
  else if (hasTables && codec.id == Codec::E2M1)
    way = Way::SmallFloats;
  else if (hasTables && codec.id == Codec::E4M3)
    way = Way::E4M3;
}

double Decoder::getFactor() const {
  return way == Way::Integers || way == Way::SmallFloats
             ? std::ldexp(codec.decode(1), -24)
             : 1;
}

Val Decoder::prepareZeros(Val zeros) {
  if (!zeros || way != Way::Integers)
    return zeros;
  Val bytes = b.reinterpret(b.cast<arith::FPToSIOp>(zeros, b.getI32Type()),
                            b.getI8Type());
  return b.shuffle(bytes, bytes, bytes.length(),
                   [](int64_t byte) { return byte / kWordBytes * kWordBytes; });
}

/// By the low four bits of each byte; 0 if its top bit is set.
Val Decoder::lookUp(Val indices, function_ref<int(int)> getEntry) {
  SmallVector<int8_t> entries;
  for (int i = 0; i < indices.length(); ++i)
    entries.push_back(static_cast<int8_t>(getEntry(i % kChunkBytes)));
  Val table = b.make<arith::ConstantOp>(DenseElementsAttr::get(
      cast<VectorType>(indices.getType()), ArrayRef(entries)));
  return b.callIntrinsic(indices.length() == 64 ? "llvm.x86.avx512.pshuf.b.512"
                                                : "llvm.x86.avx2.pshuf.b",
                         indices.getType(), {table, indices});
}

/// Signed. Of 4 bits, the even places come first, and then the odd ones.
Vals Decoder::toBytes(Val words, Val zeros) {
  if (codec.bits == 8)
    return {b.reinterpret(words, b.getI8Type())};
  Vals bytes;
  for (Val shifted : {words, words >> 4}) {
    Val nibbles = b.reinterpret(shifted & kLowNibbles, b.getI8Type());
    if (way == Way::Integers)
      bytes.push_back(nibbles -
                      (zeros ? zeros : nibbles.constant(codec.zeroPoint)));
    else
      bytes.push_back(lookUp(nibbles, [&](int value) {
        return static_cast<int>(codec.decode(value) / codec.decode(1));
      }));
  }
  return bytes;
}

/// The signed byte at `place` in each word, times 2^24.
Val Decoder::widen(Val bytes, int64_t place) {
  const int64_t length = bytes.length();
  Val top = b.shuffle(bytes, b.splat(bytes.constant(0), length), length,
                      [&](int64_t byte) {
                        return byte % kWordBytes == kWordBytes - 1
                                   ? byte / kWordBytes * kWordBytes + place
                                   : length;
                      });
  return b.cast<arith::SIToFPOp>(b.reinterpret(top, b.getI32Type()),
                                 b.getF32Type());
}

/// The first two places of each word, and its last two. The high nibble of a
/// normal e4m3 gives the high byte of its bf16, and its low nibble is the top
/// of the low byte. Two more tables mend the subnormals and NaN.
Vals Decoder::toBf16Pairs(Val words) {
  auto getBits = [&](int value) {
    return static_cast<int>(llvm::bit_cast<uint32_t>(codec.decode(value)) >>
                            16);
  };
  auto getHigh = [&](int nibble) { return getBits(nibble << 4 | 8) >> 8; };
  // Magnitudes from -1, which is NaN, to 7 get the last nine entries.
  auto getError = [&](int entry) {
    int value = (entry - 8) & 0x7f;
    return getBits(value) ^ (getHigh(value >> 4) << 8 | (value & 15) << 4);
  };
  Type i8 = b.getI8Type();
  const int64_t length = words.length() * kWordBytes;
  Val bytes = b.reinterpret(words, i8);
  bytes = b.shuffle(bytes, bytes, length, [](int64_t byte) {
    return byte / kChunkBytes * kChunkBytes + byte % 8 / 2 * kWordBytes +
           byte / 8 % 2 * 2 + byte % 2;
  });
  words = b.reinterpret(bytes, b.getI32Type());
  Val special = ((bytes + 1) & 0x7f) + 0x77;
  Val high = lookUp(b.reinterpret((words >> 4) & kLowNibbles, i8), getHigh) ^
             lookUp(special, [&](int entry) { return getError(entry) >> 8; });
  Val low =
      b.reinterpret((words & kLowNibbles) << 4, i8) ^ lookUp(special, getError);
  Vals pairs;
  for (int64_t half : {0, 8})
    pairs.push_back(
        b.reinterpret(b.shuffle(low, high, length,
                                [&](int64_t byte) {
                                  return byte % 2 * length +
                                         byte / kChunkBytes * kChunkBytes +
                                         half + byte % kChunkBytes / 2;
                                }),
                      b.getI32Type()));
  return pairs;
}

Decoder::Values Decoder::decode(Val words, Val zeros) {
  if (way == Way::Arithmetic)
    return [this, words, zeros](int64_t place) {
      Val value = decodeWeight(words, b.i32(place * codec.bits), format);
      return zeros ? value - zeros : value;
    };
  if (way == Way::E4M3)
    return [pairs = toBf16Pairs(words)](int64_t place) {
      return unpackBf16(pairs[place / 2], place % 2);
    };
  return [this, bytes = toBytes(words, zeros)](int64_t place) {
    auto count = static_cast<int64_t>(bytes.size());
    return widen(bytes[place % count], place / count);
  };
}

int Decoder::getUnsignedZero() const {
  if (way == Way::SmallFloats)
    return static_cast<int>(codec.peak / getUnit());
  return codec.bits == 8 ? 128 : codec.zeroPoint;
}

Vals Decoder::toUnsigned(Val words) {
  if (codec.bits == 8)
    return {words ^ static_cast<int32_t>(0x80808080)};
  Vals bytes{words & kLowNibbles, (words >> 4) & kLowNibbles};
  if (way == Way::SmallFloats)
    for (Val &nibbles : bytes)
      nibbles = b.reinterpret(
          lookUp(b.reinterpret(nibbles, b.getI8Type()),
                 [&](int value) {
                   return static_cast<int>(codec.decode(value) / getUnit()) +
                          getUnsignedZero();
                 }),
          b.getI32Type());
  return bytes;
}

Vals Decoder::decodeQuads(Val words, Val zeros) {
  Vals bytes = toBytes(words, zeros), quads;
  const auto count = static_cast<int64_t>(bytes.size());
  const int64_t length = bytes[0].length();
  for (int64_t first = 0; first < codec.getValuesPerWord(); first += kWordBytes)
    quads.push_back(b.reinterpret(
        b.shuffle(bytes.front(), bytes.back(), length,
                  [&](int64_t byte) {
                    int64_t place = first + byte % kWordBytes;
                    return place % count * length +
                           byte / kWordBytes * kWordBytes + place / count;
                  }),
        b.getI32Type()));
  return quads;
}

Vals Decoder::decodePairs(Val words, Val zeros) {
  Vals bytes = toBytes(words, zeros), pairs;
  const auto count = static_cast<int64_t>(bytes.size());
  const int64_t length = bytes[0].length();
  for (int64_t first = 0; first < codec.getValuesPerWord(); first += 2) {
    // A value fills both bytes of its half, until a shift extends its sign.
    Val doubled =
        b.shuffle(bytes.front(), bytes.back(), length, [&](int64_t byte) {
          int64_t place = first + byte / 2 % 2;
          return place % count * length + byte / kWordBytes * kWordBytes +
                 place / count;
        });
    Val halves = b.reinterpret(doubled, b.getI16Type());
    pairs.push_back(b.reinterpret(
        b.make<arith::ShRSIOp>(
            halves.get(), b.splat(halves.constant(8), halves.length()).get()),
        b.getI32Type()));
  }
  return pairs;
}
