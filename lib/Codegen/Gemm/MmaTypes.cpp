//===- MmaTypes.cpp - Operands as tensor cores take them ------------------===//

#include "Codegen/Gemm/MmaTypes.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeTarget/Compression.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::moe;

bool MmaTypes::isTransposed() const {
  return inPlace && inPlace.getStridesAndOffset().first.back() != 1;
}

bool MmaTypes::isTransposedInPairs() const {
  if (!isTransposed() || numProjections != 2)
    return false;
  SmallVector<int64_t> strides = inPlace.getStridesAndOffset().first;
  return strides[1] == 1 && strides[2] == 2;
}

/// Weights in place are copied in aligned chunks, along the one dimension that
/// is contiguous.
static std::string findObstacleInPlace(const MmaTypes &types) {
  auto [strides, offset] = types.inPlace.getStridesAndOffset();
  ArrayRef<int64_t> shape = types.inPlace.getShape();
  if (types.format && types.isTransposed())
    return "expected weights of 8 bits in place not to be transposed";
  if (types.hasTerms() && types.isTransposed())
    return "expected weights of f32 in place not to be transposed";
  const int64_t chunk = 8 * kChunkBytes / types.getWeightBits();
  bool isAligned =
      offset % chunk == 0 &&
      (types.isTransposed()
           ? strides[2] == 1 || types.isTransposedInPairs()
           : types.numProjections == 1 || shape[2] % kInterleave == 0);
  for (size_t i = 0; i < shape.size(); ++i) {
    bool isContiguous = types.isTransposed()
                            ? i == 2 || (i == 1 && types.isTransposedInPairs())
                            : i == 3;
    isAligned &= isContiguous || shape[i] == 1 ||
                 (strides[i] > 0 && strides[i] % chunk == 0);
  }
  return isAligned ? ""
                   : "expected weights in place to be contiguous along one "
                     "dimension, with other strides of a multiple of 16 bytes, "
                     "and projections of a multiple of 8 rows";
}

std::string MmaTypes::findObstacle() const {
  // Every way of loading rows moves 16 aligned bytes at a time.
  if (getRowBytes() > 2 || depth * getRowBytes() % kChunkBytes != 0)
    return "expected rows of 8 or 16 bits that fill a multiple of 16 bytes";
  if (std::string obstacle = inPlace ? findObstacleInPlace(*this) : "";
      !obstacle.empty())
    return obstacle;
  if (isCompressed && (format || inPlace || !weightType.isBF16()))
    return "expected compression only of bf16 that is not read in place";
  // One MMA must not span two groups.
  const int64_t leastGroup = 32 / getRowBytes();
  for (int64_t group : {getWeightGroup(), inputGroup})
    if (group != 0 && (group < leastGroup || !llvm::isPowerOf2_64(group)))
      return llvm::formatv(
          "expected scales for a power of two of values, from {0} on",
          leastGroup);
  if (!isQuantisedType(rowType))
    return inputGroup ? "expected scales only for rows of 8 bits" : "";
  if (!format || format->isActOrder ||
      (rowType.isInteger() ? format->getCodec().kind == CodecSpec::Kind::Float
                           : format->codec == Codec::Int8))
    return "expected rows of 8 bits to meet weights whose values their type "
           "has, without act-order";
  constexpr int64_t kMostInInt32 = 1 << 17;
  if (rowType.isInteger() && depth > kMostInInt32)
    return "expected a sum of integers that fits in 32 bits";
  return {};
}

std::string MmaTypes::findViolation(const moert::WeightLayout &layout) const {
  if (!format && rowType != weightType && !hasTerms())
    return llvm::formatv("expected operands of one type, got {0} and {1}",
                         rowType, weightType);
  std::string obstacle = findObstacle();
  if (moert::WeightLayout own = getLayout();
      obstacle.empty() && !(layout == own))
    return llvm::formatv("expected the layout <rows = {0}, depth = {1}, "
                         "interleave = {2}, fragment = {3}, scale_rows = {4}>",
                         own.rows, own.depth, own.interleave, own.fragment,
                         own.scaleRows);
  return obstacle;
}

int64_t MmaTypes::getPanelBytes(int64_t extent) const {
  using namespace moert::compression;
  return isCompressed ? extent / kBlockSide * kBlockWords * 4
                      : extent * kPanelRows * getWeightBits() / 8;
}

bool MmaTypes::takesIntegersAsSubnormals() const {
  return hasScales() && format->getCodec().kind == CodecSpec::Kind::Unsigned &&
         rowType.isBF16() && !format->hasZeros && !format->isActOrder;
}

bool MmaTypes::dequantises() const {
  return format && (!isQuantisedType(rowType) || getWeightBits() < 8);
}

bool MmaTypes::foldsExponents() const {
  return format && getLayout().keepsPeaks(*format);
}

int64_t MmaTypes::getPromotionDepth() const {
  if (hasTerms())
    return getWeightSliceDepth();
  if (!isQuantisedType(rowType) ||
      (rowType.isInteger() && !hasScales() && !inputGroup))
    return 0;
  // Decoding is the limit there, so registers are better spent on more rows. Up
  // to this depth, truncation costs a sum far less than the rounding of its
  // inputs does.
  constexpr int64_t kLongestSum = 8192;
  if (foldsExponents() && !inputGroup && depth <= kLongestSum)
    return 0;
  int64_t extent = getSliceDepth();
  int64_t weightGroup = getWeightGroup();
  for (int64_t group : {foldsExponents() ? 0 : weightGroup, inputGroup})
    extent = group ? std::min(extent, group) : extent;
  return extent;
}

moert::WeightLayout MmaTypes::getLayout() const {
  if (dequantises())
    return {kPanelRows,
            moert::kFragmentBlockWords * format->getCodec().getValuesPerWord(),
            kInterleave, getFragment()};
  // A thread's two rows are 8 apart, and of two projections if there are two.
  // If they have one scale, it is kept once.
  int64_t rows = 2 * kInterleave / numProjections;
  bool sharesScales = hasScales() && !inPlace &&
                      format->scales == moert::ScaleType::F32 &&
                      format->rows % rows == 0;
  return {kPanelRows,     getWeightSliceDepth(),   kInterleave,
          /*fragment=*/0, sharesScales ? rows : 1, isCompressed};
}
