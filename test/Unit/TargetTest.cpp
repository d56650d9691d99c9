//===- TargetTest.cpp - The tables of GPUs, codecs and layouts ------------===//

#include "MoeTarget/GpuSpec.h"
#include "MoeTarget/WeightLayout.h"

#include <cmath>
#include <gtest/gtest.h>
#include <set>

using namespace moert;

using Sizes = std::vector<int64_t>;

static std::string_view nameFor(int capability) {
  const GpuArch *arch = chooseGpuArch({capability});
  return arch ? arch->name : "none";
}

TEST(GpuSpec, ChoosesTheBestArchThatAGpuRuns) {
  EXPECT_EQ(nameFor(90), "sm_90a");
  for (int capability : {75, 80, 86, 89, 100, 120})
    EXPECT_EQ(nameFor(capability), "sm_" + std::to_string(capability));
  EXPECT_EQ(nameFor(87), "sm_86");
  EXPECT_EQ(nameFor(103), "sm_100");
  EXPECT_EQ(nameFor(121), "sm_120");
  EXPECT_EQ(nameFor(150), "sm_120");
  // It has sm_100's instructions, but not its shared memory.
  EXPECT_EQ(chooseGpuArch({110, 20, /*sharedBytes=*/102400})->name, "sm_89");
  for (int capability : {0, 61, 70, 72})
    EXPECT_EQ(nameFor(capability), "none") << capability;
}

TEST(GpuSpec, FindsAnArchByItsNameOrItsLabel) {
  ASSERT_NE(findGpuArch("sm_75"), nullptr);
  EXPECT_EQ(findGpuArch("gpu"), findGpuArch("sm_75"));
  EXPECT_EQ(findGpuArch("sm_90a"), &getDefaultGpuArch());
  for (const char *name : {"", "cpu", "sm_90", "h100"})
    EXPECT_EQ(findGpuArch(name), nullptr) << name;
  EXPECT_TRUE(findGpuArch("sm_90a")->has(GpuFeature::Pdl));
  EXPECT_FALSE(findGpuArch("sm_75")->has(GpuFeature::Pdl));
}

TEST(GpuSpec, KnowsAGpuByItsFigures) {
  auto identify = [](int capability, int processors, int memoryGbps) {
    const GpuDevice *row =
        identifyGpu({capability, processors, 0, 0, 0, memoryGbps});
    return row ? row->name : "unknown";
  };
  EXPECT_EQ(identify(90, 132, 3352), "h100");
  EXPECT_EQ(identify(90, 132, 4814), "h200");
  EXPECT_EQ(identify(89, 128, 1008), "rtx-4090");
  // An A100 of 40 GB, and an H100 for PCIe.
  EXPECT_EQ(identify(80, 108, 1555), "unknown");
  EXPECT_EQ(identify(90, 114, 2039), "unknown");
}

TEST(GpuSpec, RowsReferToRows) {
  for (const GpuArch &arch : listGpuArchs()) {
    EXPECT_NE(findGpuDevice(arch.referenceDevice), nullptr) << arch.name;
    // No earlier row hides it.
    EXPECT_EQ(chooseGpuArch({arch.capability}), &arch) << arch.name;
  }
  for (const GpuDevice &device : listGpuDevices())
    EXPECT_NE(findGpuArch(device.arch), nullptr) << device.name;
}

TEST(Table, FindsEveryCaseByItsName) {
  for (const CodecSpec &codec : listSpecs(Codec()))
    EXPECT_EQ(findByName<Codec>(getName(codec.id)), codec.id);
  for (const PlaneSpec &plane : listSpecs(Plane()))
    EXPECT_EQ(findByName<Plane>(getName(plane.id)), plane.id);
  EXPECT_EQ(findByName<Codec>("E4M3"), std::nullopt);
  EXPECT_EQ(joinNames<ScaleRule>(), "peak, power_of_two, static");
}

/// Also checks that the top bit negates each magnitude, zero included.
static void expectMagnitudes(Codec id, const std::vector<float> &magnitudes) {
  const CodecSpec &codec = getSpec(id);
  for (size_t bits = 0; bits < magnitudes.size(); ++bits) {
    float negative = codec.decode(bits | 1 << (codec.bits - 1));
    EXPECT_EQ(codec.decode(bits), magnitudes[bits]) << bits;
    EXPECT_EQ(negative, -magnitudes[bits]) << bits;
    EXPECT_FALSE(std::signbit(codec.decode(bits))) << bits;
    EXPECT_TRUE(std::signbit(negative)) << bits;
  }
  EXPECT_EQ(codec.peak, magnitudes.back());
}

/// OCP Microscaling Formats: FP4 has neither infinities nor NaN.
TEST(Codec, DecodesE2M1) {
  expectMagnitudes(Codec::E2M1, {0, 0.5, 1, 1.5, 2, 3, 4, 6});
}

