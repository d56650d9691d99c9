//===- Runner.h - A compiled layer with its memory --------------*- C++ -*-===//

#ifndef MOEDIALECT_EXECUTION_RUNNER_H
#define MOEDIALECT_EXECUTION_RUNNER_H

#include "MoeDialect/Driver/Compiler.h"
#include "MoeDialect/Driver/Observer.h"
#include "MoeDialect/Execution/RankGroup.h"
#include "MoeRuntime/Weights.h"

namespace mlir::moe::execution {

using BatchSource = llvm::function_ref<Batch(int64_t index)>;

/// A rank's share of a batch, on its device.
struct DeviceBatch {
  int64_t numTokens = 0;
  std::vector<moert::Buffer> buffers;
  std::vector<void *> pointers;
};

struct RunnerOptions {
  /// For a layer with slots, which all of them must fill. It starts under the
  /// first.
  std::vector<moert::Placement> placements;
  /// Whether to report each expert's load, which needs slots too.
  bool countsLoads = false;
  /// Whether rank 0 runs alone, with a loopback communicator in place of the
  /// others. Its results mean nothing.
  bool solo = false;
  /// Whether the ranks may have been given different weights, and so compare
  /// them.
  bool comparesWeights = false;
  /// Fills the workspace and the output with NaN before a batch. A recorded
  /// second run must give the same bits, and so must ranks that have one
  /// result.
  bool isStrict = false;
};

/// Batches and token counts are those of all ranks together.
class Runner {
public:
  Runner(const Model &model, moert::Device &device, RankGroup &ranks,
         RunnerOptions options)
      : model(model), device(device), ranks(ranks),
        options(std::move(options)) {}

  /// Loads a layer. Keeps the weights of an earlier call if their recipes are
  /// equal.
  Status prepare(CompiledLayer compiled, driver::Observer &observer);

  const moert::Manifest &getManifest() const { return layer.module.manifest; }
  const moert::Manifest::Variant &getVariant(int64_t numTokens) const {
    return *getManifest().findVariant(ranks.layout.getGroupTokens(numTokens));
  }

  moert::Communicator &getCommunicator() { return *communicator; }
  /// Later forwards use `other` in place of the runner's own communicator.
  Status connect(moert::Communicator &other) {
    return executor->connect(other);
  }

  Result<size_t> countUsedWeightBytes() const {
    return weights.countUsedBytes();
  }

  Result<DeviceBatch> upload(const Batch &batch);
  Result<DeviceBatch> allocateOutputs(int64_t numTokens) {
    return allocate(numTokens, model.outputs);
  }
  Status forward(const DeviceBatch &inputs, const DeviceBatch &outputs,
                 int64_t maxLaunches = INT64_MAX);
  Result<moert::Replay> record(int64_t numTokens, std::function<Status()> body);

  struct Outcome {
    /// Only on rank 0.
    Batch output;
    /// Of all ranks.
    moert::Traffic traffic;
    std::vector<int64_t> loads;
  };
  Result<Outcome> run(const Batch &input);

  /// Replays one recorded forward `count` times, on several inputs in turn, and
  /// fails unless each gives the bits of a direct forward.
  Status replay(int64_t numTokens, int64_t count, BatchSource getBatch);

  /// Records one forward, and replays it under each placement after the first.
  Result<std::vector<Batch>> rearrange(const Batch &input);

  const Model &model;
  moert::Device &device;
  RankGroup &ranks;
  const RunnerOptions options;

private:
  int64_t getOwnTokens(int64_t numTokens) const;
  Result<DeviceBatch> allocate(int64_t numTokens,
                               llvm::ArrayRef<moert::Manifest::Tokens> kinds);
  Status store(const Batch &batch, const DeviceBatch &to);
  Status poison(const DeviceBatch &outputs);
  Result<Batch> read(const DeviceBatch &outputs);
  Result<Batch> gather(Batch own, const Batch &input);
  /// Takes the counts of all ranks since the last call.
  Status takeCounts(Outcome &outcome);

  CompiledLayer layer;
  moert::Weights weights;
  moert::Buffer workspace;
  std::unique_ptr<moert::Communicator> communicator;
  std::unique_ptr<moert::Executor> executor;
};

} // namespace mlir::moe::execution

#endif // MOEDIALECT_EXECUTION_RUNNER_H
