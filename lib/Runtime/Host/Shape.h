//===- Shape.h - Checked arithmetic on shapes -------------------*- C++ -*-===//

#ifndef MOERUNTIME_HOST_SHAPE_H
#define MOERUNTIME_HOST_SHAPE_H

#include "MoeRuntime/TensorSource.h"

#include <nlohmann/json_fwd.hpp>

namespace moert {

/// `factor` times the number of elements; nothing if that overflows.
std::optional<int64_t> countElements(const Shape &shape, int64_t factor = 1);

/// Reads a list of non-negative integers; nothing if `value` is anything else.
std::optional<Shape> parseShape(const nlohmann::json &value);

/// Fails unless the shapes are equal, dimensions of size 1 aside.
Status checkShape(const std::string &path, const std::string &name,
                  const Shape &expected, const Shape &found);

/// Fails unless the tensor has `count` elements from element `first` on.
Status checkRange(const std::string &name, const Shape &shape, int64_t first,
                  int64_t count);

} // namespace moert

#endif // MOERUNTIME_HOST_SHAPE_H
