//===- Runner.cpp - A compiled layer with its memory ----------------------===//

#include "Runner.h"

using namespace moerun;
using moert::Buffer;

Status Runner::prepare(mlir::moe::CompiledLayer compiled) {
  executor.reset();
  workspace.reset();

  bool keepsWeights = compiled.module.manifest.weights == getManifest().weights;
  layer = std::move(compiled);
  MOE_ASSIGN(executor, device.load(layer.module));
  MOE_ASSIGN(workspace, device.allocate(getManifest().getWorkspaceBytes(),
                                        "the workspace"));
  if (keepsWeights)
    return {};
  weights = {};
  MOE_ASSIGN(weights,
             moert::loadWeights(getManifest().weights, *model.weights, device));
  return {};
}

Result<Buffer> Runner::upload(const Batch &batch) {
  MOE_ASSIGN(Buffer buffer, device.allocate(batch.data.size(), "the input"));
  MOE_TRY(device.upload(buffer.get(), batch.data.data(), batch.data.size()));
  return buffer;
}

Result<Buffer> Runner::allocateOutput(int64_t numTokens) {
  return device.allocate(model.output.getBytes(numTokens), "the output");
}

Status Runner::forward(moert::ForwardArguments arguments) {
  arguments.workspace = workspace.get();
  arguments.weights = weights.pointers.data();
  return executor->forward(arguments);
}

Result<Batch> Runner::run(const Batch &input, bool strict) {
  int64_t numTokens = input.getNumTokens();
  MOE_ASSIGN(Buffer in, upload(input));
  MOE_ASSIGN(Buffer out, allocateOutput(numTokens));
  auto enqueue = [&] { return forward({numTokens, in.get(), out.get()}); };
  Batch output = input.reshapeFor(model.output);
  size_t bytes = output.data.size();

  constexpr uint8_t kNan = 0xff;
  if (strict) {
    MOE_TRY(
        device.fill(workspace.get(), kNan, getManifest().getWorkspaceBytes()));
    MOE_TRY(device.fill(out.get(), kNan, bytes));
  }
  MOE_TRY(enqueue());
  MOE_TRY(device.download(output.data.data(), out.get(), bytes));
  if (!strict || numTokens == 0)
    return output;

  std::vector<std::byte> again(bytes);
  MOE_TRY(device.fill(out.get(), kNan, bytes));
  MOE_ASSIGN(moert::Replay replay, device.record(enqueue));
  MOE_TRY(replay());
  MOE_TRY(device.download(again.data(), out.get(), bytes));
  if (again != output.data)
    return moert::fail("two runs on the same ", numTokens,
                       " tokens gave different bits");
  return output;
}
