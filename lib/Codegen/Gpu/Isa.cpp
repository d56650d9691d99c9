//===- Isa.cpp - GPU instructions, with types -----------------------------===//

#include "Codegen/Gpu/Isa.h"
#include "Codegen/Builder/Memory.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::moe;
using llvm::formatv;

static Vals unpack(GpuBuilder &b, Value structure, int64_t count) {
  Vals values;
  for (int64_t i = 0; i < count; ++i)
    values.push_back(b.make<LLVM::ExtractValueOp>(structure, i));
  return values;
}

static StringRef getConstraint(Type type) {
  if (type.isF32())
    return "f";
  if (type.isInteger(1))
    return "b";
  return type.isInteger(32) ? "r" : "l";
}

/// Emits inline PTX with side effects, which keeps its place among the other
/// such statements. `$0` is the first result; the operands follow.
static Vals emitPtx(GpuBuilder &b, const Twine &text,
                    ArrayRef<Val> operands = {}, ArrayRef<Type> results = {}) {
  SmallVector<std::string> constraints;
  for (Type type : results)
    constraints.push_back(("=" + getConstraint(type)).str());
  for (Val operand : operands)
    constraints.push_back(getConstraint(operand.getType()).str());
  constraints.push_back("~{memory}");

  Type type = results.empty() ? Type() : results[0];
  if (results.size() > 1)
    type = LLVM::LLVMStructType::getLiteral(b.getContext(), results);
  auto op = LLVM::InlineAsmOp::create(
      b, type, toValues(operands), text.str(), llvm::join(constraints, ","),
      /*has_side_effects=*/true, /*is_align_stack=*/false,
      LLVM::TailCallKind::None, LLVM::AsmDialectAttr(), ArrayAttr());
  return results.size() <= 1
             ? b.wrap(op.getResults())
             : unpack(b, op.getRes(), static_cast<int64_t>(results.size()));
}

/// Emits a loop of nothing but its test.
static void spinUntil(GpuBuilder &b, function_ref<Val()> isDone) {
  auto loop = scf::WhileOp::create(b, TypeRange(), ValueRange());
  OpBuilder::InsertionGuard guard(b);
  b.createBlock(&loop.getBefore());
  scf::ConditionOp::create(b, isDone() ^ b.i1(true), ValueRange());
  b.createBlock(&loop.getAfter());
  scf::YieldOp::create(b);
}

/// LLVM's pointers have 64 bits. ptxas folds a constant term into an
/// instruction's address only if it is added after the widening.
static Value
toPointer(GpuBuilder &b, Val address,
          NVVM::NVVMMemorySpace space = NVVM::NVVMMemorySpace::Shared) {
  int64_t offset = 0;
  APInt term;
  for (arith::AddIOp sum;
       (sum = address.get().getDefiningOp<arith::AddIOp>()) &&
       matchPattern(sum.getRhs(), m_ConstantInt(&term));) {
    offset += term.getSExtValue();
    address = b.wrap(sum.getLhs());
  }
  auto type = b.getType<LLVM::LLVMPointerType>(static_cast<unsigned>(space));
  return addBytes(b, LLVM::IntToPtrOp::create(b, type, address.get()),
                  b.i32(offset));
}

//===----------------------------------------------------------------------===//
// Barriers and fences
//===----------------------------------------------------------------------===//

void ptx::syncAtBarrier(GpuBuilder &b, Val id, int64_t numThreads) {
  NVVM::BarrierOp::create(b, Type(), id, b.i32(numThreads),
                          NVVM::BarrierReductionAttr(), Value());
}

/// NVVM's op for this only turns into inline PTX.
void ptx::arriveAtBarrier(GpuBuilder &b, Val id, int64_t numThreads) {
  b.callIntrinsic("llvm.nvvm.barrier.cta.arrive.aligned.count", Type(),
                  {id, b.i32(numThreads)});
}

void ptx::syncWarp(GpuBuilder &b) { NVVM::SyncWarpOp::create(b, b.i32(-1)); }

void ptx::syncCluster(GpuBuilder &b) {
  NVVM::ClusterArriveOp::create(b, /*aligned=*/UnitAttr());
  NVVM::ClusterWaitOp::create(b, /*aligned=*/UnitAttr());
}

