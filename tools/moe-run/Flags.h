//===- Flags.h - The flags and their help -----------------------*- C++ -*-===//

#ifndef MOE_RUN_FLAGS_H
#define MOE_RUN_FLAGS_H

#include "Options.h"
#include "llvm/Support/CommandLine.h"

namespace moerun {
namespace cl = llvm::cl;

/// Refuses an unknown value with a list of the known ones.
template <typename T>
struct ChoiceParser : cl::parser<T> {
  using cl::parser<T>::parser;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): as LLVM
  // asks.
  bool parse(cl::Option &option, llvm::StringRef, llvm::StringRef given,
             T &value) {
    std::string names;
    for (const auto &known : this->Values) {
      if (known.Name == given) {
        value = known.V.getValue();
        return false;
      }
      names += (names.empty() ? "" : ", ") + known.Name.str();
    }
    return option.error("expected one of " + names + ", got '" + given + "'");
  }
};

/// A value of `--target`.
struct TargetChoice {
  llvm::StringRef name;
  llvm::StringRef help;
  DeviceChoice device;
  const moert::GpuArch *arch = nullptr;
  bool isReference = false;
};

struct Flags {
  /// Adds the values and the help that come from the table of GPUs.
  Flags();

  template <typename T>
  using Opt = cl::opt<T>;
  using Text = cl::opt<std::string>;
  template <typename T>
  using Choice = cl::opt<T, /*ExternalStorage=*/false, ChoiceParser<T>>;

  std::vector<TargetChoice> targets;
  std::string machineNames;

  Text model{
      cl::Positional, cl::Required,
      cl::desc("<checkpoint folder | Hub name | config.json | layer.mlir>")};
  Text weights{"weights", cl::value_desc("path"),
               cl::desc("Safetensors file or checkpoint for a .mlir model")};
  Text layer{"layer", cl::value_desc("N|all"),
             cl::desc("Decoder layer (default: the first MoE layer)")};
  Text families{"families", cl::value_desc("file"),
                cl::desc("Descriptions of further model types")};
  Choice<moert::DType> dtype{
      "dtype", cl::desc("Type of activations (default: the checkpoint's)"),
      cl::values(clEnumValN(moert::DType::BF16, "bf16", "bfloat16"),
                 clEnumValN(moert::DType::F16, "f16", "float16"),
                 clEnumValN(moert::DType::F32, "f32", "No rounding"))};
  Text quantize{"quantize", cl::value_desc("format"),
                cl::desc("Convert the experts to fp8, int8, w4a8 or w4a16")};
  Opt<bool> fp8Activations{
      "fp8-activations",
      cl::desc("Round the inputs of quantised experts to fp8")};
  Opt<bool> inPlace{
      "in-place",
      cl::desc("Read the weights as they are stored, without packing them")};
  Opt<uint64_t> seed{"seed", cl::value_desc("N"),
                     cl::desc("Seed of random weights and inputs")};
  Opt<bool> expertsOnly{
      "experts-only",
      cl::desc("Keep just the routed experts, which take ids and weights")};

  Text input{"input", cl::value_desc("file"),
             cl::desc(".safetensors with 'hidden_states', or .npy")};
  cl::list<int64_t> tokens{
      "tokens", cl::CommaSeparated, cl::value_desc("N[,N...]"),
      cl::desc("Batches of these sizes: random, or cut from --input")};
  Text output{"output", cl::value_desc("file"),
              cl::desc(".safetensors with 'output', or .npy")};

  cl::list<std::string> outputs{
      "outputs", cl::CommaSeparated, cl::value_desc("names"),
      cl::desc("Add router_logits, topk_ids or topk_weights to --output")};
  Text routing{"routing", cl::value_desc("file"),
               cl::desc("Force its 'topk_ids', and any 'topk_weights'")};
  Text recordRouting{"record-routing", cl::value_desc("file"),
                     cl::desc("Keep the chosen ids, for --routing")};
  cl::list<std::string> placements{
      "placement", cl::value_desc("file"),
      cl::desc(
          "Which slot holds which expert; repeat to change it while running")};
  Text recordLoads{"record-loads", cl::value_desc("file"),
                   cl::desc("Count and show how often each expert is chosen")};
  Text loads{
      "loads", cl::value_desc("file"),
      cl::desc("Plan for these loads of the experts, not for even ones")};
  Text balance{
      "balance", cl::value_desc("file"),
      cl::desc("Run nothing; write a placement for these loads to -o")};
  Opt<int64_t> spareSlots{
      "spare-slots", cl::value_desc("N"),
      cl::desc("With --balance: slots for copies of heavy experts")};
  Opt<int64_t> nodes{
      "nodes", cl::value_desc("N"), cl::init(1),
      cl::desc("With --balance: keep each group of experts on one of N nodes")};

