//===- TensorFile.h - Input and output files --------------------*- C++ -*-===//

#ifndef MOERUNTIME_TENSORFILE_H
#define MOERUNTIME_TENSORFILE_H

#include "MoeRuntime/TensorSource.h"

#include <initializer_list>

namespace moert {

/// A whole tensor in memory, row-major and packed.
struct HostTensor {
  DType type;
  Shape shape;
  std::vector<std::byte> data;
};

/// Writes a shape as messages show it: `[37, 64]`.
std::string formatShape(const Shape &shape);

/// Reads the tensor `name` of a `.safetensors` file, or the array of a `.npy`
/// file, in the float type that it is stored in.
Result<HostTensor> readTensorFile(const std::string &path,
                                  const std::string &name);

/// Fails unless `path` has a known extension and lies in a folder that can be
/// written, so that a mistake shows before the work and not after it.
Status checkTensorFilePath(const std::string &path);

/// Writes atomically, in the format that the extension names. A `.npy` file
/// has no names and no bf16; such values are widened to f32.
Status writeTensorFile(const std::string &path, const std::string &name,
                       const HostTensor &tensor);

/// Writes `parts` one after another. On failure nothing new is left and an
/// existing file is untouched. A symbolic link is followed, not replaced. A
/// pipe or a device, such as `/dev/stdout`, is written directly.
Status writeFileAtomically(const std::string &path,
                           std::initializer_list<std::string_view> parts);

} // namespace moert

#endif // MOERUNTIME_TENSORFILE_H
