//===- SharedExpert.h - A shared expert among the routed --------*- C++ -*-===//

#ifndef TRANSFORMS_SHARDING_SHAREDEXPERT_H
#define TRANSFORMS_SHARDING_SHAREDEXPERT_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::moe {

/// Makes a shared expert into routed ones that every token chooses, if it has
/// their form and is so small on each of `ranks` that its launches would show.
void foldSharedExpert(func::FuncOp layer, int64_t ranks);

} // namespace mlir::moe

#endif // TRANSFORMS_SHARDING_SHAREDEXPERT_H
