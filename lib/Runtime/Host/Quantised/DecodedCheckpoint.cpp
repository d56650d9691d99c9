//===- DecodedCheckpoint.cpp - Quantised tensors as floats ----------------===//

#include "../Shape.h"
#include "Formats.h"
#include "MoeRuntime/Narrowing.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <set>
#include <sys/stat.h>

using namespace moert;
using namespace moert::quantised;

namespace {
class DecodedCheckpoint : public TensorCatalog {
public:
  DecodedCheckpoint(std::unique_ptr<Checkpoint> stored,
                    std::optional<Quantisation> quantisation,
                    const std::vector<Parts> &matrices);

  const std::string &getPath() const override { return stored->getPath(); }
  bool contains(const std::string &name) const override {
    return names.count(name) != 0;
  }
  std::vector<std::string> getNames(std::string_view prefix) const override;
  Result<StoredTensor> describe(const std::string &name) const override;
  Status check(const std::string &name, const Shape &shape) const override;
  Status readRuns(const std::string &name, const Shape &shape, const Runs &runs,
                  DType type, void *into) const override;
  Status readQuantised(const QuantisedRequest &request,
                       QuantisedPart &result) const override;
  Result<float> readInputScale(const MatrixView &matrix) const override;

private:
  Status checkIsPlain(const std::string &name) const {
    return quantisation ? checkIsNotQuantised(*stored, name) : Status();
  }
  Result<const Readings *> openOnce(const std::string &name) const;
  Status decode(const std::string &name, const Matrix &matrix, const Runs &runs,
                DType type, char *into) const;

  std::unique_ptr<Checkpoint> stored;
  std::optional<Quantisation> quantisation;
  std::set<std::string> names;
  std::map<std::string, Parts> partsOf;
  mutable std::mutex mutex;
  mutable std::map<std::string, Readings> opened;
};
} // namespace

DecodedCheckpoint::DecodedCheckpoint(std::unique_ptr<Checkpoint> checkpoint,
                                     std::optional<Quantisation> quantisation,
                                     const std::vector<Parts> &matrices)
    : stored(std::move(checkpoint)), quantisation(std::move(quantisation)) {
  for (std::string &name : stored->getNames(""))
    names.insert(names.end(), std::move(name));
  for (const Parts &parts : matrices) {
    for (const std::string *name :
         {&parts.values, &parts.scales, &parts.zeros, &parts.groups,
          &parts.shape, &parts.factor, &parts.divisor, &parts.inputScale,
          &parts.inputZero, &parts.spareInputScale})
      names.erase(*name);
    names.insert(parts.decoded);
    partsOf.emplace(parts.decoded, parts);
  }
}

std::vector<std::string>
DecodedCheckpoint::getNames(std::string_view prefix) const {
  auto first = names.lower_bound(std::string(prefix));
  return {first, std::find_if(first, names.end(), [&](const std::string &name) {
            return name.compare(0, prefix.size(), prefix) != 0;
          })};
}

Result<const Readings *>
DecodedCheckpoint::openOnce(const std::string &name) const {
  std::lock_guard<std::mutex> lock(mutex);
  if (auto found = opened.find(name); found != opened.end())
    return &found->second;
  MOE_ASSIGN(Readings readings,
             openMatrix(*stored, quantisation, partsOf.at(name)));
  return &opened.emplace(name, std::move(readings)).first->second;
}

Result<StoredTensor>
DecodedCheckpoint::describe(const std::string &name) const {
  if (!partsOf.count(name)) {
    MOE_TRY(checkIsPlain(name));
    return stored->describe(name);
  }
  MOE_ASSIGN(const Readings *readings, openOnce(name));
  const Matrix &matrix = readings->getAny();
  StoredTensor::Quantised quantised{
      {}, {}, matrix.values.getPack() > 1, matrix.hasHalves()};
  if (readings->plain)
    quantised.plain = readings->plain->format;
  if (readings->transposed)
    quantised.transposed = readings->transposed->format;
  return StoredTensor{DType::F32, matrix.shape, quantised};
}

Status DecodedCheckpoint::check(const std::string &name,
                                const Shape &shape) const {
  if (!partsOf.count(name)) {
    MOE_TRY(checkIsPlain(name));
    return stored->check(name, shape);
  }
  MOE_ASSIGN(const Readings *readings, openOnce(name));
  return checkWeightShape(getPath(), name, shape, readings->getAny().shape);
}

/// The runs must take the same columns of evenly spaced rows.
Status DecodedCheckpoint::decode(const std::string &name, const Matrix &matrix,
                                 const Runs &runs, DType type,
                                 char *into) const {
  constexpr int64_t kValuesAtOnce = int64_t{1} << 20;
  int64_t depth = matrix.shape.back();
  int64_t step = std::max<int64_t>(runs.stride / depth, 1);
  int64_t batch = std::max<int64_t>(kValuesAtOnce / (step * runs.count), 1);
  std::vector<float> values;
  for (int64_t done = 0; done < runs.numRuns; done += batch) {
    int64_t count = std::min(batch, runs.numRuns - done);
    MOE_TRY(matrix.decode(
        *stored, {runs.first / depth + done * step, (count - 1) * step + 1},
        {runs.first % depth, runs.count}, values));
    for (int64_t run = 0; run < count; ++run)
      MOE_TRY(convertInRange({getPath(), name, matrix.shape,
                              runs.first + (done + run) * runs.stride},
                             &values[run * step * runs.count], DType::F32,
                             into + (done + run) * runs.count * sizeOf(type),
                             type, runs.count));
  }
  return {};
}

