//===- Compression.h - Exact compression of bf16 weights --------*- C++ -*-===//
//
// A bf16 is a low byte, a sign, and the upper seven bits of its exponent, which
// take few values among neighbouring weights. A block of 64 x 64 weights is
// held by the threads of a warpgroup, as MMA fragments, and 8 threads form a
// group. Each weight keeps its low byte, and has a code of 4 bits: its sign,
// and an index into its group's table of 8 such exponents.
//
// A group that needs more entries *escapes*, and keeps its high bytes as they
// are: those of a step's first four values in place of the codes, and the
// others in a record of the plane `escapes`.
//
// `Index` is as in WeightLayout.h. Places count words of 32 bits.
//
//===----------------------------------------------------------------------===//

#ifndef MOETARGET_COMPRESSION_H
#define MOETARGET_COMPRESSION_H

#include <cstdint>

namespace moert::compression {

/// The rows of a block, and its columns.
constexpr int64_t kBlockSide = 64;
constexpr int64_t kBlockThreads = 128;
constexpr int64_t kGroupThreads = 8;
constexpr int64_t kBlockGroups = kBlockThreads / kGroupThreads;
/// A step is what a thread gives to one MMA.
constexpr int64_t kThreadSteps = 4;
constexpr int64_t kGroupSteps = kGroupThreads * kThreadSteps;
constexpr int64_t kStepValues = 8;
constexpr int64_t kTableEntries = 8;

/// A block has four words of each thread three times over, and then two words
/// of each group. It is stored as lines of the size of a record.
constexpr int64_t kPartWords = kBlockThreads * kThreadSteps;
constexpr int64_t kBlockWords = 3 * kPartWords + 2 * kBlockGroups;
constexpr int64_t kRecordWords = kGroupSteps;
constexpr int64_t kBlockLines = kBlockWords / kRecordWords;
constexpr double kBitsPerValue = 32.0 * kBlockWords / (kBlockSide * kBlockSide);

/// The second word of the table of a group that has escaped. The first is then
/// the number of its record.
constexpr int32_t kEscaped = INT32_MIN;

/// The first record of escapes that a device shares out has these words: how
/// many further records were asked for, and how many there is room for.
constexpr int64_t kCountWord = 0;
constexpr int64_t kRoomWord = 1;

template <typename Index>
struct Holder {
  Index thread;
  Index step;
  /// Within the step.
  Index value;
};

template <typename Index>
struct Position {
  Index row;
  Index column;
};

/// Neighbouring values share a register of the MMA's A operand, and registers
/// alternate between a thread's two rows.
template <typename Index>
Holder<Index> findHolder(Index row, Index column) {
  return {row / 16 * 32 + row % 8 * 4 + column / 2 % 4, column / 16,
          column / 8 % 2 * 4 + row / 8 % 2 * 2 + column % 2};
}
template <typename Index>
Position<Index> findPosition(Index thread, Index step, int64_t value) {
  return {thread / 32 * 16 + thread / 4 % 8 + value / 2 % 2 * 8,
          step * 16 + thread % 4 * 2 + (value / 4 * 8 + value % 2)};
}

/// The first of the two words with a step's low bytes.
template <typename Index>
Index locateLowBytes(Index thread, Index step) {
  return step / 2 * kPartWords + thread * kThreadSteps + step % 2 * 2;
}
template <typename Index>
Index locateCodes(Index thread, Index step) {
  return thread * kThreadSteps + step + 2 * kPartWords;
}
template <typename Index>
Index locateTable(Index thread) {
  return thread / kGroupThreads * 2 + 3 * kPartWords;
}
template <typename Index>
Index locateInRecord(Index thread, Index step) {
  return thread % kGroupThreads * kThreadSteps + step;
}

/// In a word of codes, the indices lie where a byte permutation takes its
/// selectors. The signs lie on top of the bytes that they belong to, for the
/// last four values after a shift by 4.
template <typename Index>
Index getIndexShift(Index value) {
  return value * 4;
}
template <typename Index>
Index getSignShift(Index value) {
  return value % 4 * 8 + 7 - value / 4 * 4;
}

} // namespace moert::compression

#endif // MOETARGET_COMPRESSION_H
