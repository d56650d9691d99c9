//===- Isa.h - GPU instructions, with types ---------------------*- C++ -*-===//
//
// Isa.cpp is the only place with inline PTX. It uses an NVVM or LLVM op
// wherever one gives the same code, and says why where none does. Addresses in
// shared memory are i32 values.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_GPU_ISA_H
#define CODEGEN_GPU_ISA_H

#include "Codegen/Gpu/GpuBuilder.h"

namespace mlir::moe::ptx {

//===----------------------------------------------------------------------===//
// Barriers and fences
//===----------------------------------------------------------------------===//

/// At the named barrier `id`, which is not 0, for `numThreads` threads.
void syncAtBarrier(GpuBuilder &b, Val id, int64_t numThreads);
void arriveAtBarrier(GpuBuilder &b, Val id, int64_t numThreads);
void syncWarp(GpuBuilder &b);
void syncCluster(GpuBuilder &b);

/// Runs `body` in one lane of a converged warp. Unlike a test of the lane's
/// index, this tells ptxas so, which spares it a loop round each TMA copy.
void inOneLane(GpuBuilder &b, function_ref<void()> body);

/// Orders this thread's accesses to shared memory with those of TMA and wgmma.
void fenceAsyncProxy(GpuBuilder &b);
/// Acquires and releases, for the whole GPU.
void fenceDevice(GpuBuilder &b);

//===----------------------------------------------------------------------===//
// mbarriers
//===----------------------------------------------------------------------===//

void initMbarrier(GpuBuilder &b, Val barrier, int64_t arrivals);
void waitForMbarrier(GpuBuilder &b, Val barrier, Val parity);
/// Arrives if `condition` holds; the second at another block of the cluster.
void arrive(GpuBuilder &b, Val barrier, Val condition);
void arriveAtBlock(GpuBuilder &b, Val barrier, Val block, Val condition);
/// Arrives, and holds the phase back until TMA has delivered `bytes`.
void arriveAndExpect(GpuBuilder &b, Val barrier, Val bytes);
/// Arrives once this thread's cp.async copies have landed.
void arriveAfterCpAsync(GpuBuilder &b, Val barrier);

//===----------------------------------------------------------------------===//
// Asynchronous copies
//===----------------------------------------------------------------------===//

/// A copy by TMA. What lies outside the tensor arrives as zeros.
struct TmaBox {
  Val tensorMap;
  /// Of its corner, outermost first.
  Vals indices;
  /// Whether it goes to the same place in both blocks of a cluster.
  bool isMulticast = false;
  bool evictsFirst = false;
};
void loadByTma(GpuBuilder &b, const TmaBox &box, Val address, Val barrier);
void prefetchTensorMap(GpuBuilder &b, Val tensorMap);
/// The lines are the first to leave L2 again.
void prefetchToL2(GpuBuilder &b, Value pointer, int64_t bytes);

/// One thread's copy by cp.async.
struct AsyncCopy {
  Value source;
  /// The source lies this far on, or this far for each `row`.
  int64_t distance;
  /// Nothing is copied if `row` is negative, or unless `condition` holds. Just
  /// one of them is null.
  Val row;
  Val condition;
  Val address;
  int64_t addressOffset;
  /// The bytes beyond `validBytes` are not read, and arrive as zeros.
  int64_t bytes;
  Val validBytes;
};
void copyAsync(GpuBuilder &b, ArrayRef<AsyncCopy> copies);
/// Makes a group of this thread's copies since the last group.
void commitCpAsync(GpuBuilder &b);
/// Waits until at most the `pending` latest groups have not landed.
void waitForCpAsyncGroups(GpuBuilder &b, int64_t pending);
void waitForCpAsync(GpuBuilder &b);

//===----------------------------------------------------------------------===//
// Loads and stores
//===----------------------------------------------------------------------===//

/// Two or four 8 x 8 matrices of 16 bits; lane `8 m + r` gives row r of matrix
/// m.
Vals loadMatrices(GpuBuilder &b, Val address, int64_t offset,
                  bool transposes = false, int64_t count = 4);
/// Stores them likewise.
void storeMatrices(GpuBuilder &b, Val address, ArrayRef<Val> matrices,
                   bool transposes);

/// One such matrix, from register to register.
Val transposeMatrix(GpuBuilder &b, Val matrix);
void storeSharedWord(GpuBuilder &b, Val address, Val word);

/// 16 bytes, as four i32.
Vals loadSharedChunk(GpuBuilder &b, Val address);
/// Gives `otherwise`, and reads nothing, unless `condition` holds.
Vals loadGlobalChunk(GpuBuilder &b, Value pointer, Val condition,
                     ArrayRef<Val> otherwise);
void storeGlobalChunk(GpuBuilder &b, ArrayRef<Val> words, Value pointer,
                      Val condition);

/// Words in shared memory that threads signal each other through, without a
/// barrier. The first is for before there are readers.
void clearFlag(GpuBuilder &b, Val address);
void setFlag(GpuBuilder &b, Val address);
Val readFlag(GpuBuilder &b, Val address);
void postWord(GpuBuilder &b, Val address, Val value);
void postWordToBlock(GpuBuilder &b, Val address, int64_t block, Val value);
/// Polls a word until it exceeds `old`, and returns it.
Val waitUntilAbove(GpuBuilder &b, Val address, Val old);

/// Adds 1 to a word in global memory and returns what it held, if `condition`
/// holds. The result is undefined otherwise.
Val fetchAndIncrement(GpuBuilder &b, Value pointer, Val condition);
/// Drops a line from L2 without writing it to memory.
void discardLine(GpuBuilder &b, Value pointer, Val condition);

//===----------------------------------------------------------------------===//
// Arithmetic and time
//===----------------------------------------------------------------------===//

/// A *pair* is an i32 that holds two values of the 16-bit float `type`.
Val roundToPair(GpuBuilder &b, Type type, Val low, Val high);
Val multiplyPairs(GpuBuilder &b, Type type, Val lhs, Val rhs);
Val subtractPairs(GpuBuilder &b, Type type, Val lhs, Val rhs);
/// With one rounding.
Val multiplyAndAddPairs(GpuBuilder &b, Type type, Val lhs, Val rhs, Val addend);

/// One half of a pair, in both.
Val repeatHalf(GpuBuilder &b, Val pair, int64_t half);
/// Each of the four lowest nibbles of `selectors`, from 0 to 7, picks a byte of
/// `low` and `high`. With 8 added, it fills its byte with that one's sign.
Val permuteBytes(GpuBuilder &b, Val low, Val high, Val selectors);

/// `(value & mask) ^ flips`, in one instruction.
Val maskAndFlip(GpuBuilder &b, Val value, int32_t mask, int32_t flips);

/// The distance between each two unsigned bytes.
Val getByteDistances(GpuBuilder &b, Val lhs, Val rhs);

/// For these two, neither LLVM nor ptxas may know that `zero` is 0. The first
/// has `values` computed before whatever follows, and the second puts an i32
/// into another register.
void finishComputing(GpuBuilder &b, ArrayRef<Val> values, Val zero);
Val copy(GpuBuilder &b, Val value, Val zero);

Val readClock(GpuBuilder &b);
void waitForClock(GpuBuilder &b, Val cycle);

//===----------------------------------------------------------------------===//
// MMA on named registers
//===----------------------------------------------------------------------===//

/// Registers of 32 bits that are declared in PTX and never become LLVM values.
/// wgmma writes them asynchronously, which LLVM cannot express: it would copy
/// and move them across the fences, and ptxas would then serialise every wgmma.
struct Registers {
  std::string name;
  bool holdIntegers;
  int64_t first = 0;

