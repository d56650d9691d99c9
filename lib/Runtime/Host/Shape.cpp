//===- Shape.cpp - Checked arithmetic on shapes ---------------------------===//

#include "Shape.h"

#include "MoeRuntime/TensorFile.h"

#include <nlohmann/json.hpp>

using namespace moert;

std::string moert::formatShape(const Shape &shape) {
  std::string text;
  for (int64_t size : shape)
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::optional<int64_t> moert::countElements(const Shape &shape,
                                            int64_t factor) {
  // Zeros are left out of the product, so that a caller may multiply any of
  // the sizes of an accepted shape, even an empty one.
  bool isEmpty = false;
  for (int64_t size : shape) {
    if (size == 0)
      isEmpty = true;
    else if (size < 0 || __builtin_mul_overflow(factor, size, &factor))
      return std::nullopt;
  }
  return isEmpty ? 0 : factor;
}

std::optional<Shape> moert::parseShape(const nlohmann::json &value) {
  if (!value.is_array() || value.size() > kMaxRank)
    return std::nullopt;
  Shape shape;
  for (const nlohmann::json &size : value) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > INT64_MAX)
      return std::nullopt;
    shape.push_back(size.get<int64_t>());
  }
  return shape;
}

Status moert::checkRange(const std::string &name, const Shape &shape,
                         int64_t first, int64_t count) {
  std::optional<int64_t> total = countElements(shape);
  if (!total || first < 0 || count < 0 || count > *total - first)
    return fail("cannot read ", count, " elements from element ", first,
                " of tensor '", name, "' with shape ", formatShape(shape));
  return {};
}

/// Dimensions of size 1 change no element's position.
static Shape squeeze(Shape shape) {
  shape.erase(std::remove(shape.begin(), shape.end(), 1), shape.end());
  return shape;
}

/// Whether `joined` is `split` with its first two dimensions as one.
static bool isJoined(Shape split, const Shape &joined) {
  if (split.size() < 2 || __builtin_mul_overflow(split[0], split[1], &split[1]))
    return false;
  split[0] = 1;
  return squeeze(split) == squeeze(joined);
}

Status moert::checkWeightShape(const std::string &path, const std::string &name,
                               const Shape &expected, const Shape &found) {
  if ((expected.size() == 3 && isJoined(expected, found)) ||
      (found.size() > expected.size() && isJoined(found, expected)))
    return {};
  return checkShape(path, name, expected, found);
}

Status moert::checkShape(const std::string &path, const std::string &name,
                         const Shape &expected, const Shape &found) {
  if (squeeze(expected) == squeeze(found))
    return {};
  return fail(path, ": expected tensor '", name, "' to have shape ",
              formatShape(expected), ", found ", formatShape(found),
              kAdviceOnMismatch);
}
