//===- Panels.cpp - Weights as a micro-kernel reads them ------------------===//

#include "Codegen/Cpu/Panels.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Builder/Numbers.h"
#include "Codegen/Cpu/Decoder.h"
#include "Codegen/Cpu/MicroKernels.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;

int64_t cpu::getIntegerDepth(TileBuilder &b, tile::MatmulOp op) {
  OperandTypes types = op.getGemmTypes();
  if (!types.format || types.format->isActOrder || !types.rowType.isInteger() ||
      !Schedule::hasAvx2(op) || !Decoder(b, op).hasIntegers())
    return 0;
  int64_t depth = std::gcd(op.getTiling().tileK,
                           std::gcd(types.getWeightGroup(), types.inputGroup));
  // AMX takes a line of each row at a time.
  if (Schedule::of(op).unit == CpuUnit::Amx &&
      std::gcd(depth, op.getDepth()) % kLineBytes != 0)
    return 0;
  return depth % kDepthUnit == 0 ? depth : 0;
}

Type cpu::getPanelType(TileBuilder &b, tile::MatmulOp op) {
  if (!op.getFormat())
    return op.getWeights().getType().getElementType();
  if (getIntegerDepth(b, op) != 0)
    return Schedule::hasVnni(op) ? b.getI8Type() : b.getI16Type();
  return Schedule::of(op).unit == CpuUnit::Simd ? Type(b.getF32Type())
                                                : b.getBF16Type();
}

Val cpu::loadForGroup(TileBuilder &b, tile::MatmulOp op, Value plane, Val panel,
                      Val group, int64_t row) {
  const int64_t lanes = Schedule::getLanes(op);
  if (!plane)
    return {};
  Val slot = b.wrap(op.getSlot());
  if (!op.getInPlace())
    return b.load(plane, {slot, panel, group, b.i32(row)}, lanes);
  int64_t run = op.getLayout().getInterleave();
  int64_t sharing = op.getFormatAttr().getRows();
  Val rows = panel * run + row % run;
  if (sharing % lanes != 0)
    rows = rows + b.iota(lanes);
  Val blocks = min(rows / sharing, op.getScales().getType().getDimSize(2) - 1);
  return b.load(plane, {slot, b.i32(row / run), blocks, group}, rows.length());
}

/// The lanes that the `words` at depth `k` become, for the rows from `row` on.
static Vals dequantiseWords(TileBuilder &b, tile::MatmulOp op, Val words,
                            Val panel, Val k, int64_t row) {
  QuantAttr format = op.getFormatAttr();
  int64_t count = format.getCodec().getValuesPerWord();
  Type type = cpu::getPanelType(b, op);
  cpu::Decoder decoder(b, op);
  cpu::Decoder::Values decode;
  Val factors = b.f32(decoder.getFactor());
  Vals values;
  for (int64_t i = 0; i < count; ++i) {
    if (i == 0 || format.isActOrder() || format.getGroup() % count != 0) {
      Val column = min(k + i, op.getDepth() - 1);
      Val group = format.getGroup() ? column / format.getGroup() : b.i32(0);
      if (op.getGroups())
        group = b.load(op.getGroups(),
                       {b.wrap(op.getSlot()),
                        b.i32(row / op.getLayout().getInterleave()), column});
      Val zeros = decoder.prepareZeros(
          cpu::loadForGroup(b, op, op.getZeros(), panel, group, row));
      if (type.isInteger())
        return type.isInteger(8) ? decoder.decodeQuads(words, zeros)
                                 : decoder.decodePairs(words, zeros);
      decode = decoder.decode(words, zeros);
      if (Val scales =
              cpu::loadForGroup(b, op, op.getScales(), panel, group, row))
        factors = scales * decoder.getFactor();
    }
    values.push_back(decode(i) * factors);
  }
  if (type.isF32())
    return values;
  // Without a scale, values of at most 8 bits are exact in bf16.
  auto narrow = [&](Val value) {
    return op.getScales() ? roundToBf16Bits(value) : toBits(value) >> 16;
  };
  Vals pairs;
  for (int64_t i = 0; i < count; i += 2)
    pairs.push_back(narrow(values[i]) | (narrow(values[i + 1]) << 16));
  return pairs;
}

void cpu::dequantisePanel(TileBuilder &b, tile::MatmulOp op,
                          const PanelRange &range, Value words, Value into,
                          const Lookahead &ahead) {
  constexpr int64_t kWordBytes = 4;
  int64_t panelRows = op.getLayout().getRows();
  int64_t length = Schedule::getLanes(op);
  int64_t count = op.getLayout().getDepth();
  int64_t perLane = 32 / getPanelType(b, op).getIntOrFloatBitWidth();
  int64_t lineBytes = panelRows * kWordBytes;
  b.loop(range.begin, range.end, b.i32(count), [&](Val k) {
    Val line = (k - range.begin) / count * lineBytes;
    for (int64_t offset = 0; offset < lineBytes; offset += cpu::kLineBytes)
      prefetch(b, ahead(line + offset));
    Value block = addBytes(b, into, (k - range.begin) / perLane * lineBytes);
    for (int64_t row = 0; row < panelRows; row += length) {
      Val own = b.make<LLVM::LoadOp>(
          b.getTypeOf(b.getI32Type(), length),
          addBytes(b, addBytes(b, words, line), b.i32(row * kWordBytes)),
          kWordBytes);
      int64_t offset = row * kWordBytes;
      for (Val lanes : dequantiseWords(b, op, own, range.panel, k, row)) {
        LLVM::StoreOp::create(b, lanes, addBytes(b, block, b.i32(offset)),
                              kWordBytes);
        offset += lineBytes;
      }
    }
  });
}
