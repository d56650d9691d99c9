//===- Epilogue.cpp - A GEMM's body, on the accumulators ------------------===//

#include "Codegen/Gemm/Epilogue.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Gemm/RowEpilogue.h"
#include "Codegen/Gpu/Isa.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::moe;

/// Whether `value` is a scalar of the body that differs from row to row.
static bool variesByRow(Value value, Block *body) {
  if (value.getParentBlock() != body)
    return false;
  Operation *op = value.getDefiningOp();
  return !op || llvm::any_of(op->getOperands(), [&](Value operand) {
    return variesByRow(operand, body);
  });
}

template <typename AccessOp>
static bool isPlainRun(AccessOp op, int64_t length) {
  auto type = dyn_cast<VectorType>(op.getValue().getType());
  return type && type.getNumElements() == length &&
         !tile::isScattered(op.getIndices()) && !op.getMask();
}

/// The ops of the body that run on the accumulators.
static auto getOwnOps(tile::MatmulOp matmul) {
  tile::RoundOp rounding = matmul.getRounding();
  Block *body = matmul.getBody();
  return llvm::make_range(body->begin(),
                          rounding ? rounding->getIterator() : body->end());
}

LogicalResult Epilogue::verify(tile::MatmulOp matmul) {
  if (matmul.getRounding() && failed(verifyWholeRows(matmul)))
    return failure();
  int64_t length = matmul.getNumColumns();
  for (Operation &op : getOwnOps(matmul)) {
    auto load = dyn_cast<tile::LoadOp>(op);
    auto store = dyn_cast<tile::StoreOp>(op);
    auto constant = dyn_cast<arith::ConstantOp>(op);
    if (isScalarOp(&op) || (load && isPlainRun(load, length)) ||
        (store && isPlainRun(store, length)) ||
        (constant && isa<SplatElementsAttr>(constant.getValue())) ||
        isa<vector::BroadcastOp>(op) ||
        (op.hasTrait<OpTrait::Elementwise>() && op.getNumResults() == 1))
      continue;
    return op.emitOpError(
        "is not supported in the epilogue of a GEMM on tensor cores");
  }
  return success();
}

Epilogue::Epilogue(GpuBuilder &b, const GemmTile &tile,
                   const FragmentLayout &fragments, const ConsumerThread &self)
    : b(b), tile(tile), self(self), matmul(tile.matmul), fragments(fragments),
      share(b, fragments, matmul.getNumProjections(), self.thread),
      numColumns(share.getNumColumns()) {
  Val lastRow = tile.numRows - 1;
  for (int64_t index : llvm::seq(share.getNumKept())) {
    IRMapping &values = scalars.emplace_back(tile.mapping());
    Val row = tile.firstRow + min(share.getKeptRow(index), lastRow);
    values.map(matmul.getBody()->getArgument(0), row.get());
    for (Operation &op : getOwnOps(matmul))
      if (isScalarOp(&op))
        emitScalarOp(b, &op, values);
  }
  if (!hasManyColumns())
    loadCommonRuns();
}

/// What all rows share, such as a bias, is read once.
void Epilogue::loadCommonRuns() {
  for (Operation &op : getOwnOps(matmul))
    if (auto load = dyn_cast<tile::LoadOp>(op);
        load && !isScalarOp(load) && !variesByRow(load, matmul.getBody()))
      scalars[0].map(load.getResult(), loadRun(load, Row()).get());
}

Val Epilogue::loadRun(tile::LoadOp load, const Row &row) {
  Vals elements;
  forEachElement(load, row, [&](int64_t, Val offset, Val mask) {
    elements.append(b.loadElements(tile[load.getBuffer()], offset, 1, mask));
  });
  return b.pack(elements);
}

Val Epilogue::lookup(const Row &row, Value value) {
  if (Value found = row.values.lookupOrNull(value))
    return b.wrap(found);
  return b.wrap(scalars[0].lookup(value));
}

