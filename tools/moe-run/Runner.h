//===- Runner.h - A compiled layer with its memory --------------*- C++ -*-===//

#ifndef MOE_RUN_RUNNER_H
#define MOE_RUN_RUNNER_H

#include "MoeDialect/Driver/Compiler.h"
#include "MoeRuntime/Weights.h"
#include "Team.h"

namespace moerun {

using BatchSource = llvm::function_ref<Batch(int64_t index)>;

/// Batches and token counts are those of all ranks together.
class Runner {
public:
  Runner(const Model &model, moert::Device &device, Team &team)
      : model(model), device(device), team(team) {}

  /// Loads a layer. Keeps the weights of an earlier call if they fit.
  Status prepare(mlir::moe::CompiledLayer compiled);

  const moert::Manifest &getManifest() const { return layer.module.manifest; }
  const moert::Manifest::Variant &getVariant(int64_t numTokens) const {
    return *getManifest().findVariant(team.getGroupTokens(numTokens));
  }

  /// These hold this rank's share.
  Result<moert::Buffer> upload(const Batch &batch);
  Result<moert::Buffer> allocateOutput(int64_t numTokens);
  /// Supplies the workspace and the weights.
  Status forward(moert::ForwardArguments arguments);
  Result<moert::Replay> record(int64_t numTokens, std::function<Status()> body);

  struct Outcome {
    /// Only on rank 0.
    Batch output;
    /// Of all ranks.
    moert::Traffic traffic;
  };
  /// Runs one batch. `strict` first fills the workspace and the output with
  /// NaN, and fails unless a recorded second run gives the same bits.
  Result<Outcome> run(const Batch &input, bool strict);

  /// Replays one recorded forward `count` times, on several inputs in turn, and
  /// fails unless each gives the bits of a direct forward.
  Status replay(int64_t numTokens, int64_t count, BatchSource getBatch);

  const Model &model;
  moert::Device &device;
  Team &team;

private:
  int64_t getOwnTokens(int64_t numTokens) const;
  Status store(const Batch &batch, void *to);
  Status poison(void *output, int64_t numTokens);
  Result<Batch> read(const void *output, int64_t numTokens);

  mlir::moe::CompiledLayer layer;
  moert::Weights weights;
  moert::Buffer workspace;
  std::unique_ptr<moert::Communicator> communicator;
  std::unique_ptr<moert::Executor> executor;
};

} // namespace moerun

#endif // MOE_RUN_RUNNER_H
