//===- Arithmetic.cpp - Instructions on one thread's registers ------------===//
//
// Approximate instructions are computed exactly.
//
//===----------------------------------------------------------------------===//

#include "Block.h"

#include <cmath>

using namespace simulator;

static bool isFloat(Type type) { return type.kind >= Type::Float; }

namespace {
/// The sources of an instruction, read as its last type.
struct In {
  const Thread &thread;
  const Instruction &i;
  Type type;
  /// Selects the upper value of a pair.
  unsigned shift = 0;

  uint64_t raw(size_t n) const { return thread.read(i[n + 1]) >> shift; }
  uint64_t u(size_t n) const { return extend(raw(n), type); }
  int64_t s(size_t n) const { return static_cast<int64_t>(u(n)); }
  float f(size_t n) const { return toFloat(raw(n), type); }
  [[gnu::always_inline]] bool less(size_t a, size_t b) const {
    if (isFloat(type))
      return f(a) < f(b);
    return type.kind == Type::Signed ? s(a) < s(b) : u(a) < u(b);
  }
  [[gnu::always_inline]] bool unordered() const {
    return isFloat(type) && (std::isnan(f(0)) || std::isnan(f(1)));
  }
};
} // namespace

[[gnu::always_inline]] static inline uint64_t multiply(In in) {
  if (!in.i.has(HighHalf))
    return in.u(0) * in.u(1);
  if (in.type.kind == Type::Signed)
    return static_cast<__int128>(in.s(0)) * in.s(1) >> in.type.bits;
  return static_cast<unsigned __int128>(in.u(0)) * in.u(1) >> in.type.bits;
}

[[gnu::always_inline]] static inline uint64_t shiftRight(In in) {
  uint64_t distance = std::min<uint32_t>(in.raw(1), in.type.bits);
  if (in.type.kind == Type::Signed)
    return in.s(0) >> std::min<uint64_t>(distance, 63);
  return distance == 64 ? 0 : in.u(0) >> distance;
}

static uint64_t shiftFunnel(In in) {
  uint64_t both = in.u(1) << 32 | in.u(0);
  uint64_t distance =
      in.i.has("wrap") ? in.u(2) % 32 : std::min<uint64_t>(in.u(2), 32);
  return in.i.has("l") ? both << distance >> 32 : both >> distance;
}

static uint64_t permuteBytes(In in) {
  uint64_t both = in.u(1) << 32 | in.u(0);
  uint64_t result = 0;
  for (uint64_t n = 0; n < 4; ++n) {
    uint64_t selector = in.u(2) >> 4 * n & 15;
    uint64_t byte = both >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * n;
  }
  return result;
}

static uint64_t getByteDistances(In in) {
  uint64_t result = 0;
  for (uint64_t shift = 0; shift < 32; shift += 8) {
    uint64_t lhs = in.u(0) >> shift & 0xff;
    uint64_t rhs = in.u(1) >> shift & 0xff;
    result |= (std::max(lhs, rhs) - std::min(lhs, rhs)) << shift;
  }
  return result;
}

static uint64_t insertField(In in) {
  uint64_t mask = ((uint64_t{1} << (in.raw(3) & 0xff)) - 1)
                  << (in.raw(2) & 0xff);
  return (in.u(1) & ~mask) | (in.u(0) << (in.raw(2) & 0xff) & mask);
}

[[gnu::always_inline]] static inline uint64_t compare(In in) {
  if (in.unordered())
    return in.i.has(Unordered);
  if (in.less(0, 1))
    return in.i.has(Less);
  return in.i.has(in.less(1, 0) ? Greater : Equal);
}

[[gnu::always_inline]] static inline uint64_t pickExtreme(In in, bool largest) {
  if (in.unordered())
    return in.raw(std::isnan(in.f(0)) != in.i.has(KeepsNaN));
  return in.raw(in.less(0, 1) == largest);
}