void ptx::inOneLane(GpuBuilder &b, function_ref<void()> body) {
  b.when(b.make<NVVM::ElectSyncOp>(b.getI1Type(), Value()), body);
}

void ptx::fenceAsyncProxy(GpuBuilder &b) {
  NVVM::FenceProxyOp::create(
      b, NVVM::ProxyKind::async_shared,
      b.getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta));
}

void ptx::fenceDevice(GpuBuilder &b) {
  LLVM::FenceOp::create(b, LLVM::AtomicOrdering::acq_rel, "device");
}

//===----------------------------------------------------------------------===//
// mbarriers
//===----------------------------------------------------------------------===//

void ptx::initMbarrier(GpuBuilder &b, Val barrier, int64_t arrivals) {
  NVVM::MBarrierInitOp::create(b, toPointer(b, barrier), b.i32(arrivals),
                               /*predicate=*/Value());
}

void ptx::waitForMbarrier(GpuBuilder &b, Val barrier, Val parity) {
  Value pointer = toPointer(b, barrier);
  spinUntil(b, [&] {
    return b.make<NVVM::MBarrierTryWaitOp>(b.getI1Type(), pointer, parity,
                                           /*ticks=*/Value());
  });
}

void ptx::arrive(GpuBuilder &b, Val barrier, Val condition) {
  b.when(condition, [&] {
    NVVM::MBarrierArriveOp::create(b, Type(), toPointer(b, barrier),
                                   /*count=*/Value());
  });
}

/// The ops for this would put a branch into the mainloop, in place of a
/// predicate.
void ptx::arriveAtBlock(GpuBuilder &b, Val barrier, Val block, Val condition) {
  emitPtx(b,
          "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, $0, $2;\n"
          "@$1 mbarrier.arrive.shared::cluster.b64 _, [remote];\n}",
          {barrier, condition, block});
}

void ptx::arriveAndExpect(GpuBuilder &b, Val barrier, Val bytes) {
  NVVM::MBarrierArriveExpectTxOp::create(
      b, Type(), toPointer(b, barrier), bytes, NVVM::MemScopeKind::CTA,
      /*relaxed=*/false, /*predicate=*/Value());
}

void ptx::arriveAfterCpAsync(GpuBuilder &b, Val barrier) {
  NVVM::CpAsyncMBarrierArriveOp::create(b, toPointer(b, barrier),
                                        /*noinc=*/true);
}

//===----------------------------------------------------------------------===//
// Asynchronous copies
//===----------------------------------------------------------------------===//

/// No op makes a cache policy.
static Val createEvictFirstPolicy(GpuBuilder &b) {
  return emitPtx(b, "createpolicy.fractional.L2::evict_first.b64 $0;", {},
                 b.getI64Type())[0];
}

void ptx::loadByTma(GpuBuilder &b, const TmaBox &box, Val address,
                    Val barrier) {
  constexpr int kBothBlocks = 3;
  Value to = toPointer(b, address, NVVM::NVVMMemorySpace::SharedCluster);
  Val blocks =
      box.isMulticast ? b.constant(b.getI16Type(), kBothBlocks) : Val();
  Val policy = box.evictsFirst ? createEvictFirstPolicy(b) : Val();
  NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
      b, to, box.tensorMap, toValues(Vals(llvm::reverse(box.indices))),
      toPointer(b, barrier), /*im2colOffsets=*/ValueRange(), blocks, policy,
      NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false, NVVM::CTAGroupKindAttr(),
      /*predicate=*/Value());
}

/// For a kernel's argument, LLVM 22 emits NVVM's op twice.
void ptx::prefetchTensorMap(GpuBuilder &b, Val tensorMap) {
  emitPtx(b, "prefetch.tensormap [$0];", tensorMap);
}

void ptx::prefetchToL2(GpuBuilder &b, Value pointer, int64_t bytes) {
  NVVM::CpAsyncBulkPrefetchOp::create(b, pointer, b.i32(bytes),
                                      createEvictFirstPolicy(b));
}

