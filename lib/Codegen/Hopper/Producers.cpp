//===- Producers.cpp - The roles that fill the ring -----------------------===//

#include "Codegen/Hopper/Producers.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gpu/WarpLowering.h"
#include "Codegen/Hopper/Scales.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

using Fill = function_ref<void(Val stage, Val k)>;

/// Fills a stage for each step of K from `begin` to `end`.
static Ring::Position produce(GpuBuilder &b, Ring &ring, const WorkItem &item,
                              Val begin, Val end, Ring::Position position,
                              Fill fill) {
  return ArrayRef<Val>(b.loop(begin, end, b.i32(item.schedule.depth),
                              Vals(position),
                              [&](Val k, Ring::Position at) -> Vals {
                                ring.waitUntilEmpty(at);
                                fill(at.stage, k);
                                return ring.next(at);
                              }));
}

static Ring::Position produce(GpuBuilder &b, Ring &ring, const WorkItem &item,
                              Ring::Position position, Fill fill) {
  return produce(b, ring, item, item.beginDepth, item.endDepth, position, fill);
}

namespace {
/// A copy by TMA. What lies outside the tensor arrives as zeros.
struct Box {
  Val tensorMap;
  Val outer;
  Val middle;
  Val inner;
  /// Whether it goes to the same place in both blocks of a pair.
  bool isShared = false;
  bool leavesCacheFirst = false;
};
} // namespace

static void copyBox(GpuBuilder &b, const Box &box, Val address, Val barrier) {
  std::string copy = llvm::formatv(
      "cp.async.bulk.tensor.3d.shared::cluster.global.tile"
      ".mbarrier::complete_tx::bytes{0}{1} [$0], [$1, {{$2, $3, $4}], [$5]{2}",
      box.isShared ? ".multicast::cluster" : "",
      box.leavesCacheFirst ? ".L2::cache_hint" : "", box.isShared ? ", 3" : "");
  b.ptx(box.leavesCacheFirst ? withCachePolicy("evict_first", copy)
                             : copy + ";",
        {address, box.tensorMap, box.inner, box.middle, box.outer, barrier});
}

/// Each block loads its own part of an item's weights.
static int64_t getLoadedPanels(const Schedule &schedule) {
  return schedule.columns / kPanelRows / schedule.blocks;
}

/// A tensor map sees a row of the swizzle as this many values of 16 bits.
constexpr int64_t kRowValues = kRowBytes / 2;

/// Such rows of a panel, which has `depth` values of K.
template <typename Number>
static Number countPanelRows(const Factors &factors, Number depth) {
  return depth / (8 * kRowBytes / kPanelRows / factors.getWeightBits());
}

static Value describe(OpBuilder &host, Value buffer, ArrayRef<int64_t> shape,
                      ArrayRef<int64_t> box, bool isLinear = false) {
  return tile::TensorMapOp::create(host, buffer.getLoc(), buffer, shape, box,
                                   isLinear);
}

SmallVector<Value> hopper::describeWeights(OpBuilder &host,
                                           tile::MatmulOp matmul) {
  ArrayRef<int64_t> shape = matmul.getWeights().getType().getShape();
  Schedule schedule = Schedule::from(matmul.getSchedule());
  Factors factors = matmul.getFactors();
  SharedLayout layout = getSharedLayout(schedule, factors);
  int64_t panels = shape[0] * shape[1];
  // A panel's blocks follow one another.
  SmallVector<Value> maps{describe(
      host, matmul.getWeights(),
      {panels, countPanelRows(factors, shape[2] * matmul.getBlockDepth()),
       kRowValues},
      {getLoadedPanels(schedule), countPanelRows(factors, schedule.depth),
       kRowValues})};
  for (auto [plane, bytes] : {std::pair(matmul.getScales(), layout.scaleBytes),
                              std::pair(matmul.getZeros(), layout.zeroBytes)})
    if (bytes != 0)
      maps.push_back(describe(
          host, plane, {panels, plane.getType().getDimSize(2), bytes / 2},
          {schedule.columns / kPanelRows,
           getGroupsPerStage(schedule, factors.getWeightGroup()), bytes / 2},
          /*isLinear=*/true));
  return maps;
}

/// A copy costs its thread as much whatever its size, so each width gets a box
/// of its own.
SmallVector<Value> hopper::describeRows(OpBuilder &host,
                                        tile::MatmulOp matmul) {
  MemRefType type = matmul.getInput().getType();
  Schedule schedule = Schedule::from(matmul.getSchedule());
  int64_t numRows = type.isDynamicDim(0) ? -1 : type.getDimSize(0);
  SmallVector<Value> maps;
  for (int64_t width : listWidths(schedule, matmul.getFactors()))
    maps.push_back(describe(
        host, matmul.getInput(),
        {1, numRows, matmul.getDepth() * matmul.getFactors().getRowBytes() / 2},
        {1, width, kRowValues}));
  return maps;
}

