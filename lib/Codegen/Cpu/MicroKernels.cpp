//===- MicroKernels.cpp - Sums that stay in a CPU's registers -------------===//

#include "Codegen/Cpu/MicroKernels.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Builder/Numbers.h"
#include "Codegen/Cpu/Digits.h"
#include "Codegen/Cpu/Panels.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::cpu;

Value cpu::allocateLocal(KernelBuilder &b, int64_t bytes) {
  OpBuilder::InsertionGuard guard(b);
  Operation *parent = b.getBlock()->getParentOp();
  auto function = dyn_cast<LLVM::LLVMFuncOp>(parent);
  b.setInsertionPointToStart(
      &(function ? function : parent->getParentOfType<LLVM::LLVMFuncOp>())
           .front());
  return LLVM::AllocaOp::create(b, LLVM::LLVMPointerType::get(b.getContext()),
                                b.getI8Type(), b.i64(bytes), /*alignment=*/64);
}

Value cpu::locateWeights(KernelBuilder &b, tile::MatmulOp op, Vals indices) {
  indices.resize(op.getWeights().getType().getRank(), b.i32(0));
  return getElementAddress(b, op.getWeights(),
                           getElementOffset(b, op.getWeights(), indices));
}

void cpu::forgetLoads(KernelBuilder &b) {
  LLVM::FenceOp::create(b, LLVM::AtomicOrdering::acquire, "singlethread");
}

void cpu::prefetch(KernelBuilder &b, Value address) {
  LLVM::Prefetch::create(b, address, /*rw=*/0, /*hint=*/2, /*cache=*/1);
}

namespace {

/// Each sum is a lane of a vector register.
class VectorKernel : public MicroKernel {
public:
  VectorKernel(TileBuilder &b, tile::MatmulOp op)
      : b(b), op(op), element(getPanelType(b, op)),
        panelRows(op.getLayout().getRows()), lanes(Schedule::getLanes(op)),
        blockDepth(element.isBF16() || element.isInteger()
                       ? 32 / element.getIntOrFloatBitWidth()
                       : 1),
        usesDot(Schedule::of(op).unit == CpuUnit::Dot || element.isInteger()) {}

  Type getRowType() const override {
    return usesDot ? element : b.getF32Type();
  }
  void accumulate(const MicroTile &tile) override;

private:
  Val load(Type type, int64_t length, Value address) {
    return b.make<LLVM::LoadOp>(b.getTypeOf(type, length), address,
                                /*alignment=*/2);
  }
  Val loadWeights(Value address, int64_t inBlock);
  Val multiplyAdd(Val value, Val weights, Val sum);
  Val sumRow(const MicroTile &tile, int64_t row);

  TileBuilder &b;
  tile::MatmulOp op;
  Type element;
  int64_t panelRows;
  int64_t lanes;
  int64_t blockDepth;
  /// Whether an instruction multiplies all of a lane's values.
  bool usesDot;
};

/// Tiles 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weights.
class AmxKernel : public MicroKernel {
public:
  AmxKernel(TileBuilder &b, Type element) : b(b), element(element) {}

  Type getRowType() const override { return element; }
  int64_t getRowUnit() const override { return kTileRows; }
  void begin() override;
  void end() override { b.callIntrinsic("llvm.x86.tilerelease", Type(), {}); }
  void accumulate(const MicroTile &tile) override;

private:
  static constexpr StringLiteral kLoad = "llvm.x86.tileloadd64";
  static constexpr StringLiteral kStore = "llvm.x86.tilestored64";
  static constexpr int64_t kTileRowBytes = 64;
  static constexpr int64_t kFirstRowTile = 4;
  static constexpr int64_t kFirstWeightTile = 6;

  Value name(int64_t tile) {
    return b.constant(b.getI8Type(), static_cast<double>(tile));
  }
  void move(StringRef intrinsic, int64_t tile, Value address, int64_t stride) {
    b.callIntrinsic(intrinsic, Type(),
                    {name(tile), address, b.i64(stride).get()});
  }
  void addIntegers(const MicroTile &tile);

  TileBuilder &b;
  Type element;
};

} // namespace

/// A lane has a pair of bf16, which are the upper halves of two f32.
Val VectorKernel::loadWeights(Value address, int64_t inBlock) {
  if (element.isF32())
    return load(element, lanes, address);
  if (element.isF16())
    return b.cast<arith::ExtFOp>(load(element, lanes, address), b.getF32Type());
  Val pairs = load(b.getI32Type(), lanes, address);
  // VNNI takes one operand without a sign.
  if (element.isInteger(8))
    return pairs ^ static_cast<int32_t>(0x80808080);
  if (usesDot)
    return pairs;
  return unpackBf16(pairs, inBlock);
}

