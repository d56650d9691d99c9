//===- Weights.cpp - From a checkpoint to a device ------------------------===//

#include "MoeRuntime/Weights.h"

#include "MoeRuntime/ThreadPool.h"

#include <algorithm>
#include <atomic>
#include <cstring>

using namespace moert;

static int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

namespace {

/// Where a checkpoint keeps one projection of one slot.
struct StoredMatrix {
  std::string name;
  Shape shape;
  int64_t firstRow;
};

/// The indices of one dimension that a rank holds; the rest is padding.
struct Span {
  int64_t first;
  int64_t count;
  int64_t whole;
};

/// A recipe with a layout, which is applied a panel at a time.
class Packer {
public:
  Packer(const WeightRecipe &recipe, std::vector<Span> spans)
      : recipe(recipe), layout(*recipe.layout),
        slots(spans.size() == 3 ? spans[0] : Span{0, 1, 1}),
        rowSpan(spans.rbegin()[1]), depthSpan(spans.back()),
        numProjections(static_cast<int64_t>(recipe.sources.size())),
        numSlots(recipe.shape.size() == 3 ? recipe.shape[0] : 1),
        numRows(recipe.shape.rbegin()[1]), depth(recipe.shape.back()),
        rowsOfEach(layout.rows / numProjections),
        panelsPerSlot(divideUp(numRows, rowsOfEach)),
        panelBytes(divideUp(depth, layout.depth) * layout.depth * layout.rows *
                   sizeOf(recipe.type)) {}

  size_t getBytes() const { return numSlots * panelsPerSlot * panelBytes; }
  Status check(const TensorSource &source) const;
  Status load(const TensorSource &source, Device &device, void *into) const;

private:
  StoredMatrix locate(int64_t slot, int64_t projection) const;
  template <typename Element>
  void place(const std::byte *rows, int64_t numRead, int64_t count,
             int64_t projection, std::byte *panel) const;
  Status packPanel(const TensorSource &source, int64_t index, std::byte *rows,
                   std::byte *panel) const;

  const WeightRecipe &recipe;
  WeightRecipe::Layout layout;
  Span slots, rowSpan, depthSpan;
  int64_t numProjections;
  int64_t numSlots;
  int64_t numRows;
  int64_t depth;
  /// The rows of each projection in one panel.
  int64_t rowsOfEach;
  int64_t panelsPerSlot;
  size_t panelBytes;
};

} // namespace

StoredMatrix Packer::locate(int64_t slot, int64_t projection) const {
  constexpr std::string_view kExpert = "{e}";
  const WeightRecipe::Source &source = recipe.sources[projection];
  slot += slots.first;
  StoredMatrix matrix{source.name,
                      {rowSpan.whole * source.parts, depthSpan.whole},
                      rowSpan.whole * source.part};
  if (source.name.find(kExpert) == std::string::npos &&
      recipe.shape.size() == 3) {
    matrix.firstRow += slot * matrix.shape[0];
    matrix.shape.insert(matrix.shape.begin(), slots.whole);
  }
  for (size_t at = 0; (at = matrix.name.find(kExpert)) != std::string::npos;)
    matrix.name.replace(at, kExpert.size(), std::to_string(slot));
  return matrix;
}

Status Packer::check(const TensorSource &source) const {
  for (int64_t slot = 0; slot < slots.count; ++slot) {
    for (int64_t projection = 0; projection < numProjections; ++projection) {
      StoredMatrix matrix = locate(slot, projection);
      MOE_TRY(source.check(matrix.name, matrix.shape));
    }
  }
  return {};
}

/// The index function of `#moe.layout`, within one panel. The last row that was
/// read fills the rest of `count`.
template <typename Element>
void Packer::place(const std::byte *rows, int64_t numRead, int64_t count,
                   int64_t projection, std::byte *panel) const {
  // A strip of K at a time keeps a transposition within the cache.
  const int64_t strip = divideUp(64, layout.depth) * layout.depth;
  const int64_t run = layout.interleave;
  for (int64_t first = 0; first < depthSpan.count; first += strip) {
    int64_t end = std::min(first + strip, depthSpan.count);
    for (int64_t row = 0; row < count; ++row) {
      int64_t packedRow =
          (row / run * numProjections + projection) * run + row % run;
      const auto *from = reinterpret_cast<const Element *>(rows) +
                         std::min(row, numRead - 1) * depthSpan.count;
      auto *to = reinterpret_cast<Element *>(panel) + packedRow * layout.depth;
      if (layout.depth == 1)
        for (int64_t k = first; k < end; ++k)
          to[k * layout.rows] = from[k];
      else
        for (int64_t k = first; k < end; k += layout.depth)
          std::copy_n(from + k, std::min(layout.depth, end - k),
                      to + k * layout.rows);
    }
  }
}

