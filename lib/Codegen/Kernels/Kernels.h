//===- Kernels.h - The tile kernels of each scheduled op --------*- C++ -*-===//

#ifndef CODEGEN_KERNELS_KERNELS_H
#define CODEGEN_KERNELS_KERNELS_H

#include "Codegen/Builder/TileBuilder.h"

#include <map>

namespace mlir::moe {

/// The buffers behind a `!moe.plan`.
struct Plan {
  /// The fields of a work list entry. All entries of a group hold the same.
  enum WorkField : uint8_t { Slot, FirstTile, FirstRow, NumRows, kNumFields };

  struct WorkList {
    /// `[tile, field]`: an entry for each tile of rows.
    Value entries;
    Extent numTiles;
  };

  int64_t topK = 0;
  /// `[token, choice]` to its row, or -1. Null if each token has the one row of
  /// its own number.
  Value choiceRow;
  /// Whether a choice that has a row has the row of its own number, as a group
  /// by itself.
  bool keepsOrder = false;
  /// `[row]` to its token, to which of the token's choices it is, and to its
  /// group. The last two exist only if something needs them.
  Value rowToken;
  Value rowChoice;
  Value rowGroup;
  /// For each number of rows that a GEMM's tiles have.
  std::map<int64_t, WorkList> workLists;
  /// A counter at 0 for each GEMM that has a dynamic tile scheduler.
  DenseMap<Operation *, Value> tileCounters;
  Extent numRows;
  /// `[group, 1]`: its rows. Only if it was asked for.
  Value groupSizes;
};

/// What a plan is made from.
struct SortRequest {
  /// `[token, choice]`.
  Value ids;
  Extent numTokens;
  int64_t numGroups;
  /// Whether the groups are the experts of this rank's `ep` position.
  bool own = false;
  /// No id from this one on gets a row.
  std::optional<int64_t> limit{};
  /// Whether there is always a token.
  bool isNeverEmpty = false;
  /// Whether every id is a group's.
  bool areAllGroups = false;
  bool needsGroupSizes = false;
  /// The ops that will use it.
  SmallVector<Operation *> users{};
};

/// A host function under construction, and what its ops have become.
class HostFunction {
public:
  /// Starts the body of `host`, which takes the place of `source`.
  HostFunction(func::FuncOp source, func::FuncOp host);

  TileBuilder &builder() { return b; }
  MeshAttr mesh() const { return getMesh(source); }

  /// Whether every rank has all the tokens of `value`.
  bool areTokensShared(Value value) const {
    return getDomain(value) == Domain::Given &&
           mesh().getTokens() == TokenLayout::Replicated;
  }

  /// Whether this may run as one half of a chunk, beside the other.
  bool mayBeHalf() const { return getPipelinedAbove(source) > 0; }

  /// Emits this rank's position on an axis.
  Val position(Axis axis);

  /// The tokens that `value` has or was made from, here and on the rank that
  /// has the most.
  Extent numTokensOf(Value value);
  Extent groupTokensOf(Value value);
  void setReceivedTokens(std::function<Val()> emit) {
    received = std::move(emit);
  }

  /// The rows of a value of tokens or of `!moe.rows`.
  Extent numRowsOf(Value value);

  /// The buffer of `value`, made on first use.
  Value bufferOf(Value value);
  void setBuffer(Value value, Value buffer) { buffers[value] = buffer; }
  /// Null if a packed weight has no such plane.
  Value weight(FlatSymbolRefAttr name, Plane plane = Plane::Values);

  /// A new part of the symmetric memory, and that memory's header.
  Value addSymmetricBuffer(ArrayRef<int64_t> shape, Type element);
  Value symmetricHeader();
  /// In a kernel, another rank's copy of such a part.
  Value onRank(Value buffer, Val rank) {
    return tile::PeerOp::create(b, buffer, rank, symmetricHeader());
  }

  /// Puts `wait` off until an op needs one of `values`, so that other ops run
  /// while those are on their way.
  void expect(ValueRange values, std::function<void()> wait);
  void awaitOperands(Operation *op);