template <typename AccessOp>
void Epilogue::forEachElement(AccessOp op, const Row &row,
                              ElementVisitor visit) {
  Value buffer = tile[op.getBuffer()];
  Vals indices;
  for (Value index : op.getIndices())
    indices.push_back(lookup(row, index));
  Val start = getElementOffset(b, buffer, indices);
  for (int64_t slot : llvm::seq(share.getNumSlots())) {
    Val position = self.share * numColumns + share.getColumn(slot);
    Val inRow =
        getRowMask(buffer, indices.back(), matmul.getNumColumns(), position);
    visit(slot,
          start + b.cast<arith::ExtUIOp>(position, b.getI64Type()) *
                      getColumnStride(buffer),
          both(row.exists, inRow));
  }
}

Epilogue::Row Epilogue::evaluate(AccumulatorView &accumulators, int64_t own) {
  Block *body = matmul.getBody();
  Val inTile = share.getRow(own);
  Row row{tile.firstRow + inTile, inTile < tile.numRows, {}};
  row.values.map(body->getArgument(0), row.index.get());

  int64_t numProjections = matmul.getNumProjections();
  for (int64_t projection = 0; projection < numProjections; ++projection) {
    Vals sums;
    for (int64_t slot : llvm::seq(share.getNumSlots()))
      sums.push_back(share.read(accumulators, own, slot, projection));
    row.values.map(body->getArgument(1 + projection), b.pack(sums).get());
  }

  for (Operation &op : getOwnOps(matmul)) {
    if (isa<tile::StoreOp>(op))
      continue;
    Value result = op.getResult(0);
    Val value;
    if (isScalarOp(&op)) {
      if (!variesByRow(result, body) ||
          llvm::all_of(result.getUsers(), isScalarOp))
        continue;
      auto [index, lane] = share.findKeeper(own);
      value = b.shuffleAny(b.wrap(scalars[index].lookup(result)), lane);
    } else if (auto load = dyn_cast<tile::LoadOp>(op)) {
      if (!variesByRow(result, body))
        continue;
      value = loadRun(load, row);
    } else if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
      auto splat = cast<SplatElementsAttr>(constant.getValue());
      value = b.make<arith::ConstantOp>(splat.getSplatValue<TypedAttr>());
    } else {
      Vals operands;
      for (Value operand : op.getOperands())
        operands.push_back(lookup(row, operand));
      value = isa<vector::BroadcastOp>(op) ? operands[0]
                                           : b.cloneElementwise(&op, operands);
    }
    row.values.map(result, value.get());
  }
  return row;
}

bool Epilogue::isStaged(tile::StoreOp store) const {
  Block *body = matmul.getBody();
  return fragments.getStagedRows() > 0 && store.getIndices().size() == 2 &&
         getElementBytes(store.getBuffer()) == 2 &&
         getRowWidth(store.getBuffer()) % 8 == 0 &&
         store.getIndices()[0] == body->getArgument(0) &&
         !variesByRow(store.getIndices()[1], body);
}

void Epilogue::stage(Value value, Type element, ArrayRef<Row> rows,
                     function_ref<Val(Val, Val)> addressOf) {
  Vals values;
  for (const Row &row : rows)
    values.push_back(lookup(row, value));
  share.stage(values, element, addressOf);
}

/// `rows` are this thread's from `firstRow` on.
void Epilogue::storeStaged(tile::StoreOp store, ArrayRef<Row> rows,
                           int64_t firstRow) {
  Value buffer = tile[store.getBuffer()];
  int64_t chunksPerRow = numColumns / 8;
  int64_t step = fragments.getStagedRows();
  int64_t numRows =
      static_cast<int64_t>(rows.size()) / share.countOwnRows(step) * step;
  // Swizzled so that the same chunk of 8 neighbouring rows meets all banks.
  auto addressOf = [&](Val row, Val chunk) {
    Val turn = chunksPerRow >= 8 ? row % 8 : row / 2 % 4;
    return self.stagingAddress +
           (row * chunksPerRow + (chunk ^ turn)) * kChunkBytes;
  };
  // The barriers order the last tile's reads before these writes, and those
  // before the reads below.
  ptx::syncAtBarrier(b, self.consumer + kFirstEpilogueBarrier, kWarpgroupSize);
  for (int64_t first = 0; first < numRows; first += step)
    stage(store.getValue(), getElementTypeOrSelf(buffer),
          rows.slice(share.countOwnRows(first), share.countOwnRows(step)),
          [&](Val row, Val chunk) {
            return addressOf(row, chunk) + first * chunksPerRow * kChunkBytes;
          });
  ptx::syncAtBarrier(b, self.consumer + kFirstEpilogueBarrier, kWarpgroupSize);

  int64_t numChunks = numRows * chunksPerRow;
  Val firstColumn = lookup(rows[0], store.getIndices()[1]);
  for (int64_t first = 0; first < numChunks; first += kWarpgroupSize) {
    Val index = (self.thread + first) % numChunks;
    Val row = index / chunksPerRow;
    Val chunk = index % chunksPerRow;
    Vals words = ptx::loadSharedChunk(b, addressOf(row, chunk));
    Val position = self.share * numColumns + chunk * 8;
    Val mask =
        both((self.thread < numChunks) & (row + firstRow < tile.numRows),
             getRowMask(buffer, firstColumn, matmul.getNumColumns(), position));
    Val offset = getElementOffset(
        b, buffer, {tile.firstRow + row + firstRow, firstColumn + position});
    ptx::storeGlobalChunk(b, words, getElementAddress(b, buffer, offset), mask);
  }
}

