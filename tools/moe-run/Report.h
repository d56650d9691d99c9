//===- Report.h - What a run prints -----------------------------*- C++ -*-===//

#ifndef MOE_RUN_REPORT_H
#define MOE_RUN_REPORT_H

#include "Advice.h"
#include "Loads.h"
#include "MoeDialect/Check/Check.h"
#include "MoeDialect/Execution/Bench.h"

namespace moerun {

namespace checking = mlir::moe::checking;

struct Run {
  int64_t numTokens = 0;
  std::string forcedSchedule;
  std::vector<moert::Manifest::Launch> kernels;
  /// Absent if the layer was only compiled.
  std::optional<double> outputRms;
  std::optional<checking::CheckResult> check;
  std::optional<execution::BenchResult> bench;
  std::string placement{};
  /// These are for several ranks. The traffic is a rank's, on average.
  std::string dispatcher{};
  std::optional<mlir::moe::Forecast> forecast{};
  std::optional<execution::RankTimes> rankTimes{};
  std::optional<std::pair<double, double>> bytesAndRows{};
};

struct Report {
  /// The decoder layer, if the model has such.
  std::optional<int64_t> layer;
  std::string device;
  std::string target;
  bool emulated = false;
  moert::DType dtype = moert::DType::BF16;
  size_t weightBytes = 0;
  /// Of those, what they take after compression. Absent if none were loaded.
  std::optional<size_t> usedWeightBytes;
  int64_t workspaceBytes = 0;
  int64_t symmetricBytes = 0;
  /// Null on one rank.
  const mlir::moe::ShardingPlan *plan = nullptr;
  std::optional<Loads> loads;
  /// Only with `--explain`.
  std::optional<Advice> advice;
  bool showsDetails = false;
  bool sharesDevice = false;
  /// Over all schedules.
  double compileSeconds = 0;
  bool isCached = true;
  /// Whether an earlier layer had the same code.
  bool isRepeated = true;
  std::vector<Run> runs;
};

/// Of one layer, or of several.
void printJson(llvm::raw_ostream &os, llvm::ArrayRef<Report> reports);
void printTable(llvm::raw_ostream &os, llvm::ArrayRef<Report> reports);

/// What `--explain` says of several ranks.
void printPlans(llvm::raw_ostream &os, const Report &report);
/// The text form comes in pieces, so that each run shows as it ends.
void printHeading(llvm::raw_ostream &os, const Report &report);
void printRun(llvm::raw_ostream &os, const Run &run, bool explain);

} // namespace moerun

#endif // MOE_RUN_REPORT_H
