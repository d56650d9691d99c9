//===- TensorFiles.cpp - Batches in files ---------------------------------===//

#include "TensorFiles.h"

#include "Console.h"
#include "MoeRuntime/Narrowing.h"
#include "Runtime/Host/Shape.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"

using namespace moerun;
using moert::DType;
using moert::fail;
using moert::HostTensor;
using moert::IdRange;
using Kind = moert::Manifest::Tokens;

/// In a routing record's metadata. Files from elsewhere need not have it.
constexpr const char *kRoutingVersionKey = "moe_routing_version";

/// Gives `stored` the type and the shape of an input.
static Status adopt(const std::string &path, HostTensor stored,
                    const Kind &kind, Batch &batch) {
  if (stored.type != kind.type) {
    std::vector<std::byte> converted(kind.getBytes(batch.getNumTokens()));
    MOE_TRY(moert::convertInRange(
        {path, kind.name, stored.shape, 0}, stored.data.data(), stored.type,
        converted.data(), kind.type, batch.getNumTokens() * kind.width));
    stored.data = std::move(converted);
  }
  batch.tensors.push_back({kind.type, batch.leading, std::move(stored.data)});
  batch.tensors.back().shape.push_back(kind.width);
  return {};
}

namespace {
/// Tensors of as many tokens can still order them differently, as `[batch,
/// sequence]` and `[sequence, batch]` do. A flat list of tokens fits any order.
class TokenOrder {
public:
  /// Fails if a tensor contradicts one that was added before it.
  Status add(const std::string &path, const Kind &kind,
             const moert::Shape &shape);

private:
  /// Of the first tensor that is not flat.
  moert::Shape leading;
  std::string description;
};
} // namespace

Status TokenOrder::add(const std::string &path, const Kind &kind,
                       const moert::Shape &shape) {
  moert::Shape own(shape.begin(), shape.end() - (kind.width > 1));
  llvm::erase(own, 1);
  if (own.size() <= 1 || own == leading)
    return {};
  std::string found = "tensor '" + kind.name + "' of " + path +
                      " has the shape " + moert::formatShape(shape);
  if (!leading.empty())
    return fail(found, ", but ", description,
                "; expected the same leading dimensions, or just one");
  leading = own;
  description = found;
  return {};
}

static Status readFurtherInput(const std::string &path, const Kind &kind,
                               IdRange range, TokenOrder &order, Batch &batch) {
  // As in transformers, a router without a state adds none.
  if (auto contents = moert::listTensorFile(path);
      kind.name == mlir::moe::kRouterStates &&
      !(contents.ok() && llvm::is_contained(contents->names, kind.name))) {
    note(path + " has no " + kind.name + ", so the router's state is zero");
    batch.tensors.push_back(Batch::makeZeros(batch.leading, kind).tensors[0]);
    return {};
  }
  // A .npy file would give its one array for every name.
  MOE_TRY(moert::listTensorFile(path));
  MOE_ASSIGN(HostTensor stored,
             moert::readTensorFile(path, kind.name, isInteger(kind.type)));
  int64_t count = *moert::countElements(stored.shape);
  if (count != batch.getNumTokens() * kind.width ||
      (kind.width > 1 && stored.shape.back() != kind.width))
    return fail(path, ": expected tensor '", kind.name, "' to hold ",
                kind.width, " for each of ", batch.getNumTokens(),
                " tokens, found the shape ", moert::formatShape(stored.shape));
  MOE_TRY(order.add(path, kind, stored.shape));
  std::vector<double> ids(isInteger(kind.type) ? count : 0);
  moert::convert(stored.data.data(), stored.type, ids.data(), DType::F64,
                 ids.size());
  for (auto [index, id] : llvm::enumerate(ids))
    if (id < range.least || id >= range.limit)
      return fail(path, ": expected tensor '", kind.name, "' to hold ids from ",
                  range.least, " to ", range.limit - 1, ", found ", id,
                  " for token ", index / kind.width);
  return adopt(path, std::move(stored), kind, batch);
}

static Status checkModality(const std::string &path,
                            const mlir::moe::Modality &modality) {
  const std::string &name = modality.tokenTypes;
  if (auto contents = moert::listTensorFile(path);
      name.empty() || !contents.ok() ||
      !llvm::is_contained(contents->names, name))
    return {};
  MOE_ASSIGN(HostTensor stored,
             moert::readTensorFile(path, name, /*ofIntegers=*/true));
  std::vector<double> types(*moert::countElements(stored.shape));
  moert::convert(stored.data.data(), stored.type, types.data(), DType::F64,
                 types.size());
  for (auto [token, type] : llvm::enumerate(types))
    if ((type != 0) != modality.takesImages)
      return fail(path, ": tensor '", name, "' says that token ", token,
                  " is of ", type != 0 ? "an image" : "text",
                  ", and this model has another layer for such tokens; give "
                  "each kind a file, and choose its layer with --families");
  return {};
}

