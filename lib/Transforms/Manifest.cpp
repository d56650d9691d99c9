//===- Manifest.cpp - What a module tells the runtime ---------------------===//

#include "Transforms/Manifest.h"

#include "Transforms/Layer.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::moe;
namespace json = llvm::json;

static std::string toString(Type type) { return llvm::formatv("{0}", type); }

static json::Array describeTensors(func::FuncOp variant, bool results) {
  json::Array tensors;
  unsigned count = variant.getNumArguments();
  for (unsigned index = 1; index < count; ++index) {
    if (results !=
        (index + 1 == count || variant.getArgAttr(index, kResultAttrName)))
      continue;
    auto buffer = cast<MemRefType>(variant.getArgumentTypes()[index]);
    auto name = variant.getArgAttrOfType<StringAttr>(index, kNameAttrName);
    StringRef usual = getUsualName(results);
    tensors.push_back(
        json::Object{{"name", json::fixUTF8(name ? name.getValue() : usual)},
                     {"type", toString(buffer.getElementType())},
                     {"width", buffer.getDimSize(1)}});
  }
  return tensors;
}

static void describeFormat(QuantAttr format, LayoutAttr layout,
                           json::Object &weight) {
  weight["format"] = json::Object{{"codes", StringRef(format.getCodec().name)},
                                  {"scales", toString(format.getScales())},
                                  {"group", format.getGroup()},
                                  {"rows", format.getRows()},
                                  {"zeros", format.getZeros()},
                                  {"indexed", format.isActOrder()}};
  json::Object &fields = *weight.getObject("layout");
  fields["fragment"] = layout.getFragment();
  fields["scale_rows"] = layout.getScaleRows();
}

static json::Object describeWeight(tile::WeightOp use) {
  auto packed = SymbolTable::lookupNearestSymbolFrom<PackedWeightOp>(
      use, use.getWeightAttr());
  SmallVector<Attribute> names{use.getWeightAttr()};
  if (packed)
    names = llvm::to_vector(packed.getWeights());

  json::Array sources;
  for (Attribute name : names) {
    WeightOp weight = lookupWeight(use, name);
    sources.push_back(
        json::Object{{"name", json::fixUTF8(weight.getSourceName())},
                     {"part", weight.getPart().value_or(0)},
                     {"parts", weight.getParts().value_or(1)},
                     {"interleaved", weight.getInterleaved()},
                     {"transposed", weight.getTransposed()}});
    if (weight.getSpan())
      (*sources.back().getAsObject())["span"] = *weight.getSpan();
    if (weight.getSpare())
      (*sources.back().getAsObject())["spare"] = *weight.getSpare();
    if (weight.getAppending()) {
      WeightOp matrix = lookupWeight(use, weight.getAppendingAttr());
      (*sources.back().getAsObject())["appended"] = json::Object{
          {"name", json::fixUTF8(matrix.getSourceName())},
          {"count", weight.getNumAppended()},
          {"by_rows", matrix.getWholeShape()[0] != weight.getWholeShape()[1]}};
    }
  }
  WeightOp first = lookupWeight(use, names[0]);
  auto type = cast<ShapedType>(first.getType());
  json::Object result{{"type", toString(type.getElementType())},
                      {"shape", json::Array(type.getShape())},
                      {"placed", first.getPlaced().value_or(0)},
                      {"state", first.getState()},
                      {"sources", std::move(sources)}};
  if (ShardAttr shard = first.getShardAttr()) {
    json::Array dimensions;
    for (auto [axis, whole] : llvm::zip(shard.getAxes(), shard.getWhole()))
      dimensions.push_back(
          json::Object{{"axis", stringifyAxis(axis)}, {"whole", whole}});
    result["shard"] = std::move(dimensions);
  }
  if (packed) {
    LayoutAttr layout = packed.getLayout();
    result["layout"] = json::Object{{"rows", layout.getRows()},
                                    {"depth", layout.getDepth()},
                                    {"interleave", layout.getInterleave()},
                                    {"compressed", layout.getCompressed()}};
    result["plane"] = StringRef(moert::getName(use.getPlane()));
    if (QuantAttr format = first.getFormatAttr())
      describeFormat(format, layout, result);
  }
  // Every rank needs the static scales of all experts, wherever they are.
  if (use.getPlane() == Plane::InputScale ||
      use.getPlane() == Plane::LeastInputScale) {
    auto whole = llvm::to_vector(first.getWholeShape());
    whole[0] = static_cast<int64_t>(first.getPlaced().value_or(whole[0]));
    result["shape"] = json::Array(whole);
    result["placed"] = 0;
    result.erase("shard");
  }
  return result;
}

static json::Object describeParameter(ParameterOp op, bool isInForward) {
  MemRefType type = op.getBufferType();
  return json::Object{
      {"name", json::fixUTF8(op.getSource())},
      {"type", toString(type.getElementType())},
      {"shape", json::Array(type.getShape())},
      {"strides", json::Array(type.getStridesAndOffset().first)},
      {"in_forward", isInForward}};
}

