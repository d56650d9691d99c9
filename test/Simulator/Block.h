//===- Block.h - One thread block, running ----------------------*- C++ -*-===//
//
// Each thread runs until it must wait. Copies land only when no thread can go
// on or when their group is waited for, and a wgmma reads its operands only
// when it is waited for. That is the latest that the PTX manual allows, so a
// missing wait gives a wrong result. Registers and shared memory start as NaN.
//
//===----------------------------------------------------------------------===//

#ifndef SIMULATOR_BLOCK_H
#define SIMULATOR_BLOCK_H

#include "Numbers.h"
#include "Program.h"

#include <deque>
#include <functional>

namespace simulator {

constexpr unsigned kWarpSize = 32;

/// An address in a cluster has the block's rank from this bit on.
constexpr unsigned kRankShift = 24;

/// What `cuTensorMapEncodeTiled` writes; dimensions from the innermost.
struct TensorMap {
  static constexpr size_t kMaxRank = 5;

  uint64_t base;
  /// From the innermost dimension on.
  uint32_t shape[kMaxRank];
  uint32_t box[kMaxRank];
  uint64_t strideBytes[kMaxRank];
  uint32_t rank;
  bool isSwizzled;
};

/// A wgmma that a thread has issued, with the operands that it read then.
struct Wgmma {
  const Instruction *instruction;
  /// `a` is 0 if that operand is in registers.
  uint64_t a;
  uint64_t b;
  bool accumulates;
};

struct Thread {
  unsigned id = 0;
  size_t position = 0;
  bool exited = false;
  /// Stopped at a barrier or a warp operation, until another thread ends that.
  bool parked = false;
  bool waitedForPreviousKernel = false;
  std::vector<uint64_t> registers;
  unsigned copiesInFlight = 0;
  /// In a kernel that commits groups of cp.async, the copies that have not
  /// landed. The last group is still open.
  std::deque<std::vector<std::function<void()>>> copyGroups{1};
  /// The block's `signals` when the thread last woke.
  size_t signalsSeen = 0;
  /// Groups of wgmma; the last is still open.
  std::deque<std::vector<Wgmma>> wgmmaGroups{1};

  uint64_t read(const Operand &operand) const {
    return registers[operand.reg] + operand.addend;
  }
  uint32_t read32(const Operand &operand) const { return read(operand); }
  void write(const Operand &operand, uint64_t value) {
    registers[operand.reg] = value;
  }
};

struct Mbarrier {
  int64_t expected = 0;
  int64_t pending = 0;
  int64_t bytes = 0;
  unsigned parity = 0;

  void update(int64_t arrivals, int64_t moreBytes);
};

struct Launch {
  const Kernel *kernel;
  unsigned blocks;
  unsigned threads;
  unsigned sharedBytes;
  /// Whether it is launched with PDL, and so may overlap its predecessor.
  bool isEarly;
  std::vector<std::byte> parameters;
};

class Block {
public:
  Block(const Launch &launch, unsigned index, std::deque<Block> &cluster);

  /// Runs each thread until it must wait. Returns whether any moved.
  bool advance();
  bool isRunning() const;
  void checkFinished() const;

  /// The block of this cluster with the given rank, which must be running.
  Block &peer(unsigned rank);

  /// Checked for bounds, and for alignment to `bytes`, a power of two.
  std::byte *shared(uint64_t address, size_t bytes);
  std::byte *global(uint64_t address, size_t bytes);
  Mbarrier &mbarrier(uint32_t address);

  /// Parks `thread` at `meeting`. The last of `count` to arrive gets the whole
  /// party, all moved past the instruction; the others get nothing.
  std::vector<Thread *> meet(Thread &thread, unsigned meeting, size_t count);
  /// Counts towards a meeting without stopping.
  void pass(unsigned meeting, size_t count);

  [[noreturn]] void fail(const std::string &message) const;

  const Launch &launch;
  std::deque<Block> &cluster;
  std::vector<Thread> threads;
  /// Threads that have come to the cluster's barrier, which is used once.
  size_t clusterArrivals = 0;
  /// Relaxed stores to its shared memory so far. Each wakes all that sleep.
  size_t signals = 0;
  std::map<uint32_t, Mbarrier> mbarriers;
  std::deque<std::function<void()>> copies;
  /// Whether anything has happened in this round that could end a wait.
  bool progressed = false;

private:
  void runThread(Thread &thread);
  /// `thread` is null for an arrival that does not stop.
  std::vector<Thread *> join(Thread *thread, unsigned meeting, size_t count);

  unsigned index;
  const Instruction *current = nullptr;
  std::vector<std::byte> sharedMemory;
  /// The named barriers, then a meeting for each warp and kind of warp
  /// operation.
  std::array<std::vector<Thread *>, 160> meetings;
};

/// Runs the cluster that starts at the block `first`.
void runCluster(const Launch &launch, unsigned first);

/// Whether the range lies in one allocation of the driver.
bool isAllocated(uint64_t address, size_t bytes);

} // namespace simulator

#endif // SIMULATOR_BLOCK_H
