//===- StatedFormats.cpp - The formats that a lone config.json gives ------===//
//
// A checkpoint's tensors tell which projections are quantised. Without them,
// the configuration's lists of modules have to.
//
//===----------------------------------------------------------------------===//

#include "Steps.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;
using moert::ScaleType;
using moert::Scheme;
using moert::Status;

Status
importer::assumeFormats(std::vector<Weight> &weights, const Config &config,
                        const Settings &settings,
                        const std::optional<moert::Quantisation> &stated) {
  if (!stated)
    return config.has("expert_dtype")
               ? config.fail("'expert_dtype' needs a 'quantization_config'; "
                             "remove it if the experts are floats")
               : Status();
  const size_t blockLength = listBlocks(settings).front().size();
  const ScaleType ofModel = *moert::findByName<ScaleType>(
      nameOf(settings.dtype.value_or(DType::BF16)));
  for (Weight &weight : weights) {
    if (weight.role != Role::Projection || weight.shape.end()[-2] == 1)
      continue;
    const bool isRouted = weight.shape.size() == 3;
    MOE_ASSIGN(std::optional<Scheme> scheme,
               stated->findScheme(listModules(settings,
                                              weight.source.substr(blockLength),
                                              isRouted ? weight.symbol : ""),
                                  isRouted));
    if (!scheme)
      continue;
    weight.format = scheme->getFormat(weight.shape.back(),
                                      scheme->scales.value_or(ofModel));
    weight.isQuantised = true;
    weight.isTransposed &= scheme->method == Scheme::Method::Fp8 ||
                           scheme->method == Scheme::Method::Nvfp4;
  }
  return {};
}
