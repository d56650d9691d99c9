//===- Halves.h - The two parts of a pipelined chunk ------------*- C++ -*-===//

#ifndef MOERUNTIME_HALVES_H
#define MOERUNTIME_HALVES_H

#include <cstdint>

namespace moert {

/// The first is never the smaller.
struct Halves {
  explicit Halves(int64_t numTokens)
      : first(numTokens - numTokens / 2), second(numTokens / 2) {}

  int64_t first;
  int64_t second;
};

} // namespace moert

#endif // MOERUNTIME_HALVES_H
