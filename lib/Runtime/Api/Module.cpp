//===- Module.cpp - Opening a module, and asking about it -----------------===//

#include "MoeRuntime/Weights.h"
#include "Runtime/Api/Api.h"
#include "Runtime/Host/InputFile.h"

using namespace moert;
using namespace moert::api;

static Result<std::string> readFile(const char *path) {
  constexpr int64_t kEnoughToTell = 64;
  MOE_ASSIGN(InputFile file, InputFile::open(path));
  int64_t size = file.getSizeBytes();
  // Another kind of file may be a checkpoint of many gigabytes.
  MOE_ASSIGN(std::string start,
             file.readText(0, std::min(size, kEnoughToTell)));
  if (!ModuleImage::findVersion(start))
    return start;
  return file.readText(0, size);
}

moe_status moe_module_open(const char *path, moe_module **module) {
  if (!path || !module)
    return refuse("moe_module_open needs a path and a place for the module");
  *module = nullptr;
  Result<std::string> bytes = readFile(path);
  MOE_REPORT(MOE_BAD_MODULE, bytes);
  Result<ModuleImage> image = ModuleImage::parse(*bytes);
  if (!image.ok())
    return report(ModuleImage::findVersion(*bytes) > kImageVersion
                      ? MOE_UNSUPPORTED
                      : MOE_BAD_MODULE,
                  fail("'", path, "' ", image.error().message));
  Result<Manifest> manifest = image->readManifest();
  // The checksum has matched, so it is as a compiler wrote it.
  if (!manifest.ok())
    return report(MOE_UNSUPPORTED,
                  fail("'", path, "': ", manifest.error().message));
  if (std::max(manifest->inputs.size(), manifest->outputs.size()) >
      MOE_MAX_TENSORS)
    return report(MOE_UNSUPPORTED, fail("'", path, "' has more than ",
                                        MOE_MAX_TENSORS, " inputs or outputs"));
  if (manifest->parameters.size() > MOE_MAX_PARAMETERS)
    return report(MOE_UNSUPPORTED, fail("'", path, "' has more than ",
                                        MOE_MAX_PARAMETERS, " parameters"));
  *module = new moe_module{std::make_shared<ModuleData>(ModuleData{
      std::move(*image), *manifest, getWeightBytes(manifest->weights),
      getWeightOffsets(manifest->weights)})};
  return MOE_OK;
}

void moe_module_close(moe_module *module) { delete module; }

/// Fields that only the caller's header has become 0.
template <typename T>
static moe_status answer(T value, T *into, const char *type) {
  MOE_REPORT(MOE_INVALID_ARGUMENT, checkSize(into, type));
  value.size = into->size;
  std::memset(into, 0, value.size);
  std::memcpy(into, &value, std::min(value.size, sizeof(T)));
  return MOE_OK;
}

moe_status moe_module_get_info(const moe_module *module,
                               moe_module_info *info) {
  if (!module)
    return refuse("the module is NULL");
  const Manifest &manifest = module->data->manifest;
  moe_module_info value{};
  value.target = manifest.arch ? manifest.arch->name.data() : "cpu";
  value.weight_bytes = module->data->weightBytes;
  value.num_inputs = manifest.inputs.size();
  value.num_outputs = manifest.outputs.size();
  value.num_ranks = manifest.mesh.getNumRanks();
  value.splits_tokens = manifest.mesh.splitsTokens;
  value.chunk_tokens = manifest.variants.back().maxTokens;
  value.num_parameters = manifest.parameters.size();
  return answer(value, info, "moe_module_info");
}

static moe_dtype toPublic(DType type) {
  return static_cast<moe_dtype>(
      std::find(std::begin(kPublicTypes), std::end(kPublicTypes), type) -
      kPublicTypes);
}

moe_status moe_module_get_parameter(const moe_module *module, int32_t index,
                                    moe_parameter_info *info) {
  if (!module)
    return refuse("the module is NULL");
  const auto &all = module->data->manifest.parameters;
  if (index < 0 || static_cast<size_t>(index) >= all.size())
    return refuse("the module has no parameter ", index, ": it has ",
                  all.size());
  const Manifest::Parameter &parameter = all[index];
  moe_parameter_info value{};
  value.name = parameter.name.c_str();
  value.dtype = toPublic(parameter.type);
  value.num_dimensions = parameter.shape.size();
  std::copy(parameter.shape.begin(), parameter.shape.end(), value.shape);
  std::copy(parameter.strides.begin(), parameter.strides.end(), value.strides);
  value.is_in_forward = parameter.isInForward;
  return answer(value, info, "moe_parameter_info");
}

static moe_status describe(const moe_module *module, bool isOutput,
                           int32_t index, moe_tensor_info *info) {
  if (!module)
    return refuse("the module is NULL");
  const Manifest &manifest = module->data->manifest;
  const auto &all = isOutput ? manifest.outputs : manifest.inputs;
  if (index < 0 || static_cast<size_t>(index) >= all.size())
    return refuse("the module has no ", isOutput ? "output " : "input ", index,
                  ": the last is ", all.size() - 1);
  const Manifest::Tokens &tensor = all[index];

  return answer({0, tensor.name.c_str(), tensor.width, toPublic(tensor.type)},
                info, "moe_tensor_info");
}

moe_status moe_module_get_input(const moe_module *module, int32_t index,
                                moe_tensor_info *info) {
  return describe(module, /*isOutput=*/false, index, info);
}

moe_status moe_module_get_output(const moe_module *module, int32_t index,
                                 moe_tensor_info *info) {
  return describe(module, /*isOutput=*/true, index, info);
}

moe_requirements ModuleData::getRequirements(int64_t tokens) const {
  moe_requirements result{
      sizeof(result), static_cast<size_t>(manifest.getWorkspaceBytes(tokens)),
      1};
  for (const Manifest::Variant &variant : manifest.variants) {
    result.capturable &= variant.isCapturable;
    if (tokens <= variant.maxTokens)
      break;
  }
  return result;
}

moe_status moe_module_get_requirements(const moe_module *module, int64_t tokens,
                                       moe_requirements *requirements) {
  if (!module)
    return refuse("the module is NULL");
  if (tokens < 0)
    return refuse("expected 0 or more tokens, found ", tokens);
  return answer(module->data->getRequirements(tokens), requirements,
                "moe_requirements");
}