static json::Object describeLaunch(tile::LaunchOp launch) {
  json::Object result{{"label", json::fixUTF8(launch.getLabel())}};
  GemmScheduleAttr s = launch.getScheduleAttr();
  if (!s)
    return result;
  result["unit"] = s.getUnit();
  result["schedule"] = s.describe();
  return result;
}

/// What goes to every rank are the ids, which are the first part after the
/// header, or without a dispatcher all parts.
static json::Object describeSymmetricMemory(func::FuncOp variant) {
  bool sends = variant->hasAttr(MoeDialect::DispatcherAttrHelper::getNameStr());
  int64_t bytes = 0;
  int64_t idBytes = 0;
  int64_t rowBytes = 0;
  for (tile::SymmetricBufferOp part :
       variant.getOps<tile::SymmetricBufferOp>()) {
    int64_t size = tile::getSizeInBytes(part.getType());
    bytes = std::max<int64_t>(bytes, part.getOffset().value_or(0) + size);
    if (part.getNumber() > 0 && part.getType().getRank() == 2 && size > 0)
      (part.getNumber() == 1 || !sends ? idBytes : rowBytes) +=
          size / part.getType().getDimSize(0);
  }
  return json::Object{
      {"bytes", bytes}, {"id_bytes", idBytes}, {"row_bytes", rowBytes}};
}

static json::Object describeVariant(func::FuncOp variant) {
  json::Array launches;
  for (tile::LaunchOp launch : variant.getOps<tile::LaunchOp>())
    launches.push_back(describeLaunch(launch));
  MoeDialect::WorkspaceBytesAttrHelper workspace(variant.getContext());
  StringAttr dispatcher =
      MoeDialect::DispatcherAttrHelper(variant.getContext()).getAttr(variant);
  return json::Object{
      {"max_tokens", getMaxTokens(variant).value_or(0)},
      {"dispatcher",
       json::fixUTF8(dispatcher ? dispatcher.getValue() : "local")},
      {"capturable", variant.getOps<tile::ReadCountsOp>().empty()},
      {"window", describeSymmetricMemory(variant)},
      {"workspace_bytes", workspace.getAttr(variant).getInt()},
      {"launches", std::move(launches)}};
}

static bool hasCollectives(func::FuncOp variant) {
  return !variant.getOps<tile::AwaitOp>().empty();
}

static json::Array listArgumentBytes(tile::LaunchOp launch) {
  json::Array sizes;
  for (Type type : launch.getArguments().getTypes())
    sizes.push_back(isa<tile::TensorMapType>(type) ? moert::kTensorMapBytes
                    : isa<MemRefType>(type)        ? 8
                                                   : 4);
  return sizes;
}

std::string moe::writeManifest(const ModuleIndex &index) {
  json::Array variants;
  for (func::FuncOp variant : index.variants)
    variants.push_back(describeVariant(variant));
  json::Array weights;
  for (auto [name, use] : index.weights)
    weights.push_back(describeWeight(use));
  json::Array parameters;
  // Callers drop what is only packed, so one that nothing uses must not seem
  // so.
  for (auto [name, op] : index.parameters)
    parameters.push_back(describeParameter(
        op, index.inVariants.contains(name) || !index.inTasks.contains(name)));
  json::Array tasks;
  for (moert::Task task : llvm::make_first_range(index.tasks))
    tasks.push_back(task == moert::Task::Pack ? "pack" : "unpack");
  json::Array kernels;
  for (auto [name, launch] : index.gpuKernels)
    kernels.push_back(
        json::Object{{"name", launch.getKernel().getLeafReference().getValue()},
                     {"threads", launch.getThreads()},
                     {"shared_bytes", launch.getSharedBytes()},
                     {"argument_bytes", listArgumentBytes(launch)}});

  func::FuncOp first = index.variants.front();
  MeshAttr mesh = getMesh(first);
  const moert::GpuArch *arch = getTarget(first).getArch();
  json::Value manifest = json::Object{
      {"version", moert::kModuleVersion},
      {"target", StringRef(arch ? arch->label : "cpu")},
      {"mesh",
       json::Object{{"ep", mesh.getEp()},
                    {"tp", mesh.getTp()},
                    {"tokens", stringifyTokenLayout(mesh.getTokens())}}},
      {"inputs", describeTensors(first, /*results=*/false)},
      {"outputs", describeTensors(first, /*results=*/true)},
      {"weights", std::move(weights)},
      {"parameters", std::move(parameters)},
      {"tasks", std::move(tasks)},
      {"gpu_kernels", std::move(kernels)},
      {"collectives", llvm::any_of(index.variants, hasCollectives)},
      {"pipelined_above", getPipelinedAbove(first)},
      {"variants", std::move(variants)}};
  return llvm::formatv("{0}", manifest);
}
