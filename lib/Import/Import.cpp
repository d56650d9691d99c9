//===- Import.cpp - From a Hugging Face model to the moe dialect ----------===//

#include "MoeDialect/Import/Import.h"

#include "MoeRuntime/Json.h"
#include "Steps.h"
#include "mlir/IR/Verifier.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;
using moert::Result;

static DType getExpertType(ArrayRef<Weight> weights) {
  const Weight *first = llvm::find_if(weights, [](const Weight &weight) {
    return weight.role == Role::Projection;
  });
  return first->isQuantised ? DType::BF16 : first->storedType;
}

static std::vector<int64_t>
listMoeLayers(Settings settings, const moert::TensorCatalog *checkpoint) {
  std::vector<int64_t> layers = settings.moeLayers;
  for (int64_t layer : settings.mtpLayers)
    if (settings.layer = layer; checkpoint && hasTensors(settings, *checkpoint))
      layers.push_back(layer);
  return layers;
}

moert::Status importer::verifyLayer(ModuleOp module, const std::string &name) {
  std::string message;
  ScopedDiagnosticHandler handler(
      module.getContext(), [&](Diagnostic &found) { message = found.str(); });
  if (failed(verify(module)))
    return moert::fail(name, ": the layer is not valid: ", message);
  return {};
}

Result<ImportedLayer> moe::importLayer(MLIRContext &context,
                                       const std::string &configPath,
                                       const moert::TensorCatalog *checkpoint,
                                       const ImportOptions &options) {
  if (options.dtype == DType::F64)
    return moert::fail("expected activations of bf16, f16 or f32, found f64");
  MOE_ASSIGN(Config config, options.config
                                ? Config::create(configPath, *options.config)
                                : Config::read(configPath));
  if (options.families) {
    MOE_ASSIGN(nlohmann::json families,
               readJsonFile(*options.families, moert::JsonSyntax::Strict));
    MOE_ASSIGN(config.families, moert::model::readUserFamilies(
                                    std::move(families), *options.families));
  }
  MOE_ASSIGN(Settings settings, readSettings(config, options.layer));
  MOE_ASSIGN(std::vector<Weight> weights, findWeights(settings, checkpoint));
  DType type =
      options.dtype.value_or(settings.dtype.value_or(getExpertType(weights)));
  MOE_ASSIGN(std::optional<moert::Quantisation> stated,
             options.config
                 ? moert::Quantisation::parse(configPath, *options.config)
                 : moert::Quantisation::read(configPath));
  if (stated && options.quantize)
    return config.fail("the model is quantised already; only an unquantised "
                       "one can be converted");
  if (!checkpoint)
    MOE_TRY(assumeFormats(weights, config, settings, stated));
  chooseFormats(weights, options.quantize, type);
  if (options.fp8Activations)
    MOE_TRY(addFp8Inputs(weights, type));
  if (options.inPlace && !checkpoint)
    return config.fail("there are no tensors to read in place");
  for (Weight &weight : weights)
    if (options.inPlace)
      MOE_TRY(viewFloats(weight, *checkpoint));
  Location loc = NameLoc::get(StringAttr::get(&context, configPath));
  OwningOpRef<ModuleOp> module = buildModule(loc, settings, weights, type);
  if (options.inPlace)
    MOE_TRY(declareParameters(*module, weights, *checkpoint));
  MOE_TRY(verifyLayer(*module, configPath));
  moert::Formula formula = getFormula(config, settings);
  // A layer that leaves its inputs as they are is right under any scheme.
  if (stated && llvm::any_of(weights, [](const Weight &weight) {
        return weight.format && weight.format->inputs;
      }))
    formula.push_back(getRounding(stated, settings));
  if (config.families)
    formula.push_back(recordFamilies(*config.families));
  return ImportedLayer{
      std::move(module),
      settings.layer,
      settings.modelType,
      std::move(formula),
      listMoeLayers(settings, checkpoint),
      {settings.family->tokenTypes, settings.family->takesImages}};
}
