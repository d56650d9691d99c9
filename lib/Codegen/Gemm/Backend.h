//===- Backend.h - What a GEMM back end provides ----------------*- C++ -*-===//

#ifndef CODEGEN_GEMM_BACKEND_H
#define CODEGEN_GEMM_BACKEND_H

#include "Codegen/Builder/Outliner.h"
#include "Codegen/Gemm/CostModel.h"
#include "Codegen/Gemm/MmaTypes.h"
#include "Codegen/Gemm/ScheduleFields.h"
#include "Codegen/Gemm/Schedules.h"

namespace mlir::moe {

/// The valid schedules of one back end for one GEMM.
struct Candidates {
  struct Entry {
    GemmScheduleAttr schedule;
    /// Whether it is outside what the cost model knows, and so is taken only if
    /// all others are too.
    bool isLastResort = false;
  };
  SmallVector<Entry> entries;
  /// If there are none, the rule that the forced fields break.
  std::string violation;
};

class TensorCoreBackend;

/// One way to compute a GEMM. The interface of its schedule attribute verifies.
class GemmBackend {
public:
  virtual ~GemmBackend() = default;

  /// The mnemonic of its schedule attribute.
  virtual StringRef getName() const = 0;
  virtual bool owns(GemmScheduleAttr schedule) const = 0;
  /// Its fields with their defaults, in the order in which they are printed.
  virtual SmallVector<std::pair<StringRef, int64_t>> listFields() const = 0;
  /// `schedule` with another value of a field, if the back end has that field.
  virtual GemmScheduleAttr withField(GemmScheduleAttr schedule, StringRef name,
                                     int64_t value) const = 0;

  virtual bool supports(const GemmProblem &problem,
                        TargetAttr target) const = 0;
  /// For the problem of `model`, which it supports. Ignores forced fields that
  /// it does not have.
  virtual Candidates listCandidates(CostModel &model,
                                    const FieldValues &forced) const = 0;
  virtual double estimateMicroseconds(GemmScheduleAttr schedule,
                                      CostModel &model) const = 0;
  /// A layout makes what a tile reads one stream of memory. `target` may be
  /// null.
  virtual moert::WeightLayout chooseLayout(GemmScheduleAttr schedule,
                                           const OperandTypes &types,
                                           TargetAttr target) const = 0;

  virtual const TensorCoreBackend *asTensorCoreBackend() const {
    return nullptr;
  }
};

/// What one block of a GEMM kernel takes.
struct BlockResources {
  int64_t warps;
  int64_t sharedBytes;
  /// In one thread, for accumulators and dequantised weights.
  int64_t registers;
  /// The blocks that share a multiprocessor.
  int64_t occupancy = 1;
};

/// A back end with a persistent GPU kernel of its own. It emits the mainloop,
/// and takes the tile scheduler, the scales, the dequantiser and the epilogue
/// from this folder.
class TensorCoreBackend : public GemmBackend {
public:
  const TensorCoreBackend *asTensorCoreBackend() const final { return this; }
  bool supports(const GemmProblem &problem, TargetAttr target) const final {
    MmaTypes types(problem.types);
    return runsOn(target, types) &&
           (problem.hasAlikeOperands() || types.hasTerms()) &&
           types.findObstacle().empty();
  }
  moert::WeightLayout chooseLayout(GemmScheduleAttr, const OperandTypes &types,
                                   TargetAttr) const final {
    return MmaTypes(types).getLayout();
  }

  /// Whether it can load and multiply such operands on `target`.
  virtual bool runsOn(TargetAttr target, const OperandTypes &types) const = 0;
  virtual BlockResources getResources(GemmScheduleAttr schedule,
                                      const OperandTypes &types) const = 0;
  /// Replaces `kernel`, whose `tile.matmul` has its schedule, with a launch.
  virtual LogicalResult emitKernel(tile::KernelOp kernel, KernelTable &table,
                                   TargetAttr target) const = 0;
};

/// Implements what follows from the fields of the schedule attribute `Attr`.
template <typename Attr, typename Base = GemmBackend>
class BackendFor : public Base {
public:
  StringRef getName() const final { return Attr::getMnemonic(); }
  bool owns(GemmScheduleAttr schedule) const final {
    return isa<Attr>(schedule);
  }

  SmallVector<std::pair<StringRef, int64_t>> listFields() const final {
    SmallVector<std::pair<StringRef, int64_t>> fields;
    for (const auto &field : Schedule::getFields())
      fields.emplace_back(field.name, Schedule().*field.member);
    return fields;
  }

  GemmScheduleAttr withField(GemmScheduleAttr schedule, StringRef name,
                             int64_t value) const final {
    Schedule changed = getValue(schedule);
    if (int64_t *field = findField(changed, name))
      *field = value;
    return Attr::get(schedule.getContext(), changed);
  }

protected:
  using Schedule = decltype(std::declval<Attr>().getValue());
  static Schedule getValue(GemmScheduleAttr schedule) {
    return cast<Attr>(schedule).getValue();
  }

  /// Adds `schedule` unless it has a `violation`. The first that is tried is
  /// the plainest, so its fault is that of the forced fields.
  static void tryCandidate(Candidates &candidates, const Schedule &schedule,
                           const std::string &violation, CostModel &model,
                           bool isLastResort = false) {
    if (violation.empty())
      candidates.entries.push_back(
          {Attr::get(model.getTarget().getContext(), schedule), isLastResort});
    else if (candidates.violation.empty())
      candidates.violation = violation;
  }
};

/// The split-K factors that a GPU tries for a dense GEMM, which has few tiles.
inline SmallVector<int64_t> listDenseSplits() {
  return {1, 2, 4, 7, 8, 14, 16};
}

/// The rule that a schedule breaks by itself or for the shape of `problem`,
/// where its columns must be a multiple of `columnUnit`; empty if there is
/// none.
template <typename Schedule>
std::string findTilingViolation(const Schedule &schedule,
                                const GemmProblem &problem,
                                int64_t columnUnit) {
  if (std::string violation = findOwnViolation(schedule); !violation.empty())
    return violation;
  if (problem.isDense && schedule.dynamicScheduler)
    return "expected a dynamic tile scheduler only for routed experts";
  if ((schedule.numKSplits - 1) * schedule.getSplitDepth(problem.depth) >=
      problem.depth)
    return "expected each split-K part to get some of the depth " +
           std::to_string(problem.depth);
  if (schedule.tileColumns % columnUnit != 0)
    return "expected tile_columns to be a multiple of " +
           std::to_string(columnUnit);
  return {};
}

/// All back ends. A GEMM goes to the first that supports it.
ArrayRef<const GemmBackend *> listGemmBackends();
const GemmBackend &getBackend(GemmScheduleAttr schedule);

/// Null unless `kernel` has a GEMM on tensor cores.
const TensorCoreBackend *findTensorCoreBackend(tile::KernelOp kernel);
/// Those of such a kernel; absent for any other.
std::optional<BlockResources> findResources(tile::KernelOp kernel);

} // namespace mlir::moe

#endif // CODEGEN_GEMM_BACKEND_H
