//===- Shape.h - Checked arithmetic on shapes -------------------*- C++ -*-===//

#ifndef MOERUNTIME_HOST_SHAPE_H
#define MOERUNTIME_HOST_SHAPE_H

#include "MoeRuntime/TensorSource.h"

#include <nlohmann/json_fwd.hpp>

namespace moert {

/// The most dimensions of a stored tensor, as in NumPy.
constexpr size_t kMaxRank = 64;

/// Ends a message about weights that are not what the layer needs.
constexpr const char *kAdviceOnMismatch =
    "; check that the weights belong to this configuration or layer";

/// `factor` times the number of elements; nothing if that overflows.
std::optional<int64_t> countElements(const Shape &shape, int64_t factor = 1);

/// Reads up to `kMaxRank` non-negative integers; nothing for any other value.
std::optional<Shape> parseShape(const nlohmann::json &value);

/// Fails unless the shapes are equal, dimensions of size 1 aside.
Status checkShape(const std::string &path, const std::string &name,
                  const Shape &expected, const Shape &found);

/// Fails unless the tensor has `count` elements from element `first` on.
Status checkRange(const std::string &name, const Shape &shape, int64_t first,
                  int64_t count);

/// The same, but a stack may have its matrices' rows joined, and the parts of a
/// matrix or a vector may be stacked.
Status checkWeightShape(const std::string &path, const std::string &name,
                        const Shape &expected, const Shape &found);

} // namespace moert

#endif // MOERUNTIME_HOST_SHAPE_H
