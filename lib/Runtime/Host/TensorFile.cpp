//===- TensorFile.cpp - Input and output files ----------------------------===//

#include "MoeRuntime/TensorFile.h"

#include "Npy.h"
#include "OutputFile.h"
#include "Safetensors.h"

#include <filesystem>

using namespace moert;

namespace {
enum class Format { Safetensors, Npy };
} // namespace

static Result<Format> getFormat(const std::string &path) {
  std::filesystem::path extension = std::filesystem::path(path).extension();
  if (extension == ".safetensors")
    return Format::Safetensors;
  if (extension == ".npy")
    return Format::Npy;
  return fail("expected '", path, "' to end in .safetensors or .npy");
}

Result<HostTensor> moert::readTensorFile(const std::string &path,
                                         const std::string &name) {
  MOE_ASSIGN(Format format, getFormat(path));
  if (format == Format::Npy)
    return readNpy(path);
  MOE_ASSIGN(SafetensorsFile file, SafetensorsFile::open(path));
  return file.readWhole(name);
}

Status moert::checkTensorFilePath(const std::string &path) {
  MOE_TRY(getFormat(path));
  return checkWritable(path);
}

Status moert::writeTensorFile(const std::string &path, const std::string &name,
                              const HostTensor &tensor) {
  MOE_ASSIGN(Format format, getFormat(path));
  return format == Format::Npy ? writeNpy(path, tensor)
                               : writeSafetensors(path, name, tensor);
}