Val VectorKernel::multiplyAdd(Val value, Val weights, Val sum) {
  if (!usesDot)
    return fma(value, weights, sum);
  if (element.isInteger(8))
    return addDotProducts(b, op, sum, weights, value);
  auto toHalves = [&](Val pairs) -> Value {
    return b.make<LLVM::BitcastOp>(b.getTypeOf(element, 2 * lanes),
                                   b.splat(pairs, lanes));
  };
  if (element.isInteger())
    return sum + b.callIntrinsic(lanes == 16 ? "llvm.x86.avx512.pmaddw.d.512"
                                             : "llvm.x86.avx2.pmadd.wd",
                                 sum.getType(),
                                 {toHalves(value), toHalves(weights)});
  return b.callIntrinsic("llvm.x86.avx512bf16.dpbf16ps.512", sum.getType(),
                         {sum, toHalves(value), toHalves(weights)});
}

/// Of a row of i8.
Val VectorKernel::sumRow(const MicroTile &tile, int64_t row) {
  Vals sums = b.loop(
      b.i32(0), tile.depth, b.i32(kDepthUnit), b.splat(b.i32(0), kDepthUnit),
      [&](Val k, ArrayRef<Val> before) -> Vals {
        Val bytes = load(element, kDepthUnit,
                         addBytes(b, tile.rows, k + row * tile.rowBytes));
        return {before[0] + b.cast<arith::ExtSIOp>(bytes, b.getI32Type())};
      });
  return b.reduce(vector::CombiningKind::ADD, sums[0]);
}

void VectorKernel::accumulate(const MicroTile &tile) {
  int64_t elementBytes = element.getIntOrFloatBitWidth() / 8;
  int64_t numVectors = panelRows / lanes;
  SmallVector<Value> addresses;
  Vals sums;
  for (int64_t row = 0; row < tile.numRows; ++row) {
    Val start = element.isInteger(8) ? sumRow(tile, row) * -128 : b.i32(0);
    for (int64_t column = 0; column < panelRows; column += lanes) {
      addresses.push_back(tile.sums(row, column));
      sums.push_back(element.isInteger()
                         ? b.splat(start, lanes)
                         : load(b.getF32Type(), lanes, addresses.back()));
    }
  }

  auto addBlock = [&](Val k, ArrayRef<Val> before) {
    Val offset = k * (panelRows * elementBytes);
    tile.prefetch(offset, blockDepth * panelRows * elementBytes);
    Value block = addBytes(b, tile.weights, offset);
    Value values = addBytes(b, tile.rows, k * (usesDot ? elementBytes : 4));
    Vals after(before);
    for (int64_t inBlock = 0; inBlock < (usesDot ? 1 : blockDepth); ++inBlock) {
      // LLVM would keep the pairs for their second halves, in registers that
      // the sums need.
      if (inBlock > 0)
        forgetLoads(b);
      Vals weights;
      for (int64_t i = 0; i < numVectors; ++i)
        weights.push_back(loadWeights(
            addBytes(b, block, b.i64(i * lanes * blockDepth * elementBytes)),
            inBlock));
      for (int64_t row = 0; row < tile.numRows; ++row) {
        Val value =
            load(usesDot ? b.getI32Type() : getRowType(), 0,
                 addBytes(b, values, b.i64(row * tile.rowBytes + 4 * inBlock)));
        for (int64_t i = 0; i < numVectors; ++i) {
          Val &sum = after[row * numVectors + i];
          sum = multiplyAdd(value, weights[i], sum);
        }
      }
    }
    return after;
  };
  sums = b.loop(b.i64(0), b.cast<arith::ExtUIOp>(tile.depth, b.getI64Type()),
                b.i64(blockDepth), sums, addBlock);
  for (int64_t i = 0; i < tile.numRows * numVectors; ++i) {
    if (element.isInteger())
      sums[i] = fma(b.cast<arith::SIToFPOp>(sums[i], b.getF32Type()),
                    tile.scales(i / numVectors, i % numVectors * lanes),
                    load(b.getF32Type(), lanes, addresses[i]));
    LLVM::StoreOp::create(b, sums[i], addresses[i], /*alignment=*/4);
  }
}

