//===- Executor.cpp - A module that is ready to run -----------------------===//

#include "MoeRuntime/Executor.h"

#include "MoeRuntime/Halves.h"
#include "MoeRuntime/Rounding.h"

#include <algorithm>
#include <numeric>

using namespace moert;

/// The host code of a half is cut into *stages* by its yields. It runs once for
/// each stage, and its calls count only within that one.
struct Executor::Calls : RuntimeCalls {
  Calls(Executor &self, Part &part, int64_t maxLaunches,
        std::optional<int> wantedStage = {});

  /// Runs `call` unless an earlier one has failed.
  template <typename Call>
  static void attemptInAnyStage(RuntimeCalls *base, Call call) {
    auto &calls = *static_cast<Calls *>(base);
    if (calls.status.ok())
      calls.status = call(calls, calls.self);
  }
  template <typename Call>
  static void attempt(RuntimeCalls *base, Call call) {
    auto &calls = *static_cast<Calls *>(base);
    if (calls.wantedStage.value_or(calls.stage) == calls.stage)
      attemptInAnyStage(base, call);
  }

  Executor &self;
  Part &part;
  int64_t launchesLeft;
  /// Absent if all run at once.
  std::optional<int> wantedStage;
  int stage = 0;
  /// Whether the last thing on the device is a kernel, and no collective.
  bool followsKernel = true;
  Status status;
};

Executor::Calls::Calls(Executor &self, Part &part, int64_t maxLaunches,
                       std::optional<int> wantedStage)
    : RuntimeCalls{}, self(self), part(part), launchesLeft(maxLaunches),
      wantedStage(wantedStage) {
  launchCpu = [](RuntimeCalls *base, CpuKernel kernel, int32_t workers,
                 void **arguments) {
    attempt(base, [&](Calls &calls, Executor &self) -> Status {
      if (calls.launchesLeft-- > 0)
        MOE_TRY(self.launch(kernel, workers, arguments));
      return self.communicator ? self.communicator->pulse() : Status();
    });
  };
  launchGpu = [](RuntimeCalls *base, int32_t kernel, int32_t blocks,
                 void **arguments) {
    attempt(base, [&](Calls &calls, Executor &self) {
      return calls.launchesLeft-- > 0
                 ? self.launch(kernel, blocks, arguments,
                               std::exchange(calls.followsKernel, true))
                 : Status();
    });
  };
  RuntimeCalls::encodeTensorMap = [](RuntimeCalls *base, void *map,
                                     void *buffer, const int64_t *sizes) {
    attemptInAnyStage(base, [&](Calls &, Executor &self) {
      const int64_t strides[] = {2 * sizes[1] * sizes[2], 2 * sizes[2]};
      return self.encodeTensorMap(
          map, {buffer, 3, sizes, sizes + 3, sizes[6] != 0, strides});
    });
  };
  encodeStridedTensorMap = [](RuntimeCalls *base, void *map, void *buffer,
                              int32_t rank, const int64_t *sizes) {
    attemptInAnyStage(base, [&](Calls &, Executor &self) {
      const int64_t *rest = sizes + rank + rank;
      return self.encodeTensorMap(
          map, {buffer, rank, sizes, sizes + rank, rest[0] != 0, rest + 1});
    });
  };
  RuntimeCalls::startCollective = [](RuntimeCalls *base, CollectiveKind kind,
                                     int32_t rows, int32_t numTransfers,
                                     const Transfer *transfers) {
    attempt(base, [&](Calls &calls, Executor &self) {
      calls.followsKernel = false;
      return self.startCollective(calls.part, kind, rows, numTransfers,
                                  transfers);
    });
  };
  await = [](RuntimeCalls *base) {
    attempt(base, [&](Calls &calls, Executor &self) {
      calls.followsKernel = false;
      return self.communicator->await(calls.part.half);
    });
  };
  RuntimeCalls::readCounts = [](RuntimeCalls *base, const void *outgoing,
                                const void *incoming) {
    attempt(base, [&](Calls &calls, Executor &self) {
      return self.readCounts(calls.part, outgoing, incoming);
    });
    const std::vector<int32_t> &rows =
        static_cast<Calls *>(base)->part.incomingRows;
    return std::accumulate(rows.begin(), rows.end(), 0);
  };
  yield = [](RuntimeCalls *base) { ++static_cast<Calls *>(base)->stage; };
}

Executor::Executor(const Module &module, Device &device)
    : module(module), device(device),
      evenRows(module.manifest.mesh.getNumRanks()) {
  std::vector<void *> tensors(module.manifest.inputs.size() +
                              module.manifest.outputs.size());
  for (int half = 0; half < kNumHalves; ++half)
    parts[half] = {half, {}, tensors, evenRows, evenRows};
}

