//===- Exchange.h - Experts between a send and a reply ----------*- C++ -*-===//

#ifndef TRANSFORMS_SHARDING_EXCHANGE_H
#define TRANSFORMS_SHARDING_EXCHANGE_H

#include "MoeDialect/Transforms/Planner.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::moe {

/// Has each token meet its experts on their ranks. `function` already holds one
/// rank's experts.
moert::Status insertExchange(func::FuncOp function, const Sharding &sharding);

} // namespace mlir::moe

#endif // TRANSFORMS_SHARDING_EXCHANGE_H
