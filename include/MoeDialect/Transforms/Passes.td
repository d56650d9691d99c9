//===- Passes.td - The passes, in pipeline order -----------*- tablegen -*-===//

#ifndef MOE_PASSES_TD
#define MOE_PASSES_TD

include "mlir/Pass/PassBase.td"

def MoeExtractExperts : Pass<"moe-extract-experts", "::mlir::ModuleOp"> {
  let summary = "Keep only the routed experts, for a caller with its own router";
  let description = [{
    Expects logical ops, with one `moe.route`, one `moe.dispatch` and one
    `moe.combine`. Keeps what lies between the last two, and its weights. The
    dispatched tokens, `topk_ids` and `topk_weights` become the arguments, and
    the weighted sum becomes the only result.
  }];
}

def MoeExposeRouting : Pass<"moe-expose-routing", "::mlir::ModuleOp"> {
  let summary = "Make the routing arguments or results of the layer";
  let description = [{
    Expects logical ops, with one `moe.route`. With `give-ids`, the argument
    `topk_ids` takes the place of the choice, and the weights still come from
    the scores. With `give-weights` too, `topk_weights` replaces those.
  }];
  let options = [
    ListOption<"outputs", "outputs", "std::string",
               "Results to add: router_logits, topk_ids, topk_weights">,
    Option<"giveIds", "give-ids", "bool", "false", "The caller gives the ids">,
    Option<"giveWeights", "give-weights", "bool", "false",
           "The caller gives the weights too">
  ];
}

def MoePlaceExperts : Pass<"moe-place-experts", "::mlir::ModuleOp"> {
  let summary = "Put experts in slots that the runtime fills, and count loads";
  let description = [{
    Expects logical ops, with one `moe.dispatch`. Its groups become `slots`
    slots, and its ids go through a `moe.place`. Which expert a slot holds is
    run-time data, so a placement can change under a captured graph.
  }];
  let options = [
    Option<"slots", "slots", "int64_t", "0",
           "Slots of all ranks together; by default one for each expert">
  ];
}

def MoeShard : Pass<"moe-shard", "::mlir::ModuleOp"> {
  let summary = "Choose a sharding and a dispatcher, and write one rank's layer";
  let description = [{
    Expects logical ops. Whatever is left at `auto` is chosen by the planner,
    which models compute time, traffic and memory on the `machine`. The rank is
    a run-time value, so the result serves all ranks.

    - EP gives each position a run of the experts.
    - TP cuts the width between two grouped GEMMs, where only `moe.map`s lie.
    - With `local`, dense pairs of GEMMs are cut over all ranks too. Partial
      sums pass through linear ops unreduced, so they share one
      `moe.all_reduce`, and a term that every rank has is added `moe.once`.
    - Where every rank has all experts, a small shared expert of their form
      becomes further experts, which `moe.always` adds to each token's choices.
    - The other dispatchers put the experts between a `moe.send` and a
      `moe.reply`, and other work after the send, where it overlaps it.

    The function's `moe.max_tokens` becomes at most `chunk-tokens`. The runtime
    cuts a longer batch into chunks. With `moe.pipelined_above`, a chunk of more
    tokens than that runs as two halves, and the exchange of one overlaps the
    experts of the other.
  }];
  let options = [
    Option<"ranks", "ranks", "int64_t", "1", "Ranks to shard over">,
    Option<"parallel", "parallel", "std::string", "\"auto\"",
           "auto, tp, ep or tp=A,ep=B">,
    Option<"dispatcher", "dispatcher", "std::string", "\"auto\"",
           "auto, local, all-gather, all-to-all or low-latency">,
    Option<"tokenLayout", "token-layout", "std::string", "\"auto\"",
           "replicated or split; by default split if the dispatcher sends">,
    Option<"reduce", "reduce", "bool", "true",
           "Add the ranks' partial results; if not, the caller does">,
    Option<"capturable", "capturable", "bool", "false",
           "Use only dispatchers that a CUDA graph can capture">,
    Option<"batchInvariant", "batch-invariant", "bool", "false",
           "Add the ranks' parts in one order, whatever the batch">,
    Option<"peerMemory", "peer-memory", "bool", "true",
           "Let ranks on one node write to each other's memory">,
    Option<"foldShared", "fold-shared", "bool", "true",
           "Let a small shared expert run in the routed experts' launches">,
    Option<"machine", "machine", "std::string", "\"h100\"",
           "A device such as h100, or a JSON file that describes the machine">,
    Option<"ranksPerNode", "ranks-per-node", "int64_t", "0",
           "In place of the machine's">,
    Option<"residentLayers", "resident-layers", "int64_t", "1",
           "Layers whose weights must fit in memory together">,
    Option<"maxTokens", "max-tokens", "int64_t", "0",
           "The most tokens that a rank is given; by default the function's">,
    Option<"chunkTokens", "chunk-tokens", "int64_t", "0",
           "The most tokens of a rank in one chunk">,
    ListOption<"tokenCounts", "token-counts", "int64_t",
               "A rank's token counts that the plan should be best for">,
    Option<"pipelining", "pipelining", "std::string", "\"auto\"",
           "Whether chunks run as two halves: auto, always or never">
  ];
  let dependentDialects = ["::mlir::moe::GemmDialect",
                           "::mlir::tile::TileDialect"];
}

