//===- Manifest.h - What a compiled module needs ----------------*- C++ -*-===//

#ifndef MOERUNTIME_MANIFEST_H
#define MOERUNTIME_MANIFEST_H

#include "MoeRuntime/ModuleAbi.h"
#include "MoeRuntime/TensorSource.h"
#include "MoeTarget/GpuSpec.h"
#include "MoeTarget/WeightLayout.h"

#include <tuple>

namespace moert {

/// How to make one of a module's weights from a checkpoint. The fields mean
/// what they do on `moe.weight` and in `#moe.layout`.
struct WeightRecipe {
  struct Source {
    std::string name;
    int64_t part;
    int64_t parts;
    bool isInterleaved;
    bool isTransposed;
    /// The matrix that gives the last `numAppended` experts.
    std::string appended{};
    int64_t numAppended = 0;
    bool appendsByRows = false;
    int64_t span = 1;
    int64_t spare = 0;

    auto getFields() const {
      return std::tie(name, part, parts, isInterleaved, isTransposed, appended,
                      numAppended, appendsByRows, span, spare);
    }
    bool operator==(const Source &other) const {
      return getFields() == other.getFields();
    }
  };
  struct Cut {
    /// "none", "ep", "tp" or "all".
    std::string axis;
    int64_t whole;

    bool operator==(const Cut &other) const {
      return axis == other.axis && whole == other.whole;
    }
  };

  DType type;
  /// The shape of each projection: a vector, a matrix or one for each expert.
  Shape shape;
  /// One for each projection.
  std::vector<Source> sources;
  /// Absent if the values lie in the order of `shape`.
  std::optional<WeightLayout> layout;
  /// For each dimension, as in `#moe.shard`.
  std::vector<Cut> cuts;
  /// The experts that its slots are filled from; 0 if each has its own.
  int64_t placed = 0;
  bool isState = false;
  /// If it is quantised, and which of its planes this is.
  std::optional<WeightFormat> format{};
  Plane plane = Plane::Values;

  bool operator==(const WeightRecipe &other) const {
    return type == other.type && shape == other.shape &&
           sources == other.sources && layout == other.layout &&
           cuts == other.cuts && placed == other.placed &&
           isState == other.isState && format == other.format &&
           plane == other.plane;
  }
};

struct Manifest {
  struct Tokens {
    std::string name;
    DType type;
    int64_t width;

    size_t getBytes(int64_t count) const {
      return count * width * sizeOf(type);
    }
  };
  /// A tensor that the caller owns, as in `moe.parameter`.
  struct Parameter {
    std::string name;
    DType type;
    Shape shape;
    Shape strides;
    /// If not, it is only packed and unpacked.
    bool isInForward;

    /// From its first element to the end of its last.
    size_t getBytes() const;
  };
  struct GpuKernel {
    std::string name;
    int32_t threads;
    int32_t sharedBytes;
    /// Empty if the module does not say.
    std::vector<size_t> argumentBytes;
  };
  /// `unit` and `schedule` are empty unless it is a GEMM.
  struct Launch {
    std::string label;
    std::string unit;
    std::string schedule;
  };
  struct Mesh {
    int ep = 1;
    int tp = 1;
    bool splitsTokens = false;

    int getNumRanks() const { return ep * tp; }
    /// Of `rank` on the axis with that name.
    int getPosition(std::string_view axis, int rank) const;
  };
  /// All 0 without peer memory.
  struct SymmetricMemory {
    int64_t bytes;
    /// What goes to every rank for a token, and what to those that need it.
    int64_t idBytes;
    int64_t rowBytes;
  };
  struct Variant {
    int64_t maxTokens;
    int64_t workspaceBytes;
    SymmetricMemory symmetricMemory;
    std::string dispatcher;
    bool isCapturable;
    std::vector<Launch> launches;
  };

  /// What the schedules were chosen for; null for a CPU.
  const GpuArch *arch = nullptr;
  Mesh mesh;
  std::vector<Tokens> inputs;
  std::vector<Tokens> outputs;
  /// At least one of these two is empty.
  std::vector<WeightRecipe> weights;
  std::vector<Parameter> parameters;
  /// What it can do beside forwards.
  std::vector<Task> tasks;
  /// Empty if the kernels run on the CPU.
  std::vector<GpuKernel> gpuKernels;
  /// By increasing `maxTokens`.
  std::vector<Variant> variants;
  /// A chunk of more tokens runs as two halves; 0 if none does.
  int64_t pipelinedAbove = 0;
  /// False if its ranks meet only in peer memory, or not at all.
  bool usesCollectives = true;

  /// Reads the text that the compiler wrote into a module.
  static Result<Manifest> parse(std::string_view text);

  /// "cpu", or the label of `arch`.
  std::string getTargetLabel() const {
    return std::string(arch ? arch->label : "cpu");
  }

  bool isPipelined(int64_t chunkTokens) const {
    return pipelinedAbove > 0 && chunkTokens > pipelinedAbove;
  }
  /// The first variant that `numTokens` tokens run.
  const Variant *findVariant(int64_t numTokens) const;
  /// The one that serves `numTokens` tokens at once.
  const Variant &getVariantFor(int64_t numTokens) const;
  /// Whether a CUDA graph can capture all chunks of `numTokens` tokens.
  bool isCapturable(int64_t numTokens) const;
  int64_t getSymmetricBytes() const;
  /// The workspace that serves every count of up to `maxTokens`.
  int64_t getWorkspaceBytes(int64_t maxTokens = INT64_MAX) const;
};

} // namespace moert

#endif // MOERUNTIME_MANIFEST_H
