//===- Packer.cpp - From a checkpoint's tensors to a layout ---------------===//

#include "Runtime/Packer.h"

#include "MoeRuntime/Rounding.h"
#include "MoeRuntime/ThreadPool.h"

#include <algorithm>
#include <atomic>

using namespace moert;

/// Where a checkpoint keeps one projection of one expert.
struct Packer::Stored {
  std::string name;
  Shape shape;
  /// The element of its first row and depth, and the distances to the next.
  int64_t origin;
  int64_t rowStride;
  int64_t depthStride;
};

/// Rows that have been read. Those past the last repeat it.
struct Packer::Rows {
  std::vector<std::byte> bytes;
  int64_t count;
  int64_t rowStride;
  int64_t depthStride;
};

Packer::Packer(const WeightRecipe &recipe, const Manifest::Mesh &mesh, int rank)
    : recipe(recipe),
      numProjections(static_cast<int64_t>(recipe.sources.size())) {
  auto cut = [&](size_t dimension, Span &span) {
    int64_t size = recipe.shape[dimension];
    span.first = mesh.getPosition(recipe.cuts[dimension].axis, rank) * size;
    span.whole = recipe.cuts[dimension].whole;
    span.count = std::clamp<int64_t>(span.whole - span.first, 0, size);
    return size;
  };
  size_t dimension = 0;
  if (recipe.shape.size() == 3)
    numSlots = cut(dimension++, slots);
  numRows = cut(dimension++, rowSpan);
  if (dimension < recipe.shape.size())
    depth = cut(dimension, depthSpan);
  layout = recipe.layout.value_or(WeightRecipe::Layout{1, depth, 1});
  rowsOfEach = layout.rows / numProjections;
  panelsPerSlot = divideUp(numRows, rowsOfEach);
  panelBytes = roundUp(depth, layout.depth) * layout.rows * sizeOf(recipe.type);
}

std::vector<Packer::Filling> Packer::listOwnSlots() const {
  std::vector<Filling> fillings;
  fillings.reserve(slots.count);
  for (int64_t slot = 0; slot < slots.count; ++slot)
    fillings.push_back({slot, slots.first + slot});
  return fillings;
}

Packer::Stored Packer::locate(int64_t expert, int64_t projection) const {
  constexpr std::string_view kExpert = "{e}";
  const WeightRecipe::Source &source = recipe.sources[projection];
  int64_t numStored =
      recipe.placed ? recipe.placed : slots.whole - source.numAppended;
  if (int64_t piece = expert - numStored; piece >= 0) {
    Shape shape{rowSpan.whole, depthSpan.whole};
    int64_t origin =
        piece * depthSpan.whole * (source.appendsByRows ? rowSpan.whole : 1);
    shape[source.appendsByRows ? 0 : 1] *= source.numAppended;
    return {source.appended, shape, origin, shape[1], 1};
  }
  int64_t allRows = rowSpan.whole * source.parts;
  Stored stored{source.name, {allRows, depthSpan.whole}, 0, depthSpan.whole, 1};
  if (source.isTransposed)
    stored = {source.name, {depthSpan.whole, allRows}, 0, 1, allRows};
  if (recipe.shape.size() == 1)
    stored.shape.pop_back();
  stored.origin = stored.rowStride * source.part *
                  (source.isInterleaved ? 1 : rowSpan.whole);
  stored.rowStride *= source.isInterleaved ? source.parts : 1;
  if (source.name.find(kExpert) == std::string::npos &&
      recipe.shape.size() == 3) {
    stored.origin += expert * allRows * depthSpan.whole;
    stored.shape.insert(stored.shape.begin(), numStored);
  }
  for (size_t at = 0; (at = stored.name.find(kExpert)) != std::string::npos;)
    stored.name.replace(at, kExpert.size(), std::to_string(expert));
  return stored;
}

Status Packer::check(const TensorSource &source,
                     const std::vector<Filling> &fillings) const {
  for (const Filling &filling : fillings) {
    for (int64_t projection = 0; projection < numProjections; ++projection) {
      Stored stored = locate(filling.expert, projection);
      MOE_TRY(source.check(stored.name, stored.shape));
    }
  }
  return {};
}