def MoeFuse : Pass<"moe-fuse", "::mlir::ModuleOp"> {
  let summary = "Fuse gathers, activations and weighting into GEMMs and sums";
  let description = [{
    Expects logical ops. Splits `moe.dispatch` into `moe.sort` and a gather, and
    turns GEMMs and sums into their fused forms. Then it composes:

    - A gather moves into the GEMMs that read it.
    - A `moe.map` moves into the ops that compute its inputs for it alone. Two
      GEMMs of one input become one with two projections.
    - Rows of f16 are weighted before they are rounded, because an expert's
      raw output can exceed that type's range.
  }];
}

def MoeQuantizeInputs : Pass<"moe-quantize-inputs", "::mlir::ModuleOp"> {
  let summary = "Quantise the inputs of GEMMs whose weights ask for it";
  let description = [{
    Expects fused ops. Puts a `moe.quantize` before each GEMM whose weights have
    `inputs`. GEMMs that quantise one value alike share it. Tokens that come
    from a `moe.send` are quantised before they are sent.

    If the tensor cores of `target` take 16 bits but not fp8, weights lose their
    `inputs` of `e4m3`, and meet activations that are not rounded.
  }];
  let options = [
    Option<"target", "target", "std::string", "\"cpu\"",
           "As in moe-select-schedule">
  ];
}

def MoeSelectSchedule : Pass<"moe-select-schedule", "::mlir::ModuleOp"> {
  let summary = "Choose a schedule for every GEMM and range of token counts";
  let description = [{
    Expects one fused function. Replaces it with variants of increasing
    `moe.max_tokens`; a call runs the first that fits. Gives each GEMM to the
    first back end that supports it, with a schedule from a cost model, and
    gives the module a `moe.target`.

    `force` overrides fields, as in `tile_rows=64 down.stages=3`. A field
    applies to the GEMM that it names, or else to all grouped GEMMs; a later one
    wins. The last word of a field's name, such as `rows`, stands for it too.

    A GEMM on tensor cores whose bf16 weights are packed can have them
    `compressed`. All variants share one copy of the weights, so with `auto`
    that is chosen if it is faster over all of them together.
  }];
  let options = [
    Option<"target", "target", "std::string", "\"cpu\"",
           "cpu, or a GPU target such as sm_90a or sm_80">,
    Option<"processors", "processors", "int64_t", "0",
           "Multiprocessors of the GPU; by default those of its device">,
    Option<"device", "device", "std::string", "\"\"",
           "The GPU's row in the table of targets; by default the target's usual one">,
    Option<"mhz", "mhz", "int64_t", "0",
           "The GPU's highest clock, if it is not that of its row">,
    Option<"memoryGbps", "memory-gbps", "int64_t", "0",
           "The same for the rate of its memory">,
    Option<"l2Bytes", "l2-bytes", "int64_t", "0",
           "The same for the size of its L2">,
    Option<"vectorBits", "vector-bits", "int64_t", "256",
           "Width of the CPU's vector registers">,
    Option<"unit", "unit", "std::string", "\"simd\"",
           "The CPU's best unit for bf16: simd, dot or amx">,
    Option<"maxTokens", "max-tokens", "int64_t", "0",
           "The largest token count; by default the function's, or 8192">,
    ListOption<"tokenCounts", "token-counts", "int64_t",
               "Keep only the variants that these counts run">,
    Option<"batchInvariant", "batch-invariant", "bool", "false",
           "Sum in the same order at every token count">,
    Option<"compression", "compression", "std::string", "\"auto\"",
           "Whether to compress bf16 weights: auto, always or never">,
    Option<"force", "force", "std::string", "\"\"",
           "Schedule fields to override">
  ];
  let dependentDialects = ["::mlir::moe::GemmDialect"];
}

def MoePackWeights : Pass<"moe-pack-weights", "::mlir::ModuleOp"> {
  let summary = "Give weights the layout that their kernels read";
  let description = [{
    Expects scheduled GEMMs. Points each at a `moe.packed_weight`, which GEMMs
    with the same weights and layout share. `repacked` weights get their places
    in a new parameter, `packed`.
  }];
}