/// The address is formed here, as LLVM would keep one for every row in two
/// registers. Only whole 16 bytes can pass L1 by.
static void startCopy(GpuBuilder &b, const ptx::AsyncCopy &copy) {
  std::string instruction =
      formatv("cp.async.{0}.shared.global [$0 + {1}], [from], {2}, $3;",
              copy.bytes == 16 ? "cg" : "ca", copy.addressOffset, copy.bytes);
  emitPtx(b,
          copy.row ? formatv("{{\n.reg .pred exists;\n.reg .b64 from;\n"
                             "setp.ge.s32 exists, $1, 0;\n"
                             "mad.wide.u32 from, $1, {0}, $2;\n@exists {1}\n}",
                             copy.distance, instruction)
                   : formatv("{{\n.reg .b64 from;\nadd.s64 from, $2, {0};\n"
                             "@$1 {1}\n}",
                             copy.distance, instruction),
          {copy.address, copy.row ? copy.row : copy.condition,
           b.wrap(copy.source), copy.validBytes});
}

void ptx::copyAsync(GpuBuilder &b, ArrayRef<AsyncCopy> copies) {
  for (const AsyncCopy &copy : copies)
    startCopy(b, copy);
}

void ptx::commitCpAsync(GpuBuilder &b) {
  NVVM::CpAsyncCommitGroupOp::create(b);
}

void ptx::waitForCpAsyncGroups(GpuBuilder &b, int64_t pending) {
  NVVM::CpAsyncWaitGroupOp::create(b, pending);
}

void ptx::waitForCpAsync(GpuBuilder &b) {
  b.callIntrinsic("llvm.nvvm.cp.async.wait.all", Type(), {});
}

//===----------------------------------------------------------------------===//
// Loads and stores
//===----------------------------------------------------------------------===//

Vals ptx::loadMatrices(GpuBuilder &b, Val address, int64_t offset,
                       bool transposes, int64_t count) {
  Type type = LLVM::LLVMStructType::getLiteral(
      b.getContext(), SmallVector<Type>(count, b.getI32Type()));
  Value all = NVVM::LdMatrixOp::create(
      b, type, toPointer(b, address + offset), count,
      transposes ? NVVM::MMALayout::col : NVVM::MMALayout::row,
      b.getAttr<NVVM::LdStMatrixShapeAttr>(8, 8), NVVM::LdStMatrixEltType::B16);
  return unpack(b, all, count);
}

void ptx::storeMatrices(GpuBuilder &b, Val address, ArrayRef<Val> matrices,
                        bool transposes) {
  NVVM::StMatrixOp::create(
      b, toPointer(b, address), toValues(matrices),
      transposes ? NVVM::MMALayout::col : NVVM::MMALayout::row,
      b.getAttr<NVVM::LdStMatrixShapeAttr>(8, 8), NVVM::LdStMatrixEltType::B16);
}

/// NVVM has no op for it.
Val ptx::transposeMatrix(GpuBuilder &b, Val matrix) {
  return emitPtx(b, "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", matrix,
                 b.getI32Type())[0];
}

void ptx::storeSharedWord(GpuBuilder &b, Val address, Val word) {
  LLVM::StoreOp::create(b, word, toPointer(b, address), sizeof(int32_t));
}

/// LLVM would move an ordinary load, and the arithmetic of an ordinary store's
/// address, into the store's branch. These stay where they are, and predicated.
Vals ptx::loadSharedChunk(GpuBuilder &b, Val address) {
  return emitPtx(b, "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", address,
                 SmallVector<Type>(4, b.getI32Type()));
}

Vals ptx::loadGlobalChunk(GpuBuilder &b, Value pointer, Val condition,
                          ArrayRef<Val> otherwise) {
  Vals operands(otherwise);
  operands.append({b.wrap(pointer), condition});
  return emitPtx(
      b,
      "mov.b32 $0, $4; mov.b32 $1, $5; mov.b32 $2, $6; mov.b32 $3, $7; "
      "@$9 ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$8];",
      operands, SmallVector<Type>(4, b.getI32Type()));
}

void ptx::storeGlobalChunk(GpuBuilder &b, ArrayRef<Val> words, Value pointer,
                           Val condition) {
  Vals operands(words);
  operands.append({b.wrap(pointer), condition});
  emitPtx(b, "@$5 st.global.v4.b32 [$4], {$0, $1, $2, $3};", operands);
}

