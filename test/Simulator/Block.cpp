//===- Block.cpp - Scheduling threads, and control instructions -----------===//

#include "Block.h"

#include <algorithm>
#include <cstdio>
#include <utility>

using namespace simulator;

void simulator::fault(const std::string &message) {
  std::fprintf(stderr, "simulator: %s\n", message.c_str());
  std::_Exit(2);
}

Block::Block(const Launch &launch, unsigned index, std::deque<Block> &cluster)
    : launch(launch), cluster(cluster), threads(launch.threads), index(index),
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
  if (address < kSharedBase || (address & (bytes - 1)) != 0 ||
      address - kSharedBase + bytes > sharedMemory.size())
    fail("bad shared address " + std::to_string(address));
  return &sharedMemory[address - kSharedBase];
}

std::byte *Block::global(uint64_t address, size_t bytes) {
  if ((address & (bytes - 1)) != 0 || !isAllocated(address, bytes))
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

std::vector<Thread *> Block::join(Thread *thread, unsigned meeting,
                                  size_t count) {
  std::vector<Thread *> &waiting = meetings.at(meeting);
  waiting.push_back(thread);
  progressed = true;
  if (waiting.size() < count)
    return {};
  std::vector<Thread *> party = waiting;
  party.erase(std::remove(party.begin(), party.end(), nullptr), party.end());
  waiting.clear();
  for (Thread *member : party)
    if (member->position !=
        threads[member->id / kWarpSize * kWarpSize].position)
      fail("a warp that has diverged");
  for (Thread *member : party) {
    member->parked = false;
    ++member->position;
  }
  return party;
}

std::vector<Thread *> Block::meet(Thread &thread, unsigned meeting,
                                  size_t count) {
  thread.parked = true;
  return join(&thread, meeting, count);
}

void Block::pass(unsigned meeting, size_t count) {
  join(nullptr, meeting, count);
}

void Block::runThread(Thread &thread) {
  if (thread.parked)
    return;
  const Instruction *code = launch.kernel->code.data();
  uint64_t *registers = thread.registers.data();
  while (!thread.exited) {
    const Instruction &i = code[thread.position];
    current = &i;
    bool truth = (registers[i.guard.reg] + i.guard.addend) & 1;
    if (truth != i.skipsIf && !i.handler(*this, thread, i))
      return;
    ++thread.position;
    ++registers[Clock];
    progressed = true;
  }
}

bool Block::advance() {
  progressed = false;
  for (Thread &thread : threads)
    runThread(thread);
  return progressed;
}

bool Block::isRunning() const {
  return std::any_of(threads.begin(), threads.end(),
                     [](const Thread &thread) { return !thread.exited; });
}

Block &Block::peer(unsigned rank) {
  if (rank >= cluster.size() || !cluster[rank].isRunning())
    fail("an access to a block that is not running");
  return cluster[rank];
}

void simulator::runCluster(const Launch &launch, unsigned first) {
  std::deque<Block> cluster;
  for (unsigned rank = 0; rank < launch.kernel->clusterSize; ++rank)
    cluster.emplace_back(launch, first + rank, cluster);
  auto any = [&](auto test) {
    return std::any_of(cluster.begin(), cluster.end(), test);
  };
  auto landCopies = [](Block &block) {
    if (block.copies.empty())
      return false;
    if (!block.isRunning())
      block.fail("copies in flight after the last thread's exit");
    for (; !block.copies.empty(); block.copies.pop_front())
      block.copies.front()();
    return true;
  };
  // The first block runs as far ahead of the others as it can.
  while (any(std::mem_fn(&Block::advance)) || any(landCopies))
    continue;
  for (Block &block : cluster)
    block.checkFinished();
}

void Block::checkFinished() const {
  if (isRunning())
    fail("deadlock");
  for (const Thread &thread : threads)
    if (thread.copiesInFlight > 0)
      fail("copies that nobody waited for");
  for (const std::vector<Thread *> &waiting : meetings)
    if (!waiting.empty())
      fail("an arrival that nobody waited for");
}

static bool jump(Block &, Thread &thread, const Instruction &i) {
  thread.position = i[0].addend - 1;
  return true;
}

static bool leave(Block &, Thread &thread, const Instruction &) {
  return thread.exited = true;
}

static bool synchronise(Block &block, Thread &thread, const Instruction &i) {
  if (i.has("warp")) {
    constexpr unsigned kFirstMeeting = 128;
    block.meet(thread, kFirstMeeting + thread.id / kWarpSize, kWarpSize);
    return false;
  }
  size_t count =
      i.groups.size() > 1 ? thread.read32(i[1]) : block.threads.size();
  if (i.has("arrive")) {
    block.pass(thread.read32(i[0]), count);
    return true;
  }
  block.meet(thread, thread.read32(i[0]), count);
  return false;
}

static bool synchroniseCluster(Block &block, Thread &, const Instruction &i) {
  if (i.has("arrive")) {
    ++block.clusterArrivals;
    return true;
  }
  return std::all_of(
      block.cluster.begin(), block.cluster.end(),
      [](Block &peer) { return peer.clusterArrivals == peer.threads.size(); });
}

static bool sleepUntilSignal(Block &block, Thread &thread,
                             const Instruction &) {
  return std::exchange(thread.signalsSeen, block.signals) != block.signals;
}

static bool controlGrids(Block &block, Thread &thread, const Instruction &i) {
  if (i.has("wait"))
    thread.waitedForPreviousKernel = true;
  else if (!thread.waitedForPreviousKernel &&
           (!block.mbarriers.empty() || block.launch.kernel->commitsCopies))
    block.fail("a GEMM releases the next kernel before it waits");
  return true;
}

Handler simulator::findControl(const Instruction &instruction) {
  // Memory is always coherent here, and registers are not counted.
  constexpr Handler kNothing = [](Block &, Thread &, const Instruction &) {
    return true;
  };
  static const std::map<std::string, Handler> kHandlers{
      {"bra", jump},
      {"ret", leave},
      {"bar", synchronise},
      {"griddepcontrol", controlGrids},
      {"fence", kNothing},
      {"prefetch", kNothing},
      {"setmaxnreg", kNothing},
      {"barrier", synchroniseCluster},
      {"createpolicy", kNothing},
      {"nanosleep", sleepUntilSignal}};
  auto found = kHandlers.find(instruction.parts[0]);
  return found == kHandlers.end() ? nullptr : found->second;
}
