//===- Program.h - PTX, parsed ----------------------------------*- C++ -*-===//

#ifndef SIMULATOR_PROGRAM_H
#define SIMULATOR_PROGRAM_H

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace simulator {

/// Ends the process: the kernel or its launch did what a GPU does not allow.
[[noreturn]] void fault(const std::string &message);

/// Where dynamic shared memory starts; an H100 reserves what lies below.
constexpr uint64_t kSharedBase = 1024;

/// Registers that every kernel has. Immediates read `Zero` and add to it.
enum FixedRegister : uint8_t {
  Zero,
  Sink,
  ThreadId,
  BlockId,
  NumBlocks,
  /// Counts a thread's instructions.
  Clock,
  kNumFixed
};

struct Operand {
  uint32_t reg = Zero;
  uint64_t addend = 0;
};

struct Type {
  enum Kind : uint8_t { Unsigned, Signed, Float, BFloat, E4M3 } kind;
  /// 1 for a predicate.
  unsigned bits;
  /// Two values in one register, as in f16x2.
  bool isPair = false;
};

/// The modifiers of frequent instructions, which would otherwise spend most of
/// their time comparing strings.
enum Modifier : uint16_t {
  // The outcomes for which a comparison is true.
  Less = 1 << 0,
  Equal = 1 << 1,
  Greater = 1 << 2,
  Unordered = 1 << 3,

  HighHalf = 1 << 4,
  KeepsNaN = 1 << 5,
  RoundsDown = 1 << 6,
  RoundsUp = 1 << 7,

  InParameters = 1 << 8,
  InShared = 1 << 9,
  InCluster = 1 << 10,
  Relaxed = 1 << 11,
  Acquire = 1 << 12
};

class Block;
struct Thread;
struct Instruction;

/// Returns false if the thread has to wait; it then runs the instruction again.
using Handler = bool (*)(Block &, Thread &, const Instruction &);

struct Instruction {
  Handler handler = nullptr;
  /// It runs unless this register's truth equals `skipsIf`.
  Operand guard{Zero, 1};
  bool skipsIf = false;
  uint16_t modifiers = 0;
  /// The first operand of each of the first groups, kept close at hand.
  std::array<Operand, 5> leaders;
  /// What stands in braces or brackets is one group.
  std::vector<std::vector<Operand>> groups;
  std::vector<Type> types;
  /// The opcode, cut at its dots.
  std::vector<std::string> parts;
  std::string text;

  bool has(std::string_view part) const;
  bool has(Modifier modifier) const { return modifiers & modifier; }
  const Operand &operator[](size_t group) const { return leaders[group]; }
};

struct Kernel {
  struct Parameter {
    size_t offset;
    size_t bytes;
  };
  std::string name;
  std::vector<Parameter> parameters;
  size_t parameterBytes = 0;
  unsigned maxThreads = 1024;
  unsigned clusterSize = 1;
  bool commitsCopies = false;
  unsigned maxSharedBytes = 48 * 1024;
  uint32_t numRegisters = kNumFixed;
  std::vector<Instruction> code;
};

using Program = std::map<std::string, Kernel>;

/// Reads the PTX that our compiler writes, and faults on anything else.
Program parse(const std::string &ptx);

/// The compute capability that `.target` asks for: 90 for `sm_90a`.
int findCapability(std::string_view ptx);
/// Whether later GPUs cannot run it, as with `sm_90a`.
bool isForOneCapability(std::string_view ptx);

/// Each returns null for an instruction that is not of its kind.
Handler findArithmetic(const Instruction &instruction);
Handler findMemoryAccess(const Instruction &instruction);
Handler findWarpOperation(const Instruction &instruction);
Handler findAsynchronous(const Instruction &instruction);
Handler findControl(const Instruction &instruction);

} // namespace simulator

#endif // SIMULATOR_PROGRAM_H
