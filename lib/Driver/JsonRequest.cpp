//===- JsonRequest.cpp - A request from another process -------------------===//

#include "Driver/JsonRequest.h"

#include "Driver/TensorOutlines.h"
#include "MoeRuntime/Json.h"
#include "Runtime/Host/Shape.h"
#include "Runtime/Model/Settings.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::driver;
using moert::describeJson;
using moert::DType;
using moert::model::Config;
using moert::model::IntegerList;
using moert::model::Key;
using Json = nlohmann::json;

namespace {
/// One object of the request. Every error names its place and the key.
class Section {
public:
  /// Refuses any key but the `known` ones.
  static Result<Section> open(const Json &json, const std::string &name,
                              ArrayRef<StringRef> known) {
    MOE_ASSIGN(Config values, Config::create(name, json));
    for (const auto &entry : json.items())
      if (!llvm::is_contained(known, entry.key()))
        return values.fail("unknown key ", describeJson(entry.key()),
                           "; expected one of ", llvm::join(known, ", "));
    return Section(json, name, std::move(values));
  }
  Result<Section> enter(const std::string &key,
                        ArrayRef<StringRef> known) const {
    MOE_ASSIGN(const Json *inner, find(key));
    return open(*inner, name + "." + key, known);
  }

  bool has(const std::string &key) const { return json->contains(key); }
  Result<const Json *> find(const std::string &key) const {
    if (!has(key))
      return values.fail("the key '", key, "' is missing");
    return &(*json)[key];
  }
  template <typename T>
  Result<T> get(const std::string &key) const {
    return values.get(Key<T>{{key}});
  }
  /// These leave `into` as it is if the key is absent.
  template <typename T>
  Status read(const std::string &key, T &into) const {
    MOE_ASSIGN(into, values.get(Key<T>{{key}, into}));
    return {};
  }
  Status readCount(const std::string &key, int64_t &into) const {
    MOE_TRY(read(key, into));
    if (has(key) && into < 1)
      return values.fail(key, " must be at least 1");
    return {};
  }

  const Json *json;
  std::string name;
  Config values;

private:
  Section(const Json &json, std::string name, Config values)
      : json(&json), name(std::move(name)), values(std::move(values)) {}
};
} // namespace

/// A path need not be UTF-8, as a string must. It is then a list of its bytes.
static Result<std::string> getPath(const Section &section,
                                   const std::string &key) {
  MOE_ASSIGN(const Json *value, section.find(key));
  if (!value->is_array())
    return section.get<std::string>(key);
  MOE_ASSIGN(IntegerList bytes, section.get<IntegerList>(key));
  if (llvm::any_of(bytes, [](int64_t byte) { return byte < 1 || byte > 255; }))
    return section.values.fail("expected the bytes of '", key,
                               "' to be from 1 to 255");
  return std::string(bytes.begin(), bytes.end());
}

constexpr DType kFloats[] = {DType::BF16, DType::F16, DType::F32};

static Result<DType> getType(const Section &section, ArrayRef<DType> allowed,
                             const std::string &key = "dtype") {
  MOE_ASSIGN(std::string given, section.get<std::string>(key));
  SmallVector<StringRef> names;
  for (DType type : allowed)
    if (names.emplace_back(moert::nameOf(type)) == given)
      return type;
  return section.values.fail("expected '", key, "' to be one of ",
                             llvm::join(names, ", "), ", found ",
                             describeJson(given));
}

static Result<std::shared_ptr<const moert::TensorCatalog>>
readTensors(const Section &model) {
  MOE_ASSIGN(const Json *all, model.find("tensors"));
  if (!all->is_object())
    return model.values.fail("expected 'tensors' to be an object, found ",
                             describeJson(*all));
  TensorOutlines::Map tensors;
  for (const auto &entry : all->items()) {
    MOE_ASSIGN(Section tensor,
               Section::open(entry.value(),
                             model.name + ".tensors['" + entry.key() + "']",
                             {"dtype", "shape", "strides"}));
    MOE_ASSIGN(DType type,
               getType(tensor, {DType::BF16, DType::F16, DType::F32, DType::F64,
                                DType::I32, DType::I64, DType::I8}));
    MOE_ASSIGN(const Json *sizes, tensor.find("shape"));
    std::optional<moert::Shape> shape = moert::parseShape(*sizes);
    if (!shape || !moert::countElements(*shape, moert::sizeOf(type)))
      return tensor.values.fail("expected 'shape' to be a tensor's sizes, "
                                "found ",
                                describeJson(*sizes));
    moert::StoredTensor stored{type, *shape};
    MOE_TRY(tensor.read("strides", stored.strides));
    if (tensor.has("strides") && stored.strides.size() != shape->size())
      return tensor.values.fail("expected a stride for each dimension");
    tensors.emplace(entry.key(), std::move(stored));
  }
  return std::make_shared<TensorOutlines>(std::move(tensors));
}

