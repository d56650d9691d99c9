//===- Reduction.cpp - From moe.all_reduce to kernels ---------------------===//
//
// Through peer memory, each rank writes its part to all ranks, signals once,
// and adds what it has been given. So a rank may write its next part while
// another still reads this one, and parts go to two places in turn. The one
// after that follows every rank's next signal, and so every rank's reads.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Kernels/Kernels.h"
#include "MoeRuntime/ModuleAbi.h"

using namespace mlir;
using namespace mlir::moe;

namespace {
class Reduction {
public:
  Reduction(HostFunction &host, AllReduceOp op)
      : host(host), b(host.builder()), op(op), tokens(host.numTokensOf(op)),
        numRanks(host.mesh().getNumRanks()), width(getWidth(op.getType())),
        element(getElementType(op.getType())) {}

  void emitThroughPeerMemory();
  void emitInShares();

private:
  /// Emits a kernel that gives `store` each run of this rank's part.
  void forEachRunOfPart(function_ref<void(Val, const Run &)> store);
  /// Adds a row of `inbox` for each rank, in their order, into `total`.
  void addParts(Value inbox, function_ref<Val(Val row, Val rank)> locate,
                const Extent &numRows, Value total);

  HostFunction &host;
  TileBuilder &b;
  AllReduceOp op;
  Extent tokens;
  int64_t numRanks;
  int64_t width;
  Type element;
};
} // namespace

bool moe::isPartOfReduction(HostFunction &host, FusedCombineOp op) {
  auto reduction =
      op->hasOneUse() ? dyn_cast<AllReduceOp>(*op->user_begin()) : nullptr;
  return reduction && reduction.addsInOrder(host.numTokensOf(op).max);
}

void Reduction::forEachRunOfPart(function_ref<void(Val, const Run &)> store) {
  Value part = op.getInput();
  if (auto sum = part.getDefiningOp<FusedCombineOp>();
      sum && isPartOfReduction(host, sum))
    return emitCombineKernel(host, sum, store);
  emitRunKernel(host, "send", part, [&](const Run &run) {
    store(b.load(host.bufferOf(part), {run.row, run.column}, run.length), run);
  });
}

void Reduction::addParts(Value inbox, function_ref<Val(Val, Val)> locate,
                         const Extent &numRows, Value total) {
  emitRunKernel(host, "reduce", op.getType(), numRows, [&](const Run &run) {
    auto add = [&](Val rank, ArrayRef<Val> sum) -> Vals {
      return {sum[0] +
              b.load(inbox, {locate(run.row, rank), run.column}, run.length)};
    };
    // Only -0 changes no term, so that two ranks get the bits that NCCL gives.
    b.store(b.fold(numRanks, {b.splat(b.f32(-0.0), run.length)}, add)[0], total,
            {run.row, run.column});
  });
}

void Reduction::emitThroughPeerMemory() {
  constexpr int64_t kTurns = 2;
  Value inbox =
      host.addSymmetricBuffer({tokens.max * kTurns * numRanks, width}, element);
  // A token's places are the same in every variant.
  auto locate = [&](Val token, Val rank, int64_t laterSignals) {
    Val epoch = b.load(host.symmetricHeader(),
                       {b.i32(offsetof(moert::SymmetricHeader, epoch) / 4)});
    return (token * kTurns + ((epoch + laterSignals) & 1)) * numRanks + rank;
  };
  forEachRunOfPart([&](Val values, const Run &run) {
    Val row = locate(run.row, host.position(Axis::All), /*laterSignals=*/1);
    emitStoreOnAllRanks(host, values, inbox, {row, run.column});
  });
  emitSignal(host);
  emitWait(host);
  addParts(
      inbox, [&](Val token, Val rank) { return locate(token, rank, 0); },
      tokens, host.bufferOf(op));
}

/// Each rank adds the parts of a share of the tokens. That moves as many bytes
/// as a ring does.
void Reduction::emitInShares() {
  Extent share{[&] { return ceilDiv(tokens.emit(), numRanks); },
               llvm::divideCeilSigned(tokens.max, numRanks)};
  Value outbox = b.buffer({share.max * numRanks, width}, element);
  Value inbox = b.buffer({share.max * numRanks, width}, element);
  Value total = b.buffer({share.max, width}, element);
  forEachRunOfPart([&](Val values, const Run &run) {
    b.store(values, outbox, {run.row, run.column});
  });
  b.await(b.start<tile::AllToAllOp>(outbox, inbox, share.emit()));
  addParts(
      inbox, [&](Val row, Val rank) { return rank * share.emit() + row; },
      share, total);
  emitJoin(host, total, share, op);
}

void moe::emitKernels(HostFunction &host, AllReduceOp op) {
  Extent tokens = host.numTokensOf(op);
  if (op.usesPeerMemoryFor(tokens.max))
    return Reduction(host, op).emitThroughPeerMemory();
  if (op.getOrdered())
    return Reduction(host, op).emitInShares();
  TileBuilder &b = host.builder();
  b.await(b.start<tile::AllReduceOp>(host.bufferOf(op.getInput()),
                                     host.bufferOf(op), tokens.emit()));
}