void AmxKernel::begin() {
  // Palette 1, then each tile's bytes in a row as 16 bits, and its rows.
  constexpr int kNumTiles = 8;
  constexpr int kWidthsOffset = 16;
  constexpr int kHeightsOffset = 48;
  std::array<int8_t, 64> bytes{1};
  for (int tile = 0; tile < kNumTiles; ++tile) {
    bytes[kWidthsOffset + 2 * tile] = kTileRowBytes;
    bytes[kHeightsOffset + tile] = kTileRows;
  }
  auto type = VectorType::get(bytes.size(), b.getI8Type());
  Value configuration = allocateLocal(b, bytes.size());
  LLVM::StoreOp::create(b,
                        b.make<arith::ConstantOp>(DenseElementsAttr::get(
                            type, ArrayRef<int8_t>(bytes))),
                        configuration);
  b.callIntrinsic("llvm.x86.ldtilecfg", Type(), configuration);
}

/// Scales the tiles of integers into the f32 sums.
void AmxKernel::addIntegers(const MicroTile &tile) {
  constexpr int64_t kTileBytes = kTileRows * kTileRowBytes;
  const int64_t numTiles = 2 * tile.numRows / kTileRows;
  Value integers = allocateLocal(b, numTiles * kTileBytes);
  for (int64_t i = 0; i < numTiles; ++i)
    move(kStore, i, addBytes(b, integers, b.i64(i * kTileBytes)),
         kTileRowBytes);
  auto load = [&](Type type, Value address) {
    return b.make<LLVM::LoadOp>(b.getTypeOf(type, kTileRows), address,
                                /*alignment=*/4);
  };
  for (int64_t row = 0; row < tile.numRows; ++row)
    for (int64_t half = 0; half < 2; ++half) {
      int64_t offset = (row / kTileRows * 2 + half) * kTileBytes +
                       row % kTileRows * kTileRowBytes;
      Val part = b.cast<arith::SIToFPOp>(
          load(b.getI32Type(), addBytes(b, integers, b.i64(offset))),
          b.getF32Type());
      Value address = tile.sums(row, half * kTileRows);
      LLVM::StoreOp::create(b,
                            fma(part, tile.scales(row, half * kTileRows),
                                load(b.getF32Type(), address)),
                            address, /*alignment=*/4);
    }
}

void AmxKernel::accumulate(const MicroTile &tile) {
  /// A lane's depths of the whole panel.
  constexpr int64_t kLineOfPanel = 2 * kTileRowBytes;
  const bool isInteger = element.isInteger();
  const int64_t numTiles = 2 * tile.numRows / kTileRows;
  auto moveSums = [&](StringRef intrinsic) {
    for (int64_t i = 0; i < numTiles; ++i)
      move(intrinsic, i, tile.sums(i / 2 * kTileRows, i % 2 * kTileRows),
           tile.sumRowBytes);
  };
  for (int64_t i = 0; isInteger && i < numTiles; ++i)
    b.callIntrinsic("llvm.x86.tilezero", Type(), name(i));
  if (!isInteger)
    moveSums(kLoad);
  Val bytes =
      b.cast<arith::ExtUIOp>(tile.depth, b.getI64Type()) * (isInteger ? 1 : 2);
  b.loop(b.i64(0), bytes, b.i64(kTileRowBytes), [&](Val inRow) {
    Val offset = inRow * (kLineOfPanel / 4);
    tile.prefetch(offset, kTileRows * kLineOfPanel);
    for (int64_t i = 0; i < numTiles; ++i) {
      int64_t row = i / 2;
      int64_t column = i % 2;
      if (column == 0)
        move(kLoad, kFirstRowTile + row,
             addBytes(b, tile.rows, inRow + row * kTileRows * tile.rowBytes),
             tile.rowBytes);
      if (row == 0)
        move(kLoad, kFirstWeightTile + column,
             addBytes(b, tile.weights, offset + column * kTileRowBytes),
             kLineOfPanel);
      b.callIntrinsic(isInteger ? "llvm.x86.tdpbssd" : "llvm.x86.tdpbf16ps",
                      Type(),
                      {name(i), name(kFirstRowTile + row),
                       name(kFirstWeightTile + column)});
    }
  });
  if (isInteger)
    addIntegers(tile);
  else
    moveSums(kStore);
}

std::unique_ptr<MicroKernel> MicroKernel::create(TileBuilder &b,
                                                 tile::MatmulOp op) {
  if (Schedule::of(op).unit == CpuUnit::Amx)
    return std::make_unique<AmxKernel>(b, getPanelType(b, op));
  return std::make_unique<VectorKernel>(b, op);
}
