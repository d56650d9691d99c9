//===- StackedExperts.cpp - A layer from tensors, with no configuration ---===//

#include "MoeRuntime/TensorFile.h"
#include "Steps.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;
using moert::fail;
using moert::Result;
using moert::Shape;
using moert::Status;
using moert::StoredTensor;
using moert::TensorCatalog;

namespace {
/// What a configuration would say.
struct Description {
  /// Its defaults are those of plain experts under a softmax router.
  std::shared_ptr<moert::model::Family> family =
      std::make_shared<moert::model::Family>();
  Settings settings;
  /// The experts that ids count, which an `expert_map` may make more.
  int64_t numChoosable = 0;
  bool isGated = false;
  DType type = DType::BF16;
};
} // namespace

static Status readSizes(const StackedExperts &experts,
                        const TensorCatalog &tensors, Description &into) {
  MOE_ASSIGN(StoredTensor gateUp, tensors.describe("gate_up"));
  MOE_ASSIGN(StoredTensor down, tensors.describe("down"));
  into.type = experts.dtype.value_or(experts.format ? DType::BF16 : down.type);
  Shape inward = gateUp.shape;
  Shape outward = down.shape;
  if (experts.format) {
    MOE_ASSIGN(inward, getUnpackedShape(*experts.format, "gate_up", gateUp));
    MOE_ASSIGN(outward, getUnpackedShape(*experts.format, "down", down));
  }
  if (inward.size() == 3 && outward.size() == 3) {
    if (experts.isTransposed) {
      std::swap(inward[1], inward[2]);
      std::swap(outward[1], outward[2]);
    }
    Settings &s = into.settings;
    s.numExperts = outward[0];
    s.hiddenSize = outward[1];
    s.expertWidth = outward[2];
    into.isGated = inward[1] != s.expertWidth;
    if (inward ==
        Shape{s.numExperts, (1 + into.isGated) * s.expertWidth, s.hiddenSize})
      return {};
  }
  return fail("expected gate_up as [experts, 2 * width, hidden] or [experts, "
              "width, hidden], and down as [experts, hidden, width], found ",
              moert::formatShape(gateUp.shape), " and ",
              moert::formatShape(down.shape),
              experts.format ? ", once their values are unpacked" : "");
}

static Status readRouting(const StackedRouting &routing, Description &into) {
  using moert::model::Scoring;
  Settings &settings = into.settings;
  const Scoring known[] = {Scoring::Softmax, Scoring::Sigmoid,
                           Scoring::SqrtSoftplus};
  const Scoring *scoring = llvm::find_if(
      known, [&](Scoring one) { return routing.scoring == nameOf(one); });
  if (scoring == std::end(known))
    return fail(
        "expected the scoring softmax, sigmoid or sqrtsoftplus, found '",
        routing.scoring, "'");
  settings.scoring = *scoring;
  settings.normalize = routing.normalize;
  settings.scale = static_cast<float>(routing.scale);
  into.family->routing.ranksGroupsByTwo = routing.ranksGroupsByTwo;
  if (settings.topK > into.numChoosable)
    return fail("expected top_k to be from 1 to ", into.numChoosable,
                ", found ", settings.topK);
  // The dialect checks them. Keeping every group restricts nothing.
  if (routing.numKeptGroups != routing.numGroups)
    settings.groups = {routing.numGroups, routing.numKeptGroups};
  return {};
}

static Result<Description> describe(const StackedExperts &experts,
                                    const TensorCatalog &tensors) {
  Description description;
  description.family->routing.weighsInput = experts.weighsInput;
  Settings &settings = description.settings;
  settings.family = description.family;
  settings.topK = experts.topK;
  MOE_ASSIGN(settings.activation, findActivation(experts.activation));
  MOE_TRY(readSizes(experts, tensors, description));
  description.numChoosable = settings.numExperts;
  if (tensors.contains("expert_map")) {
    MOE_ASSIGN(StoredTensor map, tensors.describe("expert_map"));
    if (map.shape.size() != 1 || map.shape[0] < 1 || map.shape[0] > kMaxExperts)
      return fail("expected expert_map as one dimension of 1 to ", kMaxExperts,
                  " experts, found ", moert::formatShape(map.shape));
    description.numChoosable = map.shape[0];
  }
  // A rank of the caller's may have fewer experts than a token chooses.
  int64_t most = experts.storage == Storage::Loaded ? description.numChoosable
                                                    : kMaxExperts;
  if (experts.topK < 1 || experts.topK > most)
    return fail("expected top_k to be from 1 to ", most, ", found ",
                experts.topK);
  if (experts.routing)
    MOE_TRY(readRouting(*experts.routing, description));
  if (experts.function)
    MOE_TRY(checkFunction(*experts.function, 1 + description.isGated));
  if (experts.format &&
      (experts.quantize || experts.storage == Storage::Loaded ||
       experts.isTransposed))
    return fail("expected a format only for parameters that are not to be "
                "quantised again");
  if (experts.quantize && experts.storage == Storage::InPlace)
    return fail("weights in place cannot be quantised; have them packed");
  if (!experts.combines && experts.topK * settings.hiddenSize > kMaxWidth)
    return fail("expected an uncombined output of at most ", kMaxWidth,
                " values for a token");
  return description;
}

