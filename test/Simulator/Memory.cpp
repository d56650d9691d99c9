//===- Memory.cpp - Loads, stores and atomics -----------------------------===//

#include "Block.h"

#include <cstring>
#include <unistd.h>

using namespace simulator;

static std::byte *locate(Block &block, Thread &thread, const Instruction &i,
                         const Operand &address, size_t bytes) {
  if (i.has("shared") || i.has("shared::cluster")) {
    uint32_t bits = thread.read32(address);
    Block &owner = i.has("shared") ? block : block.peer(bits >> kRankShift);
    owner.signals += i.has("relaxed");
    return owner.shared(bits % (1U << kRankShift), bytes);
  }
  if (i.parts[0] != "ld" && block.launch.isEarly &&
      !thread.waitedForPreviousKernel)
    block.fail("a write while the previous kernel may be running");
  return block.global(thread.read(address), bytes);
}

static bool load(Block &block, Thread &thread, const Instruction &i) {
  // The thread may be waiting for another process.
  if (i.has("acquire"))
    usleep(50);
  size_t bytes = i.types[0].bits / 8;
  const std::byte *from =
      i.has("param")
          ? &block.launch.parameters.at(thread.read(i[1]))
          : locate(block, thread, i, i[1], bytes * i.groups[0].size());
  for (const Operand &target : i.groups[0]) {
    uint64_t value = 0;
    std::memcpy(&value, from, bytes);
    thread.write(target, extend(value, i.types[0]));
    from += bytes;
  }
  return true;
}

static bool store(Block &block, Thread &thread, const Instruction &i) {
  size_t bytes = i.types[0].bits / 8;
  std::byte *to = locate(block, thread, i, i[0], bytes * i.groups[1].size());
  for (const Operand &source : i.groups[1]) {
    uint64_t value = thread.read(source);
    std::memcpy(to, &value, bytes);
    to += bytes;
  }
  return true;
}

static bool addAtomically(Block &block, Thread &thread, const Instruction &i) {
  std::byte *place = locate(block, thread, i, i[1], sizeof(uint32_t));
  uint32_t old = 0;
  std::memcpy(&old, place, sizeof(old));
  uint32_t sum = old + thread.read32(i[2]);
  std::memcpy(place, &sum, sizeof(sum));
  thread.write(i[0], old);
  return true;
}

static bool discard(Block &block, Thread &thread, const Instruction &i) {
  size_t bytes = thread.read32(i[1]);
  std::memset(locate(block, thread, i, i[0], bytes), 0xff, bytes);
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
  if (i.parts[0] == "atom" && i.has("add") && i.has("u32"))
    return addAtomically;
  if (i.parts[0] == "st")
    return store;
  return i.parts[0] == "ld" ? load : nullptr;
}
