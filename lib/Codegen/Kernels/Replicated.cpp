//===- Replicated.cpp - Shares of replicated tokens -----------------------===//

#include "Codegen/Kernels/Kernels.h"

using namespace mlir;
using namespace mlir::moe;

void moe::emitKernels(HostFunction &host, SplitOp op) {
  TileBuilder &b = host.builder();
  emitRunKernel(host, "split", op, [&](const Run &run) {
    Val first = host.position(Axis::All) * host.groupTokensOf(op).emit();
    b.store(b.load(host.bufferOf(op.getInput()), {first + run.row, run.column},
                   run.length),
            host.bufferOf(op), {run.row, run.column});
  });
}

/// All shares before the last token are full, so the gathered rows are the
/// tokens, and then padding for which the result has no room.
void moe::emitJoin(HostFunction &host, Value own, const Extent &share,
                   Value result) {
  TileBuilder &b = host.builder();
  Type type = result.getType();
  Value all = b.buffer({share.max * host.mesh().getNumRanks(), getWidth(type)},
                       getElementType(type));
  b.await(b.start<tile::AllGatherOp>(own, all, share.emit()));
  emitRunKernel(host, "join", result, [&](const Run &run) {
    b.store(b.load(all, {run.row, run.column}, run.length),
            host.bufferOf(result), {run.row, run.column});
  });
}

void moe::emitKernels(HostFunction &host, JoinOp op) {
  emitJoin(host, host.bufferOf(op.getInput()),
           host.groupTokensOf(op.getInput()), op);
}