static Status checkLimits(const Description &description) {
  if (!llvm::is_contained({DType::BF16, DType::F16, DType::F32},
                          description.type))
    return fail("expected weights of bf16, f16 or f32, found ",
                moert::nameOf(description.type));
  const Settings &s = description.settings;
  if (s.numExperts > kMaxExperts)
    return fail("expected at most ", kMaxExperts, " experts, found ",
                s.numExperts);
  for (int64_t width : {s.hiddenSize, s.expertWidth})
    if (width < 1 || width > kMaxWidth)
      return fail("expected widths from 1 to ", kMaxWidth, ", found ", width);
  return {};
}

static std::vector<Weight> listWeights(const StackedExperts &experts,
                                       const Description &description,
                                       const TensorCatalog &tensors) {
  const Settings &s = description.settings;
  const int64_t all = description.numChoosable;
  MlpNames names{description.isGated ? "gate_up" : "", "gate_up", "down",
                 experts.isTransposed, experts.isInterleaved};
  std::vector<Weight> weights;
  if (experts.routing) {
    weights = {{"router", Role::Router, {all, s.hiddenSize}, "router"},
               {"correction", Role::Vector, {all}, "correction"}};
    if (tensors.contains("router"))
      weights.push_back({"router_bias", Role::Vector, {all}, "router_bias"});
  }
  weights.push_back({"expert_map", Role::Table, {all, 1}, "expert_map"});
  llvm::append_range(weights,
                     listMlp("", "", names,
                             {s.numExperts, s.expertWidth, s.hiddenSize},
                             /*hasBiases=*/true));
  // All but the matrices are optional.
  llvm::erase_if(weights, [&](const Weight &weight) {
    return !tensors.contains(weight.source);
  });
  return weights;
}

static Status readStorage(std::vector<Weight> &weights,
                          const StackedExperts &experts, DType type,
                          const TensorCatalog &tensors) {
  std::vector<std::string> unused = tensors.getNames("");
  for (Weight &weight : weights) {
    llvm::erase(unused, weight.source);
    bool isMatrix = weight.role == Role::Projection;
    weight.isCompact = isMatrix && experts.storage == Storage::Compact;
    weight.isRepacked =
        weight.isCompact || (isMatrix && experts.storage == Storage::Repacked);
    if (isMatrix && experts.format) {
      MOE_TRY(viewQuantised(weight, *experts.format, tensors));
      for (const View &view : weight.views)
        llvm::erase(unused, view.tensor);
      continue;
    }
    MOE_TRY(tensors.check(weight.source, getTensorShape(weight)));
    MOE_ASSIGN(StoredTensor stored, tensors.describe(weight.source));
    // An f32 router keeps its precision, as it does in a checkpoint.
    bool staysWide = weight.role == Role::Router && stored.type == DType::F32;
    weight.storedType = staysWide ? DType::F32 : type;
    if (experts.storage != Storage::Loaded)
      MOE_TRY(viewFloats(weight, tensors));
  }
  if (!unused.empty())
    return fail("'", tensors.getPath(), "' has the unused tensor '", unused[0],
                "', which is no part of these experts");
  return {};
}

Status moe::checkExperts(const StackedExperts &experts,
                         const TensorCatalog &tensors) {
  return describe(experts, tensors).getStatus();
}

Result<OwningOpRef<ModuleOp>> moe::importExperts(MLIRContext &context,
                                                 const StackedExperts &experts,
                                                 const TensorCatalog &tensors) {
  MOE_ASSIGN(Description description, describe(experts, tensors));
  MOE_TRY(checkLimits(description));
  std::vector<Weight> weights = listWeights(experts, description, tensors);
  MOE_TRY(readStorage(weights, experts, description.type, tensors));
  chooseFormats(weights, experts.quantize, description.type);
  Location loc = NameLoc::get(StringAttr::get(&context, tensors.getPath()));
  OwningOpRef<ModuleOp> module = buildModule(loc, description.settings, weights,
                                             description.type, &experts);
  if (experts.storage != Storage::Loaded)
    MOE_TRY(declareParameters(*module, weights, tensors));
  MOE_TRY(verifyLayer(*module, tensors.getPath()));
  return module;
}
