//===- Sort.cpp - The kernels that make a plan ----------------------------===//
//
// A counting sort:
//
//   clear:   counts = 0
//   count:   place[choice] = counts[id]++
//   scan:    each group's first row and first tile
//   scatter: row = first row + place; the choice that starts a tile lists it
//
// The atomic increments order a group's rows differently from run to run. No
// result changes, as a row's product does not depend on where it stands.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Kernels/Kernels.h"

using namespace mlir;
using namespace mlir::moe;

namespace {

/// The choices that one work item handles, one in each element.
struct Choices {
  Val token;
  Val choice;
  Val id;
  Val exists;
  Val hasRow;
};

class SortEmitter {
public:
  SortEmitter(HostFunction &host, SortOp op);
  Plan emit();

private:
  void forEachChoices(StringRef label,
                      function_ref<void(const Choices &)> body);
  void emitClear();
  void emitScan();
  void emitScatter(const Choices &c);

  HostFunction &host;
  TileBuilder &b;
  Value ids;
  int64_t numGroups;
  int64_t tileRows;
  int64_t maxChoices;
  /// The groups that one vector covers.
  int64_t groupsAtOnce;
  Value counts, places, firstRows, firstTiles, totals;
  Plan plan;
};

} // namespace

SortEmitter::SortEmitter(HostFunction &host, SortOp op)
    : host(host), b(host.builder()), ids(host.bufferOf(op.getIds())),
      numGroups(op.getNumGroupsAttr().getInt()),
      tileRows(op.getTileRowsAttr().getInt()) {
  int64_t maxTokens = host.numTokens().max;
  plan.topK = getWidth(op.getIds().getType());
  maxChoices = maxTokens * plan.topK;
  groupsAtOnce = std::clamp<int64_t>(
      static_cast<int64_t>(llvm::PowerOf2Ceil(numGroups)), kWarpSize, 512);
  int64_t maxTiles = std::min(maxChoices, maxChoices / tileRows + numGroups);

  // Counters that share a cache line take turns, which matters once there are
  // many choices.
  constexpr int64_t kManyChoices = 4096;
  constexpr int64_t kCountersPerLine = 32;
  Type i32 = b.getI32Type();
  counts = b.buffer(
      {numGroups, maxChoices > kManyChoices ? kCountersPerLine : 1}, i32);
  places = b.buffer({maxTokens, plan.topK}, i32);
  firstRows = b.buffer({numGroups}, i32);
  firstTiles = b.buffer({numGroups}, i32);
  totals = b.buffer({2}, i32);
  plan.choiceRow = b.buffer({maxTokens, plan.topK}, i32);
  plan.rowToken = b.buffer({maxChoices}, i32);
  plan.work = b.buffer({maxTiles, Plan::kNumFields}, i32);
  if (llvm::any_of(op->getUsers(), [](Operation *user) {
        auto gemm = dyn_cast<FusedGemmOp>(user);
        return gemm && gemm.getRouting();
      }))
    plan.rowChoice = b.buffer({maxChoices}, i32);

  auto total = [&b = b, totals = totals](int64_t index) {
    return [&b, totals, index] { return b.load(totals, {b.i32(index)}); };
  };
  plan.numTiles = {total(0), maxTiles};
  plan.numRows = {total(1), maxChoices};
}

void SortEmitter::forEachChoices(StringRef label,
                                 function_ref<void(const Choices &)> body) {
  // Short vectors spread a small batch over the warps of a block.
  int64_t length = maxChoices <= 1024 ? kWarpSize : 4 * kWarpSize;
  auto numChoices = [&] { return host.numTokens().emit() * plan.topK; };
  Extent items{[&] { return ceilDiv(numChoices(), length); },
               llvm::divideCeilSigned(maxChoices, length)};
  b.kernel(label, items, 1, [&](Val item) {
    Val flat = b.iota(length) + item * length;
    Choices c;
    c.token = flat / plan.topK;
    c.choice = flat % plan.topK;
    c.exists = flat < numChoices();
    c.id = b.load(ids, {c.token, c.choice}, length, c.exists);
    c.hasRow = c.exists & (c.id >= 0) & (c.id < numGroups);
    body(c);
  });
}

void SortEmitter::emitClear() {
  Extent items = b.fixed(llvm::divideCeilSigned(numGroups, 2 * kWarpSize));
  b.kernel("clear", items, 1, [&](Val item) {
    Val group = b.iota(2 * kWarpSize) + item * (2 * kWarpSize);
    b.store(b.splat(b.i32(0), group.length()), counts, {group, b.i32(0)},
            group < numGroups);
  });
}

void SortEmitter::emitScan() {
  auto scanGroups = [&](Val first, ArrayRef<Val> before) -> Vals {
    Val group = b.iota(groupsAtOnce) + first;
    Val rows =
        b.load(counts, {group, b.i32(0)}, groupsAtOnce, group < numGroups);
    Val tiles = ceilDiv(rows, tileRows);
    b.store(b.scan(tiles) + before[0], firstTiles, {first});
    b.store(b.scan(rows) + before[1], firstRows, {first});
    return {before[0] + b.reduce(vector::CombiningKind::ADD, tiles),
            before[1] + b.reduce(vector::CombiningKind::ADD, rows)};
  };
  b.kernel("scan", b.fixed(1), 1, [&](Val) {
    Vals sums = b.loop(b.i32(0), b.i32(numGroups), b.i32(groupsAtOnce),
                       {b.i32(0), b.i32(0)}, scanGroups);
    b.store(sums[0], totals, {b.i32(0)});
    b.store(sums[1], totals, {b.i32(1)});
  });
}

void SortEmitter::emitScatter(const Choices &c) {
  int64_t length = c.id.length();
  Val place = b.load(places, {c.token, c.choice}, length, c.exists);
  std::array<Val, Plan::kNumFields> entry;
  entry[Plan::Slot] = c.id;
  entry[Plan::FirstTile] = b.load(firstTiles, {c.id}, length, c.hasRow);
  entry[Plan::FirstRow] = b.load(firstRows, {c.id}, length, c.hasRow);
  entry[Plan::NumRows] = b.load(counts, {c.id, b.i32(0)}, length, c.hasRow);

  Val row = entry[Plan::FirstRow] + place;
  b.store(select(c.hasRow, row, b.i32(-1)), plan.choiceRow, {c.token, c.choice},
          c.exists);
  b.store(c.token, plan.rowToken, {row}, c.hasRow);
  if (plan.rowChoice)
    b.store(c.choice, plan.rowChoice, {row}, c.hasRow);

  Val tile = entry[Plan::FirstTile] + place / tileRows;
  Val startsTile = c.hasRow & (place % tileRows == 0);
  for (int64_t field = 0; field < Plan::kNumFields; ++field)
    b.store(entry[field], plan.work, {tile, b.i32(field)}, startsTile);
}

Plan SortEmitter::emit() {
  emitClear();
  forEachChoices("count", [&](const Choices &c) {
    Val place = b.increment(counts, {c.id, b.i32(0)}, c.id.length(), c.hasRow);
    b.store(place, places, {c.token, c.choice}, c.exists);
  });
  emitScan();
  forEachChoices("scatter", [&](const Choices &c) { emitScatter(c); });
  return plan;
}

void moe::emitKernels(HostFunction &host, SortOp op) {
  host.setPlan(op, SortEmitter(host, op).emit());
}
