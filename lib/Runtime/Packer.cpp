//===- Packer.cpp - From a checkpoint's tensors to a layout ---------------===//

#include "Runtime/Packer.h"

#include "MoeTarget/ExpertNames.h"

#include "MoeRuntime/Rounding.h"
#include "MoeRuntime/ThreadPool.h"
#include "Runtime/Compressor.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>

using namespace moert;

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
  layout = recipe.layout.value_or(WeightLayout{1, depth, 1});
  // These have all of a slot's rows in one panel.
  if (isRowScale(recipe.plane) || recipe.plane == Plane::Groups)
    layout = {numProjections * numRows, depth, numRows};
  const PackedWeight weight{layout,         recipe.format, numSlots,
                            numProjections, numRows,       depth,
                            depthSpan.whole};
  totalBytes =
      weight.getBytes(recipe.plane, static_cast<int64_t>(sizeOf(recipe.type)));
  panelsPerSlot = divideUp(numRows, getPanelRows());
  panelBytes =
      layout.isCompressed
          ? layout.rows * roundUp(depth, layout.depth) * sizeOf(recipe.type)
          : totalBytes / numSlots / panelsPerSlot;
  if (recipe.format)
    planes.emplace(weight, recipe.plane, panelBytes);
}

std::vector<Packer::Filling> Packer::listOwnSlots() const {
  std::vector<Filling> fillings;
  fillings.reserve(slots.count);
  for (int64_t slot = 0; slot < slots.count; ++slot)
    fillings.push_back({slot, slots.first + slot});
  return fillings;
}

Packer::Stored Packer::locate(int64_t expert, int64_t projection) const {
  const WeightRecipe::Source &source = recipe.sources[projection];
  int64_t numStored =
      recipe.placed ? recipe.placed : slots.whole - source.numAppended;
  if (int64_t piece = expert - numStored; piece >= 0) {
    Shape shape{rowSpan.whole, depthSpan.whole};
    shape[source.appendsByRows ? 0 : 1] *= source.numAppended;
    return {{source.appended, shape, 0, shape[1], 1, shape[0], shape[1]},
            source.appendsByRows ? piece * rowSpan.whole : 0,
            source.appendsByRows ? 0 : piece * depthSpan.whole};
  }
  const int64_t partRows = rowSpan.whole / source.span;
  const int64_t allRows = partRows * source.parts;
  MatrixView stored{source.name,
                    {allRows, depthSpan.whole},
                    0,
                    depthSpan.whole,
                    1,
                    rowSpan.whole,
                    depthSpan.whole};
  if (source.isTransposed)
    stored = {source.name,
              {depthSpan.whole, allRows},
              0,
              1,
              allRows,
              rowSpan.whole,
              depthSpan.whole};
  if (recipe.shape.size() == 1)
    stored.shape.pop_back();
  stored.origin =
      stored.rowStride * source.part * (source.isInterleaved ? 1 : partRows);
  stored.rowStride *= source.isInterleaved ? source.parts : 1;
  if (!hasExpertMark(source.name) && recipe.shape.size() == 3) {
    stored.origin += expert * allRows * depthSpan.whole;
    stored.shape.insert(stored.shape.begin(), numStored + source.spare);
  }
  stored.name = nameExpert(stored.name, expert);
  return {stored};
}

std::vector<MatrixView> Packer::listMatrices() const {
  std::vector<MatrixView> matrices;
  int64_t numExperts = recipe.placed ? recipe.placed : slots.whole;
  for (int64_t expert = 0; expert < numExperts; ++expert)
    for (int64_t projection = 0; projection < numProjections; ++projection)
      matrices.push_back(locate(expert, projection).matrix);
  return matrices;
}

Status Packer::check(const TensorSource &source,
                     const std::vector<Filling> &fillings) const {
  for (const Filling &filling : fillings) {
    for (int64_t projection = 0; projection < numProjections; ++projection) {
      MatrixView stored = locate(filling.expert, projection).matrix;
      MOE_TRY(source.check(stored.name, stored.shape));
    }
  }
  return {};
}

/// Places `count` rows that start a panel. Those past the `numRead` that exist
/// repeat the last.
template <typename Element>
void Packer::place(const MatrixView::Values &rows, int64_t numRead,
                   int64_t count, int64_t projection, std::byte *panels) const {
  // A strip of K at a time keeps a transposition within the cache.
  const int64_t strip = roundUp<int64_t>(64, layout.depth);
  const int64_t blockSize = layout.rows * layout.depth;
  for (int64_t first = 0; first < depthSpan.count; first += strip) {
    int64_t end = std::min(first + strip, depthSpan.count);
    for (int64_t row = 0; row < count; ++row) {
      const auto *from = reinterpret_cast<const Element *>(rows.bytes.data()) +
                         std::min(row, numRead - 1) * rows.rowStride;
      auto [panel, packedRow] =
          layout.locateRow(row, projection, numProjections);
      auto start = layout.locateValue(packedRow, first, nullptr);
      auto *to = reinterpret_cast<Element *>(panels + panel * panelBytes) +
                 start.block * blockSize + start.row * layout.depth;
      for (int64_t k = first; k < end; k += layout.depth, to += blockSize) {
        int64_t size = std::min(layout.depth, end - k);
        if (rows.depthStride == 1 && size > 2)
          std::copy_n(from + k, size, to);
        else
          for (int64_t i = 0; i < size; ++i)
            to[i] = from[(k + i) * rows.depthStride];
      }
    }
  }
}

