//===- PlanReport.h - The planner's reasons ---------------------*- C++ -*-===//

#ifndef MOE_RUN_PLANREPORT_H
#define MOE_RUN_PLANREPORT_H

#include "Advice.h"
#include "llvm/Support/JSON.h"

namespace moerun {

llvm::json::Object toJson(const mlir::moe::Sharding &sharding);
llvm::json::Object toJson(const mlir::moe::Forecast &forecast);
llvm::json::Array toJson(const mlir::moe::ShardingPlan &plan);
llvm::json::Object toJson(const mlir::moe::ShardingPlan &plan,
                          const Advice &advice);

/// As in `ep=4, tp=2, split tokens, all-to-all`.
std::string describe(const mlir::moe::Sharding &sharding);
/// Every candidate, with its verdict and its forecasts.
void printDetails(llvm::raw_ostream &os, const mlir::moe::ShardingPlan &plan);

/// A line on the reduction or the pipelining, if the plan has either.
void printOverlap(llvm::raw_ostream &os, const mlir::moe::Sharding &sharding,
                  llvm::StringRef indent = "");

} // namespace moerun

#endif // MOE_RUN_PLANREPORT_H