static Result<ScalarFunction> readFunction(const Section &experts) {
  MOE_ASSIGN(Section section,
             experts.enter("function", {"arguments", "steps", "result"}));
  MOE_ASSIGN(const Json *steps, section.find("steps"));
  if (!steps->is_array())
    return section.values.fail("expected 'steps' to be a list, found ",
                               describeJson(*steps));
  ScalarFunction function;
  MOE_ASSIGN(function.numArguments, section.get<int64_t>("arguments"));
  for (const Json &entry : *steps) {
    std::string index = std::to_string(function.steps.size());
    MOE_ASSIGN(Section given,
               Section::open(entry, section.name + ".steps[" + index + "]",
                             {"op", "operands", "value"}));
    ScalarFunction::Step &step = function.steps.emplace_back();
    MOE_ASSIGN(step.op, given.get<std::string>("op"));
    MOE_TRY(given.read("operands", step.operands));
    MOE_TRY(given.read("value", step.value));
  }
  MOE_ASSIGN(function.result, section.get<int64_t>("result"));
  return function;
}

/// The position of the key's value among `names`; 0 if it is absent.
static Result<size_t> getChoice(const Section &section, const std::string &key,
                                ArrayRef<StringRef> names) {
  std::string given = names[0].str();
  MOE_TRY(section.read(key, given));
  if (const auto *found = llvm::find(names, given); found != names.end())
    return static_cast<size_t>(found - names.begin());
  return section.values.fail("expected '", key, "' to be one of ",
                             llvm::join(names, ", "), ", found ",
                             describeJson(given));
}

static Result<moert::Codec> getCodec(const Section &section,
                                     const std::string &key) {
  MOE_ASSIGN(std::string given, section.get<std::string>(key));
  if (auto codec = moert::findByName<moert::Codec>(given))
    return *codec;
  return section.values.fail("expected '", key, "' to be one of ",
                             moert::joinNames<moert::Codec>(), ", found ",
                             describeJson(given));
}

static Result<StoredFormat> readFormat(const Section &experts) {
  MOE_ASSIGN(Section section,
             experts.enter("format", {"codec", "block-rows", "block-columns",
                                      "packing", "zeros-less-one", "inputs",
                                      "input-group", "power-of-two"}));
  auto getSize = [&](const char *key, int64_t usual) {
    return section.values.get(Key<int64_t>{{key}, usual}, 0,
                              moert::model::kMaxWidth);
  };
  StoredFormat format;
  MOE_ASSIGN(format.codec, getCodec(section, "codec"));
  MOE_ASSIGN(format.blockRows, getSize("block-rows", 1));
  MOE_ASSIGN(format.blockColumns, getSize("block-columns", 0));
  MOE_ASSIGN(format.isAwq, getChoice(section, "packing", {"columns", "awq"}));
  MOE_TRY(section.read("zeros-less-one", format.hasZerosLessOne));
  MOE_ASSIGN(int64_t group, getSize("input-group", 0));
  bool isPowerOfTwo = false;
  MOE_TRY(section.read("power-of-two", isPowerOfTwo));
  if (!section.has("inputs")) {
    if (group != 0 || isPowerOfTwo)
      return section.values.fail(
          "expected 'input-group' and 'power-of-two' only with 'inputs'");
    return format;
  }
  MOE_ASSIGN(moert::Codec codec, getCodec(section, "inputs"));
  constexpr int64_t kGroupUnit = 32, kLargestGroup = 1024;
  if (!getSpec(codec).isActivationType() || group % kGroupUnit != 0 ||
      group > kLargestGroup)
    return section.values.fail(
        "expected 'inputs' of e4m3 or int8, in groups of a multiple of ",
        kGroupUnit, " up to ", kLargestGroup);
  format.inputs = {codec, group,
                   isPowerOfTwo ? moert::ScaleRule::PowerOfTwo
                                : moert::ScaleRule::Peak};
  return format;
}

