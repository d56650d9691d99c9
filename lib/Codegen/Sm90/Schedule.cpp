//===- Schedule.cpp - The Sm90 back end's schedule ------------------------===//

#include "Codegen/Sm90/Schedule.h"
#include "Codegen/Gemm/Epilogue.h"
#include "Codegen/Gemm/Widths.h"
#include "Codegen/Sm90/SharedLayout.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::sm90;
using llvm::formatv;

const moert::GpuArch &sm90::getArch() {
  static const moert::GpuArch &arch = *moert::findGpuArch("sm_90a");
  return arch;
}

ArrayRef<ScheduleField<Schedule>> Schedule::getFields() {
  static const auto kFields = withTileFields<Schedule>(
      {{"tile_k", &Schedule::tileK, 1, 1024},
       {"stages", &Schedule::stages, 1, 32},
       {"consumers", &Schedule::consumers, 1, kMaxConsumers},
       {"ping_pong", &Schedule::pingPong, 0, 1},
       {"cluster_size", &Schedule::clusterSize, 1, 2},
       {"rows_as_a", &Schedule::rowsAsA, 0, 1},
       {"lookahead", &Schedule::lookahead, 0, 1},
       {"dynamic_scheduler", &Schedule::dynamicScheduler, 0, 1},
       {"evict_first", &Schedule::evictFirst, 0, 1},
       {"prefetch", &Schedule::prefetch, 0, 1},
       {"discard", &Schedule::discard, 0, 1},
       {"consumer_registers", &Schedule::consumerRegisters, 0, 240}});
  return kFields;
}

bool Schedule::setUnit(StringRef name) {
  usesMmaSync = name == "mma";
  return name == getUnit();
}

std::string Schedule::findViolation() const {
  if (rowStep % 8 != 0 || tileRows % (rowStep * clusterSize) != 0 ||
      getBlockRows() > 256)
    return formatv("expected row_step ({0}) to be a multiple of 8, and "
                   "tile_rows ({1}) a multiple of it, up to 256 for each block",
                   rowStep, tileRows);
  if (usesMmaSync && getBlockRows() > kMaxMmaRows)
    return formatv("expected at most {0} rows for each block with mma",
                   kMaxMmaRows);
  if (rowsAsA && rowStep != kPanelRows)
    return "expected a row_step of 64 for rows_as_a";
  if (pingPong && consumers != 2)
    return "expected 2 consumers for ping_pong";
  int64_t shares = getConsumersPerTile();
  if (tileColumns != shares * kPanelRows &&
      tileColumns != shares * kPanelRows * 2)
    return formatv("expected tile_columns ({0}) to be 64 or 128 for each of "
                   "the {1} consumers that share them",
                   tileColumns, shares);
  if (tileColumns < clusterSize * kPanelRows)
    return "expected at least 64 columns for each block to load";
  if (stages < 2)
    return "expected at least 2 stages";
  if (consumerRegisters != 0 && (consumers != 2 || consumerRegisters % 8 != 0 ||
                                 consumerRegisters <= kEntryRegisters))
    return formatv("expected consumer_registers ({0}) only for 2 consumers, "
                   "and to be a multiple of 8 above {1}",
                   consumerRegisters, kEntryRegisters);
  return {};
}

std::string Schedule::findViolation(const MmaTypes &types) const {
  if (!takesByTma(types))
    return "expected weights of 8 bits in place to meet rows of 8 bits";
  if (std::string violation = findStageViolation(*this, types);
      !violation.empty())
    return violation;
  if (usesMmaSync && !types.suitsMmaSync())
    return "expected weights that are dequantised to 16 bits, transposed or "
           "compressed";
  if (rowsAsA && (!types.suitsRowsAsA() || tileK != types.getSliceDepth()))
    return "expected rows_as_a only with a tile_k of 128, for weights and rows "
           "of 8 bits whose sums are promoted, and with any groups' scales "
           "shared by 16 weight rows";
  if (lookahead && (usesMmaSync || !types.occupiesThreads()))
    return "expected lookahead only with wgmma, for weights that pass through "
           "registers or sums that are promoted";
  if (types.rowType.isInteger() && getBlockRows() > 32 && rowStep % 16 != 0)
    return "expected a row_step that is a multiple of 16 for over 32 rows of "
           "i8";
  if (types.quantisesOutput && !canQuantiseOutput())
    return "expected a multiple of 16 rows, from 32 on, to quantise the output";
  if (int64_t count = getNumRegisters(types); count > kMaxAccumulators)
    return formatv(
        "the schedule needs {0} accumulators in a thread, and {1} fit", count,
        kMaxAccumulators);
  if (int64_t bytes = SharedLayout(*this, types).totalBytes;
      bytes > getArch().maxSharedBytes)
    return formatv("the schedule needs {0} bytes of shared memory, and {1} fit",
                   bytes, getArch().maxSharedBytes);
  return {};
}

std::string Schedule::findViolation(const OperandTypes &operands,
                                    const moert::WeightLayout &layout) const {
  MmaTypes types(operands);
  std::string violation = types.findViolation(layout);
  return violation.empty() ? findViolation(types) : violation;
}

SmallVector<int64_t> Schedule::listWidths() const {
  return moe::listWidths(getBlockRows(), rowStep, usesMmaSync ? 16 : 32);
}

/// For two sets of what a consumer dequantises at a time, or for looking their
/// scales up. The epilogue of integer sums needs as many.
static int64_t getDequantisationRegisters(const MmaTypes &types) {
  if (types.isTransposed() || types.isCompressed)
    return 32;
  if (types.hasTerms())
    return 64;
  if (!types.format || (!types.dequantises() && types.getPromotionDepth()))
    return 0;
  return types.format->isActOrder ? 128 : 32;
}

int64_t Schedule::getNumPartials(const MmaTypes &types) const {
  int64_t depth = types.getPromotionDepth();
  if (depth == 0)
    return 0;
  FragmentLayout fragments = getFragments();
  bool hasTwo = fragments.getNumSets(getBlockRows()) * tileK > depth;
  int64_t wanted = fragments.getNumAccumulators() +
                   fragments.getSetWidth(getBlockRows()) +
                   getDequantisationRegisters(types);
  return hasTwo && wanted <= kMaxAccumulators ? 2 : 1;
}

int64_t Schedule::getNumRegisters(const MmaTypes &types) const {
  return getFragments().getNumAccumulators() +
         getDequantisationRegisters(types) +
         getNumPartials(types) * getFragments().getSetWidth(getBlockRows()) / 2;
}
