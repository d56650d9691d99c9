//===- Checkpoint.h - Weights in safetensors files --------------*- C++ -*-===//

#ifndef MOERUNTIME_CHECKPOINT_H
#define MOERUNTIME_CHECKPOINT_H

#include "MoeRuntime/TensorSource.h"
#include "MoeTarget/WeightCodec.h"

namespace moert {

/// The type and the shape that a tensor has on disk, or once it is decoded.
struct StoredTensor {
  struct Quantised {
    /// Its format if its matrices are `[out, in]`, and if they are `[in, out]`.
    /// It lacks the one that its scales rule out.
    std::optional<WeightFormat> plain, transposed;
    /// Whether its packing shows which it is, whatever the model's floats are.
    bool isPacked;
    /// Whether the two halves of a matrix's rows have scales of their own.
    bool hasHalves;
  };

  DType type;
  Shape shape;
  std::optional<Quantised> quantised{};
  /// Of a tensor in memory, in elements; empty if it is dense.
  Shape strides{};
};

/// A source that can list its tensors.
class TensorCatalog : public TensorSource {
public:
  /// The path that it was opened with.
  virtual const std::string &getPath() const = 0;

  /// These two open no shard. The names come sorted.
  virtual bool contains(const std::string &name) const = 0;
  virtual std::vector<std::string> getNames(std::string_view prefix) const = 0;

  /// Fails, naming the tensor, unless it exists and has one of our types.
  virtual Result<StoredTensor> describe(const std::string &name) const = 0;
};

/// The tensors of a Hugging Face checkpoint. A shard is opened when one of its
/// tensors is first asked for, so the shards of other layers may be absent.
class Checkpoint : public TensorCatalog {
public:
  /// `path` is one `.safetensors` file, or a folder with `model.safetensors`
  /// or `model.safetensors.index.json`.
  static Result<std::unique_ptr<Checkpoint>> open(const std::string &path);
  ~Checkpoint() override;

  /// Whether `folder` holds any file of a checkpoint, sound or not.
  static bool hasFilesIn(const std::string &folder);
  /// Every path that a checkpoint in `folder` could be read from, whether it
  /// exists or not.
  static std::vector<std::string> listFiles(const std::string &folder);

  /// A tensor of any type, under the format's name for it.
  struct RawTensor {
    std::string_view typeName;
    Shape shape;
  };
  Result<RawTensor> describeRaw(const std::string &name) const;
  /// The `runs` count bytes.
  Status readRaw(const std::string &name, const Runs &runs, void *into) const;

  const std::string &getPath() const override;
  bool contains(const std::string &name) const override;
  std::vector<std::string> getNames(std::string_view prefix) const override;
  Result<StoredTensor> describe(const std::string &name) const override;
  Status check(const std::string &name, const Shape &shape) const override;
  Status readRuns(const std::string &name, const Shape &shape, const Runs &runs,
                  DType type, void *into) const override;

private:
  class Shards;
  explicit Checkpoint(std::unique_ptr<Shards> shards);

  std::unique_ptr<Shards> shards;
};

} // namespace moert

#endif // MOERUNTIME_CHECKPOINT_H
