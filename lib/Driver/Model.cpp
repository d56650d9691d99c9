//===- Model.cpp - A layer in logical ops, with its weights ---------------===//

#include "MoeDialect/Driver/Model.h"

#include "Dialect/Nesting.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeRuntime/ModuleImage.h"
#include "MoeRuntime/Quantisation.h"
#include "Runtime/Model/Settings.h"
#include "Transforms/Layer.h"
#include "Transforms/Manifest.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/FileSystem.h"

using namespace mlir;
using namespace mlir::moe::driver;
using moert::Checkpoint;
using moert::fail;
using moert::IdRange;
namespace fs = llvm::sys::fs;

namespace {
/// Gives a model its module, and any weights, from each kind of source.
struct SourceReader {
  Status operator()(const IrFile &source);
  Status operator()(const CheckpointFiles &source);
  Status operator()(const DescribedCheckpoint &source) {
    name = "config";
    return import(name, source.tensors.get(), source.options);
  }
  Status operator()(const DescribedExperts &source) {
    name = "experts";
    MOE_ASSIGN(model.module,
               moe::importExperts(context, source.experts, *source.tensors));
    return {};
  }

  Status import(const std::string &config, const moert::TensorCatalog *tensors,
                const moe::ImportOptions &options);

  MLIRContext &context;
  llvm::SourceMgr &sources;
  Model &model;
  /// What messages call the layer, and its weights.
  std::string name{};
  std::string weightsName{};
};
} // namespace

static Status checkExists(const std::string &path) {
  if (std::error_code error = fs::access(path, fs::AccessMode::Exist))
    return fail("cannot open ", path, ": ", error.message(),
                "; a model is a local path, and nothing is downloaded");
  return {};
}

static Result<std::unique_ptr<moert::TensorCatalog>>
openWeights(const std::string &path) {
  MOE_ASSIGN(auto checkpoint, Checkpoint::open(path));
  const std::string config = path + "/config.json";
  MOE_ASSIGN(auto tensors, decodeCheckpoint(std::move(checkpoint), config));
  return moert::model::numberMtpLayers(std::move(tensors), config);
}

Status SourceReader::operator()(const IrFile &source) {
  name = source.path;
  weightsName = source.weights;
  MOE_TRY(checkExists(name));
  auto text = llvm::MemoryBuffer::getFile(name);
  if (!text)
    return fail("cannot read ", name, ": ", text.getError().message());
  MOE_TRY(moe::checkNesting(**text));
  sources.AddNewSourceBuffer(std::move(*text), llvm::SMLoc());
  model.module = parseSourceFile<ModuleOp>(sources, &context);
  if (!model.module)
    return fail(name, " is not valid IR");
  if (!source.weights.empty()) {
    MOE_ASSIGN(model.weights, openWeights(source.weights));
  }
  return {};
}

Status SourceReader::operator()(const CheckpointFiles &source) {
  name = weightsName = source.path;
  MOE_TRY(checkExists(name));
  std::string config = name;
  std::unique_ptr<moert::TensorCatalog> weights;
  if (fs::is_directory(name)) {
    config += "/config.json";
    // The reader explains a broken link.
    if (!fs::exists(config) && !fs::is_symlink_file(config))
      return fail("cannot find ", config,
                  fs::is_directory(name + "/snapshots")
                      ? "; name a folder in snapshots/"
                      : "");
    if (source.needsWeights || Checkpoint::hasFilesIn(name)) {
      MOE_ASSIGN(weights, openWeights(name));
    }
  } else if (!StringRef(config).ends_with(".json")) {
    return fail(name, " is not a model: expected a checkpoint's folder, a "
                      "config.json or a .mlir file");
  }
  MOE_TRY(import(config, weights.get(), source.options));
  model.weights = std::move(weights);
  return {};
}

Status SourceReader::import(const std::string &config,
                            const moert::TensorCatalog *tensors,
                            const moe::ImportOptions &options) {
  MOE_ASSIGN(moe::ImportedLayer layer,
             moe::importLayer(context, config, tensors, options));
  model.module = std::move(layer.module);
  model.decoderLayer = layer.layer;
  model.formula = std::move(layer.formula);
  model.moeLayers = std::move(layer.moeLayers);
  model.modality = std::move(layer.modality);
  model.isConverted = options.quantize.has_value();
  return {};
}

static moert::Manifest::Tokens describe(const moe::Port &port) {
  return {port.name.str(), moe::toDType(cast<ShapedType>(port.type)),
          moe::getWidth(port.type)};
}

/// What the layer's own router chooses from, or 0.
static int64_t countChoices(func::FuncOp layer) {
  auto routes = layer.getOps<moe::RouteOp>();
  return routes.empty()
             ? 0
             : moe::getWidth((*routes.begin()).getLogits().getType());
}

