//===- Executor.h - A module that is ready to run ---------------*- C++ -*-===//

#ifndef MOERUNTIME_EXECUTOR_H
#define MOERUNTIME_EXECUTOR_H

#include "MoeRuntime/Communicator.h"

#include <array>
#include <limits>

namespace moert {

struct ForwardArguments {
  int64_t numTokens = 0;
  /// In the manifest's order; packed, and aligned to 16 bytes. An output must
  /// overlap no other tensor.
  const void *const *inputs = nullptr;
  void *const *outputs = nullptr;
  /// With split tokens, the largest `numTokens` of any rank.
  int64_t groupTokens = 0;
  /// May hold garbage, and may serve other layers between forwards.
  void *workspace = nullptr;
  /// Or the parameters, if the module has those.
  void *const *weights = nullptr;
  /// Skips a chunk's later kernels, which is how each one's time is measured.
  int64_t maxLaunches = std::numeric_limits<int64_t>::max();
};

/// What a rank has sent to the others. Reductions and gathers count as rings.
struct Traffic {
  int64_t bytes = 0;
  /// The tokens that went just to ranks that needed them.
  int64_t rows = 0;
};

class Executor {
public:
  virtual ~Executor() = default;

  /// Joins the other ranks, which all call it. Needed if the module is sharded.
  Status connect(Communicator &communicator);

  /// Allocates nothing. On a GPU it enqueues the kernels, and waits only to
  /// read the counts of `all_to_all`. A batch that is longer than the largest
  /// variant runs in chunks.
  Status forward(const ForwardArguments &arguments);

  /// Starts one of the manifest's tasks, as `forward` does.
  Status run(Task task, void *const *parameters);

  /// What `forward` refuses before it starts.
  Status checkArguments(const ForwardArguments &arguments) const;

  /// Since the last call, in forwards that were not replayed. Waits for them.
  Result<Traffic> takeTraffic();

protected:
  Executor(const Module &module, Device &device);

  virtual Status launch(CpuKernel kernel, int32_t maxWorkers, void **arguments);
  virtual Status launch(int32_t kernel, int32_t blocks, void **arguments,
                        bool followsKernel);
  /// The fields mean what they do on `tile.tensor_map`.
  struct TensorMap {
    void *buffer;
    int32_t rank;
    const int64_t *shape;
    const int64_t *box;
    bool isLinear;
    const int64_t *strides;
  };
  virtual Status encodeTensorMap(void *map, const TensorMap &tensor);

  const Module &module;

private:
  struct Calls;
  /// A chunk, or one of its halves.
  struct Part {
    int half = 0;
    Frame frame{};
    std::vector<void *> tensors{};
    /// Rows for each rank.
    std::vector<int32_t> outgoingRows{}, incomingRows{};
  };

  Status startCollective(const Part &part, CollectiveKind kind, int32_t rows,
                         int32_t numTransfers, const Transfer *transfers);
  Status readCounts(Part &part, const void *outgoing, const void *incoming);
  /// Gives `part` the tokens from `first` on, and the workspace from `offset`.
  void prepare(Part &part, const ForwardArguments &arguments, int64_t first,
               int64_t numTokens, int64_t groupTokens, int64_t offset);
  Status runHalves(int64_t maxLaunches);

  Device &device;
  Communicator *communicator = nullptr;
  Buffer symmetricMemory;
  std::vector<int32_t> evenRows;
  std::array<Part, kNumHalves> parts;
  Traffic traffic;
  uint32_t peerRowsBefore = 0;
};

} // namespace moert

#endif // MOERUNTIME_EXECUTOR_H
