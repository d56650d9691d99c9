//===- Source.cpp - Where the C library's weights come from ---------------===//

#include "MoeRuntime/Narrowing.h"
#include "MoeRuntime/Quantisation.h"
#include "MoeRuntime/TensorFile.h"
#include "Runtime/Api/Api.h"
#include "Runtime/Api/Fork.h"
#include "Runtime/Host/Shape.h"
#include "Runtime/Model/Settings.h"

#include <unistd.h>

using namespace moert;
using namespace moert::api;

namespace {

/// Tensors in the caller's memory.
class MemorySource : public TensorSource {
public:
  struct Tensor {
    DType type;
    Shape shape;
    const char *data;
  };
  std::map<std::string, Tensor> tensors;

  Status check(const std::string &name, const Shape &shape) const override {
    auto found = tensors.find(name);
    if (found == tensors.end())
      return fail("the given tensors have no '", name, "'");
    return checkWeightShape("the given tensors", name, shape,
                            found->second.shape);
  }

  Status readRuns(const std::string &name, const Shape &shape, const Runs &runs,
                  DType type, void *into) const override {
    MOE_TRY(check(name, shape));
    const Tensor &tensor = tensors.at(name);
    if (isInteger(tensor.type) != isInteger(type))
      return fail("expected tensor '", name, "' to hold ",
                  isInteger(type) ? "integers" : "floats", ", found ",
                  nameOf(tensor.type));
    for (int64_t run = 0; run < runs.numRuns; ++run) {
      int64_t first = runs.first + run * runs.stride;
      MOE_TRY(checkRange(name, shape, first, runs.count));
      MOE_TRY(convertInRange(
          {"the given tensors", name, tensor.shape, first},
          tensor.data + first * sizeOf(tensor.type), tensor.type,
          static_cast<char *>(into) + run * runs.count * sizeOf(type), type,
          runs.count));
    }
    return {};
  }
};

} // namespace

moe_status moe_source_open(const char *path, moe_source **source) {
  if (!path || !source)
    return refuse("moe_source_open needs a path and a place for the source");
  *source = nullptr;
  // A child could not finish setting up a static that was begun here.
  auto delay = delayForks();
  auto checkpoint = Checkpoint::open(path);
  MOE_REPORT(MOE_BAD_WEIGHTS, checkpoint);
  std::string configPath = std::string(path) + "/config.json";
  auto tensors = decodeCheckpoint(std::move(*checkpoint), configPath);
  MOE_REPORT(MOE_BAD_WEIGHTS, tensors);
  std::optional<Description> description;
  if (access(configPath.c_str(), F_OK) == 0) {
    auto config = model::Config::read(configPath);
    MOE_REPORT(MOE_BAD_WEIGHTS, config);
    auto quantisation = Quantisation::read(configPath);
    MOE_REPORT(MOE_BAD_WEIGHTS, quantisation);
    description = {std::move(*config), *quantisation};
  }
  *source =
      new moe_source{model::numberMtpLayers(std::move(*tensors), configPath),
                     /*isInMemory=*/false, std::move(description)};
  return MOE_OK;
}

moe_status moe_source_create(moe_source **source) {
  if (!source)
    return refuse("moe_source_create needs a place for the source");
  *source =
      new moe_source{std::make_unique<MemorySource>(), /*isInMemory=*/true};
  return MOE_OK;
}

moe_status moe_source_bind(moe_source *source, const char *name,
                           moe_dtype dtype, const int64_t *shape,
                           int32_t numDimensions, const void *data) {
  if (!source || !source->isInMemory || !name)
    return refuse(
        "moe_source_bind needs a source from moe_source_create, and a name");
  if (static_cast<size_t>(dtype) >= std::size(kPublicTypes))
    return refuse("tensor '", name, "' has the unknown moe_dtype ", dtype);
  if (numDimensions < 0 || (numDimensions > 0 && !shape))
    return refuse("tensor '", name, "' has no shape");
  MemorySource::Tensor tensor{kPublicTypes[dtype],
                              Shape(shape, shape + numDimensions),
                              static_cast<const char *>(data)};
  std::optional<int64_t> bytes =
      countElements(tensor.shape, sizeOf(tensor.type));
  if (!bytes)
    return refuse("tensor '", name, "' has the invalid shape ",
                  formatShape(tensor.shape));
  if (*bytes > 0 && !data)
    return refuse("the data of tensor '", name, "' is NULL");
  auto &tensors = static_cast<MemorySource &>(*source->tensors).tensors;
  if (!tensors.emplace(name, std::move(tensor)).second)
    return refuse("tensor '", name, "' is bound already");
  return MOE_OK;
}

void moe_source_close(moe_source *source) { delete source; }
