//===- Formats.cpp - Which weights stay quantised -------------------------===//

#include "Steps.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;
using moert::WeightFormat;

std::optional<WeightFormat> importer::mergeFormats(const WeightFormat &a,
                                                   const WeightFormat &b) {
  WeightFormat merged[] = {a, b};
  for (WeightFormat &format : merged) {
    format.isActOrder = a.isActOrder || b.isActOrder;
    format.inputs = a.inputs == b.inputs ? a.inputs : std::nullopt;
    format.scales = a.scales == b.scales ? a.scales : moert::ScaleType::F32;
  }
  return merged[0] == merged[1] ? std::optional(merged[0]) : std::nullopt;
}

static bool readsHiddenValues(const Weight &weight) {
  return StringRef(weight.symbol).ends_with("down");
}

static void adjust(WeightFormat &format, const Weight &weight,
                   DType activationType) {
  // A part of a tensor starts where the one before it ends.
  if (weight.isQuantised && weight.numParts > 1)
    format.rows = weight.isInterleaved
                      ? 1
                      : std::gcd(format.rows, weight.shape.end()[-2]);
  if (activationType == DType::F32)
    format.inputs.reset();

  // A gated activation gives a few values far above the rest: with one scale
  // for 14,336 of them, int8 loses 3% of the result. Groups also fit an
  // epilogue.
  constexpr int64_t kHiddenGroup = 128;
  std::optional<WeightFormat::Inputs> &inputs = format.inputs;
  if (inputs && inputs->scale != ScaleRule::Static && !inputs->group &&
      readsHiddenValues(weight))
    inputs->group = kHiddenGroup;
}

/// A trained model's first token has one value thousands of times the rest. In
/// int8 that rounds all others of its group to zero, so tokens stay floats.
static WeightFormat chooseConversion(WeightFormat format,
                                     const Weight &weight) {
  if (format.inputs && format.inputs->codec == Codec::Int8 &&
      !readsHiddenValues(weight))
    format.inputs.reset();
  return format;
}

void importer::chooseFormats(std::vector<Weight> &weights,
                             const std::optional<WeightFormat> &conversion,
                             DType activationType) {
  for (Weight &weight : weights) {
    if (conversion && weight.isExpert && weight.role == Role::Projection)
      weight.format = chooseConversion(*conversion, weight);
    // What decides the routing, and a gate of one row, are small and
    // dequantised.
    if (weight.role != Role::Projection || weight.shape.end()[-2] == 1)
      weight.format.reset();
    if (weight.format) {
      weight.storedType = DType::F32;
      adjust(*weight.format, weight, activationType);
      if (!weight.format->inputs)
        llvm::erase_if(weight.views, [](const View &view) {
          return isInputScale(view.plane);
        });
    }
  }
}

moert::Status importer::addFp8Inputs(std::vector<Weight> &weights,
                                     DType activationType) {
  auto refuse = [](const char *why) {
    return moert::fail("the activations cannot be rounded to fp8, as ", why);
  };
  if (activationType == DType::F32)
    return refuse("those of f32 are never rounded");
  bool isAnyQuantised = false;
  for (Weight &weight : weights) {
    if (!weight.format || !weight.isExpert)
      continue;
    WeightFormat &format = *weight.format;
    if (format.inputs && format.inputs->codec != Codec::E4M3)
      return refuse("the format has int8 activations");
    if (format.codec == Codec::Int8 || format.isActOrder)
      return refuse("tensor cores cannot multiply them by weights of int8, or "
                    "with act-order");
    if (format.hasSecondScales())
      return refuse("an MMA of fp8 would span two groups of NVFP4");
    isAnyQuantised = true;
    format.inputs = format.inputs.value_or(WeightFormat::Inputs{Codec::E4M3});
    adjust(format, weight, activationType);
  }
  return isAnyQuantised ? moert::Status()
                        : refuse("the experts' weights are not quantised");
}

void importer::declareFormat(WeightOp op, const Weight &weight) {
  if (!weight.format)
    return;
  const WeightFormat &format = *weight.format;
  Builder b(op);
  op.setFormatAttr(b.getAttr<QuantAttr>(format));
  if (const auto &inputs = format.inputs)
    op.setInputsAttr(
        b.getAttr<ScalingAttr>(inputs->codec, inputs->group, inputs->scale));
}