Ring::Position hopper::copyWeights(GpuBuilder &b, Ring &ring, Queue &queue,
                                   const WorkItem &item,
                                   ArrayRef<Val> tensorMaps,
                                   Ring::Position position) {
  tile::MatmulOp matmul = item.matmul;
  const Schedule &schedule = item.schedule;
  const SharedLayout &layout = ring.getLayout();
  int64_t group = item.factors.getWeightGroup();
  int64_t bytes =
      layout.rowsOffset + schedule.columns / kPanelRows *
                              getGroupsPerStage(schedule, group) *
                              (layout.scaleBytes + layout.zeroBytes);
  bool isShared = schedule.blocks > 1;
  Val block = getBlockInCluster(b, schedule);
  Val offset = isShared ? block * (layout.rowsOffset / 2) : b.i32(0);
  Val panel =
      item[matmul.getSlot()] * matmul.getWeights().getType().getDimSize(1) +
      item.firstPanel;
  auto fill = [&](Val stage, Val k) {
    ring.expectBytes(stage, b.i32(bytes));
    copyBox(b,
            {tensorMaps[0], panel + block * getLoadedPanels(schedule),
             countPanelRows(item.factors, k), b.i32(0), isShared,
             schedule.evict != 0},
            ring.weightsAddress(stage) + offset, ring.fullBarrier(stage));
    for (size_t plane = 1; plane < tensorMaps.size(); ++plane)
      copyBox(b,
              {tensorMaps[plane], panel, group ? k / group : b.i32(0), b.i32(0),
               /*isShared=*/false, schedule.evict != 0},
              ring.scalesAddress(stage) + (plane == 1 ? 0 : layout.zerosOffset),
              ring.fullBarrier(stage));
  };
  if (!schedule.queue)
    return produce(b, ring, item, position, fill);

  Val middle = max(item.beginDepth, (ceilDiv(item.endDepth, schedule.depth) -
                                     Queue::kStagesAfterClaim) *
                                        schedule.depth);
  position = produce(b, ring, item, item.beginDepth, middle, position, fill);
  Val ticket = queue.claim(item.ordinal);
  position = produce(b, ring, item, middle, item.endDepth, position, fill);
  queue.post(item.ordinal, ticket);
  return position;
}

Ring::Position hopper::copyRows(GpuBuilder &b, Ring &ring, const WorkItem &item,
                                ArrayRef<Val> tensorMaps,
                                Ring::Position position) {
  const Schedule &schedule = item.schedule;
  SmallVector<int64_t> widths = listWidths(schedule, item.factors);
  Val width = b.i32(widths[0]);
  Val tensorMap = tensorMaps[0];
  for (size_t i = 1; i < widths.size(); ++i) {
    Val isWider = item.numRows > widths[i - 1];
    width = select(isWider, b.i32(widths[i]), width);
    tensorMap = select(isWider, tensorMaps[i], tensorMap);
  }
  int64_t bytes = item.factors.getRowBytes();
  return produce(b, ring, item, position, [&](Val stage, Val k) {
    ring.expectBytes(stage, width * (schedule.depth * bytes));
    for (int64_t slice = 0; slice * kRowBytes < schedule.depth * bytes; ++slice)
      copyBox(b,
              {tensorMap, b.i32(0), item.firstRow,
               k / (2 / bytes) + slice * kRowValues},
              ring.rowsAddress(stage) +
                  slice * getBlockRows(schedule) * kRowBytes,
              ring.fullBarrier(stage));
  });
}

/// Where the item's `row` lies in the input; -1 if there is no such row.
static Val findSource(GpuBuilder &b, const WorkItem &item, Val row) {
  Val exists = row < item.numRows;
  Val source = item.firstRow + row;
  if (Value sources = item.matmul.getRowSources())
    source = emitScalarLoad(b, item[sources], source, exists);
  return select(exists, source, b.i32(-1));
}

namespace {
/// A part of one of a buffer's rows. Past the row's end it arrives as zeros.
struct Chunk {
  Value buffer;
  Val column;
  int64_t bytes;
  bool mayBeOutside;
};
} // namespace

