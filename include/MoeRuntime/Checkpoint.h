//===- Checkpoint.h - Weights in safetensors files --------------*- C++ -*-===//

#ifndef MOERUNTIME_CHECKPOINT_H
#define MOERUNTIME_CHECKPOINT_H

#include "MoeRuntime/TensorSource.h"

namespace moert {

/// The type and the shape that a tensor has on disk.
struct StoredTensor {
  DType type;
  Shape shape;
};

/// The tensors of a Hugging Face checkpoint. A shard is opened when one of its
/// tensors is first asked for, so the shards of other layers may be absent.
class Checkpoint : public TensorSource {
public:
  /// `path` is one `.safetensors` file, or a folder with `model.safetensors`
  /// or `model.safetensors.index.json`.
  static Result<std::unique_ptr<Checkpoint>> open(const std::string &path);
  ~Checkpoint() override;

  /// The path that it was opened with.
  const std::string &getPath() const;

  /// These two open no shard. The names come sorted.
  bool contains(const std::string &name) const;
  std::vector<std::string> getNames(std::string_view prefix = {}) const;

  /// Fails, naming the tensor, unless it exists and has one of our types.
  Result<StoredTensor> describe(const std::string &name) const;

  Status check(const std::string &name, const Shape &shape) const override;
  Status read(const std::string &name, const Shape &shape, int64_t first,
              int64_t count, DType type, void *into) const override;
  Status readRuns(const std::string &name, const Shape &shape, const Runs &runs,
                  DType type, void *into) const override;

private:
  class Shards;
  explicit Checkpoint(std::unique_ptr<Shards> shards);

  std::unique_ptr<Shards> shards;
};

} // namespace moert

#endif // MOERUNTIME_CHECKPOINT_H
