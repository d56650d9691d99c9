//===- Runner.h - A compiled layer with its memory --------------*- C++ -*-===//

#ifndef MOE_RUN_RUNNER_H
#define MOE_RUN_RUNNER_H

#include "Batch.h"
#include "MoeDialect/Driver/Compiler.h"
#include "MoeRuntime/Weights.h"

namespace moerun {

class Runner {
public:
  Runner(const Model &model, moert::Device &device)
      : model(model), device(device) {}

  /// Loads a layer. Keeps the weights of an earlier call if they fit.
  Status prepare(mlir::moe::CompiledLayer compiled);

  const moert::Manifest &getManifest() const { return layer.module.manifest; }

  Result<moert::Buffer> upload(const Batch &batch);
  Result<moert::Buffer> allocateOutput(int64_t numTokens);
  /// Supplies the workspace and the weights.
  Status forward(moert::ForwardArguments arguments);

  /// Runs one batch. `strict` first fills the workspace and the output with
  /// NaN, and fails unless a recorded second run gives the same bits.
  Result<Batch> run(const Batch &input, bool strict);

  const Model &model;
  moert::Device &device;

private:
  mlir::moe::CompiledLayer layer;
  moert::Weights weights;
  moert::Buffer workspace;
  std::unique_ptr<moert::Executor> executor;
};

} // namespace moerun

#endif // MOE_RUN_RUNNER_H