constexpr unsigned kWordBytes = 4;

static void storeRelaxed(GpuBuilder &b, Val value, Value pointer,
                         StringRef scope) {
  auto store = LLVM::StoreOp::create(b, value, pointer, kWordBytes);
  store.setOrdering(LLVM::AtomicOrdering::monotonic);
  store.setSyncscope(scope);
}

void ptx::clearFlag(GpuBuilder &b, Val address) {
  storeSharedWord(b, address, b.i32(0));
}

void ptx::setFlag(GpuBuilder &b, Val address) {
  LLVM::StoreOp::create(b, b.i32(1), toPointer(b, address), kWordBytes,
                        /*isVolatile=*/true);
}

Val ptx::readFlag(GpuBuilder &b, Val address) {
  return b.make<LLVM::LoadOp>(b.getI32Type(), toPointer(b, address), kWordBytes,
                              /*isVolatile=*/true) != 0;
}

void ptx::postWord(GpuBuilder &b, Val address, Val value) {
  storeRelaxed(b, value, toPointer(b, address), "block");
}

void ptx::postWordToBlock(GpuBuilder &b, Val address, int64_t block,
                          Val value) {
  auto type = b.getType<LLVM::LLVMPointerType>(
      static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster));
  Value remote =
      NVVM::MapaOp::create(b, type, toPointer(b, address), b.i32(block));
  storeRelaxed(b, value, remote, "cluster");
}

/// The sleep leaves shared memory's bandwidth to the tensor cores. Written as a
/// loop of ops, the tile's index no longer stays in a uniform register.
Val ptx::waitUntilAbove(GpuBuilder &b, Val address, Val old) {
  return emitPtx(
      b,
      "{\n.reg .pred old;\n.reg .b32 next;\nretry:\n"
      "ld.volatile.shared.u32 next, [$1];\nsetp.le.s32 old, next, $2;\n"
      "@old nanosleep.u32 50;\n@old bra retry;\nmov.b32 $0, next;\n}",
      {address, old}, b.getI32Type())[0];
}

/// The ops for these two would branch, in place of a predicate. ptxas would
/// merge a warp's additions, and wait at once to share their result out.
Val ptx::fetchAndIncrement(GpuBuilder &b, Value pointer, Val condition) {
  return emitPtx(b, "@$2 atom.global.inc.u32 $0, [$1], 0x7fffffff;",
                 {b.wrap(pointer), condition}, b.getI32Type())[0];
}

void ptx::discardLine(GpuBuilder &b, Value pointer, Val condition) {
  emitPtx(b, "@$1 discard.global.L2 [$0], 128;", {b.wrap(pointer), condition});
}

//===----------------------------------------------------------------------===//
// Arithmetic and time
//===----------------------------------------------------------------------===//

Val ptx::roundToPair(GpuBuilder &b, Type type, Val low, Val high) {
  Val values = b.cast<arith::TruncFOp>(b.pack({low, high}), type);
  return b.make<LLVM::BitcastOp>(b.getI32Type(), values.get());
}

template <typename Op, typename... Pairs>
static Val applyToPairs(GpuBuilder &b, Type type, Pairs... pairs) {
  auto open = [&](Val pair) {
    return b.make<LLVM::BitcastOp>(b.getTypeOf(type, 2), pair.get()).get();
  };
  // The braces keep the order of the ops.
  SmallVector<Value> operands{open(pairs)...};
  return b.make<LLVM::BitcastOp>(
      b.getI32Type(), b.make<Op>(b.getTypeOf(type, 2), operands).get());
}

Val ptx::multiplyPairs(GpuBuilder &b, Type type, Val lhs, Val rhs) {
  return applyToPairs<arith::MulFOp>(b, type, lhs, rhs);
}

Val ptx::subtractPairs(GpuBuilder &b, Type type, Val lhs, Val rhs) {
  return applyToPairs<arith::SubFOp>(b, type, lhs, rhs);
}

Val ptx::multiplyAndAddPairs(GpuBuilder &b, Type type, Val lhs, Val rhs,
                             Val addend) {
  return applyToPairs<LLVM::FMAOp>(b, type, lhs, rhs, addend);
}

