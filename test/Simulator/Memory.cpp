//===- Memory.cpp - Loads, stores and atomics -----------------------------===//

#include "Block.h"

#include <cstring>
#include <unistd.h>

using namespace simulator;

static std::byte *locate(Block &block, Thread &thread, const Instruction &i,
                         const Operand &address, size_t bytes) {
  if (!i.has(InShared) && !i.has(InCluster))
    return block.global(thread.read(address), bytes);
  uint32_t bits = thread.read32(address);
  Block &owner = i.has(InShared) ? block : block.peer(bits >> kRankShift);
  owner.signals += i.has(Relaxed);
  return owner.shared(bits % (1U << kRankShift), bytes);
}

static std::byte *locateForWriting(Block &block, Thread &thread,
                                   const Instruction &i, const Operand &address,
                                   size_t bytes) {
  if (!i.has(InShared) && !i.has(InCluster) && block.launch.isEarly &&
      !thread.waitedForPreviousKernel)
    block.fail("a write while the previous kernel may be running");
  return locate(block, thread, i, address, bytes);
}

template <size_t Bytes>
static bool load(Block &block, Thread &thread, const Instruction &i) {
  // The thread may be waiting for another process.
  if (i.has(Acquire))
    usleep(50);
  const std::byte *from =
      i.has(InParameters)
          ? &block.launch.parameters.at(thread.read(i[1]))
          : locate(block, thread, i, i[1], Bytes * i.groups[0].size());
  for (const Operand &target : i.groups[0]) {
    uint64_t value = 0;
    std::memcpy(&value, from, Bytes);
    thread.write(target, extend(value, {i.types[0].kind, 8 * Bytes}));
    from += Bytes;
  }
  return true;
}

template <size_t Bytes>
static bool store(Block &block, Thread &thread, const Instruction &i) {
  std::byte *to =
      locateForWriting(block, thread, i, i[0], Bytes * i.groups[1].size());
  for (const Operand &source : i.groups[1]) {
    uint64_t value = thread.read(source);
    std::memcpy(to, &value, Bytes);
    to += Bytes;
  }
  return true;
}

static bool addAtomically(Block &block, Thread &thread, const Instruction &i) {
  std::byte *place = locateForWriting(block, thread, i, i[1], sizeof(uint32_t));
  uint32_t old = 0;
  std::memcpy(&old, place, sizeof(old));
  uint32_t operand = thread.read32(i[2]);
  uint32_t sum = i.has("add") ? old + operand : old < operand ? old + 1 : 0;
  std::memcpy(place, &sum, sizeof(sum));
  thread.write(i[0], old);
  return true;
}

static bool discard(Block &block, Thread &thread, const Instruction &i) {
  size_t bytes = thread.read32(i[1]);
  std::memset(locateForWriting(block, thread, i, i[0], bytes), 0xff, bytes);
  return true;
}

static bool prefetch(Block &block, Thread &thread, const Instruction &i) {
  constexpr size_t kAlignment = 16;
  block.global(thread.read(i[0]), kAlignment);
  if (!isAllocated(thread.read(i[0]), thread.read32(i[1])))
    block.fail("a prefetch past the end of its allocation");
  return true;
}

Handler simulator::findMemoryAccess(const Instruction &i) {
  if (i.parts[0] == "discard")
    return discard;
  if (i.parts[0] == "cp" && i.has("prefetch"))
    return prefetch;
  if (i.parts[0] == "atom" && (i.has("add") || i.has("inc")) && i.has("u32"))
    return addAtomically;
  static const std::map<std::pair<std::string, unsigned>, Handler> kByWidth{
      {{"ld", 8}, load<1>},   {{"ld", 16}, load<2>}, {{"ld", 32}, load<4>},
      {{"ld", 64}, load<8>},  {{"st", 8}, store<1>}, {{"st", 16}, store<2>},
      {{"st", 32}, store<4>}, {{"st", 64}, store<8>}};
  auto found =
      kByWidth.find({i.parts[0], i.types.empty() ? 0 : i.types[0].bits});
  return found == kByWidth.end() ? nullptr : found->second;
}
