//===- Gemm.cpp - Weights and the GEMMs with them -------------------------===//

#include "Gemm.h"

#include "MoeTarget/ExpertNames.h"

#include "DotProducts.h"
#include "MoeRuntime/ThreadPool.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::reference;
using moert::DType;
using moert::Result;
using moert::Status;

static DType getDType(Type type) {
  if (type.isInteger())
    return DType::I32;
  if (type.isBF16())
    return DType::BF16;
  return type.isF16() ? DType::F16 : DType::F32;
}

WeightReader::WeightReader(Operation *user, FlatSymbolRefAttr name,
                           const moert::TensorSource &source)
    : source(source) {
  WeightOp weight = lookupWeight(user, name);
  auto declared = cast<ShapedType>(weight.getType());
  pattern = weight.getSourceName().str();
  type = getDType(declared.getElementType());
  if (weight.getFormat())
    format = weight.getFormatAttr().getValue();
  bitsPerValue = weight.getBitsPerValue();
  part = weight.getPart().value_or(0);
  numParts = weight.getParts().value_or(1);
  isPerExpert = declared.getRank() == 3 && moert::hasExpertMark(pattern);

  isInterleaved = weight.getInterleaved();
  isTransposed = weight.getTransposed();

  storedShape = declared.getShape().drop_front(isPerExpert ? 1 : 0).vec();
  size_t rowAxis = storedShape.size() == 3 ? 1 : 0;
  numRows = storedShape[rowAxis];
  width = storedShape.size() == 1 ? 1 : storedShape.back();
  partRows = numRows / static_cast<int64_t>(weight.getSpan().value_or(1));
  storedShape[rowAxis] = numParts * partRows;
  storedShape[0] += static_cast<int64_t>(weight.getSpare().value_or(0));
  if (isTransposed)
    std::swap(storedShape[rowAxis], storedShape.back());
}

Result<Matrix> WeightReader::read(int64_t expert, int64_t firstRow,
                                  int64_t count) const {
  std::string name = moert::nameExpert(pattern, expert);
  int64_t allRows = numParts * partRows;
  int64_t start = isPerExpert ? 0 : expert * allRows * width;
  // The stored rows from `first` on cover the wanted ones, `step` apart.
  int64_t step = isInterleaved ? numParts : 1;
  int64_t first =
      isInterleaved ? firstRow * step + part : part * partRows + firstRow;
  if (format) {
    int64_t stride = isTransposed ? 1 : width;
    moert::MatrixView view{name,
                           storedShape,
                           start + (first - firstRow * step) * stride,
                           step * stride,
                           isTransposed ? allRows : 1,
                           numRows,
                           width};
    moert::QuantisedPart quantised;
    MOE_TRY(source.readQuantised({view, *format, {firstRow, count}, {0, width}},
                                 quantised));
    Matrix rows(count, width);
    llvm::copy(quantised.decode(*format), rows[0]);
    return rows;
  }
  int64_t covered = (count - 1) * step + 1;
  moert::TensorSource::Runs runs{start + first * width, covered * width, 1, 0};
  if (isTransposed)
    runs = {start + first, covered, width, allRows};
  std::vector<char> rounded(covered * width * moert::sizeOf(type));
  MOE_TRY(source.readRuns(name, storedShape, runs, type, rounded.data()));
  Matrix stored(covered, width);
  moert::convert(rounded.data(), type, stored[0], DType::F64, covered * width);
  if (step == 1 && !isTransposed)
    return stored;
  Matrix rows(count, width);
  for (int64_t n = 0; n < count; ++n)
    for (int64_t i = 0; i < width; ++i)
      rows[n][i] = stored.values[isTransposed ? i * covered + n * step
                                              : n * step * width + i];
  return rows;
}

Result<Matrix> reference::multiply(const Matrix &input,
                                   const RowsByExpert &groups,
                                   const WeightReader &weight) {
  // A task reads all of its expert's rows, which must be worth its while.
  constexpr int64_t kBlockElements = 1 << 17;
  constexpr int64_t kLeastRows = 48;
  int64_t blockRows = llvm::alignTo(
      std::max(kLeastRows, kBlockElements / input.width), weight.getRowUnit());
  int64_t numBlocks = llvm::divideCeil(weight.getNumRows(), blockRows);
  Matrix result(input.numRows, weight.getNumRows());
  auto multiplyBlock = [&](int64_t index) -> Status {
    int64_t expert = index / numBlocks;
    if (groups[expert].empty())
      return {};
    int64_t first = index % numBlocks * blockRows;
    int64_t count = std::min(blockRows, result.width - first);
    MOE_ASSIGN(Matrix block, weight.read(expert, first, count));
    addDotProducts(input, groups[expert], block, first, result);
    return {};
  };
  MOE_TRY(moert::parallelFor(groups.size() * numBlocks, multiplyBlock));
  return result;
}
