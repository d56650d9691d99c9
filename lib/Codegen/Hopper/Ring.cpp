//===- Ring.cpp - The stages between producers and consumers --------------===//

#include "Codegen/Hopper/Ring.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

void Ring::initialise(int64_t producerArrivals, int64_t consumerArrivals) {
  constexpr StringLiteral kInit = "mbarrier.init.shared::cta.b64 [$0], $1;";
  Val stage = b.threadId();
  b.when(stage < numStages, [&] {
    b.ptx(kInit, {fullBarrier(stage), b.i32(producerArrivals)});
    b.ptx(kInit, {emptyBarrier(stage), b.i32(consumerArrivals)});
    // Orders the initial values before TMA's updates of them.
    NVVM::FenceMbarrierInitOp::create(b);
  });
  NVVM::Barrier0Op::create(b);
}

Ring::Position Ring::next(Position position) {
  Val wraps = position.stage == numStages - 1;
  return {select(wraps, b.i32(0), position.stage + 1),
          select(wraps, position.parity ^ 1, position.parity)};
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

void Ring::waitUntilFull(Position position) {
  wait(fullBarrier(position.stage), position.parity);
}

void Ring::release(Val stage, Val condition) {
  b.ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];",
        {emptyBarrier(stage), condition});
}
