//===- Schedule.cpp - The Sm80 back end's schedule ------------------------===//

#include "Codegen/Sm80/Schedule.h"
#include "Codegen/Gemm/TileScheduler.h"
#include "Codegen/Gemm/Widths.h"
#include "MoeRuntime/Rounding.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm80;
using llvm::formatv;

ArrayRef<ScheduleField<Schedule>> Schedule::getFields() {
  static const auto kFields = withTileFields<Schedule>(
      {{"tile_k", &Schedule::tileK, 1, 1024},
       {"stages", &Schedule::stages, 1, 32},
       {"warps", &Schedule::warps, 4, 8},
       {"warps_m", &Schedule::warpsM, 1, 2},
       {"occupancy", &Schedule::occupancy, 1, 4},
       {"dynamic_scheduler", &Schedule::dynamicScheduler, 0, 1},
       {"discard", &Schedule::discard, 0, 1}});
  return kFields;
}

std::string Schedule::findViolation() const {
  if (warps % (kWarpsPerGroup * warpsM) != 0)
    return formatv(
        "expected warps ({0}) to be 4 or 8, and 8 for a warps_m of 2", warps);
  if (rowStep % 8 != 0 || tileRows % (rowStep * warpsM) != 0 || tileRows > 256)
    return formatv("expected row_step ({0}) to be a multiple of 8, and "
                   "tile_rows ({1}) a multiple of it for each of warps_m, up "
                   "to 256",
                   rowStep, tileRows);
  int64_t unit = getFragments().numWarpgroups * kPanelRows;
  if (!llvm::is_contained({unit, 2 * unit, 4 * unit}, tileColumns) ||
      tileColumns < getNumWarpgroups() * kPanelRows)
    return formatv("expected tile_columns ({0}) to be 16, 32 or 64 for each of "
                   "the {1} warps that share them, and at least 16 for each of "
                   "all",
                   tileColumns, warps / warpsM);
  if (stages < 2)
    return "expected at least 2 stages";
  return {};
}

/// For a thread's sums and operands. The rest are for addresses, and for its
/// place among the tiles.
static int64_t getRegisterRoom(const Schedule &s) {
  constexpr int64_t kOtherRegisters = 56;
  constexpr int64_t kProcessorRegisters = 65536;
  int64_t share = kProcessorRegisters / (s.occupancy * s.warps * kWarpSize);
  return std::min<int64_t>(256, share / 8 * 8) - kOtherRegisters;
}

bool Schedule::isCrowded(const MmaTypes &types) const {
  constexpr int64_t kEpilogueRegisters = 8;
  return getNumRegisters(types) + kEpilogueRegisters > getRegisterRoom(*this);
}

std::string Schedule::findViolation(const MmaTypes &types) const {
  if (std::string violation = findStageViolation(*this, types);
      !violation.empty())
    return violation;
  if (warpsM > 1 && types.getPromotionDepth())
    return "expected a warps_m of 1 for sums that are promoted";
  if (types.quantisesOutput && !canQuantiseOutput())
    return "expected a multiple of 16 rows, from 32 on, to quantise the output";
  int64_t room = getRegisterRoom(*this);
  if (int64_t count = getNumRegisters(types); count > room)
    return formatv("the schedule needs {0} registers for a thread's sums and "
                   "operands, and {1} fit",
                   count, room);
  return {};
}

std::string Schedule::findViolation(const OperandTypes &operands,
                                    const moert::WeightLayout &layout) const {
  MmaTypes types(operands);
  std::string violation = types.findViolation(layout);
  return violation.empty() ? findViolation(types) : violation;
}

SmallVector<int64_t> Schedule::listWidths() const {
  return moe::listWidths(tileRows / warpsM, rowStep, /*narrowest=*/16);
}

int64_t Schedule::getPartDepth(const MmaTypes &types) {
  return types.getPromotionDepth() ? types.getPromotionDepth()
                                   : kStepBytes / types.getRowBytes();
}

/// A part's MMAs should last as long as the next part's loads. Few rows will do
/// for that, and leave the registers to the sums. Promoted parts are deeper.
int64_t Schedule::getPartRows(const MmaTypes &types) {
  return types.getPromotionDepth() ? 16 : 32;
}

int64_t Schedule::getNumRegisters(const MmaTypes &types) const {
  FragmentLayout fragments = getFragments();
  int64_t panels = fragments.getNumPanels();
  int64_t steps = getPartDepth(types) * types.getRowBytes() / kStepBytes;
  int64_t rows = std::min(getPartRows(types), fragments.rows);
  int64_t operands = 4 * panels * steps * (types.hasTerms() ? kNumTerms : 1) +
                     rows / 4 * steps;
  // Partial sums and scales, of the parts that ptxas interleaves.
  int64_t promotion = types.getPromotionDepth() ? 24 + 8 * panels : 0;
  // A block of weights as it is stored, with its scales or its table.
  int64_t stored = types.isCompressed ? 16 : types.dequantises() ? 8 : 0;
  if (types.format && types.format->isActOrder)
    stored = 48;
  // ptxas loads the next block of a deeper stage early.
  if (tileK > types.getLeastStageDepth())
    stored *= 2;
  // Those of the rows that a thread copies.
  int64_t sources = llvm::divideCeilSigned(tileRows, 4 * warps);
  return fragments.getNumAccumulators() + 2 * operands + promotion +
         panels * stored + sources;
}

int64_t Schedule::getSharedRoom(const moert::GpuArch &arch) const {
  using moert::kReservedSharedBytes;
  return (arch.maxSharedBytes + kReservedSharedBytes) / occupancy /
             kSliceBytes * kSliceBytes -
         kReservedSharedBytes;
}

SharedLayout::SharedLayout(const Schedule &s, const MmaTypes &types)
    : StageLayout(s, types, /*rowsAlignment=*/kSliceBytes),
      stagingBytes(s.getFragments().getStagingBytes(types)),
      scalesOffset(stageBytes), scales(s, types),
      stageStride(moert::roundUp(std::max(scalesOffset + scales.stageBytes,
                                          s.getNumWarpgroups() * stagingBytes),
                                 kSliceBytes)),
      schedulerOffset(s.stages * stageStride),
      totalBytes(schedulerOffset + TileScheduler::getSharedBytes(s)) {}
