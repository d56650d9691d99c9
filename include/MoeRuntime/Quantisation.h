//===- Quantisation.h - Quantised checkpoints -------------------*- C++ -*-===//

#ifndef MOERUNTIME_QUANTISATION_H
#define MOERUNTIME_QUANTISATION_H

#include "MoeRuntime/Checkpoint.h"

#include <nlohmann/json_fwd.hpp>

namespace moert {

/// Where a multimodal model's configuration keeps that of its text model. Each
/// may lie within one before it.
inline constexpr const char *kTextConfigKeys[] = {"thinker_config",
                                                  "llm_config", "text_config"};

/// What a model's `quantization_config` says about its weights.
struct Quantisation {
  enum class Method { Fp8, Int8, PackedInt4, Gptq, Awq, Mxfp4 };
  enum class ZeroPoints {
    /// The weights are symmetric. Any that are stored must say so too.
    None,
    Stored,
    /// GPTQ's version 1 takes 0x11111111 from each word of eight, so a zero
    /// point of 0 borrows from the next.
    StoredLessOne
  };
  /// Modules, each as a class, a part of a name in which `*` is any text, or
  /// `re:` and a regular expression that matches from the start of a name.
  using Names = std::vector<std::string>;
  /// A block that spans its whole dimension.
  static constexpr int64_t kWhole = int64_t{1} << 40;

  /// Nothing if the model is not quantised. Refuses other schemes by name,
  /// also those that only a file beside the configuration states.
  static Result<std::optional<Quantisation>>
  read(const std::string &configPath);
  /// The same from a configuration's `content`, which has no files beside it.
  static Result<std::optional<Quantisation>>
  parse(const std::string &name, const nlohmann::json &content);

  Method method;
  /// The values of a matrix that share a scale.
  int64_t blockRows = 1;
  int64_t blockDepth = kWhole;
  ZeroPoints zeroPoints = ZeroPoints::None;
  /// Whether a tensor has to give each column's group: activation order.
  bool isReordered = false;
  std::optional<WeightFormat::Inputs> inputs{};

  /// The rest matters only without tensors, which tell it themselves.
  /// Whether the routed experts are `asMx()` instead.
  bool hasFp4Experts = false;
  /// What is quantised (all, if this is empty), what is left out of that, and
  /// what has settings of its own.
  Names targets{}, ignored{}, overridden{};

  /// OCP's microscaling FP4.
  static Quantisation mx() { return {Method::Mxfp4, 1, 32}; }
  /// That, with the activations of this scheme.
  Quantisation asMx() const {
    Quantisation result = mx();
    result.inputs = inputs;
    return result;
  }

  /// The format of a matrix of `depth` columns.
  WeightFormat getFormat(int64_t depth,
                         std::optional<ScaleType> scales = {}) const;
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
