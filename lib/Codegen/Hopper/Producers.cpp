//===- Producers.cpp - The roles that fill the ring -----------------------===//

#include "Codegen/Hopper/Producers.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gpu/WarpLowering.h"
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
  b.ptx(llvm::formatv(
            "{{\n{0}cp.async.bulk.tensor.3d.shared::cluster.global.tile"
            ".mbarrier::complete_tx::bytes{1}{2} [$0], [$1, {{$2, $3, $4}], "
            "[$5]{3}{4};\n}",
            box.leavesCacheFirst
                ? ".reg .b64 policy;\n"
                  "createpolicy.fractional.L2::evict_first.b64 policy;\n"
                : "",
            box.isShared ? ".multicast::cluster" : "",
            box.leavesCacheFirst ? ".L2::cache_hint" : "",
            box.isShared ? ", 3" : "", box.leavesCacheFirst ? ", policy" : ""),
        {address, box.tensorMap, box.inner, box.middle, box.outer, barrier});
}

/// Each block loads its own part of an item's weights.
static int64_t getLoadedPanels(const Schedule &schedule) {
  return schedule.columns / kPanelRows / schedule.blocks;
}

Value hopper::describeWeights(OpBuilder &host, tile::MatmulOp matmul) {
  ArrayRef<int64_t> shape = matmul.getWeights().getType().getShape();
  Schedule schedule = Schedule::from(matmul.getSchedule());
  // A panel's blocks follow one another, so its row k is the first row of the
  // block that starts at depth k.
  return tile::TensorMapOp::create(
      host, matmul.getLoc(), matmul.getWeights(),
      {shape[0] * shape[1], shape[2] * kPanelRows, kBlockDepth},
      {getLoadedPanels(schedule), schedule.depth, kBlockDepth});
}

/// A copy costs its thread as much whatever its size, so each width gets a box
/// of its own.
SmallVector<Value> hopper::describeRows(OpBuilder &host,
                                        tile::MatmulOp matmul) {
  MemRefType type = matmul.getInput().getType();
  Schedule schedule = Schedule::from(matmul.getSchedule());
  int64_t numRows = type.isDynamicDim(0) ? -1 : type.getDimSize(0);
  SmallVector<Value> maps;
  for (int64_t width : listWidths(schedule))
    maps.push_back(tile::TensorMapOp::create(
        host, matmul.getLoc(), matmul.getInput(),
        {1, numRows, matmul.getDepth()}, {1, width, kBlockDepth}));
  return maps;
}

Ring::Position hopper::copyWeights(GpuBuilder &b, Ring &ring, Queue &queue,
                                   const WorkItem &item, Val tensorMap,
                                   Ring::Position position) {
  tile::MatmulOp matmul = item.matmul;
  const Schedule &schedule = item.schedule;
  int64_t bytes = getSharedLayout(schedule).rowsOffset;
  bool isShared = schedule.blocks > 1;
  Val rank = getRank(b, schedule);
  Val offset = isShared ? rank * (bytes / 2) : b.i32(0);
  Val panel =
      item[matmul.getSlot()] * matmul.getWeights().getType().getDimSize(1) +
      item[matmul.getColumn()] / (kPanelRows / matmul.getNumProjections()) +
      rank * getLoadedPanels(schedule);
  auto fill = [&](Val stage, Val k) {
    ring.expectBytes(stage, b.i32(bytes));
    copyBox(b, {tensorMap, panel, k, b.i32(0), isShared, schedule.evict != 0},
            ring.weightsAddress(stage) + offset, ring.fullBarrier(stage));
  };
  if (!schedule.queue)
    return produce(b, ring, item, position, fill);

  // The later the claim, the closer in time neighbouring items start.
  constexpr int64_t kStagesAfterClaim = 3;
  Val middle = max(item.beginDepth, (ceilDiv(item.endDepth, schedule.depth) -
                                     kStagesAfterClaim) *
                                        schedule.depth);
  position = produce(b, ring, item, item.beginDepth, middle, position, fill);
  Val ticket = queue.claim();
  position = produce(b, ring, item, middle, item.endDepth, position, fill);
  queue.post(item.ordinal, ticket);
  return position;
}

