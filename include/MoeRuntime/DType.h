//===- DType.h - Floating-point storage types -------------------*- C++ -*-===//

#ifndef MOERUNTIME_DTYPE_H
#define MOERUNTIME_DTYPE_H

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace moert {

enum class DType : uint8_t { BF16, F16, F32, F64 };

size_t sizeOf(DType type);

/// "bf16", "f16", "f32" or "f64".
const char *nameOf(DType type);
std::optional<DType> parseDType(std::string_view name);

/// Converts `count` values, rounding once, to nearest even. Neither pointer
/// needs any alignment.
void convert(const void *from, DType fromType, void *to, DType toType,
             size_t count);

} // namespace moert

#endif // MOERUNTIME_DTYPE_H
