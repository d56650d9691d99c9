//===- Discards.cpp - Rows that need never reach memory -------------------===//

#include "Transforms/Scheduling/Discards.h"

using namespace mlir;
using namespace mlir::moe;

/// The spent rows from a sum's back to those of `op`; empty if there are none.
static SmallVector<SpentRows> listRowsBackTo(FusedGemmOp op) {
  for (auto sum : op->getBlock()->getOps<FusedCombineOp>()) {
    SmallVector<SpentRows> spent = listSpentRows(sum);
    while (!spent.empty() && spent.back().gemm != op)
      spent.pop_back();
    if (!spent.empty())
      return spent;
  }
  return {};
}

bool moe::canDiscard(FusedGemmOp op) { return !listRowsBackTo(op).empty(); }

/// Discarding costs time for every line, and saves it for those still in the
/// cache.
bool moe::shouldDiscard(FusedGemmOp op, int64_t numTokens, TargetAttr target) {
  constexpr int64_t kFewestBytes = 1 << 20;

  SmallVector<SpentRows> spent = listRowsBackTo(op);
  if (spent.empty() || !target.has(GpuFeature::Discard))
    return false;
  const int64_t mostBytes = 8 * target.describeGpu().l2Bytes;
  Value ids = op.getPlan().getDefiningOp<SortOp>().getIds();
  int64_t numRows = getMaxTokensOf(ids, numTokens) * getWidth(ids.getType());
  auto getBytes = [&](const SpentRows &own) {
    return numRows * getRowBytes(own.rows);
  };
  return getBytes(spent.back()) >= kFewestBytes &&
         llvm::all_of(spent, [&](const SpentRows &own) {
           return getBytes(own) <= mostBytes;
         });
}
