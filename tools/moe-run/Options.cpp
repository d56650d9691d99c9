//===- Options.cpp - The command line -------------------------------------===//

#include "Options.h"

#include "MoeDialect/Driver/Compiler.h"
#include "llvm/Config/llvm-config.h"
#include "llvm/Support/CommandLine.h"

using namespace moerun;
using moert::DType;
using moert::fail;
namespace cl = llvm::cl;

namespace {
struct Flags {
  template <typename T>
  using Opt = cl::opt<T>;
  using Text = cl::opt<std::string>;

  Text model{cl::Positional, cl::Required,
             cl::desc("<checkpoint folder | config.json | layer.mlir>")};
  Text weights{"weights", cl::value_desc("path"),
               cl::desc("Safetensors file or checkpoint for a .mlir model")};
  Opt<int64_t> layer{"layer", cl::value_desc("N"),
                     cl::desc("Decoder layer (default: the first MoE layer)")};
  Opt<DType> dtype{"dtype",
                   cl::desc("Type of activations (default: the checkpoint's)"),
                   cl::values(clEnumValN(DType::BF16, "bf16", "bfloat16"),
                              clEnumValN(DType::F16, "f16", "float16"),
                              clEnumValN(DType::F32, "f32", "No rounding"))};
  Opt<uint64_t> seed{"seed", cl::value_desc("N"),
                     cl::desc("Seed of random weights and inputs")};

  Text input{"input", cl::value_desc("file"),
             cl::desc(".safetensors with 'hidden_states', or .npy")};
  cl::list<int64_t> tokens{
      "tokens", cl::CommaSeparated, cl::value_desc("N[,N...]"),
      cl::desc("Batches of these sizes: random, or cut from --input")};
  Text output{"output", cl::value_desc("file"),
              cl::desc(".safetensors with 'output', or .npy")};

  Opt<TargetChoice> target{
      "target", cl::desc("Where to run"),
      cl::values(
          clEnumValN(TargetChoice::Auto, "auto", "A GPU if there is one"),
          clEnumValN(TargetChoice::Cpu, "cpu", "This CPU"),
          clEnumValN(TargetChoice::Cuda, "cuda", "The first visible GPU"),
          clEnumValN(TargetChoice::Hopper, "sm_90a", "A Hopper GPU"),
          clEnumValN(TargetChoice::Turing, "sm_75", "Plain kernels, any GPU"),
          clEnumValN(TargetChoice::Reference, "reference",
                     "The scalar reference"))};
  Opt<bool> emulate{"emulate",
                    cl::desc("Run a GPU target's schedules on the CPU")};
  Text instructions{"instructions",
                    cl::value_desc("avx2|avx512|avx512-bf16|amx"),
                    cl::desc("The newest that --target cpu may use")};
  Opt<int64_t> maxTokens{"max-tokens", cl::value_desc("N"),
                         cl::desc("Compile for every token count up to this")};
  Opt<bool> batchInvariant{"batch-invariant",
                           cl::desc("Give a token the same bits in any batch")};
  cl::list<std::string> schedules{
      "schedule", cl::value_desc("fields"),
      cl::desc(
          "Force fields, as in 'rows=64 down.stages=3'; repeat to compare")};
  Text cacheFolder{"cache-dir", cl::value_desc("folder"),
                   cl::desc("Where compiled layers are kept; '' for nowhere")};
  Opt<int64_t> ranks{"ranks", cl::value_desc("N"), cl::init(1),
                     cl::desc("Ranks to shard over; only 1 so far")};
  Text parallel{"parallel", cl::value_desc("auto|tp|ep"), cl::init("auto"),
                cl::desc("Sharding")};
  Text dispatcher{"dispatcher", cl::value_desc("auto|local"), cl::init("auto"),
                  cl::desc("Token exchange")};

  Opt<Level> emit{
      "emit", cl::desc("Stop and write this level"),
      cl::values(clEnumValN(Level::Moe, "moe", "The layer as it is stated"),
                 clEnumValN(Level::Sharded, "sharded", "One rank's layer"),
                 clEnumValN(Level::Tile, "tile", "Kernels over buffers"),
                 clEnumValN(Level::Nvvm, "nvvm", "NVVM kernels and host code"),
                 clEnumValN(Level::Ptx, "ptx", "One file for ptxas"),
                 clEnumValN(Level::Module, "module", "Not available yet"))};
  Text emitPath{"o", cl::value_desc("file"),
                cl::desc("Where --emit writes (default: standard output)")};

