//===- Replicated.cpp - Collectives on replicated tokens ------------------===//

#include "Codegen/Kernels/Kernels.h"

using namespace mlir;
using namespace mlir::moe;

void moe::emitKernels(HostFunction &host, AllReduceOp op) {
  TileBuilder &b = host.builder();
  b.await(b.start<tile::AllReduceOp>(host.bufferOf(op.getInput()),
                                     host.bufferOf(op),
                                     host.numTokensOf(op).emit()));
}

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
void moe::emitKernels(HostFunction &host, JoinOp op) {
  TileBuilder &b = host.builder();
  Extent share = host.groupTokensOf(op.getInput());
  Value all =
      b.buffer({share.max * host.mesh().getNumRanks(), getWidth(op.getType())},
               getElementType(op.getType()));
  b.await(b.start<tile::AllGatherOp>(host.bufferOf(op.getInput()), all,
                                     share.emit()));
  emitRunKernel(host, "join", op, [&](const Run &run) {
    b.store(b.load(all, {run.row, run.column}, run.length), host.bufferOf(op),
            {run.row, run.column});
  });
}
