//===- TensorSource.h - Where weights come from -----------------*- C++ -*-===//

#ifndef MOERUNTIME_TENSORSOURCE_H
#define MOERUNTIME_TENSORSOURCE_H

#include "MoeRuntime/DType.h"
#include "MoeRuntime/Result.h"

#include <memory>
#include <string>
#include <vector>

namespace moert {

using Shape = std::vector<int64_t>;
struct MatrixView;
struct QuantisedPart;
struct QuantisedRequest;

/// Named tensors, read a range at a time so that none is ever held whole.
class TensorSource {
public:
  virtual ~TensorSource() = default;

  /// Fails, naming the tensor, unless it exists with this shape, dimensions
  /// of size 1 aside, and one of our types. Reads no data.
  virtual Status check(const std::string &name, const Shape &shape) const = 0;

  /// `numRuns` ranges of `count` elements, `stride` elements apart.
  struct Runs {
    int64_t first;
    int64_t count;
    int64_t numRuns;
    int64_t stride;
  };
  /// Reads them one after another, converted to `type`. Checks as `check` does,
  /// and that both are floats or both integers. Safe to call from several
  /// threads.
  virtual Status readRuns(const std::string &name, const Shape &shape,
                          const Runs &runs, DType type, void *into) const = 0;
  Status read(const std::string &name, const Shape &shape, int64_t first,
              int64_t count, DType type, void *into) const {
    return readRuns(name, shape, {first, count, 1, count}, type, into);
  }

  /// Floats are rounded to the nearest quantised values, by each block's peak.
  virtual Status readQuantised(const QuantisedRequest &request,
                               QuantisedPart &result) const;

  /// The static scale of the input of a quantised matrix.
  virtual Result<float> readInputScale(const MatrixView &matrix) const;
};

/// A source that holds every tensor. An element depends on the seed, the name
/// and its position alone. Values have mean 0, and in a tensor of two or more
/// dimensions a variance of 1 / (last dimension), so that GEMMs keep their
/// scale. Vectors are small, as biases are, or near 1 if their name has "scale"
/// or "norm" in it. Integers lie below `idLimit`.
std::unique_ptr<TensorSource> makeRandomSource(uint64_t seed,
                                               int64_t idLimit = 1);

/// Fills `into` with integers from 0 to `limit` - 1.
void fillRandomIds(uint64_t seed, int64_t count, int64_t limit, int32_t *into);

/// Fills `into` with `count` values of mean 0 and variance 1.
void fillRandom(uint64_t seed, int64_t count, DType type, void *into);

} // namespace moert

#endif // MOERUNTIME_TENSORSOURCE_H