Ring::Position hopper::copyRows(GpuBuilder &b, Ring &ring, const WorkItem &item,
                                ArrayRef<Val> tensorMaps,
                                Ring::Position position) {
  const Schedule &schedule = item.schedule;
  SmallVector<int64_t> widths = listWidths(schedule);
  Val width = b.i32(widths[0]);
  Val tensorMap = tensorMaps[0];
  for (size_t i = 1; i < widths.size(); ++i) {
    Val isWider = item.numRows > widths[i - 1];
    width = select(isWider, b.i32(widths[i]), width);
    tensorMap = select(isWider, tensorMaps[i], tensorMap);
  }
  return produce(b, ring, item, position, [&](Val stage, Val k) {
    ring.expectBytes(stage, width * (schedule.depth * 2));
    for (int64_t block = 0; block * kBlockDepth < schedule.depth; ++block)
      copyBox(b, {tensorMap, b.i32(0), item.firstRow, k + block * kBlockDepth},
              ring.rowsAddress(stage) +
                  block * getBlockRows(schedule) * kRowBytes,
              ring.fullBarrier(stage));
  });
}

Ring::Position hopper::gatherRows(GpuBuilder &b, Ring &ring,
                                  const WorkItem &item, Val thread,
                                  Ring::Position position) {
  // Eight threads copy a row of a block, 16 bytes each. The swizzle moves chunk
  // c of row r to c ^ (r % 8), which repeats every second pass.
  constexpr int64_t kChunks = 8;
  constexpr int64_t kChunkBytes = 16;
  constexpr int64_t kRowsPerPass = kGatherThreads / kChunks;
  tile::MatmulOp matmul = item.matmul;
  const Schedule &schedule = item.schedule;
  int64_t blockRows = getBlockRows(schedule);
  Val chunk = thread % kChunks;

  Vals sources;
  Vals offsets;
  for (int64_t first = 0; first < blockRows; first += kRowsPerPass) {
    Val row = thread / kChunks + first;
    Val exists = row < item.numRows;
    Val source = emitScalarLoad(b, item[matmul.getRowSources()],
                                {item.firstRow + row}, exists);
    sources.push_back(select(exists, source, b.i32(-1)));
    if (offsets.size() < 2)
      offsets.push_back(row * kRowBytes + (chunk ^ (row % 8)) * kChunkBytes);
  }

  // Rows past the tile's end keep stale data, which reaches only products that
  // are never stored. Depths past K reach every product, and must be zeros.
  bool hasTail = matmul.getDepth() % schedule.depth != 0;
  Value input = getPointer(item[matmul.getInput()]);
  return produce(b, ring, item, position, [&](Val stage, Val k) {
    for (int64_t block = 0; block * kBlockDepth < schedule.depth; ++block) {
      Val depth = k + chunk * (kChunkBytes / 2) + block * kBlockDepth;
      Val inside = hasTail ? depth < matmul.getDepth() : b.i1(true);
      Val column =
          b.wrap(addBytes(b, input, select(inside, depth * 2, b.i32(0))));
      for (int64_t pass = 0, e = static_cast<int64_t>(sources.size()); pass < e;
           ++pass) {
        int64_t rowsBefore = block * blockRows + pass / 2 * 2 * kRowsPerPass;
        // The address is formed here, as LLVM would keep one for every pass in
        // two registers.
        b.ptx(
            llvm::formatv(
                "{{\n.reg .pred exists;\n.reg .b64 from;\n"
                "setp.ge.s32 exists, $1, 0;\nmad.wide.u32 from, $1, {0}, $2;\n"
                "@exists cp.async.cg.shared.global [$0 + {1}], [from], 16, "
                "$3;\n}",
                matmul.getDepth() * 2, rowsBefore * kRowBytes),
            {ring.rowsAddress(stage) + offsets[pass % 2], sources[pass], column,
             select(inside, b.i32(kChunkBytes), b.i32(0))});
      }
    }
    ring.arriveAfterCopies(stage);
  });
}
