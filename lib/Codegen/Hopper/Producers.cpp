//===- Producers.cpp - The roles that fill the ring -----------------------===//

#include "Codegen/Hopper/Producers.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gpu/WarpLowering.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::hopper;

/// Fills a stage for each step of K.
static Ring::Position produce(GpuBuilder &b, Ring &ring, const WorkItem &item,
                              Ring::Position position,
                              function_ref<void(Val stage, Val k)> fill) {
  Val step = b.i32(item.matmul.getSchedule().getDepth());
  return ArrayRef<Val>(b.loop(item.beginDepth(), item.endDepth(), step,
                              Vals(position),
                              [&](Val k, Ring::Position at) -> Vals {
                                ring.waitUntilEmpty(at);
                                fill(at.stage, k);
                                return ring.next(at);
                              }));
}

/// Copies the box at `(outer, middle, inner)`. What lies outside the tensor
/// arrives as zeros.
static void copyBox(GpuBuilder &b, Val tensorMap, Val address, Val barrier,
                    Val outer, Val middle, Val inner) {
  b.ptx("cp.async.bulk.tensor.3d.shared::cluster.global.tile"
        ".mbarrier::complete_tx::bytes [$0], [$1, {$2, $3, $4}], [$5];",
        {address, tensorMap, inner, middle, outer, barrier});
}

Value hopper::describeWeights(OpBuilder &host, tile::MatmulOp matmul) {
  ArrayRef<int64_t> shape = matmul.getWeights().getType().getShape();
  ScheduleAttr schedule = matmul.getSchedule();
  // A panel's blocks follow one another, so its row k is the first row of the
  // block that starts at depth k.
  return tile::TensorMapOp::create(
      host, matmul.getLoc(), matmul.getWeights(),
      {shape[0] * shape[1], shape[2] * kPanelRows, kBlockDepth},
      {schedule.getColumns() / kPanelRows, schedule.getDepth(), kBlockDepth});
}

Value hopper::describeRows(OpBuilder &host, tile::MatmulOp matmul) {
  MemRefType type = matmul.getInput().getType();
  int64_t numRows = type.isDynamicDim(0) ? -1 : type.getDimSize(0);
  return tile::TensorMapOp::create(
      host, matmul.getLoc(), matmul.getInput(), {1, numRows, matmul.getDepth()},
      {1, matmul.getSchedule().getStep(), kBlockDepth});
}

Ring::Position hopper::copyWeights(GpuBuilder &b, Ring &ring,
                                   const WorkItem &item, Val tensorMap,
                                   Ring::Position position) {
  tile::MatmulOp matmul = item.matmul;
  ScheduleAttr schedule = matmul.getSchedule();
  int64_t panelsPerSlot = matmul.getWeights().getType().getDimSize(1);
  Val panel =
      item[matmul.getSlot()] * panelsPerSlot +
      item[matmul.getColumn()] / (kPanelRows / matmul.getNumProjections());
  return produce(b, ring, item, position, [&](Val stage, Val k) {
    ring.expectBytes(stage,
                     b.i32(schedule.getColumns() * schedule.getDepth() * 2));
    copyBox(b, tensorMap, ring.weightsAddress(stage), ring.fullBarrier(stage),
            panel, k, b.i32(0));
  });
}

Ring::Position hopper::copyRows(GpuBuilder &b, Ring &ring, const WorkItem &item,
                                Val tensorMap, Ring::Position position) {
  tile::MatmulOp matmul = item.matmul;
  ScheduleAttr schedule = matmul.getSchedule();
  int64_t step = schedule.getStep();
  Val numRows = ceilDiv(item[matmul.getNumRows()], step) * step;
  return produce(b, ring, item, position, [&](Val stage, Val k) {
    ring.expectBytes(stage, numRows * (schedule.getDepth() * 2));
    b.loop(b.i32(0), numRows, b.i32(step), [&](Val row) {
      for (int64_t block = 0; block * kBlockDepth < schedule.getDepth();
           ++block)
        copyBox(b, tensorMap,
                ring.rowsAddress(stage) +
                    (row + block * schedule.getRows()) * kRowBytes,
                ring.fullBarrier(stage), b.i32(0),
                item[matmul.getFirstRow()] + row, k + block * kBlockDepth);
    });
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
  ScheduleAttr schedule = matmul.getSchedule();
  Val chunk = thread % kChunks;

  Vals sources;
  Vals offsets;
  for (int64_t first = 0; first < schedule.getRows(); first += kRowsPerPass) {
    Val row = thread / kChunks + first;
    Val exists = row < item[matmul.getNumRows()];
    Val source = emitScalarLoad(b, item[matmul.getRowSources()],
                                {item[matmul.getFirstRow()] + row}, exists);
    sources.push_back(select(exists, source, b.i32(-1)));
    if (offsets.size() < 2)
      offsets.push_back(row * kRowBytes + (chunk ^ (row % 8)) * kChunkBytes);
  }

  // Rows past the tile's end keep stale data, which reaches only products that
  // are never stored. Depths past K reach every product, and must be zeros.
  bool hasTail = matmul.getDepth() % schedule.getDepth() != 0;
  Value input = getPointer(item[matmul.getInput()]);
  return produce(b, ring, item, position, [&](Val stage, Val k) {
    for (int64_t block = 0; block * kBlockDepth < schedule.getDepth();
         ++block) {
      Val depth = k + chunk * (kChunkBytes / 2) + block * kBlockDepth;
      Val inside = hasTail ? depth < matmul.getDepth() : b.i1(true);
      Val column =
          b.wrap(addBytes(b, input, select(inside, depth * 2, b.i32(0))));
      for (int64_t pass = 0, e = static_cast<int64_t>(sources.size()); pass < e;
           ++pass) {
        int64_t rowsBefore =
            block * schedule.getRows() + pass / 2 * 2 * kRowsPerPass;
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