Status Packer::packPanel(const TensorSource &source, int64_t index,
                         std::byte *rows, std::byte *panel) const {
  int64_t first = index % panelsPerSlot * rowsOfEach;
  int64_t count = std::min(rowsOfEach, numRows - first);
  std::memset(panel, 0, panelBytes);
  int64_t slot = index / panelsPerSlot;
  if (slot >= slots.count || depthSpan.count == 0)
    return {};
  int64_t firstStored = std::min(rowSpan.first + first, rowSpan.whole - 1);
  int64_t numRead = std::min(count, rowSpan.whole - firstStored);
  for (int64_t projection = 0; projection < numProjections; ++projection) {
    StoredMatrix matrix = locate(slot, projection);
    MOE_TRY(source.readRuns(
        matrix.name, matrix.shape,
        {(matrix.firstRow + firstStored) * depthSpan.whole + depthSpan.first,
         depthSpan.count, numRead, depthSpan.whole},
        recipe.type, rows));
    if (sizeOf(recipe.type) == 2)
      place<uint16_t>(rows, numRead, count, projection, panel);
    else
      place<uint32_t>(rows, numRead, count, projection, panel);
  }
  return {};
}

Status Packer::load(const TensorSource &source, Device &device,
                    void *into) const {
  // Copies to a GPU are cheap in megabytes. The number of threads is bounded so
  // that their buffers stay small on a host with many cores.
  constexpr size_t kBatchBytes = size_t{2} << 20;
  constexpr int64_t kMaxThreads = 16;
  int64_t numPanels = numSlots * panelsPerSlot;
  int64_t batch = std::clamp<int64_t>(
      static_cast<int64_t>(kBatchBytes / panelBytes), 1, numPanels);
  std::atomic<int64_t> next = 0;
  int64_t numThreads = std::min(kMaxThreads, divideUp(numPanels, batch));
  return parallelFor(numThreads, [&](int64_t) -> Status {
    if (next >= numPanels)
      return {};
    std::vector<std::byte> rows(rowsOfEach * depth * sizeOf(recipe.type));
    std::vector<std::byte> panels(batch * panelBytes);
    for (int64_t first = 0; (first = next.fetch_add(batch)) < numPanels;) {
      int64_t count = std::min(batch, numPanels - first);
      for (int64_t i = 0; i < count; ++i)
        MOE_TRY(packPanel(source, first + i, rows.data(),
                          panels.data() + i * panelBytes));
      MOE_TRY(device.upload(static_cast<std::byte *>(into) + first * panelBytes,
                            panels.data(), count * panelBytes));
    }
    return {};
  });
}

static std::vector<Span> getSpans(const WeightRecipe &recipe,
                                  const Manifest::Mesh &mesh, int rank) {
  std::vector<Span> spans;
  for (const WeightRecipe::Cut &cut : recipe.cuts) {
    int64_t size = recipe.shape[spans.size()];
    int64_t first = mesh.getPosition(cut.axis, rank) * size;
    spans.push_back(
        {first, std::clamp<int64_t>(cut.whole - first, 0, size), cut.whole});
  }
  return spans;
}

static Status loadVector(const WeightRecipe &recipe, Span span,
                         const TensorSource &source, Device &device,
                         void *into) {
  std::vector<std::byte> values(recipe.shape[0] * sizeOf(recipe.type));
  MOE_TRY(source.read(recipe.sources[0].name, {span.whole},
                      std::min(span.first, span.whole), span.count, recipe.type,
                      values.data()));
  return device.upload(into, values.data(), values.size());
}

static size_t getAlignedBytes(const WeightRecipe &recipe) {
  constexpr size_t kAlignment = 1024;
  size_t bytes = recipe.layout
                     ? Packer(recipe, getSpans(recipe, {}, 0)).getBytes()
                     : recipe.shape[0] * sizeOf(recipe.type);
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

size_t moert::getWeightBytes(const std::vector<WeightRecipe> &recipes) {
  size_t bytes = 0;
  for (const WeightRecipe &recipe : recipes)
    bytes += getAlignedBytes(recipe);
  return bytes;
}

Result<Weights> moert::loadWeights(const Manifest &manifest, int rank,
                                   const TensorSource &source, Device &device) {
  const std::vector<WeightRecipe> &recipes = manifest.weights;
  auto spansOf = [&](const WeightRecipe &recipe) {
    return getSpans(recipe, manifest.mesh, rank);
  };
  for (const WeightRecipe &recipe : recipes)
    MOE_TRY(recipe.layout
                ? Packer(recipe, spansOf(recipe)).check(source)
                : source.check(recipe.sources[0].name, {recipe.cuts[0].whole}));

  Weights weights;
  MOE_ASSIGN(weights.memory,
             device.allocate(getWeightBytes(recipes), "the weights"));
  auto *into = static_cast<std::byte *>(weights.memory.get());
  for (const WeightRecipe &recipe : recipes) {
    MOE_TRY(recipe.layout
                ? Packer(recipe, spansOf(recipe)).load(source, device, into)
                : loadVector(recipe, spansOf(recipe)[0], source, device, into));
    weights.pointers.push_back(into);
    into += getAlignedBytes(recipe);
  }
  return weights;
}
