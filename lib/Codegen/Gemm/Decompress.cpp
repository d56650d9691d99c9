//===- Decompress.cpp - Compressed weights to MMA fragments ---------------===//

#include "Codegen/Gemm/Decompress.h"

#include "Codegen/Builder/CompressedWeights.h"
#include "Codegen/Builder/Memory.h"
#include "Codegen/Gpu/Isa.h"
#include "MoeTarget/Compression.h"

using namespace mlir;
using namespace mlir::moe;
using namespace moert::compression;

constexpr int64_t kWordBytes = 4;

static Val getThread(GpuBuilder &b) { return b.threadId() % kBlockThreads; }

Vals Decompressor::loadWords(int64_t block, Val word, int64_t count) {
  return b.loadShared(address + word * kWordBytes,
                      block * kBlockWords * kWordBytes, b.getI32Type(), count);
}

Value Decompressor::findRecord(Val number) {
  Value escapes = tile[tile.matmul.getEscapes()];
  Val zero = b.i32(0);
  Vals indices = CompressedPlanes{{}, escapes}.locateRecord(
      tile[tile.matmul.getSlot()], number, zero);
  // A pointer that all threads share takes none of their registers.
  Value first = getElementAddress(
      b, escapes, getElementOffset(b, escapes, {indices[0], zero, zero}));
  Val chunk = indices[1] * kGroupThreads + getThread(b) % kGroupThreads;
  return addBytes(b, first,
                  b.cast<arith::ExtUIOp>(chunk, b.getI64Type()) * kChunkBytes);
}

Decompressor::Block Decompressor::loadBlock(int64_t index) {
  constexpr auto kSigns = static_cast<int32_t>(0x80808080);
  Vals table = loadWords(index, locateTable(getThread(b)), 2);
  Vals codes =
      loadWords(index, locateCodes(getThread(b), b.i32(0)), kThreadSteps);
  Val hasEscaped = table[1] == kEscaped;
  Vals laterSigns;
  for (Val word : codes)
    laterSigns.push_back(word << 4);
  laterSigns =
      ptx::loadGlobalChunk(b, findRecord(table[0]), hasEscaped, laterSigns);
  for (Val &word : table)
    word = select(hasEscaped, b.i32(0), word);
  return {table, codes, laterSigns,
          select(hasEscaped, b.i32(-1), b.i32(kSigns))};
}

Vals Decompressor::getFragment(int64_t panel, int64_t depth) {
  int64_t index = (panel * tile.tiling.tileK + depth) / kBlockSide;
  auto found = blocks.find(index);
  if (found == blocks.end())
    found = blocks.emplace(index, loadBlock(index)).first;
  Block &block = found->second;

  int64_t step = findHolder<int64_t>(0, depth % kBlockSide).step;
  auto word = locateLowBytes<int64_t>(0, step);
  if (int64_t first = word / 4 * 4;
      std::exchange(block.lowBytesWord, first) != first)
    block.lowBytes =
        loadWords(index, locateLowBytes(getThread(b), b.i32(0)) + first, 4);

  Val indices = block.codes[step] & 0x77777777;
  Vals registers;
  for (int64_t half = 0; half < 2; ++half) {
    Val highBytes =
        ptx::permuteBytes(b, block.table[0], block.table[1],
                          indices >> 16 * half) |
        ((half ? block.laterSigns : block.codes)[step] & block.keptBits);
    for (int64_t selectors : {0x5140, 0x7362})
      registers.push_back(ptx::permuteBytes(b, block.lowBytes[word % 4 + half],
                                            highBytes, b.i32(selectors)));
  }
  return registers;
}
