//===- Runner.cpp - A compiled layer with its memory ----------------------===//

#include "Runner.h"

#include "Program.h"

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
  if (!keepsWeights) {
    weights = {};
    MOE_ASSIGN(weights, moert::loadWeights(getManifest(), team.getRank(),
                                           *model.weights, device));
  }
  if (team.options.solo) {
    communicator = moert::makeEcho(device, getManifest());
  } else if (team.hasOthers() && !communicator) {
    MOE_ASSIGN(communicator, device.connect(*team.group, team.sharesDevice));
  }
  return communicator ? executor->connect(*communicator) : Status();
}

int64_t Runner::getOwnTokens(int64_t numTokens) const {
  return shareOut(team.options, numTokens)[team.getRank()];
}

Status Runner::store(const Batch &batch, void *to) {
  if (getOwnTokens(batch.getNumTokens()) == batch.getNumTokens())
    return device.upload(to, batch.data.data(), batch.data.size());
  Batch share = team.takeShare(batch);
  return device.upload(to, share.data.data(), share.data.size());
}

Result<Buffer> Runner::upload(const Batch &batch) {
  size_t bytes = model.input.getBytes(getOwnTokens(batch.getNumTokens()));
  MOE_ASSIGN(Buffer buffer, device.allocate(bytes, "the input"));
  MOE_TRY(store(batch, buffer.get()));
  return buffer;
}

Result<Buffer> Runner::allocateOutput(int64_t numTokens) {
  return device.allocate(model.output.getBytes(getOwnTokens(numTokens)),
                         "the output");
}

Status Runner::forward(moert::ForwardArguments arguments) {
  arguments.groupTokens = team.getGroupTokens(arguments.numTokens);
  arguments.numTokens = getOwnTokens(arguments.numTokens);
  arguments.workspace = workspace.get();
  arguments.weights = weights.pointers.data();
  return executor->forward(arguments);
}

Result<moert::Replay> Runner::record(int64_t numTokens,
                                     std::function<Status()> body) {
  // The echo knows the counts, and so needs no reading back.
  bool capturable = team.options.solo ||
                    getManifest().isCapturable(team.getGroupTokens(numTokens));
  MOE_ASSIGN(moert::Replay replay, device.record(std::move(body), capturable));
  return moert::Replay([this, replay] {
    team.advance();
    return replay();
  });
}

Status Runner::poison(void *output, int64_t numTokens) {
  constexpr uint8_t kNan = 0xff;
  MOE_TRY(
      device.fill(workspace.get(), kNan, getManifest().getWorkspaceBytes()));
  return device.fill(output, kNan,
                     model.output.getBytes(getOwnTokens(numTokens)));
}

Result<Batch> Runner::read(const void *output, int64_t numTokens) {
  Batch own =
      Batch{{model.output.type, {getOwnTokens(numTokens), 0}, {}}}.reshapeFor(
          model.output);
  MOE_TRY(device.download(own.data.data(), output, own.data.size()));
  return own;
}

Result<Runner::Outcome> Runner::run(const Batch &input, bool strict) {
  int64_t numTokens = input.getNumTokens();
  MOE_ASSIGN(Buffer in, upload(input));
  MOE_ASSIGN(Buffer out, allocateOutput(numTokens));
  if (strict)
    MOE_TRY(poison(out.get(), numTokens));
  // What earlier forwards sent is not this one's.
  MOE_TRY(executor->takeTraffic());
  Batch own;
  MOE_TRY(team.step([&]() -> Status {
    MOE_TRY(forward({numTokens, in.get(), out.get()}));
    MOE_ASSIGN(own, read(out.get(), numTokens));
    return {};
  }));

  Outcome outcome;
  MOE_ASSIGN(moert::Traffic traffic, executor->takeTraffic());
  MOE_ASSIGN(auto bytes, team.collect(traffic.bytes));
  MOE_ASSIGN(auto rows, team.collect(traffic.rows));
  outcome.traffic = {llvm::sum_of(bytes), llvm::sum_of(rows)};
  if (strict && numTokens > 0)
    MOE_TRY(team.step([&]() -> Status {
      MOE_TRY(poison(out.get(), numTokens));
      MOE_ASSIGN(moert::Replay again, record(numTokens, [&] {
                   return forward({numTokens, in.get(), out.get()});
                 }));
      MOE_TRY(again());
      MOE_ASSIGN(Batch second, read(out.get(), numTokens));
      if (second.data != own.data)
        return moert::fail("two runs on the same ", numTokens,
                           " tokens gave different bits");
      return {};
    }));
  if (!team.hasOthers()) {
    outcome.output = std::move(own);
    if (!team.options.solo) {
      outcome.output.shape = input.shape;
      outcome.output.shape.back() = model.output.width;
    }
    return outcome;
  }
  if (team.leads())
    outcome.output = input.reshapeFor(model.output);
  MOE_TRY(team.gather(own, outcome.output));
  return outcome;
}

Status Runner::replay(int64_t numTokens, int64_t count, BatchSource getBatch) {
  constexpr int64_t kNumInputs = 5;
  std::vector<Batch> inputs;
  for (int64_t index = 0; index < kNumInputs; ++index)
    inputs.push_back(getBatch(index));
  MOE_ASSIGN(Buffer in, upload(inputs[0]));
  MOE_ASSIGN(Buffer out, allocateOutput(numTokens));
  auto enqueue = [&] { return forward({numTokens, in.get(), out.get()}); };
  return team.step([&]() -> Status {
    std::vector<Batch> expected;
    for (const Batch &input : inputs) {
      MOE_TRY(store(input, in.get()));
      MOE_TRY(enqueue());
      MOE_ASSIGN(expected.emplace_back(), read(out.get(), numTokens));
    }
    MOE_ASSIGN(moert::Replay again, record(numTokens, enqueue));
    for (int64_t index = 0; index < count; ++index) {
      MOE_TRY(store(inputs[index % kNumInputs], in.get()));
      MOE_TRY(again());
      MOE_ASSIGN(Batch output, read(out.get(), numTokens));
      if (output.data != expected[index % kNumInputs].data)
        return moert::fail("replay ", index, " of ", numTokens,
                           " tokens gave other bits than a direct forward");
    }
    return {};
  });
}