/// ptxas makes this a part of the instruction that reads the result.
Val ptx::repeatHalf(GpuBuilder &b, Val pair, int64_t half) {
  return emitPtx(b,
                 half ? "{\n.reg .b16 lo, hi;\nmov.b32 {lo, hi}, $1;\nmov.b32 "
                        "$0, {hi, hi};\n}"
                      : "{\n.reg .b16 lo, hi;\nmov.b32 {lo, hi}, $1;\nmov.b32 "
                        "$0, {lo, lo};\n}",
                 {pair}, b.getI32Type())[0];
}

Val ptx::permuteBytes(GpuBuilder &b, Val low, Val high, Val selectors) {
  return b.callIntrinsic("llvm.nvvm.prmt", b.getI32Type(),
                         {low, high, selectors});
}

/// An instruction has only one immediate, and for two ops ptxas will not spend
/// a register on the other.
Val ptx::maskAndFlip(GpuBuilder &b, Val value, int32_t mask, int32_t flips) {
  return emitPtx(b, "lop3.b32 $0, $1, $2, $3, 0x6a;",
                 {value, b.i32(mask), b.i32(flips)}, b.getI32Type())[0];
}

Val ptx::getByteDistances(GpuBuilder &b, Val lhs, Val rhs) {
  return emitPtx(b, "vabsdiff4.u32.u32.u32 $0, $1, $2, $3;",
                 {lhs, rhs, b.i32(0)}, b.getI32Type())[0];
}

/// ptxas orders instructions freely within a basic block, so a loop ends that.
void ptx::finishComputing(GpuBuilder &b, ArrayRef<Val> values, Val zero) {
  Vals operands{zero != 0};
  llvm::append_range(operands, values);
  emitPtx(b, "{\nnever:\n@$0 nanosleep.u32 1;\n@$0 bra.uni never;\n}",
          operands);
}

Val ptx::copy(GpuBuilder &b, Val value, Val zero) {
  return emitPtx(b, "add.s32 $0, $1, $2;", {value, zero}, b.getI32Type())[0];
}

Val ptx::readClock(GpuBuilder &b) {
  return b.make<NVVM::ClockOp>(b.getI32Type());
}

void ptx::waitForClock(GpuBuilder &b, Val cycle) {
  spinUntil(b, [&] { return readClock(b) - cycle >= 0; });
}

//===----------------------------------------------------------------------===//
// MMA on named registers, which no op can refer to
//===----------------------------------------------------------------------===//

static std::string spell(const ptx::Registers &registers, int64_t index) {
  return registers.name + std::to_string(registers.first + index);
}

/// As a vector operand.
static std::string spellAll(const ptx::Registers &registers, int64_t count) {
  return "{" +
         llvm::join(llvm::map_range(
                        llvm::seq(count),
                        [&](int64_t index) { return spell(registers, index); }),
                    ", ") +
         "}";
}

static StringRef getMoveToFloat(const ptx::Registers &registers) {
  return registers.holdIntegers ? "cvt.rn.f32.s32" : "mov.b32";
}

void ptx::declare(GpuBuilder &b, const Registers &registers, int64_t count) {
  emitPtx(b,
          formatv(".reg .{0}32 {1}<{2}>;", registers.holdIntegers ? "s" : "f",
                  registers.name, count));
}

void ptx::clear(GpuBuilder &b, ArrayRef<Registers> runs, int64_t count) {
  std::string text;
  for (const Registers &run : runs)
    for (int64_t i = 0; i < count; ++i)
      text += formatv("mov.b32 {0}, 0;\n", spell(run, i));
  emitPtx(b, text);
}

Val ptx::readAsFloat(GpuBuilder &b, const Registers &registers) {
  return emitPtx(
      b,
      formatv("{0} $0, {1};", getMoveToFloat(registers), spell(registers, 0)),
      {}, b.getF32Type())[0];
}

void ptx::addScaled(GpuBuilder &b, const Registers &sums,
                    const Registers &parts, ArrayRef<Val> scales) {
  std::string text = "{\n.reg .f32 term;\n";
  for (int64_t i : llvm::seq<int64_t>(scales.size()))
    text += formatv("{0} term, {1};\nfma.rn.f32 {2}, term, ${3}, {2};\n",
                    getMoveToFloat(parts), spell(parts, i), spell(sums, i), i);
  emitPtx(b, text + "}", scales);
}

