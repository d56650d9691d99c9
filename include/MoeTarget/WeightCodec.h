//===- WeightCodec.h - How quantised weights are encoded --------*- C++ -*-===//

#ifndef MOETARGET_WEIGHTCODEC_H
#define MOETARGET_WEIGHTCODEC_H

#include "MoeTarget/Table.h"

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

namespace moert {

/// What the bits of a quantised value mean.
enum class Codec : uint8_t { E4M3, Int8, Int4, E2M1 };

struct CodecSpec {
  enum class Kind : uint8_t {
    /// A sign, an exponent and a mantissa, without infinities.
    Float,
    /// Two's complement.
    Signed,
    /// An unsigned integer, from which a zero point is subtracted.
    Unsigned
  };

  Codec id;
  std::string_view name;
  Kind kind;
  int bits;
  /// The magnitude that a group's peak is scaled to when it is quantised.
  float peak;
  /// The zero point of a format that stores none.
  int zeroPoint = 0;
  int exponentBits = 0;
  /// Whether the largest magnitude stands for NaN.
  bool hasNan = false;
  /// For a codec whose bits do not stay together in MMA fragments, by the
  /// values in a register: where they go, for each of a word's first values.
  /// Any later values repeat that pattern.
  std::map<int64_t, std::vector<std::vector<int>>> fragmentBits{};

  int getMantissaBits() const { return bits - 1 - exponentBits; }
  int getExponentBias() const { return (1 << (exponentBits - 1)) - 1; }
  /// Values are packed into words of 32 bits.
  int64_t getValuesPerWord() const { return 32 / bits; }
  /// Whether the IR has an element type for it, so that activations can have
  /// it.
  bool isActivationType() const {
    return id == Codec::E4M3 || id == Codec::Int8;
  }

  /// What the low bits of `value` stand for, before a zero point and a scale.
  float decode(uint8_t value) const;
};

enum class ScaleType : uint8_t { BF16, F16, F32, E8M0, E4M3 };

struct ScaleTypeSpec {
  ScaleType id;
  /// That of the MLIR type.
  std::string_view name;
  /// For messages and reports.
  std::string_view label;
  int64_t bytes;
};

/// How activations get their scale.
enum class ScaleRule : uint8_t { Peak, PowerOfTwo, Static };

struct ScaleRuleSpec {
  ScaleRule id;
  std::string_view name;
};

const std::vector<CodecSpec> &listSpecs(Codec);
const std::vector<ScaleTypeSpec> &listSpecs(ScaleType);
const std::vector<ScaleRuleSpec> &listSpecs(ScaleRule);

/// A codec with its scales. The fields mean what they do in `#moe.quant`.
struct WeightFormat {
  /// As in `#moe.scaling`.
  struct Inputs {
    Codec codec;
    int64_t group = 0;
    ScaleRule scale = ScaleRule::Peak;

    bool operator==(const Inputs &other) const {
      return codec == other.codec && group == other.group &&
             scale == other.scale;
    }
  };

  Codec codec;
  ScaleType scales = ScaleType::F32;
  int64_t group = 0;
  int64_t rows = 1;
  bool hasZeros = false;
  /// Act-order: whether a table (`g_idx`) gives each column's group.
  bool isActOrder = false;
  std::optional<Inputs> inputs{};

  auto getFields() const {
    return std::tie(codec, scales, group, rows, hasZeros, isActOrder, inputs);
  }
  bool operator==(const WeightFormat &other) const {
    return getFields() == other.getFields();
  }

  const CodecSpec &getCodec() const { return getSpec(codec); }
  int64_t getGroupOf(int64_t column) const {
    return group ? column / group : 0;
  }
  /// Scales of e4m3 have too little range by themselves, so each row has a
  /// second one of f32, which is applied to its complete sum.
  bool hasSecondScales() const { return scales == ScaleType::E4M3; }
  /// Whether a row's one scale can wait until its sum is complete.
  bool scalesLast() const {
    return group == 0 && !hasZeros && !hasSecondScales();
  }

  /// As in "int4 with a scale of f16 for each 1 x 128, zero points".
  std::string describe() const;

  /// The format that `--quantize` calls `name`.
  static std::optional<WeightFormat> fromName(std::string_view name);
};

} // namespace moert

#endif // MOETARGET_WEIGHTCODEC_H
