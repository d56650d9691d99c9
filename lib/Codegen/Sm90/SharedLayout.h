//===- SharedLayout.h - A block's shared memory -----------------*- C++ -*-===//

#ifndef CODEGEN_SM90_SHAREDLAYOUT_H
#define CODEGEN_SM90_SHAREDLAYOUT_H

#include "Codegen/Gemm/Scales.h"
#include "Codegen/Gemm/StageLayout.h"
#include "Codegen/Sm90/Schedule.h"

namespace mlir::moe::sm90 {

constexpr int64_t kBarrierBytes = 8;

/// Sizes and offsets in bytes. The stages' weights and rows come first.
struct SharedLayout : StageLayout {
  SharedLayout(const Schedule &schedule, const MmaTypes &types);

  int64_t stagingOffset;
  int64_t stagingBytesPerConsumer;
  /// Each stage also has a part here.
  int64_t scalesOffset;
  ScaleLayout scales;
  /// A `full` barrier for each stage, then an `empty` one for each.
  int64_t barriersOffset;
  int64_t schedulerOffset;
  /// The word that stops a prefetch.
  int64_t stopOffset;
  int64_t totalBytes;
};

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_SHAREDLAYOUT_H
