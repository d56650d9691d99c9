//===- Asynchronous.cpp - mbarrier, cp.async, TMA and wgmma ---------------===//

#include "Block.h"

#include <algorithm>
#include <array>
#include <cstring>

using namespace simulator;

constexpr uint64_t kRowBytes = 128;
constexpr uint64_t kChunkBytes = 16;

/// The 128-byte swizzle: bits 7 to 9 of an address flip its bits 4 to 6.
static uint64_t swizzle(uint64_t address) {
  return address ^ (address >> 7 & 7) << 4;
}

//===----------------------------------------------------------------------===//
// mbarrier
//===----------------------------------------------------------------------===//

void Mbarrier::update(int64_t arrivals, int64_t moreBytes) {
  pending -= arrivals;
  bytes += moreBytes;
  if (pending < 0)
    fault("more arrivals than an mbarrier expects");
  if (pending == 0 && bytes == 0) {
    parity ^= 1;
    pending = expected;
  }
}

static bool initialise(Block &block, Thread &thread, const Instruction &i) {
  block.shared(thread.read32(i[0]), sizeof(uint64_t));
  int64_t count = thread.read32(i[1]);
  block.mbarriers[thread.read32(i[0])] = {count, count};
  return true;
}

static bool mapAddress(Block &, Thread &thread, const Instruction &i) {
  thread.write(i[0], thread.read32(i[1]) | thread.read32(i[2]) << kRankShift);
  return true;
}

static bool arrive(Block &block, Thread &thread, const Instruction &i) {
  uint32_t address = thread.read32(i[1]);
  Block &owner = i.has(InCluster) ? block.peer(address >> kRankShift) : block;
  owner.mbarrier(address % (1U << kRankShift))
      .update(1, i.has("expect_tx") ? thread.read32(i[2]) : 0);
  return true;
}

static bool waitForParity(Block &block, Thread &thread, const Instruction &i) {
  thread.write(i[0], 1);
  return block.mbarrier(thread.read32(i[1])).parity != thread.read32(i[2]);
}

//===----------------------------------------------------------------------===//
// Copies
//===----------------------------------------------------------------------===//

static bool copyChunk(Block &block, Thread &thread, const Instruction &i) {
  size_t size = thread.read32(i[2]);
  if (size != kChunkBytes && i.has("cg"))
    block.fail("cp.async.cg copies 16 bytes");
  std::byte *to = block.shared(thread.read32(i[0]), size);
  size_t bytes = i.groups.size() > 3 ? thread.read32(i[3]) : size;
  if (thread.read(i[1]) % size != 0 || bytes > size ||
      (bytes > 0 && !isAllocated(thread.read(i[1]), bytes)))
    block.fail("bad global address " + std::to_string(thread.read(i[1])));
  const std::byte *from = bytes ? block.global(thread.read(i[1]), 1) : to;
  // From now on the old contents are gone.
  std::memset(to, 0xff, size);
  ++thread.copiesInFlight;
  auto land = [=, &thread] {
    std::memset(to, 0, size);
    std::memmove(to, from, bytes);
    --thread.copiesInFlight;
  };
  if (block.launch.kernel->commitsCopies)
    thread.copyGroups.back().emplace_back(land);
  else
    block.copies.emplace_back(land);
  return true;
}

static bool commitCopies(Block &, Thread &thread, const Instruction &) {
  thread.copyGroups.emplace_back();
  return true;
}

static bool waitForGroups(Block &, Thread &thread, const Instruction &i) {
  for (; thread.copyGroups.size() > 1 + thread.read(i[0]);
       thread.copyGroups.pop_front())
    for (const std::function<void()> &land : thread.copyGroups.front())
      land();
  return true;
}

static bool arriveAfterCopies(Block &block, Thread &thread,
                              const Instruction &i) {
  ++thread.copiesInFlight;
  block.copies.emplace_back(
      [&barrier = block.mbarrier(thread.read32(i[0])), &thread] {
        barrier.update(1, 0);
        --thread.copiesInFlight;
      });
  return true;
}

static bool waitForCopies(Block &, Thread &thread, const Instruction &) {
  return thread.copiesInFlight == 0;
}

