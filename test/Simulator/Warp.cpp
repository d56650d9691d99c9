//===- Warp.cpp - Instructions that a whole warp executes together --------===//

#include "Block.h"

#include <algorithm>
#include <cstring>

using namespace simulator;

/// `lanes` points at the warp's first thread.
using WarpHandler = void (*)(Block &, Thread *lanes, const Instruction &);

template <WarpHandler Execute>
static bool together(Block &block, Thread &thread, const Instruction &i) {
  constexpr unsigned kNumBarriers = 16;
  size_t warp = thread.id / kWarpSize;
  if (!block.meet(thread, kNumBarriers + warp, kWarpSize).empty())
    Execute(block, &block.threads[warp * kWarpSize], i);
  return false;
}

static void shuffle(Block &block, Thread *lanes, const Instruction &i) {
  bool isUp = i.has("up");
  bool isButterfly = i.has("bfly");
  // The bits of a lane's own number that it keeps.
  unsigned kept = i.has("idx") ? lanes[0].read32(i[3]) >> 8 : 0;
  if (lanes[0].read32(i[3]) != (kept << 8 | (isUp ? 0 : kWarpSize - 1)))
    block.fail("a shuffle that is clamped within a warp");
  uint32_t results[kWarpSize];
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    unsigned source = lanes[lane].read32(i[2]) % kWarpSize;
    if (isUp)
      source = lane >= source ? lane - source : lane;
    else if (isButterfly)
      source ^= lane;
    results[lane] = lanes[(lane & kept) | (source & ~kept)].read32(i[1]);
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane)
    lanes[lane].write(i[0], results[lane]);
}

static void reduce(Block &, Thread *lanes, const Instruction &i) {
  auto valueOf = [&](unsigned lane) {
    return static_cast<int64_t>(extend(lanes[lane].read(i[1]), i.types[0]));
  };
  bool adds = i.has("add");
  bool takesLeast = i.has("min");
  int64_t result = valueOf(0);
  for (unsigned lane = 1; lane < kWarpSize; ++lane) {
    if (adds)
      result += valueOf(lane);
    else
      result = takesLeast ? std::min(result, valueOf(lane))
                          : std::max(result, valueOf(lane));
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane)
    lanes[lane].write(i[0], result);
}

/// Lane l holds elements (l / 4, 2 (l % 4) + {0, 1}) of each 8 x 8 matrix. Lane
/// 8 m + r has the address of row r of matrix m, as it is stored.
static void storeMatrices(Block &block, Thread *lanes, const Instruction &i) {
  bool transposes = i.has("trans");
  for (size_t matrix = 0; matrix < i.groups[1].size(); ++matrix) {
    for (size_t element = 0; element < 64; ++element) {
      uint16_t value =
          lanes[element / 2].read32(i.groups[1][matrix]) >> (element % 2 * 16);
      size_t row = transposes ? element % 8 : element / 8;
      size_t column = transposes ? element / 8 : element % 8;
      std::byte *to = block.shared(lanes[8 * matrix + row].read32(i[0]), 16);
      std::memcpy(to + 2 * column, &value, sizeof(value));
    }
  }
}

static void loadMatrices(Block &block, Thread *lanes, const Instruction &i) {
  bool transposes = i.has("trans");
  size_t count = i.groups[0].size();
  // A register may be both an address and a result.
  uint16_t matrices[4][8][8];
  for (size_t lane = 0; lane < 8 * count; ++lane)
    std::memcpy(matrices[lane / 8][lane % 8],
                block.shared(lanes[lane].read32(i[1]), 16), 16);
  for (size_t matrix = 0; matrix < count; ++matrix) {
    auto at = [&](size_t row, size_t column) -> uint32_t {
      return transposes ? matrices[matrix][column][row]
                        : matrices[matrix][row][column];
    };
    for (size_t lane = 0; lane < kWarpSize; ++lane)
      lanes[lane].write(i.groups[0][matrix], at(lane / 4, lane % 4 * 2) |
                                                 at(lane / 4, lane % 4 * 2 + 1)
                                                     << 16);
  }
}