  Choice<const TargetChoice *> target{"target", cl::desc("Where to run")};
  Opt<bool> emulate{"emulate",
                    cl::desc("Run a GPU target's schedules on the CPU")};
  Text instructions{"instructions",
                    cl::value_desc("avx2|avx512|avx512-bf16|amx"),
                    cl::desc("The newest that --target cpu may use")};
  Opt<int64_t> multiprocessors{
      "multiprocessors", cl::value_desc("N"),
      cl::desc("With --emit: those of the GPU to compile for")};
  Opt<int64_t> maxTokens{"max-tokens", cl::value_desc("N"),
                         cl::desc("Compile for every token count up to this")};
  Opt<bool> batchInvariant{"batch-invariant",
                           cl::desc("Give a token the same bits in any batch")};
  Text compression{
      "compression", cl::value_desc("auto|always|never"), cl::init("auto"),
      cl::desc("Whether to compress bf16 weights, which is exact")};
  cl::list<std::string> schedules{
      "schedule", cl::value_desc("fields"),
      cl::desc(
          "Force fields, as in 'rows=64 down.stages=3'; repeat to compare")};
  Opt<bool> separateShared{
      "separate-shared", cl::desc("Give a shared expert launches of its own")};
  Text cacheFolder{"cache-dir", cl::value_desc("folder"),
                   cl::desc("Where compiled layers are kept; '' for nowhere")};
  Opt<int64_t> chunkTokens{
      "chunk-tokens", cl::value_desc("N"),
      cl::desc("Run a rank's tokens in chunks of at most this many")};

  Opt<int64_t> ranks{
      "ranks", cl::value_desc("N"), cl::init(1),
      cl::desc("Ranks to shard over (default: the launcher's, or 1)")};
  Text parallel{"parallel", cl::value_desc("auto|tp|ep|tp=A,ep=B"),
                cl::init("auto"), cl::desc("Sharding")};
  Text dispatcher{
      "dispatcher", cl::value_desc("name"), cl::init("auto"),
      cl::desc("auto, local, all-gather, all-to-all or low-latency")};
  Text tokenLayout{"token-layout", cl::value_desc("replicated|split"),
                   cl::init("auto"),
                   cl::desc("Whether all ranks are given the same tokens")};
  cl::list<int64_t> rankTokens{
      "rank-tokens", cl::CommaSeparated, cl::value_desc("N,N..."),
      cl::desc("Each rank's part of a split batch (default: even)")};
  Opt<bool> noReduce{"no-reduce",
                     cl::desc("Leave the final sum over ranks to the caller")};
  Opt<bool> capturable{"capturable",
                       cl::desc("Use only what a CUDA graph can capture")};
  Opt<bool> noPeerMemory{
      "no-peer-memory",
      cl::desc("Use NCCL within a node too, in place of peer memory")};
  Text pipelining{
      "pipelining", cl::value_desc("auto|always|never"), cl::init("auto"),
      cl::desc("Run a chunk as two halves, to overlap its exchange")};
  Text machine{"machine",
               cl::desc("What to plan for, and to compile for without a GPU")};
  Opt<int64_t> ranksPerNode{"ranks-per-node", cl::value_desc("N"),
                            cl::desc("In place of the machine's")};
  Opt<int64_t> residentLayers{
      "resident-layers", cl::value_desc("N"), cl::init(1),
      cl::desc("Layers whose weights must fit in memory together")};
  Opt<bool> measurePlans{
      "measure-plans",
      cl::desc("Time the leading plans on the ranks, and take the fastest")};
  Text writeMachine{
      "write-machine", cl::value_desc("file"),
      cl::desc("With --measure-plans: write a machine with the links found")};
  Opt<bool> solo{
      "solo",
      cl::desc("With --bench: time rank 0's kernels, without the others")};
  Opt<bool> timeRanks{
      "time-ranks",
      cl::desc("Time each rank's kernels in turn, on what it really receives")};
  Text rendezvous{"rendezvous", cl::value_desc("host:port"),
                  cl::desc("Where launched ranks find rank 0")};
  Opt<double> timeout{
      "timeout", cl::value_desc("seconds"), cl::init(120),
      cl::desc("Stop all ranks if one stalls for this long (default: 120)")};

  Choice<Level> emit{
      "emit", cl::desc("Stop and write this level"),
      cl::values(
          clEnumValN(Level::Moe, "moe", "The layer as it is stated"),
          clEnumValN(Level::Sharded, "sharded", "One rank's layer"),
          clEnumValN(Level::Tile, "tile", "Kernels over buffers"),
          clEnumValN(Level::Nvvm, "nvvm", "NVVM kernels and host code"),
          clEnumValN(Level::Ptx, "ptx", "One file for ptxas"),
          clEnumValN(Level::Module, "module", "A file for libmoe_runtime"))};
  Text emitPath{
      "o", cl::value_desc("file"),
      cl::desc(
          "Where --emit (by default to standard output) or --balance writes")};

  Opt<bool> check{"check", cl::desc("Compare with the scalar reference")};
  Opt<int64_t> checkTokens{
      "check-tokens", cl::value_desc("N"),
      cl::desc("With --check: judge only N evenly spaced tokens")};
  Opt<int64_t> replays{
      "replays", cl::value_desc("N"),
      cl::desc("With --check: replay a graph on changing inputs")};
  Opt<bool> bench{"bench", cl::desc("Time the layer and each kernel")};
  Opt<bool> quick{"quick", cl::desc("With --bench: a rough time, for sweeps")};
  Opt<bool> json{"json", cl::desc("Report as JSON")};
  Opt<bool> explain{
      "explain",
      cl::desc("Show the sharding plans, the kernels and their schedules")};
  Opt<bool> details{"details",
                    cl::desc("With --explain: show every plan in full")};
};

} // namespace moerun

#endif // MOE_RUN_FLAGS_H
