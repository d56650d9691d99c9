//===- Compressor.cpp - Compressing weights on the host -------------------===//

#include "Runtime/Compressor.h"

#include <array>
#include <cstring>

using namespace moert;
using namespace moert::compression;

constexpr int64_t kBlockValues = kBlockSide * kBlockSide;
constexpr int kNumExponents = 128;

namespace {
/// A step's values, as their low bytes and their high bytes.
struct Step {
  std::array<uint8_t, kStepValues> low;
  std::array<uint8_t, kStepValues> high;
};
} // namespace

static Step readStep(const uint16_t *plain, int64_t thread, int64_t index) {
  Step step{};
#pragma GCC unroll 8
  for (int64_t value = 0; value < kStepValues; ++value) {
    auto [row, column] = findPosition<uint64_t>(thread, index, value);
    uint16_t bits = plain[row * kBlockSide + column];
    step.low[value] = bits & 0xff;
    step.high[value] = bits >> 8;
  }
  return step;
}

void CompressedBlocks::compressGroup(const uint16_t *plain, size_t firstWord,
                                     int64_t group) {
  const int64_t firstThread = group * kGroupThreads;
  std::array<Step, kGroupSteps> steps;
  // By exponent: whether it occurs, and then its place in the table.
  std::array<uint8_t, kNumExponents> entries{};
  for (int64_t i = 0; i < kGroupSteps; ++i) {
    steps[i] =
        readStep(plain, firstThread + i / kThreadSteps, i % kThreadSteps);
    for (uint8_t high : steps[i].high)
      entries[high % kNumExponents] = 1;
  }
  std::array<uint8_t, kNumExponents> table{};
  int count = 0;
  for (int exponent = 0; exponent < kNumExponents; ++exponent)
    if (entries[exponent]) {
      table[count] = exponent;
      entries[exponent] = count++;
    }

  uint32_t *block = &blocks[firstWord];
  uint32_t *record = nullptr;
  if (count > kTableEntries) {
    escapedTables.push_back(firstWord + locateTable(firstThread));
    records.resize(records.size() + kRecordWords);
    record = &records[records.size() - kRecordWords];
  } else {
    std::memcpy(block + locateTable(firstThread), table.data(), kTableEntries);
  }
  for (int64_t i = 0; i < kGroupSteps; ++i) {
    const auto &[low, high] = steps[i];
    const int64_t thread = firstThread + i / kThreadSteps;
    const int64_t step = i % kThreadSteps;
    std::memcpy(block + locateLowBytes(thread, step), low.data(), low.size());
    uint32_t codes = 0;
    if (record) {
      std::memcpy(&codes, high.data(), sizeof(codes));
      std::memcpy(record + locateInRecord(thread, step), &high[sizeof(codes)],
                  sizeof(codes));
    } else {
#pragma GCC unroll 8
      for (uint32_t value = 0; value < kStepValues; ++value)
        codes |= uint32_t{entries[high[value] % kNumExponents]}
                     << getIndexShift(value) |
                 uint32_t{high[value]} / kNumExponents << getSignShift(value);
    }
    block[locateCodes(thread, step)] = codes;
  }
}

void CompressedBlocks::compress(const std::vector<std::byte> &plain) {
  const auto *values = reinterpret_cast<const uint16_t *>(plain.data());
  const size_t count = plain.size() / sizeof(uint16_t) / kBlockValues;
  blocks.resize(count * kBlockWords);
  records.clear();
  escapedTables.clear();
  for (size_t block = 0; block < count; ++block)
    for (int64_t group = 0; group < kBlockGroups; ++group)
      compressGroup(values + block * kBlockValues, block * kBlockWords, group);
}

void CompressedBlocks::numberRecords(int64_t first) {
  for (size_t table : escapedTables) {
    blocks[table] = first++;
    blocks[table + 1] = kEscaped;
  }
}
