//===- WeightLayout.cpp - Where packed weights lie ------------------------===//

#include "MoeTarget/WeightLayout.h"

#include "MoeRuntime/Rounding.h"
#include "MoeTarget/Compression.h"

#include <numeric>

using namespace moert;
using Element = PlaneSpec::Element;

std::vector<int> WeightLayout::locateBits(const CodecSpec &codec,
                                          int64_t shift) const {
  const auto first = static_cast<int>(shift);
  std::vector<int> places(codec.bits);
  std::iota(places.begin(), places.end(), first);
  if (!scattersBits(codec))
    return places;
  const auto inPeriod = static_cast<int>(shift % getScatterPeriod(codec));
  places = codec.fragmentBits.at(fragment)[inPeriod / codec.bits];
  for (int &place : places)
    place += first - inPeriod;
  return places;
}

static bool hasStaticInputScale(const WeightFormat &format) {
  return format.inputs && format.inputs->scale == ScaleRule::Static;
}

const std::vector<PlaneSpec> &moert::listSpecs(Plane) {
  using Format = const WeightFormat &;
  static const std::vector<PlaneSpec> kPlanes{
      {Plane::Values, "values", Element::Value, [](Format) { return true; }},
      {Plane::Scales, "scales", Element::Scale,
       [](Format format) { return !format.scalesLast(); }},
      {Plane::Zeros, "zeros", Element::I8,
       [](Format format) { return format.hasZeros; }},
      {Plane::Groups, "groups", Element::I32,
       [](Format format) { return format.isActOrder; }},
      {Plane::RowScales, "row_scales", Element::Scale,
       [](Format format) { return format.scalesLast(); }},
      {Plane::SecondScales, "second_scales", Element::F32,
       [](Format format) { return format.hasSecondScales(); }},
      {Plane::InputScale, "input_scale", Element::F32, hasStaticInputScale},
      {Plane::LeastInputScale, "least_input_scale", Element::F32,
       hasStaticInputScale},
      {Plane::SlotInputScales, "slot_input_scales", Element::F32,
       hasStaticInputScale},
      {Plane::Escapes, "escapes", Element::I32, [](Format) { return false; }}};
  return kPlanes;
}

std::vector<int64_t> PackedWeight::getShape(Plane plane) const {
  const int64_t panels = divideUp(numRows, layout.rows / numProjections);
  const int64_t blocks = divideUp(depth, layout.depth);
  switch (plane) {
  case Plane::Escapes:
    return {numSlots, panels * blocks * compression::kBlockGroups,
            compression::kRecordWords};
  case Plane::Values:
    if (layout.isCompressed)
      return {numSlots, panels, blocks, compression::kBlockLines,
              compression::kRecordWords};
    return {numSlots, panels, blocks, layout.rows,
            layout.depth /
                (format ? format->getCodec().getValuesPerWord() : 1)};
  case Plane::Scales:
  case Plane::Zeros:
    return {numSlots, panels,
            format->getGroupOf((format->isActOrder ? wholeDepth : depth) - 1) +
                1 + layout.keepsPeaks(*format),
            layout.rows / layout.scaleRows};
  case Plane::Groups:
    return {numSlots, numProjections, depth};
  case Plane::RowScales:
  case Plane::SecondScales:
    return {numSlots, numProjections, numRows};
  case Plane::SlotInputScales:
    return {numSlots};
  case Plane::InputScale:
  case Plane::LeastInputScale:
    break;
  }
  return {1};
}

int64_t PackedWeight::getBytes(Plane plane, int64_t floatBytes) const {
  Element element = getSpec(plane).element;
  int64_t bytes = element == Element::I8 ? 1 : 4;
  if (element == Element::Scale)
    bytes = getSpec(format->scales).bytes;
  else if (element == Element::Value && !hasWords())
    bytes = floatBytes;
  for (int64_t size : getShape(plane))
    bytes *= size;
  return bytes;
}