Status Packer::fill(const TensorSource &source, int64_t expert,
                    int64_t projection, Range rows, std::byte *panels) const {
  Stored stored = locate(expert, projection);
  int64_t first = std::min(rowSpan.first + rows.first, rowSpan.whole - 1);
  Range read{stored.firstRow + first,
             std::min(rows.count, rowSpan.whole - first)};
  Range columns{stored.firstColumn + depthSpan.first, depthSpan.count};
  if (planes)
    return planes->fill(source, stored.matrix, read, columns, rows.count,
                        projection, panels);
  MatrixView::Values values;
  MOE_TRY(stored.matrix.read(source, read, columns, recipe.type, values));
  if (sizeOf(recipe.type) == 2)
    place<uint16_t>(values, read.count, rows.count, projection, panels);
  else
    place<uint32_t>(values, read.count, rows.count, projection, panels);
  return {};
}

/// The plane's choice among the scales of all projections of `experts`.
Result<float> Packer::chooseInputScale(const TensorSource &source,
                                       Range experts) const {
  std::vector<float> scales;
  for (int64_t expert = experts.first; expert < experts.getEnd(); ++expert) {
    for (int64_t projection = 0; projection < numProjections; ++projection) {
      MOE_ASSIGN(scales.emplace_back(),
                 source.readInputScale(locate(expert, projection).matrix));
    }
  }
  auto [least, largest] = std::minmax_element(scales.begin(), scales.end());
  return recipe.plane == Plane::LeastInputScale ? *least : *largest;
}

Status Packer::loadInputScales(const TensorSource &source,
                               const std::vector<Filling> &fillings,
                               Device &device, float *into) const {
  auto loadOne = [&](Range experts, float *place) -> Status {
    MOE_ASSIGN(float scale, chooseInputScale(source, experts));
    return device.upload(place, &scale, sizeof(scale));
  };
  if (recipe.plane != Plane::SlotInputScales)
    return loadOne({0, slots.whole}, into);
  for (const Filling &filling : fillings)
    MOE_TRY(loadOne({filling.expert, 1}, into + filling.slot));
  return {};
}

namespace {
/// Gives batches their records in the batches' order, so that the packed bytes
/// do not depend on which thread is faster.
class RecordQueue {
public:
  explicit RecordQueue(Escapes &escapes) : escapes(escapes) {}

  /// Every batch must call it once. Returns the number of its first record.
  int64_t take(int64_t batch, int64_t count) {
    std::unique_lock<std::mutex> lock(mutex);
    turn.wait(lock, [&] { return next == batch; });
    ++next;
    turn.notify_all();
    return std::exchange(escapes.numRecords, escapes.numRecords + count);
  }

private:
  Escapes &escapes;
  std::mutex mutex;
  std::condition_variable turn;
  int64_t next = 0;
};
} // namespace

static Status upload(Device &device, std::byte *into,
                     const std::vector<uint32_t> &words) {
  return words.empty() ? Status()
                       : device.upload(into, words.data(),
                                       words.size() * sizeof(uint32_t));
}

Status Packer::load(const TensorSource &source,
                    const std::vector<Filling> &fillings, Device &device,
                    void *into, Escapes &escapes,
                    const LoadWatcher &watch) const {
  if (isInputScale(recipe.plane))
    return loadInputScales(source, fillings, device,
                           static_cast<float *>(into));
  // Copies to a GPU are cheap in megabytes. The number of threads is bounded so
  // that their buffers stay small on a host with many cores.
  constexpr size_t kBatchBytes = size_t{2} << 20;
  constexpr int64_t kMaxThreads = 16;
  const int64_t rowsOfEach = getPanelRows();
  int64_t batch = std::clamp<int64_t>(
      static_cast<int64_t>(kBatchBytes / panelBytes), 1, panelsPerSlot);
  int64_t batchesPerSlot = divideUp(panelsPerSlot, batch);
  int64_t numBatches = static_cast<int64_t>(fillings.size()) * batchesPerSlot;
  std::atomic<int64_t> next = 0;
  RecordQueue queue(escapes);
  return parallelFor(std::min(kMaxThreads, numBatches), [&](int64_t) -> Status {
    std::vector<std::byte> panels;
    CompressedBlocks compressed;
    for (int64_t index = 0; (index = next++) < numBatches;) {
      const Filling &filling = fillings[index / batchesPerSlot];
      int64_t first = index % batchesPerSlot * batch;
      int64_t count =
          std::min(batch * rowsOfEach, numRows - first * rowsOfEach);
      panels.assign(divideUp(count, rowsOfEach) * panelBytes, {});
      Status filled;
      for (int64_t projection = 0;
           projection < numProjections && depthSpan.count > 0 && filled.ok();
           ++projection)
        filled = fill(source, filling.expert, projection,
                      {first * rowsOfEach, count}, panels.data());
      std::byte *place = static_cast<std::byte *>(into) +
                         (filling.slot * panelsPerSlot + first) *
                             (totalBytes / numSlots / panelsPerSlot);
      if (layout.isCompressed) {
        compressed.compress(panels);
        int64_t firstRecord = queue.take(index, compressed.getNumRecords());
        MOE_TRY(filled);
        compressed.numberRecords(firstRecord);
        MOE_TRY(upload(device, place, compressed.getBlocks()));
        MOE_TRY(upload(device, escapes.start + firstRecord * kRecordBytes,
                       compressed.getRecords()));
      } else {
        MOE_TRY(filled);
        MOE_TRY(device.upload(place, panels.data(), panels.size()));
      }
      if (watch)
        watch(panels.size());
    }
    return {};
  });
}