/// Copies the chunk of each row in `sources` to the address for its pass.
static void
copyChunks(GpuBuilder &b, const Chunk &chunk, ArrayRef<Val> sources,
           function_ref<std::pair<Val, int64_t>(int64_t)> getAddress) {
  int64_t elementBytes = getElementBytes(chunk.buffer);
  Val inside = chunk.mayBeOutside ? chunk.column < getRowWidth(chunk.buffer)
                                  : b.i1(true);
  Val column =
      b.wrap(addBytes(b, getPointer(chunk.buffer),
                      select(inside, chunk.column * elementBytes, b.i32(0))));
  for (auto [pass, source] : llvm::enumerate(sources)) {
    auto [address, offset] = getAddress(static_cast<int64_t>(pass));
    // The address is formed here, as LLVM would keep one for every pass in two
    // registers. Only whole 16 bytes can pass the first cache by.
    b.ptx(llvm::formatv(
              "{{\n.reg .pred exists;\n.reg .b64 from;\n"
              "setp.ge.s32 exists, $1, 0;\nmad.wide.u32 from, $1, {0}, $2;\n"
              "@exists cp.async.{1}.shared.global [$0 + {2}], [from], {3}, "
              "$3;\n}",
              getRowWidth(chunk.buffer) * elementBytes,
              chunk.bytes == 16 ? "cg" : "ca", offset, chunk.bytes),
          {address, source, column,
           select(inside, b.i32(chunk.bytes), b.i32(0))});
  }
}

/// Returns what copies a stage's scales of the item's rows, a row to a thread.
static std::function<void(Val, Val)> prepareScales(GpuBuilder &b, Ring &ring,
                                                   const WorkItem &item,
                                                   Val thread,
                                                   int64_t numThreads) {
  int64_t group = item.factors.inputGroup;
  if (group == 0)
    return [](Val, Val) {};
  Vals sources;
  for (int64_t first = 0; first < getBlockRows(item.schedule);
       first += numThreads)
    sources.push_back(findSource(b, item, thread + first));
  return [=, &b, &ring, &item](Val stage, Val k) {
    const SharedLayout &layout = ring.getLayout();
    Value scales = item[item.matmul.getInputScales()];
    int64_t count = getGroupsPerStage(item.schedule, group);
    Val address = ring.scalesAddress(stage) + getInputScaleOffset(thread);
    for (int64_t i = 0; i < count; ++i)
      copyChunks(b,
                 {scales, k / group + i, 4, getRowWidth(scales) % count != 0},
                 sources, [&](int64_t pass) {
                   return std::pair(address, layout.inputScalesOffset +
                                                 i * layout.inputScaleBytes +
                                                 pass * numThreads * 4);
                 });
  };
}

Ring::Position hopper::copyInputScales(GpuBuilder &b, Ring &ring,
                                       const WorkItem &item, Val thread,
                                       Ring::Position position) {
  auto copyScales = prepareScales(b, ring, item, thread, kScaleThreads);
  return produce(b, ring, item, position, [&](Val stage, Val k) {
    copyScales(stage, k);
    ring.arriveAfterCopies(stage);
  });
}

Ring::Position hopper::gatherRows(GpuBuilder &b, Ring &ring,
                                  const WorkItem &item, Val thread,
                                  Ring::Position position) {
  // Eight threads copy a row of a slice, 16 bytes each. The swizzle moves chunk
  // c of row r to c ^ (r % 8), which repeats every second pass.
  constexpr int64_t kChunks = 8;
  constexpr int64_t kRowsPerPass = kGatherThreads / kChunks;
  tile::MatmulOp matmul = item.matmul;
  const Schedule &schedule = item.schedule;
  int64_t blockRows = getBlockRows(schedule);
  Val chunk = thread % kChunks;

  Vals sources;
  Vals offsets;
  for (int64_t first = 0; first < blockRows; first += kRowsPerPass) {
    Val row = thread / kChunks + first;
    sources.push_back(findSource(b, item, row));
    if (offsets.size() < 2)
      offsets.push_back(row * kRowBytes + (chunk ^ (row % 8)) * kChunkBytes);
  }

  // Rows past the tile's end keep stale data, which reaches only products that
  // are never stored. Depths past K reach every product, and must be zeros.
  bool hasTail = matmul.getDepth() % schedule.depth != 0;
  int64_t slice = item.factors.getSliceDepth();
  auto copyScales = prepareScales(b, ring, item, thread, kGatherThreads);
  return produce(b, ring, item, position, [&](Val stage, Val k) {
    for (int64_t depth = 0; depth < schedule.depth; depth += slice)
      copyChunks(b,
                 {item[matmul.getInput()],
                  k + chunk * (slice / kChunks) + depth, kChunkBytes, hasTail},
                 sources, [&](int64_t pass) {
                   int64_t rowsBefore =
                       depth / slice * blockRows + pass / 2 * 2 * kRowsPerPass;
                   return std::pair(ring.rowsAddress(stage) + offsets[pass % 2],
                                    rowsBefore * kRowBytes);
                 });
    copyScales(stage, k);
    ring.arriveAfterCopies(stage);
  });
}