def ConvertMoeToTile : Pass<"convert-moe-to-tile", "::mlir::ModuleOp"> {
  let summary = "Turn scheduled ops into kernels over buffers";
  let description = [{
    Expects scheduled functions with packed weights. Each becomes a host
    function `(tokens, inputs..., results...)` of `tile.buffer`s and
    `tile.kernel`s.
  }];
  let dependentDialects = ["::mlir::tile::TileDialect"];
}

def MoeMergeKernels : Pass<"moe-merge-kernels", "::mlir::ModuleOp"> {
  let summary = "Run small kernels as phases of their neighbours";
  let description = [{
    Merges consecutive kernels that have no GEMM and few work items, which saves
    their launches. Buffers that only the merged kernel uses become local to it.

    On a GPU, a small kernel that gives the same values on every run also joins
    the large one after it, where each block repeats it.
  }];
}

def MoePlanOverlap : Pass<"moe-plan-overlap", "::mlir::ModuleOp"> {
  let summary = "Decide what a kernel may do while the one before it runs";
  let description = [{
    Expects merged kernels. On a target with programmatic dependent launch
    (PDL), marks the GEMMs that may fetch weights before they wait for their
    predecessor, and the small kernels that may release their successor before
    that wait. Gives `spare_blocks` to a GEMM whose kernel's other phases fit on
    the multiprocessors that it leaves idle. Kernels without these marks give
    the same results, later.
  }];
}

def MoePlanWorkspace : Pass<"moe-plan-workspace", "::mlir::ModuleOp"> {
  let summary = "Place scratch buffers in one workspace";
  let description = [{
    Gives every `tile.buffer` of a host function an offset, a multiple of 256,
    such that buffers that are live together do not overlap. Sets
    `moe.workspace_bytes`. Also gives each `tile.symmetric_buffer` its offset.
  }];
}

def MoeAddPackers : Pass<"moe-add-packers", "::mlir::ModuleOp"> {
  let summary = "Add the kernels that pack and unpack parameters";
  let description = [{
    If weights are `repacked`, adds a host function with the `moe.task` `pack`,
    which fills their parameter from the others. Unless that quantises them, it
    also adds one that does `unpack` them again.
  }];
  let dependentDialects = ["::mlir::tile::TileDialect", "::mlir::func::FuncDialect"];
}

def MoeExpandMatmul : Pass<"moe-expand-matmul", "::mlir::ModuleOp"> {
  let summary = "Rewrite GEMMs as loops of vector multiply-adds";
  let description = [{
    Expands every `tile.matmul` whose unit is `fma`. With `all` it expands those
    for tensor cores too, which lets a CPU run the schedules of a GPU.
  }];
  let options = [Option<"all", "all", "bool", "false",
                        "Expand GEMMs for tensor cores too">];
}

def ConvertTileToVector : Pass<"convert-tile-to-vector", "::mlir::ModuleOp"> {
  let summary = "Lower kernels to vector code for a CPU";
  let description = [{
    Expects kernels whose only GEMMs have a CPU's unit. Each becomes a function
    that every worker thread calls, and that takes work items from a shared
    counter.
  }];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect"];
}

def ConvertTileToNvvm : Pass<"convert-tile-to-nvvm", "::mlir::ModuleOp"> {
  let summary = "Lower kernels to NVVM";
  let description = [{
    Expects kernels whose only GEMMs are for tensor cores. Those become
    persistent, warp-specialised pipelines. In all others a warp runs a work
    item, with each vector spread over its lanes. The kernels go into a
    `gpu.module`, and equal ones are shared.
  }];
  let dependentDialects = ["::mlir::gpu::GPUDialect",
                           "::mlir::LLVM::LLVMDialect",
                           "::mlir::NVVM::NVVMDialect"];
}

def ConvertMoeToRuntime : Pass<"convert-moe-to-runtime", "::mlir::ModuleOp"> {
  let summary = "Lower host functions to calls into the runtime";
  let description = [{
    Expects planned host functions of launches. Replaces them with
    `moe_entry`, which picks a variant by token count, and the weights with
    `moe_manifest`, a JSON description of everything the runtime must provide.
  }];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect",
                           "::mlir::scf::SCFDialect"];
}

def ConvertMoeToLlvm : Pass<"convert-moe-to-llvm", "::mlir::ModuleOp"> {
  let summary = "Lower what remains to the LLVM dialect";
  let description = [{
    Expands `math` functions into polynomials, so that no math library is
    needed on either device, and converts `arith`, `scf` and `vector` ops.
  }];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect",
                           "::mlir::cf::ControlFlowDialect",
                           "::mlir::vector::VectorDialect"];
}

#endif // MOE_PASSES_TD
