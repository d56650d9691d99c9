//===- Digits.cpp - Rows as integers, for dot products of bytes -----------===//

#include "Codegen/Cpu/Digits.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Builder/Numbers.h"
#include "Codegen/Cpu/MicroKernels.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::cpu;

Val cpu::addDotProducts(TileBuilder &b, tile::MatmulOp op, Val sums,
                        ArrayRef<Val> unsignedBytes,
                        ArrayRef<Val> signedBytes) {
  const int64_t lanes = sums.length();
  auto toBytes = [&](Val words) -> Value {
    return b.reinterpret(b.splat(words, lanes), b.getI8Type());
  };
  Val pairs;
  for (auto [lhs, rhs] : llvm::zip(unsignedBytes, signedBytes)) {
    if (Schedule::hasVnni(op)) {
      sums = b.callIntrinsic("llvm.x86.avx512.vpdpbusd.512", sums.getType(),
                             {sums, toBytes(lhs), toBytes(rhs)});
      continue;
    }
    Val own = b.callIntrinsic(lanes == 16 ? "llvm.x86.avx512.pmaddubs.w.512"
                                          : "llvm.x86.avx2.pmadd.ub.sw",
                              b.getTypeOf(b.getI16Type(), 2 * lanes),
                              {toBytes(lhs), toBytes(rhs)});
    pairs = pairs ? pairs + own : own;
  }
  if (!pairs)
    return sums;
  return sums + b.callIntrinsic(lanes == 16 ? "llvm.x86.avx512.pmaddw.d.512"
                                            : "llvm.x86.avx2.pmadd.wd",
                                sums.getType(),
                                {pairs, b.splat(pairs.constant(1), 2 * lanes)});
}

static int64_t chooseGroup(tile::MatmulOp op) {
  constexpr int64_t kLargest = 128;
  OperandTypes types = op.getGemmTypes();
  return std::gcd(std::gcd(kLargest, op.getTiling().tileK),
                  std::gcd(types.getWeightGroup(), types.inputGroup));
}

bool Digits::apply(tile::MatmulOp op) {
  OperandTypes types = op.getGemmTypes();
  if (!types.format || types.inPlace || types.rowType.isF32() ||
      !Schedule::hasAvx2(op) || chooseGroup(op) % kDepthUnit != 0)
    return false;
  return types.format->getCodec().bits == 4 ||
         (types.format->codec == Codec::Int8 && !types.format->hasZeros &&
          Schedule::hasVnni(op));
}

Digits::Digits(TileBuilder &b, tile::MatmulOp op, int64_t span)
    : b(b), op(op), group(chooseGroup(op)),
      count(op.getGemmTypes().rowType.isInteger() ? 1 : 3),
      rows{{}, llvm::divideCeilSigned(span, group) * getGroupBytes()} {
  rows.start = allocateLocal(b, op.getTiling().tileRows * rows.rowBytes);
}

void Digits::writeGroup(Val row, Val k, Val end, Value into) {
  constexpr int64_t kBits = 22;
  auto store = [&](Val value, int64_t offset) {
    LLVM::StoreOp::create(b, value, addBytes(b, into, b.i64(offset)),
                          /*alignment=*/1);
  };
  Vals runs;
  Val peaks;
  for (int64_t at = 0; at < group; at += kDepthUnit) {
    Val isInside = k + at < end;
    Val run = loadRun(b, op, row, select(isInside, k + at, k));
    runs.push_back(select(isInside, run, b.f32(0)));
    Val sizes = toBits(runs.back()) & INT32_MAX;
    peaks = peaks ? max(peaks, sizes) : sizes;
  }
  Val scale = loadRowScale(b, op, row, k);
  scale = scale ? scale : b.f32(1);
  Val factor = b.f32(1);
  if (count > 1) {
    Val peak = b.reduce(vector::CombiningKind::MAXSI, peaks);
    Val exponent = max((peak >> kMantissaBits) - (kBits - 1), 1);
    factor = fromBits((b.i32(254) - exponent) << kMantissaBits);
    // The second term passes infinities and NaN on.
    scale = scale * (fromBits(exponent << kMantissaBits) + fromBits(peak) * 0);
  }

  // Adding this rounds to an integer, and leaves it in the low bits.
  constexpr double kShifter = 3 << (kMantissaBits - 1);
  const int64_t perWord = op.getLayout().getDepth();
  Val total = b.i32(0);
  for (auto [index, run] : llvm::enumerate(runs)) {
    Val integers = toBits(run * factor + kShifter) - toBits(b.f32(kShifter));
    total = total + integers;
    integers = b.shuffle(integers, integers, kDepthUnit, [&](int64_t i) {
      return i / perWord * perWord + i % 4 * (perWord / 4) + i % perWord / 4;
    });
    for (int64_t digit = 0; digit < count; ++digit) {
      store(b.cast<arith::TruncIOp>(integers, b.getI8Type()),
            digit * group + static_cast<int64_t>(index) * kDepthUnit);
      integers = (integers + 128) >> 8;
    }
  }
  store(scale, count * group);
  store(b.cast<arith::SIToFPOp>(b.reduce(vector::CombiningKind::ADD, total),
                                b.getF32Type()),
        count * group + 4);
}

void Digits::write(Val begin, Val end) {
  b.loop(b.i32(0), b.wrap(op.getNumRows()), b.i32(1), [&](Val row) {
    b.loop(begin, end, b.i32(group), [&](Val k) {
      writeGroup(row, k, end,
                 addBytes(b, rows.start,
                          row * rows.rowBytes +
                              (k - begin) / group * getGroupBytes()));
    });
  });
}

Value Digits::locate(int64_t row, Val inSpan) {
  return addBytes(b, rows.start,
                  inSpan / group * getGroupBytes() + row * rows.rowBytes);
}

Vals Digits::load(Value own, Val inGroup, int64_t digit) {
  Vals words;
  for (int64_t at = 0; at < op.getLayout().getDepth(); at += 4)
    words.push_back(b.make<LLVM::LoadOp>(
        b.getI32Type(), addBytes(b, own, inGroup + (digit * group + at)),
        /*alignment=*/4));
  return words;
}

Val Digits::join(Value own, ArrayRef<Val> sums, Val zeros) {
  auto read = [&](int64_t offset) {
    return b.make<LLVM::LoadOp>(b.getF32Type(),
                                addBytes(b, own, b.i64(count * group + offset)),
                                /*alignment=*/4);
  };
  Val total = zeros * (read(4) * -1);
  for (int64_t digit = count; digit-- > 0;)
    total = fma(b.cast<arith::SIToFPOp>(sums[digit], b.getF32Type()),
                b.f32(1 << 8 * digit), total);
  return total * read(0);
}
