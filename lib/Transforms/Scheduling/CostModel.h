//===- CostModel.h - How long a schedule takes ------------------*- C++ -*-===//

#ifndef TRANSFORMS_SCHEDULING_COSTMODEL_H
#define TRANSFORMS_SCHEDULING_COSTMODEL_H

#include "Transforms/Scheduling/Tiling.h"

namespace mlir::moe {

/// What the cost of a product depends on.
struct Product {
  MatmulUnit unit;
  Factors factors;
  int64_t width;
  int64_t depth;
  int64_t numTokens;
  /// For a dense product both are 1.
  int64_t numGroups;
  /// A token's choices among the groups, on average.
  double topK;
  bool isDense;
  bool gathers;
  /// With those of the scales.
  double bitsPerWeight;
  /// Null unless the result is quantised; then whether the epilogue can do it.
  std::function<bool(const Schedule &)> fusesQuantiser;

  Factors getFactors(const Schedule &schedule) const {
    Factors own = factors;
    own.regroups = fusesQuantiser && fusesQuantiser(schedule);
    return own;
  }
};

/// A GPU's rates, as multiples of an H100's.
struct Speed {
  double memory = 1;
  double arithmetic = 1;
};

/// Estimates for one product on a GPU. Real routing lies between uniform and
/// skewed, so times are a mix of both.
class CostModel {
public:
  CostModel(const Product &product, TargetAttr target, Speed speed = {});

  double estimateMicroseconds(const Schedule &schedule);

  /// The items that a block gets, on average.
  double estimateWaves(const Schedule &schedule);

  /// Whether the cache is better spent on rows than on weights.
  bool shouldEvictWeights(const Schedule &schedule);

  /// Whether to fetch the first experts before anything has chosen them.
  bool shouldPrefetchWeights(const Schedule &schedule);

private:
  Product product;
  double processors;
  Speed speed;
  GroupSizes uniform;
  GroupSizes skewed;
};

} // namespace mlir::moe

#endif // TRANSFORMS_SCHEDULING_COSTMODEL_H
