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
  /// `[token, choice]` to its row, or -1.
  Value choiceRow;
  /// Whether a choice that has a row has the row of its own number.
  bool keepsOrder = false;
  /// `[row]` to its token, and to which of the token's choices it is. The
  /// second exists only if a product is weighted.
  Value rowToken;
  Value rowChoice;
  /// For each number of rows that a product's tiles have.
  std::map<int64_t, WorkList> workLists;
  /// A counter at 0 for each product whose schedule has a queue.
  DenseMap<Operation *, Value> queues;
  Extent numRows;
};

/// A host function under construction, and what its ops have become.
class HostFunction {
public:
  /// Starts the body of `host`, which takes the place of `source`.
  HostFunction(func::FuncOp source, func::FuncOp host);

  TileBuilder &builder() { return b; }
  const Extent &numTokens() const { return tokens; }

  /// The rows of a value of tokens or of `!moe.rows`.
  Extent numRowsOf(Value value) const;

  /// The buffer of `value`, made on first use.
  Value bufferOf(Value value);
  Value weight(FlatSymbolRefAttr name);

  const Plan &planOf(Value plan) const { return plans.find(plan)->second; }
  void setPlan(Value value, Plan plan) { plans[value] = std::move(plan); }

private:
  TileBuilder b;
  Operation *source;
  Extent tokens;
  DenseMap<Value, Value> buffers;
  DenseMap<Value, Plan> plans;
};

/// A run of `length` elements from `column` on, in one row.
struct Run {
  Val row;
  Val column;
  int64_t length;
};

/// Emits a kernel that calls `body` for runs that cover `result`.
void emitRunKernel(HostFunction &host, StringRef label, Value result,
                   function_ref<void(const Run &)> body);

/// Evaluates a scalar body over a run. Its arguments are `own`, then the
/// elements of `extras`.
Val emitScalarBody(HostFunction &host, Region &body, ArrayRef<Val> own,
                   ValueRange extras, const Run &run);

void emitKernels(HostFunction &host, RouteOp op);
void emitKernels(HostFunction &host, SortOp op);
void emitKernels(HostFunction &host, FusedGemmOp op);
void emitKernels(HostFunction &host, FusedCombineOp op);
void emitKernels(HostFunction &host, GatherOp op);
void emitKernels(HostFunction &host, MapOp op);

} // namespace mlir::moe

#endif // CODEGEN_KERNELS_KERNELS_H