[[gnu::always_inline]] static inline uint64_t convert(In in) {
  Type to = in.i.types[0];
  if (in.i.groups.size() == 3)
    return fromFloat(in.f(0), to) << to.bits | fromFloat(in.f(1), to);
  // The destination's register may be wider than its type.
  if (!isFloat(in.type))
    return isFloat(to) ? fromFloat(static_cast<float>(in.s(0)), to)
                       : extend(in.u(0), to);
  float value = in.f(0);
  if (in.i.has(RoundsDown) || in.i.has(RoundsUp))
    value = in.i.has(RoundsDown) ? std::floor(value) : std::ceil(value);
  if (isFloat(to))
    return fromFloat(value, to);
  return std::isnan(value) ? 0 : static_cast<int64_t>(value);
}

/// The last source is a truth table for the other three.
static uint64_t lookUpBits(In in) {
  uint64_t result = 0;
  for (unsigned row = 0; row < 8; ++row)
    if (in.raw(3) >> row & 1)
      result |= (row & 4 ? in.u(0) : ~in.u(0)) &
                (row & 2 ? in.u(1) : ~in.u(1)) & (row & 1 ? in.u(2) : ~in.u(2));
  return result;
}

/// A `mov` with a group on either side, which packs or unpacks.
static bool moveParts(Block &, Thread &thread, const Instruction &i) {
  auto partOf = [&](size_t side) {
    return Type{Type::Unsigned,
                i.types[0].bits / static_cast<unsigned>(i.groups[side].size())};
  };
  uint64_t value = 0;
  for (size_t n = 0; n < i.groups[1].size(); ++n)
    value |= extend(thread.read(i.groups[1][n]), partOf(1))
             << n * partOf(1).bits;
  for (size_t n = 0; n < i.groups[0].size(); ++n)
    thread.write(i.groups[0][n],
                 extend(value >> n * partOf(0).bits, partOf(0)));
  return true;
}

/// Of each half of a result that is a pair.
static unsigned getPartBits(const Instruction &i) { return i.types[0].bits; }

template <typename Operation>
static bool compute(Block &, Thread &thread, const Instruction &i) {
  Type type = i.types.back();
  uint64_t result = Operation::apply({thread, i, type});
  if (type.isPair)
    result = extend(result, {Type::Unsigned, getPartBits(i)}) |
             Operation::apply({thread, i, type, type.bits}) << getPartBits(i);
  thread.write(i[0], result);
  return true;
}

/// With the type known, an inlined operation folds to a few machine
/// instructions.
template <typename Operation, Type::Kind Kind, unsigned Bits>
static bool computeAs(Block &, Thread &thread, const Instruction &i) {
  thread.write(i[0], Operation::apply({thread, i, {Kind, Bits}}));
  return true;
}

/// `add`, `sub` or `fma` whose last source and result are f32, and whose other
/// sources have 16 bits.
static bool computeMixed(Block &, Thread &thread, const Instruction &i) {
  In narrow{thread, i, i.types[1]};
  bool isFma = i.parts[0] == "fma";
  float last = In{thread, i, kF32}.f(isFma ? 2 : 1);
  thread.write(i[0], fromFloat(std::fma(narrow.f(0), isFma ? narrow.f(1) : 1,
                                        i.parts[0] == "sub" ? -last : last),
                               kF32));
  return true;
}

template <typename Operation>
static Handler specialise(Type type) {
  if (type.kind == Type::Unsigned && type.bits == 32)
    return computeAs<Operation, Type::Unsigned, 32>;
  if (type.kind == Type::Signed && type.bits == 32)
    return computeAs<Operation, Type::Signed, 32>;
  if (type.kind == Type::Signed && type.bits == 64)
    return computeAs<Operation, Type::Signed, 64>;
  if (type.kind == Type::Float && type.bits == 32 && !type.isPair)
    return computeAs<Operation, Type::Float, 32>;
  if (type.kind == Type::BFloat && !type.isPair)
    return computeAs<Operation, Type::BFloat, 16>;
  if (type.kind == Type::Unsigned && type.bits == 1)
    return computeAs<Operation, Type::Unsigned, 1>;
  return compute<Operation>;
}

