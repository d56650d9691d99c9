//===- Batch.h - Tokens on the host -----------------------------*- C++ -*-===//

#ifndef MOE_RUN_BATCH_H
#define MOE_RUN_BATCH_H

#include "Model.h"
#include "MoeRuntime/TensorFile.h"

namespace moerun {

/// A tensor whose last dimension is the width, and the others the tokens.
struct Batch : moert::HostTensor {
  int64_t getWidth() const { return shape.back(); }
  int64_t getNumTokens() const;

  /// `count` tokens from `first` on, as f32.
  std::vector<float> getTokens(int64_t first, int64_t count) const;

  /// `count` tokens from `first` on, going round to the start as needed.
  Batch cut(int64_t first, int64_t count) const;

  /// A batch of the same tokens and another width and type, all zeros.
  Batch reshapeFor(const moert::Manifest::Tokens &kind) const;
};

/// Reads `--input`, in the model's type.
Result<Batch> readBatch(const std::string &path, const Model &model);

Batch makeRandomBatch(const Model &model, int64_t numTokens, uint64_t seed);

} // namespace moerun

#endif // MOE_RUN_BATCH_H
