//===- Model.cpp - The layer that the command line names ------------------===//

#include "Model.h"

#include "MoeDialect/Import/Import.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeRuntime/Checkpoint.h"
#include "Transforms/Layer.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/FileSystem.h"

using namespace mlir;
using namespace moerun;
using moert::Checkpoint;
using moert::DType;
using moert::fail;
namespace fs = llvm::sys::fs;

static Status parseLayer(MLIRContext &context, llvm::SourceMgr &sources,
                         const Options &options, Model &model) {
  if (options.layer)
    return fail("--layer is for checkpoints; ", options.model, " is one layer");
  auto text = llvm::MemoryBuffer::getFile(options.model);
  if (!text)
    return fail("cannot read ", options.model, ": ", text.getError().message());
  sources.AddNewSourceBuffer(std::move(*text), llvm::SMLoc());
  model.module = parseSourceFile<ModuleOp>(sources, &context);
  if (!model.module)
    return fail(options.model, " is not valid IR");
  if (!options.weights.empty()) {
    MOE_ASSIGN(model.weights, Checkpoint::open(options.weights));
  }
  return {};
}

static Status importLayer(MLIRContext &context, const Options &options,
                          Model &model) {
  if (!options.weights.empty())
    return fail("--weights is for a .mlir model; for a checkpoint, name its "
                "folder");
  std::string config = options.model;
  std::unique_ptr<Checkpoint> checkpoint;
  if (fs::is_directory(options.model)) {
    config += "/config.json";
    if (!fs::exists(config))
      return fail("cannot find ", config);
    // Emitting needs no weights, but follows their layout if they are there.
    auto opened = Checkpoint::open(options.model);
    if (opened.ok())
      checkpoint = std::move(*opened);
    else if (options.emit == Level::None && !options.onlyPlans())
      return opened.error();
  } else if (!StringRef(config).ends_with(".json")) {
    return fail(options.model, " is not a model: expected a checkpoint's "
                               "folder, a config.json or a .mlir file");
  }
  MOE_ASSIGN(moe::ImportedLayer layer,
             moe::importLayer(context, config, checkpoint.get(),
                              {options.layer, options.dtype}));
  model.module = std::move(layer.module);
  model.weights = std::move(checkpoint);
  return {};
}

static moert::Manifest::Tokens describe(Type tokens) {
  Type element = moe::getElementType(tokens);
  DType narrow = element.isBF16() ? DType::BF16 : DType::F16;
  return {element.isF32() ? DType::F32 : narrow, moe::getWidth(tokens)};
}

Result<Model> moerun::loadModel(MLIRContext &context, llvm::SourceMgr &sources,
                                const Options &options) {
  if (std::error_code error = fs::access(options.model, fs::AccessMode::Exist))
    return fail("cannot open ", options.model, ": ", error.message());
  Model model;
  bool isIr = StringRef(options.model).ends_with(".mlir") &&
              !fs::is_directory(options.model);
  MOE_TRY(isIr ? parseLayer(context, sources, options, model)
               : importLayer(context, options, model));

  func::FuncOp layer = moe::findLayerFunction(*model.module);
  if (!layer)
    return fail(options.model, " does not hold a layer");
  if (model.module.get()->hasAttr(moe::kMeshAttrName))
    return fail(options.model,
                " is one rank's layer; give the whole layer and --ranks");
  model.input = describe(layer.getArgumentTypes()[0]);
  model.output = describe(layer.getResultTypes()[0]);
  model.maxTokens = moe::getMaxTokens(layer).value_or(0);
  if (options.dtype && *options.dtype != model.input.type)
    return fail("--dtype ", moert::nameOf(*options.dtype), " differs from the ",
                moert::nameOf(model.input.type), " that ", options.model,
                " states; change the types there");

  model.hasRandomWeights = !model.weights;
  if (model.hasRandomWeights)
    model.weights = moert::makeRandomSource(options.seed);
  return model;
}
