//===- Compressor.h - Compressing weights on the host -----------*- C++ -*-===//

#ifndef RUNTIME_COMPRESSOR_H
#define RUNTIME_COMPRESSOR_H

#include "MoeTarget/Compression.h"

#include <cstddef>
#include <vector>

namespace moert {

constexpr size_t kRecordBytes = compression::kRecordWords * sizeof(uint32_t);

/// Blocks of bf16 in the layout of MoeTarget/Compression.h, and their records.
class CompressedBlocks {
public:
  /// Replaces them with those of `plain`, whose blocks are `[row][column]`.
  void compress(const std::vector<std::byte> &plain);
  /// Completes the blocks, once it is known where their records go.
  void numberRecords(int64_t first);

  int64_t getNumRecords() const {
    return static_cast<int64_t>(escapedTables.size());
  }
  const std::vector<uint32_t> &getBlocks() const { return blocks; }
  const std::vector<uint32_t> &getRecords() const { return records; }

private:
  void compressGroup(const uint16_t *plain, size_t firstWord, int64_t group);

  std::vector<uint32_t> blocks;
  std::vector<uint32_t> records;
  /// For each record, its group's table in `blocks`.
  std::vector<size_t> escapedTables;
};

} // namespace moert

#endif // RUNTIME_COMPRESSOR_H