std::string moerun::locateInputs(const std::string &folder, int64_t layer) {
  return folder + "/inputs-" + std::to_string(layer) + ".safetensors";
}

static std::string findInputs(const Options &options, const Model &model) {
  return model.decoderLayer && llvm::sys::fs::is_directory(options.input)
             ? locateInputs(options.input, *model.decoderLayer)
             : options.input;
}

Result<Batch> moerun::readBatch(const Options &options, const Model &model) {
  const std::string path = findInputs(options, model);
  const Kind &tokens = model.inputs[0];
  MOE_ASSIGN(HostTensor stored, moert::readTensorFile(path, tokens.name));
  if (stored.shape.size() != 2 && stored.shape.size() != 3)
    return fail(path, " holds a tensor of shape ",
                moert::formatShape(stored.shape),
                "; expected [tokens, hidden] or [batch, sequence, hidden]");
  if (stored.shape.back() != tokens.width)
    return fail(path, " holds tokens of width ", stored.shape.back(),
                ", but the layer's hidden size is ", tokens.width);
  MOE_TRY(checkModality(path, model.modality));
  Batch batch{{stored.shape.begin(), stored.shape.end() - 1}, {}};
  TokenOrder order;
  MOE_TRY(order.add(path, tokens, stored.shape));
  MOE_TRY(adopt(path, std::move(stored), tokens, batch));
  for (size_t index = 1; index < model.inputs.size(); ++index)
    MOE_TRY(readFurtherInput(
        index < model.numOwnInputs ? path : options.routing,
        model.inputs[index], model.idRanges[index], order, batch));
  return batch;
}

Result<bool> moerun::hasRoutingWeights(const std::string &path) {
  MOE_ASSIGN(auto contents, moert::listTensorFile(path));
  auto version = contents.metadata.find(kRoutingVersionKey);
  if (version != contents.metadata.end() && version->second != "1")
    return fail(path, " is a routing record of version ", version->second,
                ", and this build reads version 1");
  return llvm::is_contained(contents.names, "topk_weights");
}

static void noteUnusedTensors(const Model &model, const Options &options,
                              const std::string &path) {
  constexpr size_t kMaxListed = 4;
  // A .npy file has no names.
  auto contents = moert::listTensorFile(path);
  if (!contents.ok())
    return;
  std::vector<std::string> &unused = contents->names;
  for (auto [index, input] : llvm::enumerate(model.inputs))
    if (moert::isSameFile(path, index < model.numOwnInputs
                                    ? findInputs(options, model)
                                    : options.routing))
      llvm::erase(unused, input.name);
  llvm::erase(unused, model.modality.tokenTypes);
  // A file of results is meant to serve for --routing.
  if (path == options.routing)
    for (const std::string &result : {model.outputs[0].name, {"router_logits"}})
      llvm::erase(unused, result);
  if (unused.empty())
    return;
  note("not using " +
       llvm::join(llvm::ArrayRef(unused).take_front(kMaxListed), ", ") +
       (unused.size() > kMaxListed ? " and more" : "") + " of " + path +
       (options.routing.empty() && llvm::is_contained(unused, "topk_ids")
            ? "; the router chooses, unless --routing names the file"
            : ""));
}

void moerun::noteInputs(const Model &model, const Options &options) {
  if (options.input.empty()) {
    if (!options.recordRouting.empty() || !options.recordLoads.empty())
      note("the tokens are random, from seed " + std::to_string(options.seed) +
           "; give --input to record real ones");
    return;
  }
  noteUnusedTensors(model, options, findInputs(options, model));
  if (!options.routing.empty() && options.routing != options.input)
    noteUnusedTensors(model, options, options.routing);
}

Status moerun::addBatch(moert::OutputFiles &files, const Batch &outputs,
                        const Options &options, const Model &model) {
  std::vector<moert::NamedTensor> wanted;
  std::vector<moert::NamedTensor> routing;
  for (auto [index, kind] : llvm::enumerate(model.outputs)) {
    if (index < countWantedOutputs(options, model))
      wanted.emplace_back(kind.name, &outputs.tensors[index]);
    if (kind.name == "topk_ids")
      routing.emplace_back(kind.name, &outputs.tensors[index]);
  }
  if (!options.recordRouting.empty())
    MOE_TRY(moert::addTensorFile(files, options.recordRouting, routing,
                                 {{kRoutingVersionKey, "1"}}));
  return options.output.empty()
             ? Status()
             : moert::addTensorFile(files, options.output, wanted);
}
