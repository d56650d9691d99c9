//===- Options.h - The command line -----------------------------*- C++ -*-===//

#ifndef MOE_RUN_OPTIONS_H
#define MOE_RUN_OPTIONS_H

#include "MoeDialect/Driver/Request.h"
#include "MoeDialect/Execution/RankGroup.h"
#include "MoeRendezvous/Rendezvous.h"
#include "MoeRuntime/DType.h"
#include "MoeTarget/WeightCodec.h"

#include <vector>

namespace moerun {

namespace driver = mlir::moe::driver;
namespace execution = mlir::moe::execution;
using driver::DeviceChoice;
using driver::Level;
using driver::Model;
using execution::Batch;
using moert::Result;
using moert::Status;

/// What the tool does with the layer.
enum class Mode : uint8_t {
  Run,
  Reference,
  Plan,
  Balance,
  EmitLayer,
  EmitSharded,
  EmitCode
};

struct Options {
  std::string model;
  std::string weights;
  mlir::moe::ImportOptions import;
  /// Whether every MoE layer runs in turn.
  bool allLayers = false;
  uint64_t seed = 0;
  bool expertsOnly = false;

  std::string input;
  std::vector<int64_t> tokens;
  std::string output;

  /// Results of the routing to add to `output`.
  std::vector<std::string> outputs;
  std::string routing;
  std::string recordRouting;
  std::vector<std::string> placements;
  std::string recordLoads;
  /// The loads to plan for.
  std::string loads;
  /// The loads to make a placement from, in place of running.
  std::string balance;
  int64_t spareSlots = 0;
  int64_t nodes = 1;

  driver::TargetRequest target;
  /// Whether the scalar reference runs, in place of `target`.
  bool usesReference = false;
  /// At least one; an empty one forces nothing.
  std::vector<std::string> schedules;

  /// All but the token counts.
  mlir::moe::MoeShardOptions sharding;
  execution::BatchLayout layout;
  /// Runs rank 0 alone.
  bool solo = false;
  bool timesRanks = false;
  bool measuresPlans = false;
  std::string machinePath;
  moert::Membership membership;
  double timeoutSeconds = 0;

  std::optional<Level> emit;
  std::string emitPath;

  bool check = false;
  /// The most tokens that `check` judges; 0 for all.
  int64_t checkTokens = 0;
  /// Replays on changing inputs, beyond the one that `check` always makes.
  int64_t replays = 0;
  bool bench = false;
  /// Times few replays, and no single kernels.
  bool quick = false;
  bool json = false;
  bool explain = false;
  bool details = false;
  /// Whether all of the model's MoE layers must fit in memory.
  bool countsAllLayers = false;

  Mode getMode() const;
  bool runs() const {
    return getMode() == Mode::Run || getMode() == Mode::Reference;
  }
  bool emitsGpuCode() const {
    return emit == Level::Nvvm || emit == Level::Ptx;
  }
  /// Whether there is anything to check, time, write or record.
  bool needsResult() const {
    return check || bench || timesRanks || measuresPlans || !output.empty() ||
           !recordRouting.empty() || !recordLoads.empty();
  }
};

/// Exits after `--help` and `--version`.
Result<Options> parseOptions(int argc, char **argv);

} // namespace moerun

#endif // MOE_RUN_OPTIONS_H