static Result<StackedRouting> readRouting(const Section &experts) {
  MOE_ASSIGN(
      Section section,
      experts.enter("routing", {"scoring", "normalize", "scale", "groups",
                                "kept-groups", "group-score"}));
  StackedRouting routing;
  MOE_TRY(section.read("scoring", routing.scoring));
  MOE_TRY(section.read("normalize", routing.normalize));
  MOE_TRY(section.read("scale", routing.scale));
  MOE_TRY(section.readCount("groups", routing.numGroups));
  MOE_TRY(section.readCount("kept-groups", routing.numKeptGroups));
  MOE_ASSIGN(size_t score,
             getChoice(section, "group-score", {"top2_sum", "max"}));
  routing.ranksGroupsByTwo = score == 0;
  return routing;
}

static Status readStorage(const Section &section, StackedExperts &experts) {
  MOE_ASSIGN(size_t storage,
             getChoice(section, "storage",
                       {"loaded", "in-place", "packed", "compact"}));
  experts.storage = static_cast<Storage>(storage);
  if (section.has("format")) {
    MOE_ASSIGN(experts.format, readFormat(section));
  }
  if (section.has("quantize")) {
    const StringRef names[] = {"fp8", "int8", "w4a8", "w4a16"};
    MOE_ASSIGN(size_t index, getChoice(section, "quantize", names));
    experts.quantize = moert::WeightFormat::fromName(names[index]);
  }
  if (section.has("dtype")) {
    MOE_ASSIGN(experts.dtype, getType(section, kFloats));
  }
  if (section.has("ids-dtype")) {
    MOE_ASSIGN(experts.idsType,
               getType(section, {DType::I32, DType::I64}, "ids-dtype"));
  }
  if (section.has("routing-dtype")) {
    MOE_ASSIGN(experts.routingType, getType(section, kFloats, "routing-dtype"));
  }
  return {};
}

static Result<StackedExperts> readExperts(const Section &model) {
  MOE_ASSIGN(Section section,
             model.enter("experts",
                         {"top-k", "activation", "function", "interleaved",
                          "transposed", "routing", "weight-on-input", "scale",
                          "combine", "storage", "format", "quantize", "dtype",
                          "ids-dtype", "routing-dtype"}));
  StackedExperts experts;
  MOE_ASSIGN(experts.topK, section.get<int64_t>("top-k"));
  if (section.has("activation") == section.has("function"))
    return section.values.fail("expected either 'activation' or 'function'");
  MOE_TRY(section.read("activation", experts.activation));
  if (section.has("function")) {
    MOE_ASSIGN(experts.function, readFunction(section));
  }
  if (section.has("routing")) {
    MOE_ASSIGN(experts.routing, readRouting(section));
  }
  MOE_TRY(section.read("interleaved", experts.isInterleaved));
  MOE_TRY(section.read("transposed", experts.isTransposed));
  MOE_TRY(section.read("weight-on-input", experts.weighsInput));
  MOE_TRY(section.read("scale", experts.scale));
  MOE_TRY(section.read("combine", experts.combines));
  MOE_TRY(readStorage(section, experts));
  return experts;
}

static Status readImport(const Section &model, ImportOptions &options,
                         ModelRequest &request) {
  if (model.has("layer")) {
    MOE_ASSIGN(options.layer, model.get<int64_t>("layer"));
  }
  if (model.has("dtype")) {
    MOE_ASSIGN(options.dtype, getType(model, kFloats));
  }
  if (model.has("families")) {
    MOE_ASSIGN(options.families, getPath(model, "families"));
  }
  return model.read("experts-only", request.expertsOnly);
}

