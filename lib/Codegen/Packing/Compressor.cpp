//===- Compressor.cpp - Compressing weights on the device -----------------===//
//
// Each lane takes a group. It reads it once to find its exponents, and once
// more to write it. A group's record has the group's own number, so all weights
// fit, and their bytes do not depend on the order of the work. Compact weights
// take the next free record instead, and leave it out if there is no room.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Packing/Compressor.h"

#include "MoeTarget/Compression.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::packing;
using namespace moert::compression;

constexpr int64_t kExponentMask = 0x7f;

namespace {
/// A vector of groups of one slot.
class Groups {
public:
  Groups(TileBuilder &b, const moert::PackedWeight &weight,
         const CompressedPlanes &planes, StoredPlane &source, Val slot,
         Val number);

  void compress();

private:
  /// The thread of a group's step `index`, within the block.
  Val getThread(Val index) const {
    return number % kBlockGroups * kGroupThreads + index / kThreadSteps;
  }
  Vals readStep(Val index);
  Vals findExponents();
  struct Record {
    Val slot;
    Val number;
    Val isWritten;
  };
  Record claimRecord(Val hasEscaped);
  void writeStep(Val index, ArrayRef<Val> table, Val hasEscaped,
                 const Record &record);
  void store(Val bits, Val word);

  TileBuilder &b;
  const moert::PackedWeight &weight;
  CompressedPlanes planes;
  bool isCompact;
  StoredPlane &source;
  Val slot;
  Val number;
  Val exists;
  Val panel;
  Val block;
};
} // namespace

Groups::Groups(TileBuilder &b, const moert::PackedWeight &weight,
               const CompressedPlanes &planes, StoredPlane &source, Val slot,
               Val number)
    : b(b), weight(weight), planes(planes.resolve(b)),
      isCompact(planes.indirectType), source(source), slot(slot),
      number(number), exists(number < weight.getShape(Plane::Escapes)[1]) {
  int64_t numBlocks = weight.getShape(Plane::Values)[2];
  panel = number / kBlockGroups / numBlocks;
  block = number / kBlockGroups % numBlocks;
}

Vals Groups::readStep(Val index) {
  Vals values;
  for (int64_t value = 0; value < kStepValues; ++value) {
    auto [row, column] =
        findPosition(getThread(index), index % kThreadSteps, value);
    auto from = weight.layout.findRow<Val>({panel, row}, weight.numProjections);
    values.push_back(source.read(
        {slot, from.projection, from.row, block * kBlockSide + column},
        exists & (from.row < weight.numRows)));
  }
  return values;
}

/// One more than a table holds, the latest first. Those left over are -1.
Vals Groups::findExponents() {
  Vals none(kTableEntries + 1, b.splat(b.i32(-1), kWarpSize));
  return b.loop(b.i32(0), b.i32(kGroupSteps), b.i32(1), none,
                [&](Val index, ArrayRef<Val> carried) {
                  Vals found(carried);
                  for (Val value : readStep(index)) {
                    Val exponent = (value >> 8) & kExponentMask;
                    Val isNew;
                    for (Val known : found)
                      isNew = both(isNew, known != exponent);
                    for (Val &entry : found)
                      entry =
                          select(isNew, std::exchange(exponent, entry), entry);
                  }
                  return found;
                });
}

void Groups::store(Val bits, Val word) {
  b.store(bits, planes.values,
          CompressedPlanes::locate(slot, panel, block, word), exists);
}

/// The byte at `shift` of each of four values.
static Val joinBytes(ArrayRef<Val> values, int64_t shift) {
  Val word = values[0].constant(0);
  for (auto [index, value] : llvm::enumerate(values))
    word = word | (((value >> shift) & 0xff) << 8 * index);
  return word;
}

Groups::Record Groups::claimRecord(Val hasEscaped) {
  Val isWanted = exists & hasEscaped;
  if (!isCompact)
    return {slot, number, isWanted};
  Val zero = b.i32(0);
  Val before = b.increment(planes.escapes,
                           {zero, zero, b.splat(b.i32(kCountWord), kWarpSize)},
                           kWarpSize, isWanted);
  Val fits = before < b.load(planes.escapes, {zero, zero, b.i32(kRoomWord)});
  return {zero, select(fits, before + 1, zero), isWanted & fits};
}

void Groups::writeStep(Val index, ArrayRef<Val> table, Val hasEscaped,
                       const Record &record) {
  Vals values = readStep(index);
  Val codes = b.i32(0);
  for (int64_t i = 0; i < kStepValues; ++i) {
    Val entry = b.i32(0);
    for (int64_t j = 1; j < kTableEntries; ++j)
      entry = select(table[j] == ((values[i] >> 8) & kExponentMask), b.i32(j),
                     entry);
    codes = codes | (entry << getIndexShift(i)) |
            (values[i] >> 15 << getSignShift(i));
  }
  Val thread = getThread(index);
  Val step = index % kThreadSteps;
  ArrayRef<Val> first = ArrayRef(values).take_front(4);
  ArrayRef<Val> last = ArrayRef(values).take_back(4);
  store(joinBytes(first, 0), locateLowBytes(thread, step));
  store(joinBytes(last, 0), locateLowBytes(thread, step) + 1);
  store(select(hasEscaped, joinBytes(first, 8), codes),
        locateCodes(thread, step));
  b.store(joinBytes(last, 8), planes.escapes,
          {record.slot, record.number, locateInRecord(thread, step)},
          record.isWritten);
}

void Groups::compress() {
  Vals table = findExponents();
  Val hasEscaped = table.pop_back_val() >= 0;
  Record record = claimRecord(hasEscaped);
  b.loop(b.i32(0), b.i32(kGroupSteps), b.i32(1),
         [&](Val index) { writeStep(index, table, hasEscaped, record); });
  for (Val &entry : table)
    entry = max(entry, 0);
  Val word = locateTable(getThread(b.i32(0)));
  store(select(hasEscaped, record.number,
               joinBytes(ArrayRef(table).take_front(4), 0)),
        word);
  store(select(hasEscaped, b.i32(kEscaped),
               joinBytes(ArrayRef(table).take_back(4), 0)),
        word + 1);
}

void packing::compress(TileBuilder &b, PackedWeightOp op, StoredPlane &source) {
  const moert::PackedWeight weight = op.describe();
  const CompressedPlanes planes = getCompressedPlanes(b, op);
  int64_t itemsPerSlot =
      llvm::divideCeilSigned(weight.getShape(Plane::Escapes)[1], kWarpSize);
  b.kernel("compress", b.fixed(weight.numSlots), itemsPerSlot, [&](Val item) {
    Groups(b, weight, planes, source, item / itemsPerSlot,
           b.iota(kWarpSize) + item % itemsPerSlot * kWarpSize)
        .compress();
  });
}
