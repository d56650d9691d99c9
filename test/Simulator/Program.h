//===- Program.h - PTX, parsed ----------------------------------*- C++ -*-===//

#ifndef SIMULATOR_PROGRAM_H
#define SIMULATOR_PROGRAM_H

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

class Block;
struct Thread;
struct Instruction;

/// Returns false if the thread has to wait; it then runs the instruction again.
using Handler = bool (*)(Block &, Thread &, const Instruction &);

struct Instruction {
  std::string text;
  Handler handler = nullptr;
  /// The opcode, cut at its dots.
  std::vector<std::string> parts;
  std::vector<Type> types;
  /// What stands in braces or brackets is one group.
  std::vector<std::vector<Operand>> groups;
  /// It runs unless this register's truth equals `skipsIf`.
  Operand guard{Zero, 1};
  bool skipsIf = false;

  bool has(std::string_view part) const;
  const Operand &operator[](size_t group) const { return groups[group][0]; }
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
  unsigned maxSharedBytes = 48 * 1024;
  uint32_t numRegisters = kNumFixed;
  std::vector<Instruction> code;
};

using Program = std::map<std::string, Kernel>;

/// Reads the PTX that our compiler writes, and faults on anything else.
Program parse(const std::string &ptx);

/// Each returns null for an instruction that is not of its kind.
Handler findArithmetic(const Instruction &instruction);
Handler findMemoryAccess(const Instruction &instruction);
Handler findWarpOperation(const Instruction &instruction);
Handler findAsynchronous(const Instruction &instruction);
Handler findControl(const Instruction &instruction);

} // namespace simulator

#endif // SIMULATOR_PROGRAM_H
