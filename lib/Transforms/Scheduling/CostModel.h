//===- CostModel.h - How long a schedule takes ------------------*- C++ -*-===//

#ifndef TRANSFORMS_SCHEDULING_COSTMODEL_H
#define TRANSFORMS_SCHEDULING_COSTMODEL_H

#include "MoeDialect/Moe/Schedule.h"

namespace mlir::moe {

/// What the cost of a product depends on.
struct Product {
  MatmulUnit unit;
  int64_t numProjections;
  int64_t width;
  int64_t depth;
  int64_t numTokens;
  /// For a dense product both are 1.
  int64_t numGroups;
  int64_t topK;
  bool isDense;
};

/// Estimates the microseconds that `product` takes on a GPU, if tokens choose
/// their experts uniformly.
double estimateTime(const Product &product, const Schedule &schedule,
                    TargetAttr target);

} // namespace mlir::moe

#endif // TRANSFORMS_SCHEDULING_COSTMODEL_H
