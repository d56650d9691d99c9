//===- Routing.h - moe.route for one token ----------------------*- C++ -*-===//

#ifndef MOE_REFERENCE_ROUTING_H
#define MOE_REFERENCE_ROUTING_H

#include "MoeDialect/Moe/Moe.h"

#include <vector>

namespace mlir::moe::reference {

struct Choices {
  std::vector<int64_t> ids;
  std::vector<double> weights;
  /// Whether a sound implementation could choose another set of experts.
  bool isNearTie = false;
};

/// `bias` is empty if the op has none. `logitError` is how far a sound
/// implementation's logits may be off, relative to their size.
Choices routeToken(RouteOp op, ArrayRef<double> logits, ArrayRef<double> bias,
                   double logitError);

} // namespace mlir::moe::reference

#endif // MOE_REFERENCE_ROUTING_H
