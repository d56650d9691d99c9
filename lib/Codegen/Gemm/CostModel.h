//===- CostModel.h - How long a GEMM takes on a GPU -------------*- C++ -*-===//
//
// A kernel takes about the longer of two times: that of its busiest block,
// which its back end estimates, and that of its traffic to device memory. The
// constants are fitted to sweeps of schedules on an H100; docs/performance.md
// has the method.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_GEMM_COSTMODEL_H
#define CODEGEN_GEMM_COSTMODEL_H

#include "Codegen/Gemm/ExpectedTiles.h"
#include "Codegen/Gemm/MmaTypes.h"
#include "MoeDialect/Moe/Moe.h"

#include <cmath>

namespace mlir::moe {

/// What the choice of a schedule depends on.
struct GemmProblem {
  /// `op`, if its function is given `numTokens` tokens.
  GemmProblem(FusedGemmOp op, int64_t numTokens)
      : GemmProblem(op, numTokens, op.getCompressed()) {}
  GemmProblem(FusedGemmOp op, int64_t numTokens, bool isCompressed);

  /// Whether one kind of instruction can take the rows and the weights.
  /// Quantised rows have no more bits than any 16-bit type.
  bool hasAlikeOperands() const {
    return types.rowType == types.weightType ||
           (isQuantisedType(types.rowType) && !types.weightType.isF32());
  }
  /// `types`, as they are under a back end's schedule.
  template <typename Schedule>
  OperandTypes getTypes(const Schedule &schedule) const {
    OperandTypes own = types;
    own.quantisesOutput = hasQuantiser && op.fitsQuantiser(schedule) &&
                          schedule.canQuantiseOutput();
    return own;
  }

  /// The shared memory to leave for a single token's routing, which each block
  /// repeats.
  int64_t getRepeatedBytes() const { return numTokens == 1 ? 4096 : 0; }

  mutable FusedGemmOp op;
  OperandTypes types;
  /// N of one projection, and K.
  int64_t width;
  int64_t depth;
  int64_t numTokens;
  /// The experts, and a token's choices among them on average.
  int64_t numGroups = 1;
  double topK = 1;
  bool isDense = true;
  bool gathers;
  bool hasQuantiser;
  /// With those of the scales.
  double bitsPerWeight;
};

/// A GPU's rates, as multiples of those of its target's device.
struct Speed {
  double memory = 1;
  double arithmetic = 1;
};

inline double real(int64_t count) { return static_cast<double>(count); }

/// The largest of some times, and more where others come close to it.
double overlap(std::initializer_list<double> times);

/// One tiling of a problem, under one kind of routing.
struct Workload {
  const GemmProblem &problem;
  const GemmTiling &tiling;
  OperandTypes types;
  const ExpectedTiles &expected;
  double processors;
  double l2Bytes;

  double columns = real(problem.width * types.numProjections);
  double columnTiles = std::ceil(columns / real(tiling.tileColumns));
  double numRows = real(problem.numTokens) * problem.topK;
  /// Of one split-K part.
  double depth = real(tiling.getSplitDepth(problem.depth));
  /// The tiles that a block gets, on average.
  double waves = expected.tiles * columnTiles * real(tiling.numKSplits) *
                 real(tiling.clusterSize) / processors;
  double rowBytes = real(types.getRowBytes());
  double weightBytes = problem.bitsPerWeight / 8;

  double getOutputBytes() const;
  /// Whether L2 is better spent on rows than on weights.
  bool shouldEvictWeights() const;
  /// Whether to fetch the first experts before anything has chosen them.
  bool shouldPrefetchWeights() const;
  /// Whether the tile scheduler should be dynamic.
  bool shouldClaimTiles(int64_t occupancy = 1) const;

private:
  double getAllWeightBytes() const;
  bool streamsWeights() const;
};

/// What it takes to fill a register of weights, relative to dequantising them.
double getDecodingFactor(const MmaTypes &types);
/// What a warpgroup's epilogue takes for a row of 128 columns.
double getEpilogueCycles(const Workload &work);

/// A back end's estimate for its busiest multiprocessor.
struct BlockCost {
  double cycles;
  /// The warpgroups that multiply.
  int64_t consumers = 1;
};

/// Estimates for one problem. Real routing lies between uniform and skewed, so
/// times are a mix of both.
class CostModel {
public:
  CostModel(const GemmProblem &problem, TargetAttr target, Speed speed = {});

  const GemmProblem &getProblem() const { return problem; }
  TargetAttr getTarget() const { return target; }
  const moert::GpuDevice &getDevice() const { return device; }

  /// These two are for a GPU. `widths` is as for `GroupSizes::tile`. The first
  /// is under uniform routing, and refers to `tiling`.
  Workload getWorkload(const GemmTiling &tiling, const OperandTypes &types,
                       ArrayRef<int64_t> widths);
  double
  estimateMicroseconds(const GemmTiling &tiling, const OperandTypes &types,
                       ArrayRef<int64_t> widths,
                       function_ref<BlockCost(const Workload &)> estimateBlock);

private:
  Workload getWorkload(GroupSizes &sizes, const GemmTiling &tiling,
                       const OperandTypes &types,
                       ArrayRef<int64_t> widths) const;
  double getMemoryTime(const Workload &work) const;
  double getTime(const Workload &work, const BlockCost &block) const;

  const GemmProblem &problem;
  TargetAttr target;
  /// Empty for a CPU.
  moert::GpuDevice device;
  Speed speed;
  GroupSizes uniform;
  GroupSizes skewed;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_COSTMODEL_H