  /// Those from `index` on.
  Registers operator+(int64_t index) const {
    return {name, holdIntegers, first + index};
  }
};
/// `b` must be in the kernel's entry block.
void declare(GpuBuilder &b, const Registers &registers, int64_t count);
/// Zeroes the first `count` of each.
void clear(GpuBuilder &b, ArrayRef<Registers> runs, int64_t count);
Val readAsFloat(GpuBuilder &b, const Registers &registers);
/// `sums[i] += parts[i] * scales[i]`
void addScaled(GpuBuilder &b, const Registers &sums, const Registers &parts,
               ArrayRef<Val> scales);

/// wgmma instructions that are fenced and committed together.
struct WgmmaGroup {
  struct Step {
    Registers sums;
    /// Whether it starts `sums`, which it then replaces unless `accumulate`
    /// holds.
    bool isFirst;
    /// From the descriptors' addresses. A is `fragment`, if that is not empty.
    int64_t aOffsetBytes;
    int64_t bOffsetBytes;
    Vals fragment;
  };
  Type elementType;
  int64_t n;
  /// The addresses of matrices of 128-byte rows, with the 128-byte swizzle.
  Val a;
  Val b;
  /// Null for never.
  Val accumulate;
  SmallVector<Step, 0> steps{};
};
void startWgmma(GpuBuilder &b, const WgmmaGroup &group);
/// Waits until at most `pending` groups are unfinished.
void waitForWgmma(GpuBuilder &b, int64_t pending);
/// mma.sync.m16n8 on 32 bytes of K, which adds to four `sums`.
void multiplyInWarp(GpuBuilder &b, Type type, const Registers &sums,
                    ArrayRef<Val> lhs, ArrayRef<Val> rhs);

} // namespace mlir::moe::ptx

#endif // CODEGEN_GPU_ISA_H