/// `block` receives the box.
static void sendBox(Block &block, Thread &thread, const Instruction &i) {
  const std::vector<Operand> &source = i.groups[1];
  TensorMap map{};
  std::memcpy(&map, &block.launch.parameters.at(thread.read(source[0])),
              sizeof(map));
  uint32_t start = thread.read32(i[0]);
  block.shared(start, kRowBytes);
  if (source.size() != 1 + map.rank ||
      !i.has((std::to_string(map.rank) + "d").c_str()))
    block.fail("a copy with another rank than its tensor map");
  std::array<uint64_t, TensorMap::kMaxRank> first{};
  uint64_t bytes = 2;
  for (uint32_t d = 0; d < map.rank; ++d) {
    first[d] = thread.read32(source[1 + d]);
    bytes *= map.box[d];
  }
  if (2 * first[0] % kChunkBytes != 0 ||
      (map.isSwizzled && start % (8 * kRowBytes) != 0))
    block.fail(
        "a box that starts within a chunk, or within a period of the swizzle");
  for (uint64_t at = 0; at < bytes; at += kChunkBytes)
    std::memset(block.shared(start + at, kChunkBytes), 0xff, kChunkBytes);

  Mbarrier &barrier = block.mbarrier(thread.read32(i[2]));
  block.copies.emplace_back([=, &block, &barrier] {
    for (uint64_t at = 0; at < bytes; at += kChunkBytes) {
      uint64_t from = map.base;
      uint64_t valid = kChunkBytes;
      for (uint64_t d = 0, rest = at / 2; d < map.rank; rest /= map.box[d++]) {
        uint64_t index = first[d] + rest % map.box[d];
        from += index * map.strideBytes[d];
        if (index >= map.shape[d])
          valid = 0;
        else if (d == 0)
          valid = std::min(valid, 2 * (map.shape[0] - index));
      }
      std::byte *to = block.shared(
          map.isSwizzled ? swizzle(start + at) : start + at, kChunkBytes);
      std::memset(to, 0, kChunkBytes);
      if (valid > 0 && !isAllocated(from, valid))
        block.fail("a box that reaches past its allocation");
      if (valid > 0)
        std::memcpy(to, block.global(from, 2), valid);
    }
    barrier.update(0, -static_cast<int64_t>(bytes));
  });
}

static bool copyBox(Block &block, Thread &thread, const Instruction &i) {
  if (!i.has("multicast::cluster")) {
    sendBox(block, thread, i);
    return true;
  }
  for (uint32_t mask = thread.read32(i[3]), rank = 0; mask >> rank != 0; ++rank)
    if (mask >> rank & 1)
      sendBox(block.peer(rank), thread, i);
  return true;
}

//===----------------------------------------------------------------------===//
// wgmma
//===----------------------------------------------------------------------===//

/// The 32 bytes of K that one wgmma takes, and the values in them.
using RowBytes = std::array<uint8_t, 2 * kChunkBytes>;
using Row = std::array<float, 2 * kChunkBytes>;

static Row decode(const RowBytes &bytes, Type type) {
  Row values{};
  if (type.bits == 8)
    for (size_t k = 0; k < bytes.size(); ++k)
      values[k] = toFloat(bytes[k], {type.kind, 8});
  else
    for (size_t k = 0; k < bytes.size() / 2; ++k)
      values[k] =
          toFloat(bytes[2 * k] | bytes[2 * k + 1] << 8, {type.kind, 16});
  return values;
}

static RowBytes readRow(Block &block, uint64_t descriptor, uint64_t row) {
  constexpr uint64_t kField = 0x3fff;
  if (descriptor >> 62 != 1)
    block.fail("a descriptor without the 128-byte swizzle");
  uint64_t address = (descriptor & kField) * 16 +
                     row / 8 * (descriptor >> 32 & kField) * 16 +
                     row % 8 * kRowBytes;
  RowBytes bytes{};
  for (uint64_t at : {uint64_t{0}, kChunkBytes})
    std::memcpy(&bytes[at], block.shared(swizzle(address + at), kChunkBytes),
                kChunkBytes);
  return bytes;
}

/// Four neighbouring lanes hold the rows r and r + 8 of a warp's 16. Their
/// registers alternate between the two, and each has four bytes in one half of
/// K.
static RowBytes gatherRow(const Thread *lanes,
                          const std::vector<Operand> &registers, size_t row) {
  RowBytes bytes{};
  for (size_t word = 0; word < bytes.size() / 4; ++word) {
    uint32_t bits =
        lanes[row % 8 * 4 + word % 4].read32(registers[word / 4 * 2 + row / 8]);
    std::memcpy(&bytes[4 * word], &bits, sizeof(bits));
  }
  return bytes;
}