  const Plan &planOf(Value plan) const { return plans.find(plan)->second; }
  void setPlan(Value value, Plan plan) { plans[value] = std::move(plan); }

private:
  TileBuilder b;
  Operation *source;
  Val tokens;
  Val groupTokens;
  Val rank;
  std::function<Val()> received;
  Value header;
  int64_t numSymmetricBuffers = 0;
  SmallVector<Value> expected;
  std::function<void()> awaitExpected;
  DenseMap<Value, Value> buffers;
  DenseMap<Value, Plan> plans;
};

/// A run of `length` elements from `column` on, in one row.
struct Run {
  Val row;
  Val column;
  int64_t length;
  /// The row's group, if that is at hand.
  Val group{};
};

/// Emits a kernel that calls `body` for runs that cover `result`.
void emitRunKernel(HostFunction &host, StringRef label, Value result,
                   function_ref<void(const Run &)> body);

/// The same for `numRows` rows of a tensor's or a `!moe.rows`' type.
void emitRunKernel(HostFunction &host, StringRef label, Type type,
                   const Extent &numRows, function_ref<void(const Run &)> body);

/// Computes a run of the result of `op`.
Val emitCombination(HostFunction &host, FusedCombineOp op, const Run &run);

/// Emits the kernel of `op`, in which `store` puts each run where it belongs.
void emitCombineKernel(HostFunction &host, FusedCombineOp op,
                       function_ref<void(Val, const Run &)> store);
/// Whether the `moe.all_reduce` of its result emits that kernel.
bool isPartOfReduction(HostFunction &host, FusedCombineOp op);

/// Fills `result` with all ranks' shares of its tokens, of which this one's is
/// in the buffer `own`.
void emitJoin(HostFunction &host, Value own, const Extent &share, Value result);

/// In a kernel, writes to every rank's copy of a part of symmetric memory.
void emitStoreOnAllRanks(HostFunction &host, Val values, Value buffer,
                         ArrayRef<Val> indices);

/// Tells all ranks that this one's writes to them are done, and waits until
/// they have told it the same.
void emitSignal(HostFunction &host);
void emitWait(HostFunction &host);

/// The group in `plan` of the run's row.
Val getGroup(HostFunction &host, Value plan, const Run &run);

/// Of `values`, which has one for each choice, that of the row `row`.
Val loadForChoice(HostFunction &host, const Plan &plan, Value values, Val row);

/// The sum over a row of `width` elements of `term`, which gives a run of them.
Val emitRowSum(TileBuilder &b, int64_t width,
               function_ref<Val(Val column, int64_t length)> term);

/// Does the work of `op` for a run that it fits, and that has these `values`.
void emitQuantisation(HostFunction &host, QuantizeOp op, Val values,
                      const Run &run);

/// The op that is the only user of the result of `op`, and does its work too.
QuantizeOp getAbsorbingQuantiser(MapOp op);

Plan emitSort(HostFunction &host, const SortRequest &request);

/// Evaluates a scalar body over a run. Its arguments are `own`, then the
/// elements of `extras`.
Val emitScalarBody(HostFunction &host, Region &body, ArrayRef<Val> own,
                   ValueRange extras, const Run &run);

void emitKernels(HostFunction &host, RouteOp op);
void emitKernels(HostFunction &host, SortOp op);
void emitKernels(HostFunction &host, FusedGemmOp op);
void emitKernels(HostFunction &host, FusedCombineOp op);
void emitKernels(HostFunction &host, QuantizeOp op);
void emitKernels(HostFunction &host, GatherOp op);
void emitKernels(HostFunction &host, MapOp op);
void emitKernels(HostFunction &host, MeanSquareOp op);
void emitKernels(HostFunction &host, LookupOp op);
void emitKernels(HostFunction &host, PlaceOp op);
void emitKernels(HostFunction &host, WeightSumOp op);
void emitKernels(HostFunction &host, AlwaysOp op);
void emitKernels(HostFunction &host, AllReduceOp op);
void emitKernels(HostFunction &host, SplitOp op);
void emitKernels(HostFunction &host, JoinOp op);
void emitKernels(HostFunction &host, SendOp op);
void emitKernels(HostFunction &host, ReplyOp op);

} // namespace mlir::moe

#endif // CODEGEN_KERNELS_KERNELS_H
