//===- CompressedWeights.cpp - Reading single weights ---------------------===//

#include "Codegen/Builder/CompressedWeights.h"

#include "MoeTarget/Compression.h"

using namespace mlir;
using namespace mlir::moe;
using namespace moert::compression;

CompressedPlanes CompressedPlanes::resolve(TileBuilder &b) const {
  return {values, indirectType
                      ? tile::IndirectOp::create(b, indirectType, escapes)
                      : escapes};
}

Vals CompressedPlanes::locateRecord(Val slot, Val number, Val word) const {
  KernelBuilder &b = slot.builder();
  ArrayRef<int64_t> shape = cast<MemRefType>(escapes.getType()).getShape();
  Val last = b.splat(b.i32(shape[1] - 1), number.length());
  return {shape[0] > 1 ? slot : b.i32(0), b.make<arith::MinUIOp>(number, last),
          word};
}

Vals CompressedPlanes::locate(Val slot, Val panel, Val block, Val word) {
  return {slot, panel, block, word / kRecordWords, word % kRecordWords};
}

Val CompressedPlanes::read(TileBuilder &b, Val slot, Val panel, Val row, Val k,
                           Val exists) const {
  const int64_t length = row.length();
  auto load = [&](Val word) {
    return b.load(values, locate(slot, panel, k / kBlockSide, word), length,
                  exists);
  };
  auto getByte = [](Val word, Val index) {
    return (word >> index % 4 * 8) & 0xff;
  };
  auto [thread, step, value] = findHolder(row, k % kBlockSide);
  Val codes = load(locateCodes(thread, step));
  Val first = load(locateTable(thread));
  Val second = load(locateTable(thread) + 1);

  Val index = (codes >> getIndexShift(value)) % kTableEntries;
  Val decoded = getByte(select(index < 4, first, second), index) |
                ((codes >> getSignShift(value)) % 2 << 7);
  Val hasEscaped = second == kEscaped;
  Val recorded =
      b.load(escapes, locateRecord(slot, first, locateInRecord(thread, step)),
             length, hasEscaped);
  Val high = select(
      hasEscaped, getByte(select(value < 4, codes, recorded), value), decoded);
  return (high << 8) |
         getByte(load(locateLowBytes(thread, step) + value / 4), value);
}