/// A descriptor holds addresses and strides in units of this many bytes.
constexpr int64_t kDescriptorUnit = 16;

static Val makeDescriptor(GpuBuilder &b, Val address) {
  constexpr int64_t kSwizzle128 = int64_t{1} << 62;
  constexpr int64_t kEightRowStride = (int64_t{8} * 128 / kDescriptorUnit)
                                      << 32;
  constexpr int64_t kUnusedLeadingStride = 1 << 16;
  constexpr int64_t kAddressMask = (1 << 18) - 1;
  Val start = (address & kAddressMask) / kDescriptorUnit;
  return b.cast<arith::ExtUIOp>(start, b.getI64Type()) |
         b.i64(kSwizzle128 | kEightRowStride | kUnusedLeadingStride);
}

/// What follows N in the instruction's name, and its last operands: the signs
/// of A and B, and whether those in shared memory are transposed.
static std::pair<StringRef, StringRef> spellWgmma(Type type, bool hasFragment) {
  if (type.isInteger())
    return {"k32.s32.s8.s8", ""};
  if (isQuantisedType(type))
    return {"k32.f32.e4m3.e4m3", ", 1, 1"};
  return {type.isBF16() ? "k16.f32.bf16.bf16" : "k16.f32.f16.f16",
          hasFragment ? ", 1, 1, 0" : ", 1, 1, 0, 0"};
}

void ptx::startWgmma(GpuBuilder &b, const WgmmaGroup &group) {
  Vals operands{makeDescriptor(b, group.a), makeDescriptor(b, group.b)};
  // Only a literal tells ptxas that the registers are not read.
  StringRef first = group.accumulate ? "$2" : "0";
  if (group.accumulate)
    operands.push_back(group.accumulate);

  std::string text = "{\n.reg .b64 a, b;\nwgmma.fence.sync.aligned;\n";
  for (const WgmmaGroup::Step &step : group.steps) {
    text +=
        formatv("add.s64 b, $1, {0};\n", step.bOffsetBytes / kDescriptorUnit);
    std::string lhs = "a";
    if (size_t at = operands.size(); !step.fragment.empty())
      lhs = formatv("{{${0}, ${1}, ${2}, ${3}}", at, at + 1, at + 2, at + 3);
    else
      text +=
          formatv("add.s64 a, $0, {0};\n", step.aOffsetBytes / kDescriptorUnit);
    operands.append(step.fragment);
    auto [types, modifiers] =
        spellWgmma(group.elementType, !step.fragment.empty());
    text += formatv(
        "wgmma.mma_async.sync.aligned.m64n{0}{1} {2}, {3}, b, {4}{5};\n",
        group.n, types, spellAll(step.sums, group.n / 2), lhs,
        step.isFirst ? first : "1", modifiers);
  }
  emitPtx(b, text + "wgmma.commit_group.sync.aligned;\n}", operands);
}

void ptx::waitForWgmma(GpuBuilder &b, int64_t pending) {
  NVVM::WgmmaWaitGroupSyncOp::create(b, pending);
}

/// What follows `m16n8` in the instruction's name.
static StringRef spellMma(Type type) {
  if (type.isInteger())
    return "k32.row.col.s32.s8.s8.s32";
  if (isQuantisedType(type))
    return "k32.row.col.f32.e4m3.e4m3.f32";
  return type.isBF16() ? "k16.row.col.f32.bf16.bf16.f32"
                       : "k16.row.col.f32.f16.f16.f32";
}

void ptx::multiplyInWarp(GpuBuilder &b, Type type, const Registers &sums,
                         ArrayRef<Val> lhs, ArrayRef<Val> rhs) {
  Vals operands(lhs);
  llvm::append_range(operands, rhs);
  emitPtx(b,
          formatv("mma.sync.aligned.m16n8{0} {1}, {{$0, $1, $2, $3}, {{$4, "
                  "$5}, {1};",
                  spellMma(type), spellAll(sums, 4)),
          operands);
}
