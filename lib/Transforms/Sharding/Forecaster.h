//===- Forecaster.h - One rank's time and memory ----------------*- C++ -*-===//

#ifndef TRANSFORMS_SHARDING_FORECASTER_H
#define TRANSFORMS_SHARDING_FORECASTER_H

#include "Transforms/Scheduling/Search.h"
#include "Transforms/Sharding/Imbalance.h"
#include "Transforms/Sharding/Links.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <map>

namespace mlir::moe {

/// Estimates for sharded layers on one machine.
class Forecaster {
public:
  Forecaster(MLIRContext *context, const Machine &machine,
             const ExpectedRouting &routing);

  /// `layer` is sharded and fused. Its `moe.max_tokens` is that of a chunk.
  Forecast forecast(func::FuncOp layer, BatchSize batch);

  /// The workspace and the symmetric memory of `layer`; 0 if it cannot be
  /// lowered.
  int64_t measureWorkspace(ModuleOp layer);

  /// Its kernels and its transfers.
  double timeReduction(AllReduceOp op, int64_t numTokens);

private:
  /// The times in one run of a variant that the other half's can overlap.
  struct Stages {
    double out = 0;
    double experts = 0;
    double back = 0;
  };

  void schedule(FusedGemmOp op, int64_t numTokens);
  double timeKernels(Operation *op, int64_t numTokens);
  /// The times of the average rank and of the busiest, if the batch has
  /// `numPresent` tokens over all ranks.
  std::pair<double, double> timeRanks(Operation *op, int64_t numTokens,
                                      int64_t numPresent);
  Stages addRuns(func::FuncOp layer, int64_t numTokens, int64_t numChunks,
                 Forecast &sum);
  void addChunks(func::FuncOp layer, int64_t numTokens, int64_t numChunks,
                 Forecast &sum);
  /// Of the variant for `bound` tokens; 0 if it cannot be lowered.
  int64_t measureVariant(ModuleOp layer, int64_t bound);

  const Machine &machine;
  const ExpectedRouting &routing;
  TargetAttr target;
  Speed speed;
  /// Candidates share many of their GEMMs. By types, format and sizes.
  DenseMap<std::tuple<Type, Type, Type, Attribute, Attribute>, GemmScheduleAttr>
      known;
  std::map<RoutingShape, EvenChoices> busiest;
};

/// Of a sharded layer, on one rank.
int64_t getWeightBytes(ModuleOp layer);

} // namespace mlir::moe

#endif // TRANSFORMS_SHARDING_FORECASTER_H
