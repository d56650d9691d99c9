//===- WeightCodec.cpp - How quantised weights are encoded ----------------===//

#include "MoeTarget/WeightCodec.h"

#include <cmath>

using namespace moert;

const std::vector<CodecSpec> &moert::listSpecs(Codec) {
  using Kind = CodecSpec::Kind;
  static const std::vector<CodecSpec> kCodecs{
      {Codec::E4M3, "e4m3", Kind::Float, /*bits=*/8, /*peak=*/448,
       /*zeroPoint=*/0, /*exponentBits=*/4, /*hasNan=*/true},
      {Codec::Int8, "int8", Kind::Signed, /*bits=*/8, /*peak=*/127},
      {Codec::Int4, "int4", Kind::Unsigned, /*bits=*/4, /*peak=*/7.5,
       /*zeroPoint=*/8},
      // In pairs, three of four values reach a bf16 by one shift. In bytes, the
      // magnitudes lie where a byte permutation takes its selectors, and the
      // signs on top of their bytes. Stored modules rely on these places.
      {Codec::E2M1,
       "e2m1",
       Kind::Float,
       /*bits=*/4,
       /*peak=*/6,
       /*zeroPoint=*/0,
       /*exponentBits=*/2,
       /*hasNan=*/false,
       {{2, {{6, 7, 8, 15}, {3, 4, 5, 12}, {0, 1, 2, 9}, {10, 11, 13, 14}}},
        {4,
         {{0, 1, 2, 7},
          {16, 17, 18, 3},
          {4, 5, 6, 15},
          {20, 21, 22, 11},
          {8, 9, 10, 23},
          {24, 25, 26, 19},
          {12, 13, 14, 31},
          {28, 29, 30, 27}}}}}};
  return kCodecs;
}

const std::vector<ScaleTypeSpec> &moert::listSpecs(ScaleType) {
  static const std::vector<ScaleTypeSpec> kTypes{
      {ScaleType::BF16, "bf16", "bf16", 2},
      {ScaleType::F16, "f16", "f16", 2},
      {ScaleType::F32, "f32", "f32", 4},
      {ScaleType::E8M0, "f8E8M0FNU", "e8m0", 1},
      {ScaleType::E4M3, "f8E4M3FN", "e4m3", 1}};
  return kTypes;
}

const std::vector<ScaleRuleSpec> &moert::listSpecs(ScaleRule) {
  static const std::vector<ScaleRuleSpec> kRules{
      {ScaleRule::Peak, "peak"},
      {ScaleRule::PowerOfTwo, "power_of_two"},
      {ScaleRule::Static, "static"}};
  return kRules;
}

float CodecSpec::decode(uint8_t value) const {
  const int signBit = 1 << (bits - 1);
  const int magnitude = value & (signBit - 1);
  const int sign = value & signBit;
  if (kind != Kind::Float)
    return float(kind == Kind::Signed ? magnitude - sign : magnitude + sign);
  if (hasNan && magnitude == signBit - 1)
    return NAN;
  const int one = 1 << getMantissaBits();
  const int exponent = magnitude / one;
  float size =
      std::ldexp(float(magnitude % one + (exponent ? one : 0)),
                 std::max(exponent, 1) - getExponentBias() - getMantissaBits());
  return sign ? -size : size;
}

std::string WeightFormat::describe() const {
  std::string text(getName(codec));
  text.append(" with a scale of ").append(getSpec(scales).label);
  text += " for each ";
  text += group ? std::to_string(rows) + " x " + std::to_string(group) : "row";
  return text + (hasZeros ? ", zero points" : "") +
         (isActOrder ? ", act-order" : "");
}

std::optional<WeightFormat> WeightFormat::fromName(std::string_view name) {
  constexpr int64_t kGroup = 128;
  if (name == "fp8")
    return WeightFormat{Codec::E4M3,
                        ScaleType::F32,
                        kGroup,
                        kGroup,
                        false,
                        false,
                        Inputs{Codec::E4M3, kGroup}};
  WeightFormat format{Codec::Int4, ScaleType::BF16, kGroup};
  if (name == "w4a16")
    return format;
  if (name == "int8")
    format = {Codec::Int8};
  else if (name != "w4a8")
    return std::nullopt;
  format.inputs = Inputs{Codec::Int8, kGroup};
  return format;
}
