//===- WeightChecks.cpp - Values that contradict a layer ------------------===//

#include "MoeRuntime/WeightChecks.h"

#include "MoeRuntime/ThreadPool.h"
#include "Runtime/Packer.h"

#include <algorithm>
#include <set>

using namespace moert;

Status moert::checkTable(const TensorSource &source, const std::string &name,
                         const Shape &shape, IdRange range) {
  if (!source.check(name, shape).ok())
    return {};
  std::vector<int32_t> ids(shape[0] * shape[1]);
  MOE_TRY(
      source.read(name, shape, 0, shape[0] * shape[1], DType::I32, ids.data()));
  for (size_t index = 0; index < ids.size(); ++index)
    if (ids[index] < range.least || ids[index] >= range.limit)
      return fail("expected tensor '", name, "' to hold ids from ", range.least,
                  " to ", range.limit - 1, ", found ", ids[index], " in row ",
                  index / shape[1]);
  return {};
}

namespace {
struct Probe {
  MatrixView matrix;
  DType type;
  bool isSampled;
};
/// Some rows, and some columns of them.
using Block = std::pair<Range, Range>;
} // namespace

/// Stands for a matrix that a rank cannot read. It may lack the shards of other
/// ranks, and hears of any that it needs when it loads them.
constexpr size_t kUnread = 0;

static std::vector<Probe> listProbes(const Manifest &manifest) {
  std::vector<Probe> probes;
  std::set<std::pair<std::string, int64_t>> seen;
  for (const WeightRecipe &recipe : manifest.weights) {
    if (recipe.isState || recipe.plane != Plane::Values)
      continue;
    for (MatrixView &matrix : Packer(recipe, manifest.mesh, 0).listMatrices()) {
      bool isShared = std::any_of(
          recipe.sources.begin(), recipe.sources.end(),
          [&](const auto &source) { return source.appended == matrix.name; });
      bool isSampled =
          recipe.shape.size() == 3 && matrix.depth > 1 && !isShared;
      if (seen.emplace(matrix.name, matrix.origin).second)
        probes.push_back({std::move(matrix),
                          isInteger(recipe.type) ? DType::I32 : DType::F32,
                          isSampled});
    }
  }
  return probes;
}

/// Samples are runs that reach evenly from the first value to the last.
static std::vector<Block> listBlocks(const Probe &probe) {
  constexpr int64_t kNumRuns = 4;
  constexpr int64_t kRunValues = 256;
  constexpr int64_t kValuesAtOnce = 1 << 18;
  const int64_t numRows = probe.matrix.numRows;
  const int64_t depth = probe.matrix.depth;
  std::vector<Block> blocks;
  if (probe.isSampled) {
    int64_t length = std::min(depth, kRunValues);
    for (int64_t run = 0; run < kNumRuns; ++run)
      blocks.push_back({{(numRows - 1) * run / (kNumRuns - 1), 1},
                        {(depth - length) * run / (kNumRuns - 1), length}});
    return blocks;
  }
  int64_t step = std::max<int64_t>(1, kValuesAtOnce / depth);
  for (int64_t first = 0; first < numRows; first += step)
    blocks.push_back({{first, std::min(step, numRows - first)}, {0, depth}});
  return blocks;
}

/// Of the values, so it does not matter which files hold them.
static size_t digest(const TensorSource &source, const Probe &probe) {
  std::hash<std::string_view> hash;
  std::string summary;
  MatrixView::Values values;
  for (auto [rows, columns] : listBlocks(probe)) {
    if (!probe.matrix.read(source, rows, columns, probe.type, values).ok())
      return kUnread;
    summary += std::to_string(
        hash({reinterpret_cast<const char *>(values.bytes.data()),
              values.bytes.size()}));
  }
  if (Result<float> scale = source.readInputScale(probe.matrix); scale.ok())
    summary.append(reinterpret_cast<const char *>(&*scale), sizeof(float));
  return hash(summary);
}

Status moert::compareWeights(Group &group, const Manifest &manifest,
                             const TensorSource &source) {
  std::vector<Probe> probes = listProbes(manifest);
  std::vector<size_t> own(probes.size());
  MOE_TRY(parallelFor(static_cast<int64_t>(probes.size()), [&](int64_t index) {
    own[index] = digest(source, probes[index]);
    group.pulse();
    return Status();
  }));

  size_t bytes = own.size() * sizeof(size_t);
  MOE_ASSIGN(auto all, group.shareWithAll("comparing weights",
                                          {reinterpret_cast<char *>(own.data()),
                                           group.getRank() == 0 ? bytes : 0}));
  std::vector<size_t> ofFirst(own.size());
  all[0].copy(reinterpret_cast<char *>(ofFirst.data()), bytes);
  Status verdict;
  for (size_t i = 0; i < probes.size() && verdict.ok(); ++i)
    if (own[i] != ofFirst[i] && own[i] != kUnread && ofFirst[i] != kUnread)
      verdict = fail("its checkpoint differs from rank 0's: tensor '",
                     probes[i].matrix.name, "' has other values");
  return group.agree("agreeing on weights", verdict);
}
