//===- Manifest.cpp - What a compiled module needs ------------------------===//

#include "MoeRuntime/Manifest.h"

#include "MoeRuntime/Halves.h"
#include "MoeRuntime/Json.h"

#include "MoeTarget/GemmUnit.h"

#include <algorithm>

using namespace moert;
using nlohmann::json;

namespace {
/// Keeps the first name that it does not know, which a newer compiler may have
/// written.
class Reader {
public:
  Result<Manifest> read(const json &root);

private:
  using Names = std::initializer_list<const char *>;

  /// The value of an enumeration whose cases have these names.
  template <typename Enum>
  Enum readCase(const json &object, const char *key, Names names) {
    json name = object.value(key, json());
    const auto *found = std::find(names.begin(), names.end(), name);
    if (found != names.end())
      return static_cast<Enum>(found - names.begin());
    refuse(key, name);
    return Enum();
  }
  /// The same for an enumeration with a table.
  template <typename Enum>
  Enum readCase(const json &object, const char *key) {
    json name = object.value(key, json());
    std::optional<Enum> found = findByName<Enum>(getText(name));
    if (!found)
      refuse(key, name);
    return found.value_or(Enum());
  }
  static std::string getText(const json &name) {
    return name.is_string() ? name.get<std::string>() : "";
  }
  void refuse(const char *key, const json &name) {
    if (status.ok())
      status = fail("the module's manifest has the unknown '", key, "' ",
                    describeJson(name), "; it needs a newer runtime");
  }
  const char *readName(const json &object, const char *key, Names names) {
    return names.begin()[readCase<size_t>(object, key, names)];
  }

  DType readType(const json &object);
  WeightFormat readFormat(const json &object);
  WeightRecipe readRecipe(const json &object);
  Manifest::Variant readVariant(const json &object);

  Status status;
};
} // namespace

DType Reader::readType(const json &object) {
  return *parseDType(
      readName(object, "type", {"bf16", "f16", "f32", "i32", "i64", "i8"}));
}

WeightFormat Reader::readFormat(const json &object) {
  return {readCase<Codec>(object, "codes"),
          readCase<ScaleType>(object, "scales"),
          object["group"],
          object["rows"],
          object["zeros"],
          object["indexed"]};
}

WeightRecipe Reader::readRecipe(const json &object) {
  WeightRecipe recipe{readType(object), object["shape"], {}, {}, {},
                      object["placed"], object["state"]};
  for (const json &source : object["sources"]) {
    json appended = source.value("appended", json::object());
    recipe.sources.push_back(
        {source["name"], source["part"], source["parts"], source["interleaved"],
         source["transposed"], appended.value("name", ""),
         appended.value("count", 0), appended.value("by_rows", false),
         source.value("span", 1), source.value("spare", 0)});
  }
  if (auto layout = object.find("layout"); layout != object.end())
    recipe.layout = {(*layout)["rows"],
                     (*layout)["depth"],
                     (*layout)["interleave"],
                     layout->value("fragment", 0),
                     layout->value("scale_rows", 1),
                     layout->value("compressed", false)};
  if (auto format = object.find("format"); format != object.end())
    recipe.format = readFormat(*format);
  if (object.contains("plane"))
    recipe.plane = readCase<Plane>(object, "plane");
  for (int64_t size : recipe.shape)
    recipe.cuts.push_back({"none", size});
  if (auto shard = object.find("shard"); shard != object.end())
    for (size_t i = 0; i < recipe.cuts.size(); ++i)
      recipe.cuts[i] = {
          readName((*shard)[i], "axis", {"none", "ep", "tp", "all"}),
          (*shard)[i]["whole"]};
  return recipe;
}

Manifest::Variant Reader::readVariant(const json &object) {
  const json &symmetric = object["window"];
  Manifest::Variant variant{
      object["max_tokens"],
      object["workspace_bytes"],
      {symmetric["bytes"], symmetric["id_bytes"], symmetric["row_bytes"]},
      readName(object, "dispatcher",
               {"local", "all_gather", "all_to_all", "low_latency"}),
      object["capturable"],
      {}};
  for (const json &launch : object["launches"]) {
    json unit = launch.value("unit", json());
    if (launch.contains("unit") && !findGemmUnit(getText(unit)))
      refuse("unit", unit);
    variant.launches.push_back(
        {launch["label"], getText(unit), launch.value("schedule", "")});
  }
  return variant;
}

