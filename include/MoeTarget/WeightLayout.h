//===- WeightLayout.h - Where packed weights lie ----------------*- C++ -*-===//
//
// The index functions here are the only statement of `#moe.layout`. `Index` is
// `int64_t` for the packer and for a kernel's constant offsets, and a value of
// the kernel builder for addresses that a kernel works out as it runs.
//
//===----------------------------------------------------------------------===//

#ifndef MOETARGET_WEIGHTLAYOUT_H
#define MOETARGET_WEIGHTLAYOUT_H

#include "MoeTarget/WeightCodec.h"

namespace moert {

/// The rows of a block that is stored as MMA fragments: 16 for each of four
/// warps.
constexpr int64_t kFragmentBlockRows = 64;
/// The words of each of its rows, which make 16 bytes for each thread.
constexpr int64_t kFragmentBlockWords = 8;

template <typename Index>
struct RowPlace {
  Index panel;
  Index row;
};

/// The indices of `[panel][block][row][element]`. An element of a quantised
/// weight is a word of 32 bits, and `shift` says which of its values is meant.
template <typename Index>
struct ValuePlace {
  Index block;
  Index row;
  Index element;
  Index shift;
};

template <typename Index>
struct SourceRow {
  Index projection;
  Index row;
};

/// Within one block.
template <typename Index>
struct SourceValue {
  Index row;
  Index column;
};

/// The fields mean what they do in `#moe.layout`.
struct WeightLayout {
  int64_t rows;
  int64_t depth;
  int64_t interleave;
  int64_t fragment = 0;
  int64_t scaleRows = 1;
  /// The index functions then give places in a block before its compression.
  bool isCompressed = false;

  bool operator==(const WeightLayout &other) const {
    return rows == other.rows && depth == other.depth &&
           interleave == other.interleave && fragment == other.fragment &&
           scaleRows == other.scaleRows && isCompressed == other.isCompressed;
  }

  /// Where a row of one of `numProjections` matrices goes.
  template <typename Index, typename Projection>
  RowPlace<Index> locateRow(Index row, Projection projection,
                            int64_t numProjections) const {
    Index run = row / interleave * numProjections + projection;
    Index packed = run * interleave + row % interleave;
    return {packed / rows, packed % rows};
  }

  /// Where column `k` of a panel's `row` goes. `codec` is null for floats.
  template <typename Index>
  ValuePlace<Index> locateValue(Index row, Index k,
                                const CodecSpec *codec) const {
    Index column = k % depth;
    Index block = k / depth;
    if (!codec)
      return {block, row, column, Index()};
    if (!fragment)
      return {block, row, column * codec->bits / 32, column * codec->bits % 32};
    // A thread's registers hold `fragment` neighbours each, and alternate
    // between its two rows (PTX ISA, "Register Fragments" under wgmma). A
    // word's registers come out of it by one shift and one mask each.
    Index thread = row / 16 * 32 + row % 8 * 4 + column / fragment % 4;
    Index reg = column / (4 * fragment) * 2 + row / 8 % 2;
    int64_t perWord = codec->getValuesPerWord() / fragment;
    Index word = thread * 4 + reg / perWord;
    return {block, word / kFragmentBlockWords, word % kFragmentBlockWords,
            column % fragment * (32 / fragment) + reg % perWord * codec->bits};
  }

  /// The inverses of those two, for a kernel that fills whole words.
  template <typename Index>
  SourceRow<Index> findRow(RowPlace<Index> place,
                           int64_t numProjections) const {
    Index packed = place.panel * rows + place.row;
    Index run = packed / interleave;
    return {run % numProjections,
            run / numProjections * interleave + packed % interleave};
  }
  template <typename Index>
  SourceValue<Index> findValue(Index row, Index element, int64_t shift,
                               const CodecSpec *codec) const {
    if (!codec)
      return {row, element};
    if (!fragment)
      return {row, element * codec->getValuesPerWord() + shift / codec->bits};
    const int64_t span = 32 / fragment;
    Index word = row * kFragmentBlockWords + element;
    Index thread = word / 4;
    Index reg = word % 4 * (span / codec->bits) + shift % span / codec->bits;
    return {thread / 32 * 16 + reg % 2 * 8 + thread / 4 % 8,
            (reg / 2 * 4 + thread % 4) * fragment + shift / span};
  }

  /// Whether a row's scales are followed by its peak: the largest that any
  /// value other than zero has. Decoding to 8 bits applies powers of two
  /// relative to that.
  bool keepsPeaks(const WeightFormat &format) const {
    return fragment == 4 && format.codec == Codec::E2M1 &&
           format.scales == ScaleType::E8M0 && !format.scalesLast();
  }

  /// Whether a value's bits lie elsewhere than from its `shift` on.
  bool scattersBits(const CodecSpec &codec) const {
    return codec.fragmentBits.count(fragment) != 0;
  }
  /// The bits of a word after which such places repeat.
  int64_t getScatterPeriod(const CodecSpec &codec) const {
    return static_cast<int64_t>(codec.fragmentBits.at(fragment).size()) *
           codec.bits;
  }
  /// The places in its word of the bits of the value at `shift`, lowest first.
  std::vector<int> locateBits(const CodecSpec &codec, int64_t shift) const;
};

/// One buffer of a packed weight; `#moe.layout` says what each holds.
enum class Plane : uint8_t {
  Values,
  Scales,
  Zeros,
  Groups,
  RowScales,
  SecondScales,
  InputScale,
  LeastInputScale,
  SlotInputScales,
  Escapes
};

struct PlaneSpec {
  /// `Value` is a float weight, or a word of quantised or compressed ones.
  enum class Element : uint8_t { Value, Scale, I8, I32, F32 };

  Plane id;
  std::string_view name;
  Element element;
  /// Whether a quantised weight has it.
  bool (*isPartOf)(const WeightFormat &);
};

const std::vector<PlaneSpec> &listSpecs(Plane);

/// Whether it has static scales of a GEMM's inputs, and nothing of its weights.
inline bool isInputScale(Plane plane) {
  return plane == Plane::InputScale || plane == Plane::LeastInputScale ||
         plane == Plane::SlotInputScales;
}

/// Whether it has one scale for each row, which multiplies the row's sum.
inline bool isRowScale(Plane plane) {
  return plane == Plane::RowScales || plane == Plane::SecondScales;
}

/// One rank's part of a weight, in a layout.
struct PackedWeight {
  WeightLayout layout;
  /// Absent for floats.
  std::optional<WeightFormat> format;
  int64_t numSlots;
  int64_t numProjections;
  /// Of each projection, and the columns that it has on all ranks together.
  int64_t numRows;
  int64_t depth;
  int64_t wholeDepth;

  /// Whether its values are packed into words of 32 bits.
  bool hasWords() const { return format || layout.isCompressed; }
  bool has(Plane plane) const {
    return format ? getSpec(plane).isPartOf(*format)
                  : plane == Plane::Values ||
                        (plane == Plane::Escapes && layout.isCompressed);
  }
  std::vector<int64_t> getShape(Plane plane) const;
  /// `floatBytes` is the size of a weight that is not quantised.
  int64_t getBytes(Plane plane, int64_t floatBytes) const;
};

} // namespace moert

#endif // MOETARGET_WEIGHTLAYOUT_H
