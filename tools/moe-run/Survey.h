//===- Survey.h - Every MoE layer in turn -----------------------*- C++ -*-===//

#ifndef MOE_RUN_SURVEY_H
#define MOE_RUN_SURVEY_H

#include "Layer.h"
#include "Report.h"

#include <deque>

namespace moerun {

/// The reports of all layers. Only the rank that leads adds to them.
class Survey {
public:
  /// Calls `runLayer` for each layer of the model that `first` is of, and
  /// prints the table. A failed check does not end it early.
  Status run(const Layer &first, llvm::SourceMgr &sources,
             llvm::function_ref<Status(Layer &)> runLayer);

  void add(Report report);

  std::map<std::string, moert::ModuleImage> images;

private:
  Status finish(const Options &options);

  std::vector<Report> reports;
  /// Those of the reports, whose layers are gone.
  std::deque<mlir::moe::ShardingPlan> plans;
};

} // namespace moerun

#endif // MOE_RUN_SURVEY_H
