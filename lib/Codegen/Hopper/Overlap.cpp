//===- Overlap.cpp - What may run at the same time ------------------------===//

#include "Codegen/Hopper/Overlap.h"

#include "Codegen/Builder/Accesses.h"
#include "Codegen/Hopper/WorkItem.h"

using namespace mlir;
using namespace mlir::moe;

static tile::KernelOp findNeighbour(Operation *op, bool after) {
  do
    op = after ? op->getNextNode() : op->getPrevNode();
  while (op && !isa<tile::KernelOp>(op));
  return cast_if_present<tile::KernelOp>(op);
}

/// Whether `product` can find its items while `before` runs.
static bool knowsItemsDuring(tile::KernelOp product, tile::KernelOp before) {
  // The first kernel follows the caller's, which may be writing the weights.
  if (!before || product.getRepeating())
    return false;
  // A product finishes its earlier phases before it releases the next kernel.
  Accesses running(before.getMatmul() ? before.getMatmul().getOperation()
                                      : before);
  return llvm::none_of(hopper::getLeadingOps(product), [&](Operation *op) {
    auto load = dyn_cast<tile::LoadOp>(op);
    return load && running.writes(load.getBuffer());
  });
}

bool moe::canFetchWeightsEarly(tile::KernelOp kernel) {
  return knowsItemsDuring(kernel, findNeighbour(kernel, /*after=*/false));
}

/// Whether only small kernels lie between `kernel` and a product that
/// prefetches, and reads nothing else before its wait.
static bool leadsToPrefetch(tile::KernelOp kernel) {
  tile::KernelOp product = kernel;
  while (product && !product.getMatmul())
    product = findNeighbour(product, /*after=*/true);
  return product && product.getMatmul().getSchedule().getPrefetch() &&
         !canFetchWeightsEarly(product) &&
         !communicatesBetween(kernel, product);
}

bool moe::canReleaseEarly(tile::KernelOp kernel) {
  if (leadsToPrefetch(kernel))
    return true;
  tile::KernelOp before = findNeighbour(kernel, /*after=*/false);
  tile::KernelOp after = findNeighbour(kernel, /*after=*/true);
  return before && after && before.getMatmul() && after.getMatmul() &&
         knowsItemsDuring(after, kernel) && knowsItemsDuring(after, before) &&
         !communicatesBetween(before, after);
}