SmallVector<Epilogue::Row> Epilogue::evaluateRows(AccumulatorView &accumulators,
                                                  int64_t first,
                                                  int64_t count) {
  SmallVector<Row> rows;
  for (int64_t own :
       llvm::seq(share.countOwnRows(first), share.countOwnRows(first + count)))
    rows.push_back(evaluate(accumulators, own));
  return rows;
}

/// The consumers that share a tile stage its rows together, in the memory of
/// all.
void Epilogue::emitQuantised(AccumulatorView &accumulators,
                             tile::RoundOp rounding) {
  int64_t rowBytes = fragments.getWholeRowBytes(tile.types);
  int64_t numRows = fragments.getWholeRows();
  int64_t step = fragments.getStagedRows();
  int64_t numWarpgroups = fragments.numWarpgroups;
  Val staging =
      self.stagingAddress - self.share * (numRows * rowBytes / numWarpgroups);
  auto synchronise = [&] {
    ptx::syncAtBarrier(b, self.consumer - self.share + kFirstEpilogueBarrier,
                       numWarpgroups * kWarpgroupSize);
  };
  for (int64_t first = 0; first < fragments.rows; first += numRows) {
    b.when(tile.numRows > first, [&] {
      // Orders the last tile's reads before these writes.
      synchronise();
      int64_t end = std::min(first + numRows, fragments.rows);
      for (int64_t at = first; at < end; at += step)
        b.when(at == first ? Val() : tile.numRows > at, [&] {
          stage(rounding.getInput(), rounding.getPrecision(),
                evaluateRows(accumulators, at, step), [&](Val row, Val chunk) {
                  return staging + (row + (at - first)) * rowBytes +
                         (self.share * numColumns + chunk * 8) * 2;
                });
        });
      synchronise();
      emitWholeRows(b, tile, fragments, staging,
                    self.share * kWarpsPerGroup + self.thread / kWarpSize,
                    first);
    });
  }
}

void Epilogue::emit(AccumulatorView &accumulators) {
  if (hasManyColumns())
    loadCommonRuns();
  if (tile::RoundOp rounding = matmul.getRounding())
    return emitQuantised(accumulators, rounding);
  auto stores = llvm::to_vector(matmul.getOps<tile::StoreOp>());
  bool anyStaged =
      llvm::any_of(stores, [&](auto store) { return isStaged(store); });
  // As many as fill the staging tile, which is sized for at least 128 columns.
  int64_t rowsAtOnce =
      anyStaged ? fragments.getStagedRows() * (numColumns < 128 ? 2 : 1) : 8;
  if (fragments.hasRowsAsA)
    rowsAtOnce = kPanelRows;
  for (int64_t first = 0; first < fragments.rows; first += rowsAtOnce) {
    b.when(tile.numRows > first, [&] {
      SmallVector<Row> rows = evaluateRows(
          accumulators, first, std::min(rowsAtOnce, fragments.rows - first));
      for (tile::StoreOp store : stores) {
        if (isStaged(store)) {
          storeStaged(store, rows, first);
          continue;
        }
        for (const Row &row : rows)
          forEachElement(store, row, [&](int64_t slot, Val offset, Val mask) {
            b.storeElements(lookup(row, store.getValue())[slot],
                            tile[store.getBuffer()], offset, mask);
          });
      }
    });
  }
}
