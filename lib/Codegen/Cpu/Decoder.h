//===- Decoder.h - Quantised weights as vectors of f32 ----------*- C++ -*-===//

#ifndef CODEGEN_CPU_DECODER_H
#define CODEGEN_CPU_DECODER_H

#include "Codegen/Builder/TileBuilder.h"

namespace mlir::moe::cpu {

/// Decodes with a CPU's instructions for bytes, where those suit the codec.
/// That leaves a power of two for the caller to fold into another factor.
class Decoder {
public:
  Decoder(TileBuilder &b, tile::MatmulOp op);

  /// What the decoded values have to be multiplied by.
  double getFactor() const;

  /// Zero points as f32, in the form that `decode` takes; null stays null.
  Val prepareZeros(Val zeros);

  /// Emits the value at a place in each of the words, less its zero point.
  using Values = std::function<Val(int64_t place)>;
  Values decode(Val words, Val zeros);

  /// Whether `decodePairs` applies.
  bool hasIntegers() const { return way == Way::Integers; }
  /// The values as i16, which need no factor: in each i32, two neighbours.
  Vals decodePairs(Val words, Val zeros);

  /// The same as i8, four neighbours in each i32.
  Vals decodeQuads(Val words, Val zeros);

  /// For integers and floats of 4 bits: the values as unsigned bytes, in units
  /// of `getUnit` and too large by their zero point. Of 4 bits, the even places
  /// come first, and then the odd ones.
  Vals toUnsigned(Val words);
  double getUnit() const { return codec.decode(1); }
  /// That of a format which stores none.
  int getUnsignedZero() const;

private:
  enum class Way : uint8_t { Integers, SmallFloats, E4M3, Arithmetic };

  Val lookUp(Val indices, function_ref<int(int)> getEntry);
  Vals toBytes(Val words, Val zeros);
  Val widen(Val bytes, int64_t place);
  Vals toBf16Pairs(Val words);

  TileBuilder &b;
  QuantAttr format;
  const CodecSpec &codec;
  Way way = Way::Arithmetic;
};

} // namespace mlir::moe::cpu

#endif // CODEGEN_CPU_DECODER_H