static void transposeMatrix(Block &, Thread *lanes, const Instruction &i) {
  uint32_t matrix[8][8];
  for (size_t element = 0; element < 64; ++element)
    matrix[element % 8][element / 8] =
        lanes[element / 2].read32(i[1]) >> (element % 2 * 16) & 0xffff;
  for (size_t lane = 0; lane < kWarpSize; ++lane)
    lanes[lane].write(i[0], matrix[lane / 4][lane % 4 * 2] |
                                matrix[lane / 4][lane % 4 * 2 + 1] << 16);
}

/// m16n8, with 32 bytes of K. Lane 4 g + c has the words c and c + 4 of the
/// rows g and g + 8 of A, and of the column g of B.
template <size_t Bits>
static void multiplyMatrices(Block &, Thread *lanes, const Instruction &i) {
  constexpr size_t kPerWord = 32 / Bits;
  constexpr size_t kDepth = 8 * kPerWord;
  float a[16][kDepth];
  float b[kDepth][8];
  for (size_t lane = 0; lane < kWarpSize; ++lane) {
    auto read = [&](size_t side, size_t reg, size_t e) {
      return toFloat(lanes[lane].read32(i.groups[side][reg]) >> (e * Bits),
                     {i.types[side].kind, Bits});
    };
    for (size_t half = 0; half < 2; ++half) {
      for (size_t e = 0; e < kPerWord; ++e) {
        size_t k = (lane % 4 + 4 * half) * kPerWord + e;
        a[lane / 4][k] = read(1, 2 * half, e);
        a[lane / 4 + 8][k] = read(1, 2 * half + 1, e);
        b[k][lane / 4] = read(2, half, e);
      }
    }
  }
  bool isInteger = i.types[0].kind == Type::Signed;
  for (size_t row = 0; row < 16; ++row) {
    auto getLane = [&](size_t column) -> Thread & {
      return lanes[row % 8 * 4 + column / 2];
    };
    auto readAddend = [&](size_t column) {
      return getLane(column).read(i.groups[3][row / 8 * 2 + column % 2]);
    };
    float sums[8] = {};
    for (size_t column = 0; column < 8 && !isInteger; ++column)
      sums[column] = toFloat(readAddend(column), kF32);
    for (size_t k = 0; k < kDepth; ++k)
      for (size_t column = 0; column < 8; ++column)
        sums[column] += a[row][k] * b[k][column];
    for (size_t column = 0; column < 8; ++column)
      getLane(column).write(i.groups[0][row / 8 * 2 + column % 2],
                            isInteger ? readAddend(column) +
                                            static_cast<int64_t>(sums[column])
                                      : fromFloat(sums[column], kF32));
  }
}

/// Any lane may be chosen, so it is not the first.
static void elect(Block &, Thread *lanes, const Instruction &i) {
  for (unsigned lane = 0; lane < kWarpSize; ++lane)
    lanes[lane].write(i[1], lane == kWarpSize / 2);
}

Handler simulator::findWarpOperation(const Instruction &i) {
  if (i.parts[0] == "elect")
    return together<elect>;
  if (i.parts[0] == "shfl" && !i.has("down"))
    return together<shuffle>;
  if (i.parts[0] == "redux" && (i.has("add") || i.has("min") || i.has("max")))
    return together<reduce>;
  if (i.parts[0] == "mma" && i.has("m16n8k16") && i.types[1].bits == 16)
    return together<multiplyMatrices<16>>;
  if (i.parts[0] == "mma" && i.has("m16n8k32") && i.types[1].bits == 8)
    return together<multiplyMatrices<8>>;
  if (i.parts[0] == "movmatrix")
    return together<transposeMatrix>;
  if (i.parts[0] == "ldmatrix")
    return together<loadMatrices>;
  return i.parts[0] == "stmatrix" ? together<storeMatrices> : nullptr;
}
