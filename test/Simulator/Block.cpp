//===- Block.cpp - Scheduling threads, and control instructions -----------===//

#include "Block.h"

#include <algorithm>
#include <cstdio>

using namespace simulator;

void simulator::fault(const std::string &message) {
  std::fprintf(stderr, "simulator: %s\n", message.c_str());
  std::_Exit(2);
}

Block::Block(const Launch &launch, unsigned index)
    : launch(launch), threads(launch.threads), index(index),
      sharedMemory(launch.sharedBytes, std::byte{0xff}) {
  for (unsigned id = 0; id < launch.threads; ++id) {
    Thread &thread = threads[id];
    thread.id = id;
    thread.registers.assign(launch.kernel->numRegisters, ~uint64_t{0});
    thread.registers[Zero] = 0;
    thread.registers[ThreadId] = id;
    thread.registers[BlockId] = index;
    thread.registers[NumBlocks] = launch.blocks;
  }
}

void Block::fail(const std::string &message) const {
  fault(launch.kernel->name + ", block " + std::to_string(index) + ": " +
        message + " at " + current->text);
}

std::byte *Block::shared(uint64_t address, size_t bytes) {
  if (address < kSharedBase || address % bytes != 0 ||
      address - kSharedBase + bytes > sharedMemory.size())
    fail("bad shared address " + std::to_string(address));
  return &sharedMemory[address - kSharedBase];
}

std::byte *Block::global(uint64_t address, size_t bytes) {
  if (address % bytes != 0 || !isAllocated(address, bytes))
    fail("bad global address " + std::to_string(address));
  // NOLINTNEXTLINE(performance-no-int-to-ptr): registers hold host addresses.
  return reinterpret_cast<std::byte *>(address);
}

Mbarrier &Block::mbarrier(uint32_t address) {
  auto found = mbarriers.find(address);
  if (found == mbarriers.end())
    fail("an mbarrier that was not initialised");
  return found->second;
}

std::vector<Thread *> Block::meet(Thread &thread, unsigned meeting,
                                  size_t count) {
  std::vector<Thread *> &waiting = meetings[meeting];
  waiting.push_back(&thread);
  thread.parked = progressed = true;
  if (waiting.size() < count)
    return {};
  std::vector<Thread *> party;
  party.swap(waiting);
  for (Thread *member : party) {
    if (member->position != thread.position &&
        member->id / kWarpSize == thread.id / kWarpSize)
      fail("a warp that has diverged");
  }
  for (Thread *member : party) {
    member->parked = false;
    ++member->position;
  }
  return party;
}

void Block::runThread(Thread &thread) {
  const std::vector<Instruction> &code = launch.kernel->code;
  while (!thread.exited && !thread.parked) {
    current = &code[thread.position];
    bool truth = thread.read(current->guard) & 1;
    if (truth != current->skipsIf && !current->handler(*this, thread, *current))
      return;
    ++thread.position;
    progressed = true;
  }
}

void Block::run() {
  auto isRunning = [](const Thread &thread) { return !thread.exited; };
  while (std::any_of(threads.begin(), threads.end(), isRunning)) {
    progressed = false;
    for (Thread &thread : threads)
      runThread(thread);
    if (progressed)
      continue;
    if (copies.empty())
      fail("deadlock");
    for (; !copies.empty(); copies.pop_front())
      copies.front()();
  }
  if (!copies.empty())
    fail("copies in flight after the last thread's exit");
}

static bool jump(Block &, Thread &thread, const Instruction &i) {
  thread.position = i[0].addend - 1;
  return true;
}

static bool leave(Block &, Thread &thread, const Instruction &) {
  return thread.exited = true;
}

static bool synchronise(Block &block, Thread &thread, const Instruction &i) {
  block.meet(thread, thread.read32(i[0]),
             i.groups.size() > 1 ? thread.read32(i[1]) : block.threads.size());
  return false;
}

static bool controlGrids(Block &block, Thread &thread, const Instruction &i) {
  if (i.has("wait"))
    thread.waitedForPreviousKernel = true;
  else if (!thread.waitedForPreviousKernel)
    block.fail("a release of the next kernel before the wait for the previous");
  return true;
}

Handler simulator::findControl(const Instruction &instruction) {
  // Memory is always coherent here, and registers are not counted.
  constexpr Handler kNothing = [](Block &, Thread &, const Instruction &) {
    return true;
  };
  static const std::map<std::string, Handler> kHandlers{
      {"bra", jump},           {"ret", leave},
      {"bar", synchronise},    {"griddepcontrol", controlGrids},
      {"fence", kNothing},     {"prefetch", kNothing},
      {"setmaxnreg", kNothing}};
  auto found = kHandlers.find(instruction.parts[0]);
  return found == kHandlers.end() ? nullptr : found->second;
}