/// OCP 8-bit Floating Point: the bias is 7, and only S.1111.111 is NaN.
TEST(Codec, DecodesE4M3) {
  std::vector<float> magnitudes;
  for (float eighths : {0.F, 1.F, 2.F, 3.F, 4.F, 5.F, 6.F, 7.F})
    magnitudes.push_back(eighths / 8 / 64);
  for (float power : {1.F / 64, 1.F / 32, 1.F / 16, 0.125F, 0.25F, 0.5F, 1.F,
                      2.F, 4.F, 8.F, 16.F, 32.F, 64.F, 128.F, 256.F})
    for (float significand :
         {1.F, 1.125F, 1.25F, 1.375F, 1.5F, 1.625F, 1.75F, 1.875F})
      magnitudes.push_back(power * significand);
  magnitudes.pop_back();
  expectMagnitudes(Codec::E4M3, magnitudes);

  const CodecSpec &codec = getSpec(Codec::E4M3);
  EXPECT_EQ(codec.decode(0x01), 0.001953125F);
  EXPECT_EQ(codec.decode(0x38), 1);
  EXPECT_EQ(codec.decode(0x7e), 448);
  EXPECT_TRUE(std::isnan(codec.decode(0x7f)));
  EXPECT_TRUE(std::isnan(codec.decode(0xff)));
}

TEST(Codec, DecodesIntegers) {
  for (int value = -128; value < 128; ++value)
    EXPECT_EQ(getSpec(Codec::Int8).decode(static_cast<uint8_t>(value)), value);
  for (int value = 0; value < 16; ++value)
    EXPECT_EQ(getSpec(Codec::Int4).decode(value), value);
  EXPECT_EQ(getSpec(Codec::Int4).zeroPoint, 8);
}

TEST(Codec, IgnoresTheBitsAboveAValue) {
  EXPECT_EQ(getSpec(Codec::Int4).decode(0xf3), 3);
  EXPECT_EQ(getSpec(Codec::E2M1).decode(0xf3), 1.5);
}

/// The places in memory of the bits of one block's values.
static std::set<int64_t> locateAllBits(const WeightLayout &layout,
                                       const CodecSpec &codec, int64_t block) {
  std::set<int64_t> places;
  int64_t wordsPerRow = layout.depth / codec.getValuesPerWord();
  for (int64_t row = 0; row < layout.rows; ++row)
    for (int64_t column = 0; column < layout.depth; ++column) {
      auto at = layout.locateValue(row, block * layout.depth + column, &codec);
      EXPECT_EQ(at.block, block);
      EXPECT_LT(at.element, wordsPerRow);
      for (int bit : layout.locateBits(codec, at.shift)) {
        EXPECT_TRUE(bit >= 0 && bit < 32) << bit;
        places.insert((at.row * wordsPerRow + at.element) * 32 + bit);
      }
    }
  return places;
}

TEST(WeightLayout, GivesEveryBitOfABlockItsOwnPlace) {
  for (const CodecSpec &codec : listSpecs(Codec()))
    for (int64_t fragment : {0, 2, 4}) {
      SCOPED_TRACE(testing::Message() << codec.name << ", " << fragment);
      WeightLayout layout{kFragmentBlockRows,
                          kFragmentBlockWords * codec.getValuesPerWord(),
                          /*interleave=*/8, fragment};
      std::set<int64_t> places = locateAllBits(layout, codec, /*block=*/3);
      int64_t numBits = layout.rows * layout.depth * codec.bits;
      ASSERT_EQ(static_cast<int64_t>(places.size()), numBits);
      EXPECT_EQ(*places.begin(), 0);
      EXPECT_EQ(*places.rbegin(), numBits - 1);
    }
}

TEST(WeightLayout, FindsTheValueThatItHasLocated) {
  for (const CodecSpec &codec : listSpecs(Codec()))
    for (int64_t fragment : {0, 2, 4}) {
      SCOPED_TRACE(testing::Message() << codec.name << ", " << fragment);
      WeightLayout layout{kFragmentBlockRows,
                          kFragmentBlockWords * codec.getValuesPerWord(),
                          /*interleave=*/8, fragment};
      for (int64_t at = 0; at < layout.rows * layout.depth; ++at) {
        auto place =
            layout.locateValue(at / layout.depth, at % layout.depth, &codec);
        auto found =
            layout.findValue(place.row, place.element, place.shift, &codec);
        ASSERT_EQ(found.row * layout.depth + found.column, at);
      }
    }
}

TEST(WeightLayout, FindsTheRowThatItHasLocated) {
  WeightLayout layout{/*rows=*/96, /*depth=*/1, /*interleave=*/24};
  for (int64_t projection : {0, 1})
    for (int64_t row = 0; row < 200; ++row) {
      auto found = layout.findRow(layout.locateRow(row, projection, 2), 2);
      ASSERT_EQ((Sizes{found.projection, found.row}), (Sizes{projection, row}));
    }
}

TEST(WeightLayout, KeepsFloatsInOrder) {
  WeightLayout layout{/*rows=*/64, /*depth=*/32, /*interleave=*/8};
  auto at = layout.locateValue<int64_t>(5, 70, nullptr);
  EXPECT_EQ((Sizes{at.block, at.row, at.element}), (Sizes{2, 5, 6}));
}

