//===- Quantisation.h - Quantised checkpoints -------------------*- C++ -*-===//

#ifndef MOERUNTIME_QUANTISATION_H
#define MOERUNTIME_QUANTISATION_H

#include "MoeRuntime/Checkpoint.h"
#include "MoeRuntime/ModulePattern.h"

#include <functional>
#include <nlohmann/json_fwd.hpp>

namespace moert {

/// Where a multimodal model's configuration keeps that of its text model. Each
/// may lie within one before it.
inline constexpr const char *kTextConfigKeys[] = {"thinker_config",
                                                  "llm_config", "text_config"};

/// How one matrix is quantised and stored.
struct Scheme {
  /// Each has a row in Formats.cpp.
  enum class Method {
    Fp8,
    Int8,
    Int4,
    PackedInt,
    Gptq,
    Awq,
    Fp4,
    Mxfp4,
    PlainMxfp4,
    PackedMxfp4,
    Nvfp4,
    PackedNvfp4
  };
  enum class ZeroPoints {
    /// The weights are symmetric. Any that are stored must say so too.
    None,
    Stored,
    /// GPTQ's version 1 takes 1 from all those of a word at once, so a zero
    /// point of 0 borrows from the next.
    StoredLessOne
  };
  /// A block that spans its whole dimension.
  static constexpr int64_t kWhole = int64_t{1} << 40;

  Method method;
  int64_t bits = 8;
  /// The values of a matrix that share a scale.
  int64_t blockRows = 1;
  int64_t blockDepth = kWhole;
  /// The type that its writers give the scales; nothing for the model's.
  std::optional<ScaleType> scales = ScaleType::F32;
  ZeroPoints zeroPoints = ZeroPoints::None;
  /// Whether a tensor has to give each column's group: activation order.
  bool isReordered = false;
  std::optional<WeightFormat::Inputs> inputs{};
  /// Whether a matrix without a static scale for them has no `inputs`.
  bool mayLackInputs = false;

  /// FP4, with OCP's microscaling or with NVIDIA's.
  static Scheme mx(Method method) {
    return {method, 4, 1, 32, ScaleType::E8M0};
  }
  static Scheme nv(Method method) {
    return {method, 4, 1, 16, ScaleType::E4M3};
  }

  auto getFields() const {
    return std::tie(method, bits, blockRows, blockDepth, scales, zeroPoints,
                    isReordered, inputs, mayLackInputs);
  }
  bool operator==(const Scheme &other) const {
    return getFields() == other.getFields();
  }

  /// The format of a matrix of `depth` columns.
  WeightFormat getFormat(int64_t depth, ScaleType scaleType) const;
};

/// What a model's `quantization_config` says about its modules.
struct Quantisation {
  using Patterns = std::vector<ModulePattern>;

  struct Rule {
    Patterns targets;
    /// Without one they are floats, unless there is a `refusal`: a scheme that
    /// we cannot read matters only if the layer has a module of it.
    std::optional<Scheme> scheme{};
    std::optional<Error> refusal{};
    bool isOnlyForRouted = false;
    Patterns exceptions{};
    /// Whether the file does not tell if it or the rule before comes first.
    bool isTied = false;
  };

  /// Nothing if the model is not quantised. ModelOpt may state that in a file
  /// beside the configuration.
  static Result<std::optional<Quantisation>>
  read(const std::string &configPath);
  /// The same from a configuration's `content`, which has no files beside it.
  static Result<std::optional<Quantisation>>
  parse(const std::string &name, const nlohmann::json &content);

  /// The first `isEligible` rule for the projection that has any of these
  /// `names`, and those that are tied with it.
  Result<std::vector<const Rule *>>
  findRules(const std::vector<std::string> &names, bool isRouted,
            const std::function<bool(const Rule &)> &isEligible) const;
  /// Its scheme where there are no tensors to tell; nothing for floats.
  Result<std::optional<Scheme>>
  findScheme(const std::vector<std::string> &names, bool isRouted) const;

  /// Of the configuration.
  std::string path;
  std::vector<Rule> rules;
};

/// Shows each quantised projection as the one float tensor that it stands for,
/// and all other tensors as they are. Its quantised values are those that are
/// stored. If there is no `configPath`, or if it names no quantisation, reading
/// such a projection fails.
Result<std::unique_ptr<TensorCatalog>>
decodeCheckpoint(std::unique_ptr<Checkpoint> checkpoint,
                 const std::string &configPath);

} // namespace moert

#endif // MOERUNTIME_QUANTISATION_H
