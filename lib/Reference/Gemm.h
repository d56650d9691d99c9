//===- Gemm.h - Weights and the GEMMs with them -----------------*- C++ -*-===//

#ifndef MOE_REFERENCE_GEMM_H
#define MOE_REFERENCE_GEMM_H

#include "Matrix.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeRuntime/MatrixView.h"

namespace mlir::moe::reference {

/// A `moe.weight` seen as `[E, N, K]`: a matrix is the only expert's, and a
/// vector is a matrix of one column.
class WeightReader {
public:
  /// Reads the weight that `user` refers to as `name`.
  WeightReader(Operation *user, FlatSymbolRefAttr name,
               const moert::TensorSource &source);

  int64_t getNumRows() const { return numRows; }
  int64_t getWidth() const { return width; }
  /// The rows that are quantised together, and so are best read together.
  int64_t getRowUnit() const { return format ? format->rows : 1; }
  double getMatrixBytes() const {
    return double(numRows * width) * bitsPerValue / 8;
  }

  /// Reads `count` rows, rounded to the weight's format or its element type.
  moert::Result<Matrix> read(int64_t expert, int64_t firstRow,
                             int64_t count) const;

private:
  const moert::TensorSource &source;
  std::string pattern;
  moert::DType type;
  std::optional<moert::WeightFormat> format;
  double bitsPerValue;
  moert::Shape storedShape;
  int64_t numRows, width;
  int64_t part, numParts, partRows;
  bool isPerExpert, isInterleaved, isTransposed;
};

/// `result[r, n] = sum over i of input[r, i] * weight[expert of r, n, i]`
moert::Result<Matrix> multiply(const Matrix &input, const RowsByExpert &groups,
                               const WeightReader &weight);

} // namespace mlir::moe::reference

#endif // MOE_REFERENCE_GEMM_H
