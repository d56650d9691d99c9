//===- GemmSchedule.h - What all GEMM schedules share -----------*- C++ -*-===//
//
// The dialects know a schedule only through the interface `GemmScheduleAttr`.
// Each GEMM back end has an attribute of its own that implements it.
//
//===----------------------------------------------------------------------===//

#ifndef MOEDIALECT_MOE_GEMMSCHEDULE_H
#define MOEDIALECT_MOE_GEMMSCHEDULE_H

#include "MoeTarget/WeightLayout.h"
#include "mlir/IR/BuiltinTypes.h"

namespace mlir::moe {

/// What a GEMM multiplies.
struct OperandTypes {
  /// The elements of the rows, which are the activations.
  Type rowType;
  /// The elements of the weights, if they have no `format`.
  Type weightType;
  /// Absent if the weights are floats.
  std::optional<moert::WeightFormat> format;
  /// The values of a row that share a scale; 0 if all do, or none has one.
  int64_t inputGroup = 0;
  int64_t numProjections = 1;
  /// Fused output quantisation: the epilogue works on whole rows.
  bool quantisesOutput = false;
  /// The weights as `[slot, projection, row, column]`, if they are read in
  /// place.
  MemRefType inPlace{};
  /// Whether the weights are bf16, and packed with exact compression.
  bool isCompressed = false;
  /// The extent of K.
  int64_t depth = 0;

  int64_t getRowBytes() const { return rowType.getIntOrFloatBitWidth() / 8; }
  /// Whether the weights have scales within the sum over K.
  bool hasScales() const { return format && !format->scalesLast(); }
  /// The columns that share such a scale; 0 if all do, or with act-order.
  int64_t getWeightGroup() const {
    return format && !format->isActOrder ? format->group : 0;
  }
};

/// The fields of a schedule that the passes above the back ends act on. A back
/// end that does not offer a field leaves it at its default.
struct GemmTiling {
  /// The tile's size along M, which counts tokens, and what that is padded to.
  int64_t tileRows = 1;
  int64_t rowStep = 1;
  /// Its size along N, over all projections.
  int64_t tileColumns = 1;
  int64_t numKSplits = 1;
  int64_t tileK = 1;
  /// The blocks that share a tile's rows out.
  int64_t clusterSize = 1;
  int64_t dynamicScheduler = 0;
  /// Hints for L2.
  int64_t evictFirst = 0;
  int64_t prefetch = 0;
  int64_t discard = 0;

  /// One block's part of a tile's rows.
  int64_t getBlockRows() const { return tileRows / clusterSize; }
  /// The extent of K that each split-K part but the last covers.
  int64_t getSplitDepth(int64_t depth) const {
    return llvm::divideCeilSigned(llvm::divideCeilSigned(depth, numKSplits),
                                  tileK) *
           tileK;
  }
};

} // namespace mlir::moe

#include "MoeDialect/Moe/GemmSchedule.h.inc"

#endif // MOEDIALECT_MOE_GEMMSCHEDULE_H
