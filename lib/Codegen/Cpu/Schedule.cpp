//===- Schedule.cpp - The CPU back end's schedule -------------------------===//

#include "Codegen/Cpu/Schedule.h"

#include "Codegen/Cpu/Gemv.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::cpu;
using llvm::formatv;

ArrayRef<ScheduleField<Schedule>> Schedule::getFields() {
  static const auto kFields = withTileFields<Schedule>(
      {{"tile_k", &Schedule::tileK, 1, 1024}, {"gemv", &Schedule::gemv, 0, 1}});
  return kFields;
}

bool Schedule::setUnit(StringRef name) {
  std::optional<CpuUnit> found = symbolizeCpuUnit(name);
  unit = found.value_or(unit);
  return found.has_value();
}

std::string Schedule::findViolation() const {
  if (tileK % kDepthUnit != 0)
    return formatv("expected tile_k ({0}) to be a multiple of {1}", tileK,
                   kDepthUnit);
  // A tile's rows and sums lie on its thread's stack.
  constexpr int64_t kMaxValues = 1 << 18;
  if (tileRows * (tileK + tileColumns) > kMaxValues)
    return formatv("expected tile_rows times the sum of tile_k and "
                   "tile_columns to be at most {0}",
                   kMaxValues);
  if (gemv)
    return tileRows <= kMostGemvRows
               ? std::string()
               : formatv("expected tile_rows ({0}) to be at most {1} for gemv",
                         tileRows, kMostGemvRows)
                     .str();
  constexpr int64_t kMaxStep = 16;
  if (unit != CpuUnit::Amx && rowStep > kMaxStep)
    return formatv("expected row_step ({0}) to be at most {1}", rowStep,
                   kMaxStep);
  if (unit == CpuUnit::Amx &&
      ((rowStep != kTileRows && rowStep != 2 * kTileRows) ||
       tileRows % rowStep != 0))
    return formatv("expected row_step ({0}) to be 16 or 32, and tile_rows "
                   "({1}) a multiple of it",
                   rowStep, tileRows);
  return {};
}

std::string Schedule::findViolation(const OperandTypes &types,
                                    const moert::WeightLayout &layout) const {
  auto suits = [&](int64_t bits) { return layout == getLayout(types, bits); };
  bool isSimd = unit == CpuUnit::Simd;
  if (!(suits(512) || (isSimd && (suits(128) || suits(256)))) ||
      tileColumns % layout.rows != 0)
    return "expected weights in the layout of its unit; run moe-pack-weights";
  if (!isSimd && ((!types.format && !types.weightType.isBF16()) ||
                  (!types.rowType.isBF16() && !isQuantisedType(types.rowType))))
    return "expected bf16 operands";
  if (unit == CpuUnit::Amx && types.depth % kDepthUnit != 0)
    return "expected a depth that is a multiple of 32";
  return findGemvViolation(types);
}

std::string Schedule::findGemvViolation(const OperandTypes &types) const {
  if (gemv && !hasGemv(types))
    return "expected gemv only for weights that have such a kernel";
  return {};
}

/// Six rows of sums fill the vector registers: four wide of the 32 that AVX-512
/// has, and two wide of 16. AMX has room for two tiles by two.
int64_t Schedule::getPanelRows(int64_t vectorBits) const {
  if (unit == CpuUnit::Amx)
    return 2 * kTileRows;
  return vectorBits / 32 * (vectorBits == 512 ? 4 : 2);
}

int64_t Schedule::getLanes(tile::MatmulOp op) {
  return std::min<int64_t>(op.getLayout().getRows() / 2, 16);
}

moert::WeightLayout Schedule::getLayout(const OperandTypes &types,
                                        int64_t vectorBits) const {
  int64_t rows = getPanelRows(vectorBits);
  // Every unit takes bf16 in pairs along K, which fill a 32-bit lane.
  int64_t perLane = types.weightType.isBF16() ? 2 : 1;
  return {rows,
          types.format ? types.format->getCodec().getValuesPerWord() : perLane,
          rows / types.numProjections};
}
