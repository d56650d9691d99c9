//===- Search.h - Choosing among schedules ----------------------*- C++ -*-===//

#ifndef TRANSFORMS_SCHEDULING_SEARCH_H
#define TRANSFORMS_SCHEDULING_SEARCH_H

#include "Codegen/Gemm/Backend.h"
#include "Transforms/Scheduling/Overrides.h"

namespace mlir::moe {

/// The schedules that one GEMM has at other token counts.
using KnownSchedules = SmallVector<GemmScheduleAttr>;

/// Gives `op` its cheapest schedule for `numTokens` tokens, or a known one that
/// is nearly as cheap and so saves compiling a kernel. Adds it to `known`.
LogicalResult chooseSchedule(FusedGemmOp op, int64_t numTokens,
                             TargetAttr target, const FieldValues &forced,
                             KnownSchedules &known);

/// Whether `op` has weights that can be compressed, and then a schedule with
/// the forced fields.
bool canCompress(FusedGemmOp op, TargetAttr target, const FieldValues &forced);
/// Whether that makes it faster, over the token counts up to `maxTokens`.
bool gainsByCompression(FusedGemmOp op, int64_t maxTokens, TargetAttr target,
                        const FieldValues &forced);

/// A token's choices on average, spread evenly over so many experts.
struct EvenChoices {
  int64_t numGroups;
  double topK;
};

/// The time of `op` under its schedule, if its function has `numTokens` tokens.
/// `choices` replace those of the average rank.
double estimateMicroseconds(FusedGemmOp op, int64_t numTokens,
                            TargetAttr target, Speed speed,
                            std::optional<EvenChoices> choices = {});

} // namespace mlir::moe

#endif // TRANSFORMS_SCHEDULING_SEARCH_H