/// Computes a warp's 16 rows of the result, a column at a time. Lane 4 r + c
/// holds the rows r and r + 8 of the columns 2 c and 2 c + 1 in every 8.
static void multiply(Block &block, Thread *lanes, const Wgmma &wgmma) {
  constexpr size_t kRows = 16;
  const Instruction &i = *wgmma.instruction;
  size_t depth = 8 * sizeof(RowBytes) / i.types[1].bits;
  size_t firstRow = lanes->id / kWarpSize % 4 * kRows;
  float a[sizeof(RowBytes)][kRows];
  for (size_t row = 0; row < kRows; ++row) {
    Row values =
        decode(i.groups[1].size() > 1 ? gatherRow(lanes, i.groups[1], row)
                                      : readRow(block, wgmma.a, firstRow + row),
               i.types[1]);
    for (size_t k = 0; k < depth; ++k)
      a[k][row] = values[k];
  }

  bool isInteger = i.types[0].kind == Type::Signed;
  for (size_t column = 0; column < 2 * i.groups[0].size(); ++column) {
    Row b = decode(readRow(block, wgmma.b, column), i.types[2]);
    const Operand *targets = &i.groups[0][column / 8 * 4 + column % 2];
    auto accumulator = [&](size_t row) -> uint64_t & {
      return lanes[row % 8 * 4 + column % 8 / 2]
          .registers[targets[row / 8 * 2].reg];
    };
    float sums[kRows] = {};
    if (wgmma.accumulates && !isInteger)
      for (size_t row = 0; row < kRows; ++row)
        sums[row] = toFloat(accumulator(row), kF32);
    for (size_t k = 0; k < depth; ++k)
      for (size_t row = 0; row < kRows; ++row)
        sums[row] += a[k][row] * b[k];
    for (size_t row = 0; row < kRows; ++row)
      accumulator(row) = isInteger
                             ? (wgmma.accumulates ? accumulator(row) : 0) +
                                   static_cast<int64_t>(sums[row])
                             : fromFloat(sums[row], kF32);
  }
}

static bool issueWgmma(Block &block, Thread &thread, const Instruction &i) {
  if (i.types[0].bits != 32)
    block.fail("accumulators that are neither f32 nor s32");
  thread.wgmmaGroups.back().push_back(
      {&i, i.groups[1].size() > 1 ? 0 : thread.read(i[1]), thread.read(i[2]),
       (thread.read(i[3]) & 1) != 0});
  return true;
}

static void finishOldestGroup(Block &block, Thread *lanes) {
  auto isSame = [](const Wgmma &x, const Wgmma &y) {
    return x.instruction == y.instruction && x.a == y.a && x.b == y.b &&
           x.accumulates == y.accumulates;
  };
  std::vector<Wgmma> group = lanes->wgmmaGroups.front();
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    const std::vector<Wgmma> &own = lanes[lane].wgmmaGroups.front();
    if (!std::equal(own.begin(), own.end(), group.begin(), group.end(), isSame))
      block.fail("lanes that disagree on a wgmma");
    lanes[lane].wgmmaGroups.pop_front();
  }
  for (const Wgmma &wgmma : group)
    multiply(block, lanes, wgmma);
}

/// These instructions are `.aligned`: no lane goes on before the others have
/// come, which lets one lane release a stage for its warp.
static bool controlWgmma(Block &block, Thread &thread, const Instruction &i) {
  constexpr unsigned kFirstMeeting = 64;
  size_t warp = thread.id / kWarpSize;
  if (block.meet(thread, kFirstMeeting + warp, kWarpSize).empty())
    return false;
  Thread *lanes = &block.threads[warp * kWarpSize];
  if (i.has("commit_group"))
    for (unsigned lane = 0; lane < kWarpSize; ++lane)
      lanes[lane].wgmmaGroups.emplace_back();
  if (i.has("wait_group"))
    while (lanes->wgmmaGroups.size() > 1 + lanes->read(i[0]))
      finishOldestGroup(block, lanes);
  return false;
}

Handler simulator::findAsynchronous(const Instruction &i) {
  static const std::pair<std::string_view, Handler> kByPrefix[] = {
      {"mapa.shared::cluster", mapAddress},

      {"mbarrier.init", initialise},
      {"mbarrier.arrive", arrive},
      {"mbarrier.try_wait.parity", waitForParity},
      {"cp.async.ca.shared.global", copyChunk},
      {"cp.async.cg.shared.global", copyChunk},
      {"cp.async.mbarrier.arrive.noinc", arriveAfterCopies},
      {"cp.async.wait_all", waitForCopies},
      {"cp.async.commit_group", commitCopies},
      {"cp.async.wait_group", waitForGroups},
      {"cp.async.bulk.tensor.3d.shared::cluster.global", copyBox},
      {"cp.async.bulk.tensor.4d.shared::cluster.global", copyBox},
      {"cp.async.bulk.tensor.5d.shared::cluster.global", copyBox},
      {"wgmma.mma_async", issueWgmma},
      {"wgmma.", controlWgmma}};
  for (auto [prefix, handler] : kByPrefix)
    if (i.text.compare(0, prefix.size(), prefix) == 0)
      return handler;
  return nullptr;
}