#define INTEGER(name, expression)                                              \
  {name, [](Type type) {                                                       \
     struct Operation {                                                        \
       static uint64_t apply(In in) { return (expression); }                   \
     };                                                                        \
     return specialise<Operation>(type);                                       \
   }}
#define FLOAT(name, expression) INTEGER(name, fromFloat((expression), in.type))

static Handler findOperation(const std::string &name, Type type) {
  using Table = std::map<std::string, Handler (*)(Type)>;
  static const Table kAnyType{INTEGER("mov", in.u(0)),
                              INTEGER("cvta", in.u(0)),
                              INTEGER("cvt", convert(in)),
                              INTEGER("setp", compare(in)),
                              INTEGER("selp", in.raw(in.raw(2) & 1 ? 0 : 1)),
                              INTEGER("min", pickExtreme(in, false)),
                              INTEGER("max", pickExtreme(in, true))};
  static const Table kIntegers{
      INTEGER("add", in.u(0) + in.u(1)),
      INTEGER("sub", in.u(0) - in.u(1)),
      INTEGER("neg", -in.u(0)),
      INTEGER("mul", multiply(in)),
      INTEGER("mad", multiply(in) + in.raw(2)),
      INTEGER("div", in.s(1) ? in.s(0) / in.s(1) : -1),
      INTEGER("rem", in.s(1) ? in.s(0) % in.s(1) : -1),
      INTEGER("and", in.u(0) & in.u(1)),
      INTEGER("or", in.u(0) | in.u(1)),
      INTEGER("xor", in.u(0) ^ in.u(1)),
      INTEGER("not", ~in.u(0)),
      INTEGER("lop3", lookUpBits(in)),
      INTEGER("shl", static_cast<uint32_t>(in.raw(1)) < 64
                         ? in.u(0) << (in.raw(1) & 63)
                         : 0),
      INTEGER("shr", shiftRight(in)),
      INTEGER("shf", shiftFunnel(in)),
      INTEGER("prmt", permuteBytes(in)),
      INTEGER("vabsdiff4", getByteDistances(in)),
      INTEGER("bfi", insertField(in)),
      INTEGER("bfe",
              extend(in.u(0) >> (in.raw(1) & 63),
                     {in.type.kind, static_cast<unsigned>(in.raw(2) & 0xff)}))};
  static const Table kFloats{FLOAT("add", in.f(0) + in.f(1)),
                             FLOAT("sub", in.f(0) - in.f(1)),
                             FLOAT("mul", in.f(0) * in.f(1)),
                             FLOAT("div", in.f(0) / in.f(1)),
                             FLOAT("fma", std::fma(in.f(0), in.f(1), in.f(2))),
                             FLOAT("neg", -in.f(0)),
                             FLOAT("abs", std::abs(in.f(0))),
                             FLOAT("copysign", std::copysign(in.f(1), in.f(0))),
                             FLOAT("rcp", 1 / in.f(0)),
                             FLOAT("sqrt", std::sqrt(in.f(0))),
                             FLOAT("tanh", std::tanh(in.f(0))),
                             FLOAT("ex2", std::exp2(in.f(0)))};
  for (const Table *table : {&kAnyType, isFloat(type) ? &kFloats : &kIntegers})
    if (auto found = table->find(name); found != table->end())
      return found->second(type);
  return nullptr;
}

Handler simulator::findArithmetic(const Instruction &i) {
  if (i.types.empty())
    return nullptr;
  const std::string &name = i.parts[0];
  if (name == "setp" && (i.types[0].isPair || i.groups.size() != 3 ||
                         !(i.modifiers & (Less | Equal | Greater | Unordered))))
    return nullptr;
  if (name == "mov" && i.groups[0].size() + i.groups[1].size() > 2)
    return moveParts;
  if (i.types.size() > 1 && name != "cvt" && name != "vabsdiff4")
    return name == "add" || name == "sub" || name == "fma" ? computeMixed
                                                           : nullptr;
  return findOperation(name, i.types.back());
}