Status DecodedCheckpoint::readRuns(const std::string &name, const Shape &shape,
                                   const Runs &runs, DType type,
                                   void *into) const {
  MOE_TRY(check(name, shape));
  if (!partsOf.count(name))
    return stored->readRuns(name, shape, runs, type, into);
  if (isInteger(type))
    return fail(getPath(), ": expected tensor '", name, "' to hold integers");
  if (runs.count == 0 || runs.numRuns == 0)
    return {};
  MOE_TRY(checkRange(name, shape, runs.first,
                     (runs.numRuns - 1) * runs.stride + runs.count));
  MOE_ASSIGN(const Readings *readings, openOnce(name));
  const Matrix *matrix = &readings->getAny();
  int64_t depth = matrix->shape.back();
  auto *bytes = static_cast<char *>(into);
  if (runs.stride > 0 && runs.stride % depth == 0 &&
      runs.first % depth + runs.count <= depth)
    return decode(name, *matrix, runs, type, bytes);

  // Any other run is the end of a row, whole rows, and the start of a row.
  for (int64_t run = 0; run < runs.numRuns; ++run) {
    int64_t first = runs.first + run * runs.stride;
    for (int64_t end = first + runs.count; first < end;) {
      int64_t count = std::min(depth - first % depth, end - first);
      int64_t numRows = count == depth ? (end - first) / depth : 1;
      MOE_TRY(
          decode(name, *matrix, {first, count, numRows, depth}, type, bytes));
      first += count * numRows;
      bytes += count * numRows * sizeOf(type);
    }
  }
  return {};
}

/// Whether `wanted` can hold what is stored in `own`, without rounding.
static bool holds(const WeightFormat &wanted, const Matrix &matrix) {
  const WeightFormat &own = matrix.format;
  // Narrow integers may be kept in the bytes that they are stored in.
  bool keepsBytes = wanted.codec == Codec::Int8 && own.codec == Codec::Int4 &&
                    matrix.values.getPack() == 1;
  return (wanted.codec == own.codec || keepsBytes) &&
         wanted.group == own.group && own.rows % wanted.rows == 0 &&
         (wanted.scales == own.scales || wanted.scales == ScaleType::F32) &&
         wanted.hasZeros >= own.hasZeros && wanted.isActOrder >= own.isActOrder;
}

Status DecodedCheckpoint::readQuantised(const QuantisedRequest &request,
                                        QuantisedPart &result) const {
  const MatrixView &view = request.matrix;
  MOE_TRY(check(view.name, view.shape));
  if (!quantisation)
    return stored->readQuantised(request, result);
  std::string found = "floats";
  if (partsOf.count(view.name)) {
    MOE_ASSIGN(const Readings *readings, openOnce(view.name));
    const bool isTransposed = view.depthStride != 1;
    const auto &matrix = isTransposed ? readings->transposed : readings->plain;
    if (!matrix || view.depth != matrix->depth)
      return fail(getPath(), ": the quantised tensor '", view.name,
                  isTransposed || matrix ? "' cannot" : "' can only",
                  " be read transposed");
    if (holds(request.format, *matrix))
      return matrix->read(*stored, request, result);
    found = matrix->format.describe();
  }
  return fail(getPath(), ": the layer expects tensor '", view.name, "' to be ",
              request.format.describe(), ", found ", found,
              "; compile it from this checkpoint's folder");
}

Result<float> DecodedCheckpoint::readInputScale(const MatrixView &view) const {
  if (!partsOf.count(view.name))
    return TensorSource::readInputScale(view);
  MOE_ASSIGN(const Readings *readings, openOnce(view.name));
  const Matrix &matrix = readings->getAny();
  MOE_ASSIGN(std::optional<SlotNumbers> numbers, matrix.inputScales);
  if (!numbers)
    return TensorSource::readInputScale(view);
  MOE_ASSIGN(std::vector<float> scales,
             numbers->read(*stored, matrix.getSlot(view)));
  for (float scale : scales)
    if (!std::isnormal(scale) || scale < 0)
      return fail(getPath(), ": expected tensor '", numbers->tensor,
                  "' to be positive, found ", scale);
  return *std::max_element(scales.begin(), scales.end());
}

Result<std::unique_ptr<TensorCatalog>>
moert::decodeCheckpoint(std::unique_ptr<Checkpoint> checkpoint,
                        const std::string &configPath) {
  std::optional<Quantisation> quantisation;
  // A broken link is a config that cannot be read.
  if (struct stat status{}; lstat(configPath.c_str(), &status) == 0) {
    MOE_ASSIGN(quantisation, Quantisation::read(configPath));
  }
  std::vector<Parts> matrices =
      findMatrices(*checkpoint, quantisation.has_value());
  if (!quantisation && matrices.empty())
    return checkpoint;
  return std::make_unique<DecodedCheckpoint>(std::move(checkpoint),
                                             std::move(quantisation), matrices);
}
