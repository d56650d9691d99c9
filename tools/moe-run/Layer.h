//===- Layer.h - The layer that the command line names ----------*- C++ -*-===//

#ifndef MOE_RUN_LAYER_H
#define MOE_RUN_LAYER_H

#include "MoeRuntime/Placement.h"
#include "Options.h"

namespace moerun {

class Survey;

/// What the driver makes of the options and their files. Ranks that are threads
/// share one.
struct Layer {
  explicit Layer(const Options &options) : options(options) {}
  Layer(const Layer &) = delete;

  /// `sources` keeps the text of a .mlir model, for diagnostics.
  Status load(mlir::MLIRContext &context, llvm::SourceMgr &sources);

  /// `--max-tokens`, else the layer's own `moe.max_tokens`, else 0.
  int64_t getMaxTokens() const {
    return options.sharding.maxTokens ? options.sharding.maxTokens
                                      : model.maxTokens;
  }
  /// Asks for code that runs batches of these sizes, unless one is beyond that
  /// limit.
  Result<driver::ProgramRequest>
  makeRequest(llvm::ArrayRef<int64_t> counts) const;

  /// Fails unless the file has a load for each expert.
  Result<std::vector<int64_t>> readLoads(const std::string &path) const;

  const Options &options;
  /// What takes its report if it is one of many; else null.
  Survey *survey = nullptr;
  Model model;
  /// All have the same number of slots.
  std::vector<moert::Placement> placements;
  /// Those to plan for, if any.
  std::vector<int64_t> loads;
  driver::Program program{model};
};

/// Fails, or gives a note, if a GPU is wanted and there is none.
Result<driver::Target> findTarget(const Options &options, int localRank = 0);

} // namespace moerun

#endif // MOE_RUN_LAYER_H
