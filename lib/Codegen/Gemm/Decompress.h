//===- Decompress.h - Compressed weights to MMA fragments -------*- C++ -*-===//

#ifndef CODEGEN_GEMM_DECOMPRESS_H
#define CODEGEN_GEMM_DECOMPRESS_H

#include "Codegen/Gemm/GemmTile.h"

#include <map>

namespace mlir::moe {

/// Decodes a stage's weights in registers, with a byte permutation as the
/// lookup in a table. There is no branch: a group that has escaped takes the
/// same instructions, and loads its record from global memory.
class Decompressor {
public:
  /// The stage has the blocks of this warpgroup's panels from `address` on, as
  /// they are in memory.
  Decompressor(GpuBuilder &b, const GemmTile &tile, Val address)
      : b(b), tile(tile), address(address) {}

  /// The four registers of the MMA's A operand at `depth` within the stage.
  Vals getFragment(int64_t panel, int64_t depth);

private:
  /// This thread's part of a block.
  struct Block {
    Vals table;
    /// For each step.
    Vals codes;
    Vals laterSigns;
    /// The bits of those two that go into the high bytes as they are.
    Val keptBits;
    /// Of the two steps that were last asked for.
    Vals lowBytes{};
    int64_t lowBytesWord = -1;
  };
  Block loadBlock(int64_t index);
  Vals loadWords(int64_t block, Val word, int64_t count);
  Value findRecord(Val number);

  GpuBuilder &b;
  const GemmTile &tile;
  Val address;
  std::map<int64_t, Block> blocks;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_DECOMPRESS_H