Status Executor::launch(CpuKernel, int32_t, void **) {
  return fail("the module has kernels for a CPU");
}

Status Executor::launch(int32_t, int32_t, void **, bool) {
  return fail("the module has kernels for a GPU");
}

Status Executor::encodeTensorMap(void *, const TensorMap &) {
  return fail("the module has kernels for a GPU");
}

Status Executor::connect(Communicator &given) {
  const Manifest &manifest = module.manifest;
  if (given.getSize() != manifest.mesh.getNumRanks())
    return fail("the layer was compiled for ", manifest.mesh.getNumRanks(),
                " ranks, not ", given.getSize());
  if (manifest.getSymmetricBytes() > 0) {
    MOE_ASSIGN(symmetricMemory,
               given.openSymmetricMemory(manifest.getSymmetricBytes()));
  }
  communicator = &given;
  return {};
}

Status Executor::readCounts(Part &part, const void *outgoing,
                            const void *incoming) {
  MOE_TRY(communicator->readCounts(outgoing, part.outgoingRows.data()));
  return communicator->readCounts(incoming, part.incomingRows.data());
}

/// These numbers are in the module's machine code, and not in its manifest.
static Status checkCollective(CollectiveKind kind, int32_t numTransfers,
                              const Transfer *transfers) {
  if (kind < CollectiveKind::AllReduce || kind > CollectiveKind::ReturnRows)
    return fail("the module starts the unknown collective ", int32_t(kind),
                "; it needs a newer runtime");
  for (int32_t i = 0; i < numTransfers; ++i)
    if (int64_t type = transfers[i].type; type < 0 || type > int64_t(DType::I8))
      return fail("the module sends the unknown type ", type,
                  "; it needs a newer runtime");
  return {};
}

Status Executor::startCollective(const Part &part, CollectiveKind kind,
                                 int32_t rows, int32_t numTransfers,
                                 const Transfer *transfers) {
  MOE_TRY(checkCollective(kind, numTransfers, transfers));
  Collective collective{kind,
                        transfers,
                        numTransfers,
                        rows,
                        part.outgoingRows.data(),
                        part.incomingRows.data(),
                        part.half};
  if (kind == CollectiveKind::AllToAll) {
    std::fill(evenRows.begin(), evenRows.end(), rows);
    collective.outgoing = collective.incoming = evenRows.data();
  } else if (kind == CollectiveKind::ReturnRows) {
    std::swap(collective.outgoing, collective.incoming);
  }
  int64_t size = communicator->getSize();
  int64_t sent = (size - 1) * rows;
  if (kind == CollectiveKind::SendRows || kind == CollectiveKind::ReturnRows) {
    collective.kind = CollectiveKind::AllToAll;
    sent =
        std::accumulate(collective.outgoing, collective.outgoing + size,
                        -int64_t{collective.outgoing[communicator->getRank()]});
    traffic.rows += kind == CollectiveKind::SendRows ? sent : 0;
  }
  for (int32_t i = 0; i < numTransfers; ++i) {
    int64_t bytes = sent * getRowBytes(transfers[i]);
    traffic.bytes +=
        kind == CollectiveKind::AllReduce ? 2 * bytes / size : bytes;
  }
  return communicator->start(collective);
}

/// A token that goes through peer memory is counted with its reply, though
/// another rank sends that.
Result<Traffic> Executor::takeTraffic() {
  if (symmetricMemory) {
    std::vector<SymmetricPeer> peers(communicator->getSize());
    MOE_TRY(device.download(
        peers.data(), static_cast<SymmetricHeader *>(symmetricMemory.get()) + 1,
        peers.size() * sizeof(peers[0])));
    peers[communicator->getRank()].rowsSent = 0;
    uint32_t total = 0;
    for (const SymmetricPeer &peer : peers)
      total += peer.rowsSent;
    int64_t rows = total - std::exchange(peerRowsBefore, total);
    int64_t rowBytes = 0;
    for (const Manifest::Variant &variant : module.manifest.variants)
      rowBytes = std::max(rowBytes, variant.symmetricMemory.rowBytes);
    traffic.rows += rows;
    traffic.bytes += rows * rowBytes;
  }
  return std::exchange(traffic, {});
}

/// The address of the token `first` in the inputs, or after them the outputs.
static char *locate(const Manifest &manifest, const ForwardArguments &arguments,
                    size_t index, int64_t first) {
  size_t numInputs = manifest.inputs.size();
  if (index < numInputs)
    return static_cast<char *>(const_cast<void *>(arguments.inputs[index])) +
           manifest.inputs[index].getBytes(first);
  return static_cast<char *>(arguments.outputs[index - numInputs]) +
         manifest.outputs[index - numInputs].getBytes(first);
}