/// One key tells the kind of source, and so the other keys that it takes.
static Status readModel(const Section &root, ModelRequest &request) {
  MOE_ASSIGN(const Json *json, root.find("model"));
  if (json->contains("checkpoint")) {
    MOE_ASSIGN(Section model,
               root.enter("model", {"checkpoint", "layer", "dtype",
                                    "experts-only", "families"}));
    auto &source = request.source.emplace<CheckpointFiles>();
    MOE_ASSIGN(source.path, getPath(model, "checkpoint"));
    return readImport(model, source.options, request);
  }
  if (json->contains("config")) {
    MOE_ASSIGN(Section model,
               root.enter("model", {"config", "tensors", "layer", "dtype",
                                    "experts-only", "in-place", "families"}));
    auto &source = request.source.emplace<DescribedCheckpoint>();
    source.options.config = std::make_shared<const Json>((*json)["config"]);
    MOE_ASSIGN(source.tensors, readTensors(model));
    MOE_TRY(model.read("in-place", source.options.inPlace));
    return readImport(model, source.options, request);
  }
  if (!json->contains("experts"))
    return root.values.fail("expected 'model' to be an object with a "
                            "'checkpoint', a 'config' or 'experts'");
  MOE_ASSIGN(Section model, root.enter("model", {"experts", "tensors"}));
  auto &source = request.source.emplace<DescribedExperts>();
  MOE_ASSIGN(source.experts, readExperts(model));
  MOE_ASSIGN(source.tensors, readTensors(model));
  return {};
}

/// The caller describes its GPU, so that this process need not open one.
static Status readTarget(const Section &root, TargetRequest &request) {
  request.use = CodeUse::Export;
  request.cacheFolder = getDefaultCacheFolder();
  request.device = root.has("gpu") ? DeviceChoice::Gpu : DeviceChoice::Cpu;
  if (!root.has("gpu"))
    return {};
  MOE_ASSIGN(Section gpu,
             root.enter("gpu", {"capability", "multiprocessors", "shared-bytes",
                                "l2-bytes", "mhz", "memory-gbps"}));
  moert::GpuFigures &figures = request.gpu;
  MOE_ASSIGN(figures.capability,
             gpu.values.get(Key<int64_t>{{"capability"}}, 1, INT32_MAX));
  MOE_TRY(gpu.readCount("multiprocessors", figures.processors));
  MOE_TRY(gpu.read("shared-bytes", figures.sharedBytes));
  MOE_TRY(gpu.read("l2-bytes", figures.l2Bytes));
  MOE_TRY(gpu.read("mhz", figures.mhz));
  MOE_TRY(gpu.read("memory-gbps", figures.memoryGbps));
  request.arch = &getArchFor(figures);
  return {};
}

/// The keys are options of moe-shard.
static Status readSharding(const Section &root, MoeShardOptions &options) {
  if (!root.has("sharding"))
    return {};
  MOE_ASSIGN(Section section,
             root.enter("sharding",
                        {"ranks", "ranks-per-node", "chunk-tokens", "parallel",
                         "dispatcher", "token-layout", "batch-invariant",
                         "capturable", "peer-memory", "pipelining"}));
  MOE_TRY(section.readCount("ranks", options.ranks));
  MOE_TRY(section.readCount("ranks-per-node", options.ranksPerNode));
  MOE_TRY(section.readCount("chunk-tokens", options.chunkTokens));
  MOE_TRY(section.read("parallel", options.parallel));
  MOE_TRY(section.read("dispatcher", options.dispatcher));
  MOE_TRY(section.read("token-layout", options.tokenLayout));
  MOE_TRY(section.read("batch-invariant", options.batchInvariant));
  MOE_TRY(section.read("capturable", options.capturable));
  MOE_TRY(section.read("pipelining", options.pipelining));
  return section.read("peer-memory", options.peerMemory);
}

Result<JsonRequest> driver::readJsonRequest(const std::string &path) {
  MOE_ASSIGN(Json json, moert::readJsonFile(path));
  MOE_ASSIGN(Section root,
             Section::open(json, "request",
                           {"model", "gpu", "sharding", "compression",
                            "schedule", "known", "output"}));
  JsonRequest request;
  MOE_TRY(readModel(root, request.layer.model));
  MOE_TRY(readTarget(root, request.layer.target));
  request.layer.program.sharding.machine.clear();
  MOE_TRY(readSharding(root, request.layer.program.sharding));
  MOE_TRY(root.read("compression", request.layer.target.compression));
  MOE_TRY(root.read("schedule", request.schedule));
  MOE_TRY(root.read("known", request.known));
  if (root.has("output")) {
    MOE_ASSIGN(request.output, getPath(root, "output"));
  }
  for (const char *key : {"model", "known", "output"})
    json.erase(key);
  request.settings = json.dump();
  return request;
}