Result<Manifest> Reader::read(const json &root) {
  Manifest manifest;
  json target = root.value("target", json());
  manifest.arch = findGpuArch(getText(target));
  if (!manifest.arch && target != "cpu")
    refuse("target", target);
  const json &mesh = root["mesh"];
  manifest.mesh = {mesh["ep"], mesh["tp"],
                   readCase<bool>(mesh, "tokens", {"replicated", "split"})};
  for (const json &input : root["inputs"])
    manifest.inputs.push_back({input["name"], readType(input), input["width"]});
  for (const json &output : root["outputs"])
    manifest.outputs.push_back(
        {output["name"], readType(output), output["width"]});
  for (const json &weight : root["weights"])
    manifest.weights.push_back(readRecipe(weight));
  for (const json &tensor : root.value("parameters", json::array()))
    manifest.parameters.push_back({tensor["name"], readType(tensor),
                                   tensor["shape"], tensor["strides"],
                                   tensor["in_forward"]});
  for (const json &task : root.value("tasks", json::array()))
    manifest.tasks.push_back(readCase<Task>({{"task", task}}, "task",
                                            {"forward", "pack", "unpack"}));
  for (const json &kernel : root["gpu_kernels"])
    manifest.gpuKernels.push_back(
        {kernel["name"], kernel["threads"], kernel["shared_bytes"],
         kernel.value("argument_bytes", std::vector<size_t>())});
  for (const json &variant : root["variants"])
    manifest.variants.push_back(readVariant(variant));
  manifest.pipelinedAbove = root.value("pipelined_above", int64_t{0});
  manifest.usesCollectives = root.value("collectives", true);
  MOE_TRY(status);
  return manifest;
}

// The text is trusted as far as the machine code beside it is.
Result<Manifest> Manifest::parse(std::string_view text) {
  MOE_ASSIGN(const json root, parseJson(text, "the module's manifest"));
  int64_t version = root.value("version", int64_t{0});
  if (version != kModuleVersion)
    return fail("the module has version ", version,
                ", and this runtime reads version ", kModuleVersion);
  return Reader().read(root);
}

size_t Manifest::Parameter::getBytes() const {
  int64_t last = 0;
  for (size_t i = 0; i < shape.size(); ++i)
    last += (shape[i] - 1) * strides[i];
  return (last + 1) * sizeOf(type);
}

const Manifest::Variant &Manifest::getVariantFor(int64_t numTokens) const {
  for (const Variant &variant : variants)
    if (numTokens <= variant.maxTokens)
      return variant;
  return variants.back();
}

const Manifest::Variant *Manifest::findVariant(int64_t numTokens) const {
  int64_t chunk = std::min(numTokens, variants.back().maxTokens);
  return &getVariantFor(isPipelined(chunk) ? Halves(chunk).first : chunk);
}

bool Manifest::isCapturable(int64_t numTokens) const {
  auto isCapturableChunk = [&](int64_t count) {
    return findVariant(count)->isCapturable &&
           (!isPipelined(count) ||
            getVariantFor(Halves(count).second).isCapturable);
  };
  int64_t chunk = variants.back().maxTokens;
  int64_t rest = numTokens % chunk;
  return isCapturableChunk(std::min(numTokens, chunk)) &&
         (rest == 0 || isCapturableChunk(rest));
}

int64_t Manifest::getSymmetricBytes() const {
  int64_t bytes = 0;
  for (const Variant &variant : variants)
    bytes = std::max(bytes, variant.symmetricMemory.bytes);
  return bytes;
}

int Manifest::Mesh::getPosition(std::string_view axis, int rank) const {
  if (axis == "ep")
    return rank / tp;
  if (axis == "tp")
    return rank % tp;
  return axis == "all" ? rank : 0;
}

int64_t Manifest::getWorkspaceBytes(int64_t maxTokens) const {
  auto findLargest = [&](int64_t numTokens) {
    int64_t bytes = 0;
    for (const Variant &variant : variants)
      if (&variant <= &getVariantFor(numTokens))
        bytes = std::max(bytes, variant.workspaceBytes);
    return bytes;
  };
  int64_t chunk = std::min(maxTokens, variants.back().maxTokens);
  return isPipelined(chunk) ? std::max(findLargest(pipelinedAbove),
                                       2 * findLargest(Halves(chunk).first))
                            : findLargest(chunk);
}
