//===- Rounding.h - Division that rounds up ---------------------*- C++ -*-===//

#ifndef MOERUNTIME_ROUNDING_H
#define MOERUNTIME_ROUNDING_H

namespace moert {

template <typename T>
constexpr T divideUp(T value, T unit) {
  return (value + unit - 1) / unit;
}

template <typename T>
constexpr T roundUp(T value, T unit) {
  return divideUp(value, unit) * unit;
}

} // namespace moert

#endif // MOERUNTIME_ROUNDING_H