  Opt<bool> check{"check", cl::desc("Compare with the scalar reference")};
  Opt<bool> bench{"bench", cl::desc("Time the layer and each kernel")};
  Opt<bool> quick{"quick", cl::desc("With --bench: a rough time, for sweeps")};
  Opt<bool> json{"json", cl::desc("Report as JSON")};
  Opt<bool> explain{"explain",
                    cl::desc("List the kernels and their schedules")};
};
} // namespace

static void printVersion(llvm::raw_ostream &os) {
  auto describe = [](Result<std::string> version) {
    return version.ok() ? *version : "none (" + version.error().message + ")";
  };
  os << "moe-run " MOE_VERSION "\nLLVM " LLVM_VERSION_STRING "\nCUDA driver "
     << describe(moert::getCudaVersion()) << "\nNCCL "
     << describe(moert::getNcclVersion()) << '\n';
}

/// LLVM registers thousands of options for its own tools.
static void removeLlvmOptions() {
  std::vector<cl::Option *> foreign;
  for (auto &[name, option] : cl::getRegisteredOptions())
    if (name != "help" && name != "h" && name != "version")
      foreign.push_back(option);
  for (cl::Option *option : foreign)
    option->removeArgument();
}

/// Refuses every option that the others would leave without effect.
static Status checkCombination(const Options &o) {
  for (int64_t count : o.tokens)
    if (count < 0)
      return fail("--tokens takes counts of 0 or more, not ", count);
  if (!o.output.empty() && (o.tokens.size() > 1 || o.schedules.size() > 1))
    return fail("--output takes one result; give one token count and one "
                "--schedule");
  if (o.emulate && o.target != TargetChoice::Hopper &&
      o.target != TargetChoice::Turing)
    return fail("--emulate needs --target sm_90a or sm_75");
  if (o.quick && !o.bench)
    return fail("--quick needs --bench");
  if (!o.instructions.empty() && o.target != TargetChoice::Cpu)
    return fail("--instructions needs --target cpu");
  if (o.target == TargetChoice::Reference &&
      (o.check || o.bench || o.explain || o.emit != Level::None ||
       !o.schedules[0].empty()))
    return fail("--target reference compiles nothing, so it takes no --check, "
                "--bench, --explain, --emit or --schedule");
  if (o.emit == Level::None)
    return o.emitPath.empty()
               ? Status()
               : fail("-o goes with --emit; --output names the result's file");
  if (o.emit == Level::Module)
    return fail("--emit module is not available in this version");
  if (o.check || o.bench || o.json || o.explain || o.emulate ||
      !o.input.empty() || !o.output.empty() || o.schedules.size() > 1)
    return fail("--emit runs nothing, so it takes no --input, --output, "
                "--check, --bench, --json, --explain, --emulate or second "
                "--schedule");
  return {};
}

Result<Options> moerun::parseOptions(int argc, char **argv) {
  removeLlvmOptions();
  Flags flags;
  cl::SetVersionPrinter(printVersion);
  cl::ParseCommandLineOptions(
      argc, argv, "Compiles one Mixture-of-Experts layer and runs it\n");

  std::string violation = mlir::moe::findShardingViolation(
      flags.ranks, flags.parallel, flags.dispatcher);
  if (!violation.empty())
    return fail(violation);
  if (flags.maxTokens.getNumOccurrences() && flags.maxTokens < 1)
    return fail("--max-tokens must be at least 1");

  Options o;
  o.model = flags.model;
  o.weights = flags.weights;
  if (flags.layer.getNumOccurrences())
    o.layer = flags.layer;
  if (flags.dtype.getNumOccurrences())
    o.dtype = flags.dtype;
  o.seed = flags.seed;
  o.input = flags.input;
  o.tokens = flags.tokens;
  o.output = flags.output;
  o.target = flags.target;
  o.emulate = flags.emulate;
  o.instructions = flags.instructions;
  o.maxTokens = flags.maxTokens;
  o.batchInvariant = flags.batchInvariant;
  o.schedules = flags.schedules;
  if (o.schedules.empty())
    o.schedules.emplace_back();
  o.cacheFolder = flags.cacheFolder.getNumOccurrences()
                      ? flags.cacheFolder
                      : mlir::moe::getDefaultCacheFolder();
  o.emit = flags.emit;
  o.emitPath = flags.emitPath;
  o.check = flags.check;
  o.bench = flags.bench;
  o.quick = flags.quick;
  o.json = flags.json;
  o.explain = flags.explain;
  MOE_TRY(checkCombination(o));
  return o;
}

void moerun::note(const std::string &message) {
  llvm::errs() << "moe-run: note: " << message << '\n';
}