/// Reads the longest runs that the tensor has, even if every second row of them
/// is another part's.
Status Packer::read(const TensorSource &source, const Stored &stored,
                    int64_t first, int64_t count, Rows &rows) const {
  first = std::min(rowSpan.first + first, rowSpan.whole - 1);
  rows.count = std::min(count, rowSpan.whole - first);
  TensorSource::Runs runs{stored.origin + first * stored.rowStride +
                              depthSpan.first * stored.depthStride,
                          depthSpan.count, rows.count, stored.rowStride};
  rows.rowStride = runs.count;
  rows.depthStride = 1;
  if (stored.depthStride > 1 || depthSpan.whole == 1) {
    runs = {runs.first, (rows.count - 1) * stored.rowStride + 1,
            depthSpan.count, stored.depthStride};
    rows.rowStride = stored.rowStride;
    rows.depthStride = runs.count;
  }
  rows.bytes.resize(runs.count * runs.numRuns * sizeOf(recipe.type));
  return source.readRuns(stored.name, stored.shape, runs, recipe.type,
                         rows.bytes.data());
}

/// The index function of `#moe.layout`, for `count` rows that start a panel.
template <typename Element>
void Packer::place(const Rows &rows, int64_t count, int64_t projection,
                   std::byte *panels) const {
  // A strip of K at a time keeps a transposition within the cache.
  const int64_t strip = roundUp<int64_t>(64, layout.depth);
  const int64_t run = layout.interleave;
  for (int64_t first = 0; first < depthSpan.count; first += strip) {
    int64_t end = std::min(first + strip, depthSpan.count);
    for (int64_t row = 0; row < count; ++row) {
      int64_t inPanel = row % rowsOfEach;
      int64_t packedRow =
          (inPanel / run * numProjections + projection) * run + inPanel % run;
      const auto *from = reinterpret_cast<const Element *>(rows.bytes.data()) +
                         std::min(row, rows.count - 1) * rows.rowStride;
      auto *to =
          reinterpret_cast<Element *>(panels + row / rowsOfEach * panelBytes) +
          packedRow * layout.depth;
      for (int64_t k = first; k < end; k += layout.depth) {
        int64_t size = std::min(layout.depth, end - k);
        if (rows.depthStride == 1 && size > 2)
          std::copy_n(from + k, size, to + k * layout.rows);
        else
          for (int64_t i = 0; i < size; ++i)
            to[k * layout.rows + i] = from[(k + i) * rows.depthStride];
      }
    }
  }
}

Status Packer::load(const TensorSource &source,
                    const std::vector<Filling> &fillings, Device &device,
                    void *into) const {
  // Copies to a GPU are cheap in megabytes. The number of threads is bounded so
  // that their buffers stay small on a host with many cores.
  constexpr size_t kBatchBytes = size_t{2} << 20;
  constexpr int64_t kMaxThreads = 16;
  int64_t batch = std::clamp<int64_t>(
      static_cast<int64_t>(kBatchBytes / panelBytes), 1, panelsPerSlot);
  int64_t batchesPerSlot = divideUp(panelsPerSlot, batch);
  int64_t numBatches = static_cast<int64_t>(fillings.size()) * batchesPerSlot;
  std::atomic<int64_t> next = 0;
  return parallelFor(std::min(kMaxThreads, numBatches), [&](int64_t) -> Status {
    Rows rows;
    std::vector<std::byte> panels;
    for (int64_t index = 0; (index = next++) < numBatches;) {
      const Filling &filling = fillings[index / batchesPerSlot];
      int64_t first = index % batchesPerSlot * batch;
      int64_t count =
          std::min(batch * rowsOfEach, numRows - first * rowsOfEach);
      panels.assign(divideUp(count, rowsOfEach) * panelBytes, {});
      for (int64_t projection = 0;
           projection < numProjections && depthSpan.count > 0; ++projection) {
        MOE_TRY(read(source, locate(filling.expert, projection),
                     first * rowsOfEach, count, rows));
        if (sizeOf(recipe.type) == 2)
          place<uint16_t>(rows, count, projection, panels.data());
        else
          place<uint32_t>(rows, count, projection, panels.data());
      }
      MOE_TRY(
          device.upload(static_cast<std::byte *>(into) +
                            (filling.slot * panelsPerSlot + first) * panelBytes,
                        panels.data(), panels.size()));
    }
    return {};
  });
}
