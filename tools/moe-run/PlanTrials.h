//===- PlanTrials.h - The leading plans, timed on the ranks -----*- C++ -*-===//

#ifndef MOE_RUN_PLANTRIALS_H
#define MOE_RUN_PLANTRIALS_H

#include "Inputs.h"
#include "MoeDialect/Execution/Bench.h"

namespace moerun {

/// Times the leading candidates of the layer's plan on all batches, and chooses
/// the fastest. `prepare` compiles the chosen one, and gives it to `runner`.
/// All ranks call these two.
Status measurePlans(Layer &layer, execution::Runner &runner,
                    const Inputs &inputs, llvm::function_ref<Status()> prepare);

/// The text of a machine file, with the links that the ranks really have.
Result<std::string> measureMachine(const Layer &layer,
                                   execution::Runner &runner);

} // namespace moerun

#endif // MOE_RUN_PLANTRIALS_H
