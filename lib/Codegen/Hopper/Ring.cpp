//===- Ring.cpp - The stages between producers and consumers --------------===//

#include "Codegen/Hopper/Ring.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

void Ring::initialise(int64_t producerArrivals, int64_t consumerWarps) {
  constexpr StringLiteral kInit = "mbarrier.init.shared::cta.b64 [$0], $1;";
  Val stage = b.threadId();
  b.when(stage < numStages, [&] {
    b.ptx(kInit, {fullBarrier(stage), b.i32(producerArrivals)});
    b.ptx(kInit, {emptyBarrier(stage), b.i32(consumerWarps * clusterSize)});
    // Orders the initial values before TMA's updates of them.
    NVVM::FenceMbarrierInitOp::create(b);
  });
  if (clusterSize > 1)
    b.ptx("barrier.cluster.arrive;\nbarrier.cluster.wait;");
  else
    NVVM::Barrier0Op::create(b);
}

Ring::Position Ring::next(Position position) {
  Val wraps = position.stage == numStages - 1;
  return {select(wraps, b.i32(0), position.stage + 1),
          select(wraps, position.parity ^ 1, position.parity)};
}

Ring::Position Ring::skip(Position position, Val count) {
  Val total = position.stage + count;
  return {total % numStages, position.parity ^ (total / numStages % 2)};
}

void Ring::wait(Val barrier, Val parity) {
  b.ptx("{\n.reg .pred done;\nretry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;\n"
        "@!done bra retry;\n}",
        {barrier, parity});
}

void Ring::waitUntilEmpty(Position position) {
  // The opposite parity passes at once on the first lap.
  wait(emptyBarrier(position.stage), position.parity ^ 1);
}

void Ring::expectBytes(Val stage, Val bytes) {
  b.ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
        {fullBarrier(stage), bytes});
}

void Ring::arriveAfterCopies(Val stage) {
  b.ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];",
        {fullBarrier(stage)});
}

void Ring::drain(Position position) {
  if (clusterSize == 1)
    return;
  b.loop(b.i32(0), b.i32(numStages), b.i32(1), Vals(position),
         [&](Val, Position at) -> Vals {
           waitUntilEmpty(at);
           return next(at);
         });
}

void Ring::waitUntilFull(Position position) {
  wait(fullBarrier(position.stage), position.parity);
}

void Ring::release(Val stage, Val condition) {
  // Lane r tells block r.
  Val tells = both(b.laneId() < clusterSize, condition);
  if (clusterSize == 1) {
    b.ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];",
          {emptyBarrier(stage), tells});
    return;
  }
  b.ptx("{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, $0, $2;\n"
        "@$1 mbarrier.arrive.shared::cluster.b64 _, [remote];\n}",
        {emptyBarrier(stage), tells, b.laneId() % clusterSize});
}
