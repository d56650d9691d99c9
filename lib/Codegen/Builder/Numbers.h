//===- Numbers.h - Narrow numbers, by bit arithmetic ------------*- C++ -*-===//

#ifndef CODEGEN_BUILDER_NUMBERS_H
#define CODEGEN_BUILDER_NUMBERS_H

#include "Codegen/Builder/KernelBuilder.h"
#include "MoeDialect/Moe/Moe.h"

namespace mlir::moe {

/// Of an f32.
constexpr int64_t kMantissaBits = 23;

/// An f32's bits as an i32, and back.
Val toBits(Val value);
Val fromBits(Val bits);

/// The upper half of an f32, rounded to nearest even, in the lower of an i32.
Val roundToBf16Bits(Val value);
/// An f16 or f32, or the bits of a bf16 as i16, as f32.
Val widenFloat(Val stored, Type element);
/// The low or the high bf16 of each i32, as f32.
Val unpackBf16(Val pairs, int64_t half);

/// The magnitude at which a store to f8E4M3FN or i8 saturates.
double getLimit(Type element);

/// Between f32 and the i8 that holds a number of the 8-bit type `element`.
Val widenByte(Val byte, Type element);
Val narrowToByte(Val value, Type element);

/// Between i32 and the signless integer that holds ui8, ui16, i32 or i64.
Val widenInteger(Val stored);
Val narrowInteger(Val value, Type element);

/// The bits of the quantised value that is nearest to `value`, with the usual
/// zero point, as the lowest of an i32. The codec is one that `--quantize`
/// offers.
Val encodeWeight(Val value, const CodecSpec &codec);

/// The bits of the values at `shift` in packed `words`, as the lowest. Any
/// bits above them may be set.
Val extractValue(Val words, Val shift, const moert::WeightLayout &layout,
                 const CodecSpec &codec);

/// The f32 that a quantised value stands for, less its zero point if that is
/// the usual one. `words` has its bits from `shift` on.
Val decodeWeight(Val words, Val shift, QuantAttr format);

} // namespace mlir::moe

#endif // CODEGEN_BUILDER_NUMBERS_H
