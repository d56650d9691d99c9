//===- Pipelines.cpp - The order of the passes ----------------------------===//

#include "Codegen/Gemm/Schedules.h"
#include "MoeDialect/Tile/Tile.h"
#include "MoeDialect/Transforms/Planner.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::moe {
#define GEN_PASS_REGISTRATION
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

void moe::buildKernelPipeline(OpPassManager &passes,
                              const MoeSelectScheduleOptions &options) {
  passes.addPass(createMoeFuse());
  passes.addPass(createMoeQuantizeInputs({options.target}));
  passes.addPass(createMoeSelectSchedule(options));
  passes.addPass(createMoePackWeights());
  passes.addPass(createConvertMoeToTile());
  passes.addPass(createMoeMergeKernels());
  passes.addPass(createCSEPass());
  passes.addPass(createMoePlanOverlap());
  passes.addPass(createMoePlanWorkspace());
  passes.addPass(createMoeAddPackers());
}

static void buildHostLowering(OpPassManager &passes) {
  passes.addPass(createCSEPass());
  passes.addPass(createConvertMoeToRuntime());
  passes.addPass(createConvertMoeToLlvm());
}

void moe::buildCpuLowering(OpPassManager &passes) {
  passes.addPass(createMoeExpandMatmul({/*all=*/true}));
  passes.addPass(createConvertTileToVector());
  buildHostLowering(passes);
}

void moe::buildNvvmLowering(OpPassManager &passes) {
  passes.addPass(createMoeExpandMatmul());
  passes.addPass(createConvertTileToNvvm());
  buildHostLowering(passes);
}

void moe::registerDialects(DialectRegistry &registry) {
  registry
      .insert<MoeDialect, GemmDialect, tile::TileDialect, arith::ArithDialect,
              cf::ControlFlowDialect, func::FuncDialect, gpu::GPUDialect,
              LLVM::LLVMDialect, math::MathDialect, NVVM::NVVMDialect,
              scf::SCFDialect, vector::VectorDialect>();
}

namespace {
struct PipelineOptions : PassPipelineOptions<PipelineOptions> {
  template <typename T>
  using Opt = Option<T>;
  Opt<std::string> target{
      *this, "target",
      llvm::cl::desc("cpu or a GPU target; by default cpu for a CPU, and the "
                     "best GPU target for NVVM")};
  Opt<int64_t> maxTokens{*this, "max-tokens",
                         llvm::cl::desc("The largest token count")};
  Opt<bool> batchInvariant{*this, "batch-invariant",
                           llvm::cl::desc("Sum in one order at every count")};
  Opt<std::string> compression{
      *this, "compression",
      llvm::cl::desc("Of bf16 weights: auto, always or never"),
      llvm::cl::init("auto")};
  Opt<std::string> schedule{*this, "schedule",
                            llvm::cl::desc("Schedule fields to force")};
  Opt<int64_t> ranks{*this, "ranks", llvm::cl::desc("Ranks to shard over"),
                     llvm::cl::init(1)};
  Opt<std::string> parallel{*this, "parallel", llvm::cl::desc("Sharding"),
                            llvm::cl::init("auto")};
  Opt<std::string> dispatcher{*this, "dispatcher",
                              llvm::cl::desc("Token exchange"),
                              llvm::cl::init("auto")};
  Opt<std::string> tokenLayout{*this, "token-layout",
                               llvm::cl::desc("replicated or split"),
                               llvm::cl::init("auto")};
  Opt<int64_t> chunkTokens{*this, "chunk-tokens",
                           llvm::cl::desc("The most tokens in one chunk")};
};
} // namespace

static void registerPipeline(StringRef name, StringRef description,
                             StringRef defaultTarget,
                             void (*buildLowering)(OpPassManager &)) {
  auto build = [=](OpPassManager &passes, StringRef text,
                   function_ref<LogicalResult(const Twine &)> refuse) {
    PipelineOptions given;
    if (failed(given.parseFromString(text)))
      return failure();
    MoeShardOptions sharding;
    sharding.ranks = given.ranks;
    sharding.parallel = given.parallel;
    sharding.dispatcher = given.dispatcher;
    sharding.tokenLayout = given.tokenLayout;
    sharding.batchInvariant = given.batchInvariant;
    sharding.maxTokens = given.maxTokens;
    sharding.chunkTokens = given.chunkTokens;
    if (auto checked = checkShardOptions(sharding); !checked.ok())
      return refuse(checked.error().message);
    passes.addPass(createMoeShard(sharding));
    MoeSelectScheduleOptions options;
    options.target =
        given.target.empty() ? defaultTarget.str() : given.target.getValue();
    options.batchInvariant = given.batchInvariant;
    options.compression = given.compression;
    options.force = given.schedule;
    buildKernelPipeline(passes, options);
    buildLowering(passes);
    return success();
  };
  registerPassPipeline(name, description, build,
                       [](auto handler) { handler(PipelineOptions()); });
}

void moe::registerPassesAndPipelines() {
  registerMoePasses();
  registerCanonicalizerPass();
  registerCSEPass();
  registerPipeline("moe-lower-to-cpu", "Lower a layer to LLVM for a CPU", "cpu",
                   buildCpuLowering);
  registerPipeline("moe-lower-to-nvvm", "Lower a layer to NVVM and host code",
                   moert::getDefaultGpuArch().name, buildNvvmLowering);
}
