//===- Epilogue.h - A GEMM's body, on the accumulators ----------*- C++ -*-===//

#ifndef CODEGEN_GEMM_EPILOGUE_H
#define CODEGEN_GEMM_EPILOGUE_H

#include "Codegen/Gemm/GemmTile.h"
#include "Codegen/Gemm/ThreadShare.h"

namespace mlir::moe {

/// Named barrier 0 is the block's. Each consumer has one from here on.
constexpr int64_t kFirstEpilogueBarrier = 1;
constexpr int64_t kMaxConsumers = 2;
constexpr int64_t kFirstFreeBarrier = kFirstEpilogueBarrier + kMaxConsumers;

/// Which consumer a thread belongs to, and where it stands in it.
struct ConsumerThread {
  Val consumer;
  /// Which part of a tile's columns it has.
  Val share;
  Val thread;
  /// The consumer's staging tiles in shared memory.
  Val stagingAddress;
};

/// Runs the body of a `tile.matmul` where the sums already are. A thread
/// evaluates it for its own rows, on a short vector of its own columns. Results
/// of 16 bits pass through shared memory, to leave in whole rows;
/// so is the input of a `tile.round`, for the ops after it.
class Epilogue {
public:
  /// Evaluates the body's scalars. Made before the K loop, so that the loop
  /// hides their loads.
  Epilogue(GpuBuilder &b, const GemmTile &tile, const FragmentLayout &fragments,
           const ConsumerThread &self);

  /// Emits the rest, once the mainloop has finished.
  void emit(AccumulatorView &accumulators);

  /// Checks that the body holds only what this class can lower.
  static LogicalResult verify(tile::MatmulOp matmul);

private:
  /// The values of the body for one of this thread's rows.
  struct Row {
    Val index;
    Val exists;
    IRMapping values;
  };

  Val loadRun(tile::LoadOp load, const Row &row);
  /// Whether what a thread loads for its columns would take too many registers
  /// from the mainloop.
  bool hasManyColumns() const {
    return fragments.hasRowsAsA || fragments.getNumPanels() > 2;
  }
  void loadCommonRuns();
  Row evaluate(AccumulatorView &accumulators, int64_t own);
  Val lookup(const Row &row, Value value);
  using ElementVisitor = function_ref<void(int64_t slot, Val offset, Val mask)>;
  template <typename AccessOp>
  void forEachElement(AccessOp op, const Row &row, ElementVisitor visit);

  SmallVector<Row> evaluateRows(AccumulatorView &accumulators, int64_t first,
                                int64_t count);
  void stage(Value value, Type element, ArrayRef<Row> rows,
             function_ref<Val(Val row, Val chunk)> addressOf);
  void emitQuantised(AccumulatorView &accumulators, tile::RoundOp rounding);

  bool isStaged(tile::StoreOp store) const;
  void storeStaged(tile::StoreOp store, ArrayRef<Row> rows, int64_t firstRow);

  GpuBuilder &b;
  const GemmTile &tile;
  ConsumerThread self;
  mutable tile::MatmulOp matmul;
  FragmentLayout fragments;
  ThreadShare share;
  /// The consumer's.
  int64_t numColumns;
  /// Those of the rows that this lane keeps.
  SmallVector<IRMapping> scalars;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_EPILOGUE_H