/// For experts, -1 is no choice. A dispatch with a limit may leave some of the
/// router's `numChoices` out.
static IdRange getIdRange(Operation *user, int64_t numChoices) {
  if (auto lookup = dyn_cast<moe::LookupOp>(user))
    return {0, cast<ShapedType>(
                   moe::lookupWeight(user, lookup.getWeightAttr()).getType())
                   .getDimSize(0)};
  if (auto route = dyn_cast<moe::RouteOp>(user))
    return {-1, moe::getWidth(route.getLogits().getType())};
  if (auto dispatch = dyn_cast<moe::DispatchOp>(user))
    return {-1, std::max(dispatch.getRows().getType().getNumGroups(),
                         dispatch.getLimit() ? numChoices : 0)};
  return {};
}

/// What all of its users can make sense of.
static IdRange findIdRange(Value ids, int64_t numChoices = 0) {
  IdRange common;
  for (Operation *user : ids.getUsers()) {
    IdRange own = getIdRange(user, numChoices);
    common = {std::max(common.least, own.least),
              std::min(common.limit, own.limit)};
  }
  return common;
}

static Status checkTables(func::FuncOp layer, const std::string &name,
                          const moert::TensorSource &weights) {
  for (moe::LookupOp lookup : layer.getOps<moe::LookupOp>()) {
    moe::WeightOp table = moe::lookupWeight(lookup, lookup.getWeightAttr());
    Status status =
        checkTable(weights, table.getSourceName().str(),
                   cast<ShapedType>(table.getType()).getShape().vec(),
                   findIdRange(lookup.getResult()));
    if (!status.ok())
      return fail(name, ": ", status.error().message);
  }
  return {};
}

static void describeLayer(func::FuncOp layer, int64_t numChoices,
                          Model &model) {
  for (const moe::Port &port : moe::listPorts(layer))
    (port.isResult ? model.outputs : model.inputs).push_back(describe(port));
  for (Value argument : layer.getArguments())
    model.idRanges.push_back(findIdRange(argument, numChoices));
  model.maxTokens = moe::getMaxTokens(layer).value_or(0);
  if (auto all = layer.getOps<moe::DispatchOp>(); !all.empty()) {
    moe::DispatchOp dispatch = *all.begin();
    model.numExperts = dispatch.getRows().getType().getNumGroups();
    if (auto route = dispatch.getIds().getDefiningOp<moe::RouteOp>();
        route && route.getGroups())
      model.numGroups = route.getGroupsAttr().getCount();
  }
}

/// Refuses what only passes add: a run would lack the data that goes with it.
static Status checkIsAsStated(ModuleOp layer, const std::string &name) {
  if (layer->hasAttr(moe::kMeshAttrName))
    return fail(name, " is one rank's layer; give the whole layer, and the "
                      "number of ranks");
  for (moe::WeightOp weight : layer.getOps<moe::WeightOp>())
    if (weight.getPlaced() || weight.getState())
      return fail(name, " has the placed or state weight @",
                  weight.getSymName().str(),
                  "; give the layer without it, and a placement");
  return {};
}

static Status runPass(ModuleOp module, std::unique_ptr<Pass> pass,
                      const char *failure) {
  PassManager passes(module.getContext());
  passes.addPass(std::move(pass));
  return succeeded(passes.run(module)) ? Status() : fail(failure);
}

Result<Model> moe::driver::loadModel(MLIRContext &context,
                                     llvm::SourceMgr &sources,
                                     const ModelRequest &request) {
  Model model;
  SourceReader reader{context, sources, model};
  MOE_TRY(std::visit(reader, request.source));
  ModuleOp module = *model.module;
  func::FuncOp layer = findLayerFunction(module);
  if (!layer)
    return fail(reader.name, " does not hold a layer");
  MOE_TRY(checkIsAsStated(module, reader.name));
  const int64_t numChoices = countChoices(layer);
  model.isExpertsOnly = request.expertsOnly;
  if (request.expertsOnly)
    MOE_TRY(runPass(module, createMoeExtractExperts(),
                    "cannot keep only the layer's experts"));
  if (model.weights)
    MOE_TRY(checkTables(layer, reader.weightsName, *model.weights));

  model.numOwnInputs = layer.getNumArguments();
  model.numOwnOutputs = layer.getNumResults();
  if (request.routing.giveIds || !request.routing.outputs.empty())
    MOE_TRY(runPass(module, createMoeExposeRouting(request.routing),
                    "cannot expose the layer's routing"));
  describeLayer(layer, numChoices, model);

  model.hasRandomWeights = !model.weights;
  if (model.hasRandomWeights)
    model.weights = moert::makeRandomSource(request.seed, model.numExperts);
  return model;
}

std::string moe::driver::describeCode(const Model &model) {
  OwningOpRef<ModuleOp> copy = model.module.get().clone();
  for (WeightOp weight : copy->getOps<WeightOp>())
    if (auto name = moert::renumberTensor(weight.getSourceName().str(), 0);
        name.ok())
      weight.setSource(*name);
  std::string text;
  llvm::raw_string_ostream stream(text);
  copy->print(stream);
  // They decide which configurations a module can read.
  for (const moert::Setting &setting : model.formula)
    if (setting.name == moert::model::kFamiliesSetting)
      stream << setting.value;
  return text;
}
