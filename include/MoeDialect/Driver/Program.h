//===- Program.h - A layer, sharded and compiled ----------------*- C++ -*-===//

#ifndef MOEDIALECT_DRIVER_PROGRAM_H
#define MOEDIALECT_DRIVER_PROGRAM_H

#include "MoeDialect/Driver/Compiler.h"
#include "MoeDialect/Driver/Model.h"
#include "MoeDialect/Driver/Observer.h"
#include "MoeDialect/Transforms/Planner.h"

#include <map>
#include <mutex>

namespace mlir::moe::driver {

struct ProgramRequest {
  /// Its `tokenCounts` are the most tokens of a rank in each batch that will
  /// run. With `maxTokens`, or without any counts, the code serves all counts.
  /// Either takes the place of the layer's own limit.
  MoeShardOptions sharding;
  /// Puts the experts in this many slots, or with 0 in one each, and counts
  /// their loads.
  std::optional<int64_t> numSlots{};
  ExpectedRouting routing{};

  /// If the machine is empty, makes it the GPU that `options` compile for, or
  /// for a CPU the default one.
  void completeMachine(const CompileOptions &options);
};

/// Does each step once, however many ranks are threads that ask for it.
class Program {
public:
  explicit Program(const Model &model) : model(model) {}

  Status plan(const ProgramRequest &request);
  const ShardingPlan &getPlan() const { return *plans; }
  /// Makes the plan's candidate at `index` the chosen one, and forgets what was
  /// compiled for another.
  void choose(size_t index);
  /// Notes what a forward has taken under that candidate.
  void setMeasured(size_t index, BatchSize batch, double microseconds);

  /// These need a plan, and fail if it has found no sharding. All calls of
  /// `compile` must have the same options, but for the forced schedule.
  Result<ModuleOp> getShardedLayer();
  Result<CompiledLayer> compile(const CompileOptions &options);

  /// Adds what the chosen plan decides: the variants that its counts run, and
  /// whether they are batch-invariant.
  CompileOptions specialise(CompileOptions options) const;

private:
  const Model &model;
  std::recursive_mutex mutex;
  std::vector<int64_t> plannedCounts;
  bool isBatchInvariant = false;
  std::optional<ShardingPlan> plans;
  /// With its experts in slots; and as one rank's, once that is asked for.
  OwningOpRef<ModuleOp> placed;
  OwningOpRef<ModuleOp> sharded;
  /// By forced schedule.
  std::map<std::string, Result<CompiledLayer>> compiled;
};

/// The levels that can be written out.
enum class Level : uint8_t { Moe, Sharded, Tile, Nvvm, Ptx, Module };

/// The text of a level, or the bytes of a module. `Moe` and `Sharded` make no
/// use of `options`.
Result<std::string> emit(const Model &model, Level level,
                         ProgramRequest request, const CompileOptions &options,
                         Observer &observer);

/// Notes GEMMs that run without tensor cores, and failures of the assembler or
/// the cache.
void noteCompilation(const Model &model, const moert::Manifest &manifest,
                     const CompileOutcome &outcome, Observer &observer);

} // namespace mlir::moe::driver

#endif // MOEDIALECT_DRIVER_PROGRAM_H
