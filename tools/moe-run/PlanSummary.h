//===- PlanSummary.h - The planner's answer, on one screen ------*- C++ -*-===//

#ifndef MOE_RUN_PLANSUMMARY_H
#define MOE_RUN_PLANSUMMARY_H

#include "Advice.h"

namespace moerun {

void printSummary(llvm::raw_ostream &os, const mlir::moe::ShardingPlan &plan,
                  const Advice &advice);

} // namespace moerun

#endif // MOE_RUN_PLANSUMMARY_H
