//===- MatrixView.h - One matrix within a tensor ----------------*- C++ -*-===//

#ifndef MOERUNTIME_MATRIXVIEW_H
#define MOERUNTIME_MATRIXVIEW_H

#include "MoeRuntime/TensorSource.h"
#include "MoeTarget/WeightCodec.h"

namespace moert {

struct Range {
  int64_t first;
  int64_t count;

  int64_t getEnd() const { return first + count; }
};

/// Where a source keeps a matrix.
struct MatrixView {
  std::string name;
  Shape shape;
  /// The element of its first row and column, and the distances to the next.
  int64_t origin;
  int64_t rowStride;
  int64_t depthStride;
  int64_t numRows;
  int64_t depth;

  /// Values that have been read; the strides count elements.
  struct Values {
    std::vector<std::byte> bytes;
    int64_t rowStride;
    int64_t depthStride;
  };
  Status read(const TensorSource &source, Range rows, Range columns, DType type,
              Values &values) const;
};

/// A part of a matrix, to be read in a quantised format.
struct QuantisedRequest {
  const MatrixView &matrix;
  const WeightFormat &format;
  Range rows;
  Range columns;
  /// If not, only the scales, zero points and groups are read.
  bool needsValues = true;
};

/// `weight[n][j] = (decode(values[n][j]) - decode(zeros[n][g])) *
/// scales[n][g]`, times any `secondScales[n]`, for `g = groups[j]`. The groups
/// count from the first that the columns reach, or with act-order from the
/// matrix's first.
struct QuantisedPart {
  int64_t numGroups = 0;
  std::vector<uint8_t> values;
  std::vector<float> scales;
  std::vector<float> secondScales;
  std::vector<uint8_t> zeros;
  std::vector<int32_t> groups;

  /// Sizes all for `request`, with the usual zero points and the groups in
  /// order. Returns the number of the first group.
  int64_t prepare(const QuantisedRequest &request);

  /// The dequantised weights, row after row.
  std::vector<float> decode(const WeightFormat &format) const;
};

} // namespace moert

#endif // MOERUNTIME_MATRIXVIEW_H