Status Executor::checkArguments(const ForwardArguments &arguments) const {
  const Manifest &manifest = module.manifest;
  if (manifest.mesh.getNumRanks() > 1 && !communicator)
    return fail("a sharded layer needs a communicator");
  if (arguments.numTokens < 0 || (manifest.mesh.splitsTokens &&
                                  arguments.groupTokens < arguments.numTokens))
    return fail("expected the token count (", arguments.numTokens,
                ") to be between 0 and the largest of any rank (",
                arguments.groupTokens, ")");
  if (arguments.numTokens == 0)
    return {};
  auto at = [&](size_t index, int64_t token) {
    return reinterpret_cast<uintptr_t>(
        locate(manifest, arguments, index, token));
  };
  for (size_t index = 0; index < parts[0].tensors.size(); ++index) {
    if (at(index, 0) % 16 != 0)
      return fail("the inputs and the outputs must be aligned to 16 bytes");
    for (size_t other = 0; other < index && index >= manifest.inputs.size();
         ++other)
      if (at(other, 0) < at(index, arguments.numTokens) &&
          at(index, 0) < at(other, arguments.numTokens))
        return fail("an output must not overlap an input or another output");
  }
  return {};
}

Status Executor::run(Task task, void *const *parameters) {
  Frame frame{};
  frame.weights = parameters;
  frame.task = task;
  Calls calls(*this, parts[0], std::numeric_limits<int64_t>::max());
  module.forward(&calls, &frame);
  return calls.status;
}

void Executor::prepare(Part &part, const ForwardArguments &arguments,
                       int64_t first, int64_t numTokens, int64_t groupTokens,
                       int64_t offset) {
  const Manifest &manifest = module.manifest;
  // A masked load reads a tensor's start, even in a chunk without tokens.
  for (size_t index = 0; index < part.tensors.size(); ++index)
    part.tensors[index] = numTokens > 0
                              ? locate(manifest, arguments, index, first)
                              : arguments.workspace;
  part.frame = {static_cast<int32_t>(numTokens),
                static_cast<int32_t>(groupTokens),
                communicator ? communicator->getRank() : 0,
                part.tensors.data(),
                static_cast<char *>(arguments.workspace) + offset,
                arguments.weights,
                symmetricMemory.get(),
                Task::Forward};
  if (!communicator)
    return;
  const Manifest::Variant &variant = manifest.getVariantFor(groupTokens);
  int64_t size = communicator->getSize();
  bool takesShare =
      !manifest.mesh.splitsTokens && variant.dispatcher != "local";
  traffic.bytes += (size - 1) *
                   (takesShare ? divideUp(groupTokens, size) : groupTokens) *
                   variant.symmetricMemory.idBytes;
}

/// The halves take turns, a stage at a time.
Status Executor::runHalves(int64_t maxLaunches) {
  int lastStage = 0;
  for (int stage = 0; stage <= lastStage; ++stage)
    for (Part &part : parts) {
      Calls calls(*this, part, maxLaunches, stage);
      module.forward(&calls, &part.frame);
      MOE_TRY(calls.status);
      lastStage = std::max(lastStage, calls.stage);
    }
  return {};
}

Status Executor::forward(const ForwardArguments &arguments) {
  MOE_TRY(checkArguments(arguments));
  const Manifest &manifest = module.manifest;
  int64_t most =
      manifest.mesh.splitsTokens ? arguments.groupTokens : arguments.numTokens;
  int64_t chunk = manifest.variants.back().maxTokens;
  for (int64_t first = 0; first < most; first += chunk) {
    int64_t own = std::clamp<int64_t>(arguments.numTokens - first, 0, chunk);
    int64_t group = std::min(most - first, chunk);
    if (communicator)
      MOE_TRY(communicator->beginChunk(group));
    if (manifest.isPipelined(group)) {
      Halves owns(own);
      Halves groups(group);
      prepare(parts[0], arguments, first, owns.first, groups.first, 0);
      prepare(parts[1], arguments, first + owns.first, owns.second,
              groups.second, manifest.findVariant(group)->workspaceBytes);
      MOE_TRY(runHalves(arguments.maxLaunches));
      continue;
    }
    prepare(parts[0], arguments, first, own, group, 0);
    Calls calls(*this, parts[0], arguments.maxLaunches);
    module.forward(&calls, &parts[0].frame);
    MOE_TRY(calls.status);
  }
  return communicator && most > 0 ? communicator->endForward() : Status();
}