TEST(WeightLayout, AlternatesProjectionsInRuns) {
  WeightLayout layout{/*rows=*/64, /*depth=*/64, /*interleave=*/8};
  auto locate = [&](int64_t row, int64_t projection, int64_t numProjections) {
    auto at = layout.locateRow(row, projection, numProjections);
    return Sizes{at.panel, at.row};
  };
  EXPECT_EQ(locate(7, 0, 2), (Sizes{0, 7}));
  EXPECT_EQ(locate(0, 1, 2), (Sizes{0, 8}));
  EXPECT_EQ(locate(8, 0, 2), (Sizes{0, 16}));
  EXPECT_EQ(locate(33, 1, 2), (Sizes{1, 9}));
  EXPECT_EQ(locate(70, 0, 1), (Sizes{1, 6}));
}

/// Three slots of two projections, each 100 x 200 of a whole depth of 400.
static PackedWeight makeWeight(const WeightLayout &layout,
                               const std::optional<WeightFormat> &format) {
  return {layout, format, 3, 2, 100, 200, 400};
}

static std::string listPlanes(const PackedWeight &weight) {
  std::string names;
  for (const PlaneSpec &plane : listSpecs(Plane()))
    if (weight.has(plane.id))
      names.append(names.empty() ? "" : " ").append(plane.name);
  return names;
}

TEST(PackedWeight, PadsFloatsToWholeBlocks) {
  PackedWeight weight = makeWeight({64, 64, 8}, std::nullopt);
  EXPECT_EQ(listPlanes(weight), "values");
  EXPECT_EQ(weight.getShape(Plane::Values), (Sizes{3, 4, 4, 64, 64}));
  EXPECT_EQ(weight.getBytes(Plane::Values, 2), 3 * 4 * 4 * 64 * 64 * 2);
}

TEST(PackedWeight, HasAScaleAndAZeroForEachGroup) {
  WeightFormat format{Codec::Int4, ScaleType::F16, /*group=*/32};
  format.hasZeros = true;
  PackedWeight weight = makeWeight({64, 64, 8, /*fragment=*/2}, format);
  EXPECT_EQ(listPlanes(weight), "values scales zeros");
  EXPECT_EQ(weight.getShape(Plane::Values), (Sizes{3, 4, 4, 64, 8}));
  EXPECT_EQ(weight.getShape(Plane::Scales), (Sizes{3, 4, 7, 64}));
  EXPECT_EQ(weight.getShape(Plane::Zeros), (Sizes{3, 4, 7, 64}));
  EXPECT_EQ(weight.getBytes(Plane::Values, 2), 3 * 4 * 4 * 64 * 8 * 4);
  EXPECT_EQ(weight.getBytes(Plane::Scales, 4), 3 * 4 * 7 * 64 * 2);
  EXPECT_EQ(weight.getBytes(Plane::Zeros, 4), 3 * 4 * 7 * 64);
}

TEST(PackedWeight, KeepsTheGroupsOfAllRanksWithActOrder) {
  WeightFormat format{Codec::Int4, ScaleType::F16, /*group=*/32};
  format.isActOrder = true;
  PackedWeight weight = makeWeight({64, 64, 8, /*fragment=*/2}, format);
  EXPECT_EQ(listPlanes(weight), "values scales groups");
  EXPECT_EQ(weight.getShape(Plane::Scales), (Sizes{3, 4, 13, 64}));
  EXPECT_EQ(weight.getShape(Plane::Groups), (Sizes{3, 2, 200}));
}

TEST(PackedWeight, KeepsASharedScaleOnce) {
  PackedWeight weight =
      makeWeight({64, 128, 8, /*fragment=*/0, /*scaleRows=*/8},
                 WeightFormat::fromName("fp8"));
  EXPECT_EQ(listPlanes(weight), "values scales");
  EXPECT_EQ(weight.getShape(Plane::Values), (Sizes{3, 4, 2, 64, 32}));
  EXPECT_EQ(weight.getShape(Plane::Scales), (Sizes{3, 4, 2, 8}));
}

TEST(PackedWeight, HasRowScalesAndStaticInputScales) {
  WeightFormat format{Codec::E4M3};
  format.inputs = WeightFormat::Inputs{Codec::E4M3, 0, ScaleRule::Static};
  PackedWeight weight = makeWeight({64, 128, 8}, format);
  EXPECT_EQ(listPlanes(weight), "values row_scales input_scale "
                                "least_input_scale slot_input_scales");
  EXPECT_EQ(weight.getShape(Plane::RowScales), (Sizes{3, 2, 100}));
  EXPECT_EQ(weight.getShape(Plane::InputScale), Sizes{1});
  EXPECT_EQ(weight.getShape(Plane::LeastInputScale), Sizes{1});
  EXPECT_EQ(weight.getShape(Plane::SlotInputScales), Sizes{3});
}
