//===- Shard.cpp - From a layer to one rank's -----------------------------===//

#include "Codegen/Gemm/Schedules.h"
#include "MoeDialect/Tile/Tile.h"
#include "MoeDialect/Transforms/Planner.h"
#include "Transforms/Layer.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOESHARD
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

namespace {
struct Shard : moe::impl::MoeShardBase<Shard> {
  using Base::Base;

  moert::Status run() {
    MoeShardOptions options{
        ranks,          parallel,     dispatcher,
        tokenLayout,    reduce,       capturable,
        batchInvariant, peerMemory,   foldShared,
        machine,        ranksPerNode, residentLayers,
        maxTokens,      chunkTokens,  llvm::to_vector(*tokenCounts),
        pipelining};
    MOE_ASSIGN(ShardingPlan plan, planSharding(getOperation(), options));
    MOE_ASSIGN(Sharding sharding, plan.getSharding());
    return applySharding(getOperation(), sharding);
  }

  void runOnOperation() override {
    func::FuncOp layer = findLayerFunction(getOperation());
    if (!layer)
      return signalPassFailure();
    if (moert::Status status = run(); !status.ok()) {
      emitError(layer.getLoc(), status.error().message);
      signalPassFailure();
    }
  }
};
} // namespace
