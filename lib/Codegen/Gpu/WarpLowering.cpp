//===- WarpLowering.cpp - Tile kernels with a warp for each item ----------===//
//
// A scalar is the same in all lanes. A vector of 32 n elements becomes a vector
// of n in each lane, dealt out in chunks of c neighbours:
//
//   position(lane, register) = register / c * 32 c + lane * c + register % c
//
// so that a warp's access to a run is coalesced and 16 bytes wide. Elementwise
// ops then only change type.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Gpu/WarpLowering.h"

#include "Codegen/Builder/Accesses.h"
#include "Codegen/Builder/Memory.h"
#include "Codegen/Builder/SymmetricMemory.h"
#include "Codegen/Gpu/Isa.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;

static int64_t getChunkLength(int64_t numRegisters) {
  return std::gcd(numRegisters, 8);
}

static Val getPosition(GpuBuilder &b, int64_t numRegisters, int64_t reg) {
  int64_t chunk = getChunkLength(numRegisters);
  return b.laneId() * chunk + (reg / chunk * kWarpSize * chunk + reg % chunk);
}

//===----------------------------------------------------------------------===//
// Memory access
//===----------------------------------------------------------------------===//

using PieceVisitor = function_ref<void(int64_t firstRegister, int64_t count,
                                       Val offset, Val mask)>;

/// Cuts a vector access into the widest pieces that one instruction can do.
template <typename AccessOp>
static void forEachPiece(GpuBuilder &b, AccessOp op, PieceVisitor visit) {
  Value buffer = op.getBuffer();
  Vals indices = b.wrap(op.getIndices());
  Val mask = b.wrap(op.getMask());
  int64_t numRegisters = b.wrap(op.getValue()).length();
  auto maskOf = [&](int64_t reg) { return mask ? mask[reg] : mask; };

  if (tile::isScattered(op.getIndices())) {
    Val offsets = getElementOffset(b, buffer, indices);
    for (int64_t reg = 0; reg < numRegisters; ++reg)
      visit(reg, 1, offsets[reg], maskOf(reg));
    return;
  }
  // Every row starts at a multiple of the piece, which keeps it aligned.
  int64_t piece =
      std::gcd(getChunkLength(numRegisters), getRunAlignment(buffer));
  piece =
      mask && mask.length() ? 1 : std::min(piece, 16 / getElementBytes(buffer));
  Val start = getElementOffset(b, buffer, indices);
  for (int64_t reg = 0; reg < numRegisters; reg += piece) {
    Val position = getPosition(b, numRegisters, reg);
    Val inRow =
        getRowMask(buffer, indices.back(), numRegisters * kWarpSize, position);
    visit(reg, piece,
          start + b.cast<arith::ExtUIOp>(position, b.getI64Type()) *
                      getColumnStride(buffer),
          both(maskOf(reg), inRow));
  }
}

Val moe::emitScalarLoad(GpuBuilder &b, Value buffer, ArrayRef<Val> indices,
                        Val mask, LoadKind kind) {
  return b.loadElements(buffer, getElementOffset(b, buffer, indices), 1, mask,
                        kind)[0];
}

static Value lower(GpuBuilder &b, tile::LoadOp op) {
  if (!isa<VectorType>(op.getType()))
    return emitScalarLoad(b, op.getBuffer(), b.wrap(op.getIndices()),
                          b.wrap(op.getMask()));
  Vals registers;
  forEachPiece(b, op, [&](int64_t, int64_t count, Val offset, Val mask) {
    registers.append(b.loadElements(op.getBuffer(), offset, count, mask));
  });
  return b.pack(registers);
}

static Value lower(GpuBuilder &b, tile::StoreOp op) {
  Val value = b.wrap(op.getValue());
  if (!value.length()) {
    Val offset = getElementOffset(b, op.getBuffer(), b.wrap(op.getIndices()));
    b.storeElements(value, op.getBuffer(), offset,
                    both(b.wrap(op.getMask()), b.laneId() == 0));
    return {};
  }
  forEachPiece(b, op, [&](int64_t first, int64_t count, Val offset, Val mask) {
    Vals piece;
    for (int64_t reg = first; reg < first + count; ++reg)
      piece.push_back(value[reg]);
    b.storeElements(piece, op.getBuffer(), offset, mask);
  });
  return {};
}

static Value lower(GpuBuilder &b, tile::IncrementOp op) {
  Vals registers;
  forEachPiece(b, op, [&](int64_t, int64_t, Val offset, Val mask) {
    auto increment = [&] {
      return Vals{b.make<LLVM::AtomicRMWOp>(
          LLVM::AtomicBinOp::add, getElementAddress(b, op.getBuffer(), offset),
          b.i32(1), LLVM::AtomicOrdering::monotonic)};
    };
    registers.append(
        mask ? b.choose(mask, increment, [&] { return Vals{b.i32(0)}; })
             : increment());
  });
  return b.pack(registers);
}

/// Whether `op` gives up whole lines of L2.
static bool dropsLines(tile::DiscardOp op) {
  return std::gcd(op.getLengthAttr().getInt(), getRowWidth(op.getBuffer())) *
             getElementBytes(op.getBuffer()) % moert::kL2LineBytes ==
         0;
}

static Value lower(GpuBuilder &b, tile::DiscardOp op) {
  Value buffer = op.getBuffer();
  int64_t length = op.getLengthAttr().getInt();
  int64_t line = moert::kL2LineBytes / getElementBytes(buffer);
  if (!b.has(GpuFeature::Discard) || !dropsLines(op) ||
      getPointer(buffer).getType() == b.sharedMemory().getType())
    return {};
  // Orders the other lanes' loads of the runs before this.
  ptx::syncWarp(b);
  Val rows = b.wrap(op.getRows());
  Val column = b.wrap(op.getColumn());
  for (int64_t reg = 0; reg < rows.length(); ++reg)
    b.fold(length / line, {}, [&](Val index, ArrayRef<Val>) {
      Val offset =
          getElementOffset(b, buffer, {rows[reg], column + index * line});
      Value address = getElementAddress(b, buffer, offset);
      Val exists = rows[reg] >= 0;
      ptx::discardLine(
          b, address,
          both(exists, getRowMask(buffer, column, length, index * line)));
      return Vals{};
    });
  return {};
}

//===----------------------------------------------------------------------===//
// Ops across lanes
//===----------------------------------------------------------------------===//

static Lanes getLanes(GpuBuilder &b) {
  return {b.laneId(), kWarpSize,
          [&b](Val value) { return b.shuffleAny(value, b.i32(0)); }};
}

static Value lower(GpuBuilder &b, tile::IndirectOp op) {
  return lowerIndirect(b, op.getAddress(), op.getType());
}

static Value lower(GpuBuilder &b, tile::PeerOp op) { return lowerPeer(b, op); }

static Value lower(GpuBuilder &b, tile::SignalOp op) {
  lowerSignal(b, op, getLanes(b));
  return {};
}

static Value lower(GpuBuilder &b, tile::WaitOp op) {
  lowerWait(b, op, getLanes(b), [](Value) {});
  return {};
}

static Value lower(GpuBuilder &b, tile::IotaOp op) {
  int64_t numRegisters = op.getType().getNumElements();
  Vals registers;
  for (int64_t reg = 0; reg < numRegisters; ++reg)
    registers.push_back(getPosition(b, numRegisters, reg));
  return b.pack(registers);
}

static Value lower(GpuBuilder &b, tile::RoundOp op) {
  return b.cast<arith::ExtFOp>(
      b.cast<arith::TruncFOp>(b.wrap(op.getInput()), op.getPrecision()),
      b.getF32Type());
}

static Value lower(GpuBuilder &b, vector::ReductionOp op) {
  Val input = b.wrap(op.getVector());
  Vals level;
  for (int64_t reg = 0; reg < input.length(); ++reg)
    level.push_back(input[reg]);
  auto combine = [&](Value x, Value y) {
    return b.wrap(
        vector::makeArithReduction(b, b.getLoc(), op.getKind(), x, y));
  };
  // Appending each pair's result to the list makes a tree, not a chain.
  for (size_t i = 0; i + 1 < level.size(); i += 2)
    level.push_back(combine(level[i], level[i + 1]));
  Val result = b.reduceAcrossWarp(op.getKind(), level.back());
  return op.getAcc() ? combine(result, op.getAcc()) : result;
}

static Value lower(GpuBuilder &b, tile::ScanOp op) {
  Val input = b.wrap(op.getInput());
  int64_t chunk = getChunkLength(input.length());
  Vals registers;
  Val before = b.i32(0);
  for (int64_t first = 0; first < input.length(); first += chunk) {
    Val own = b.i32(0);
    for (int64_t reg = first; reg < first + chunk; ++reg)
      own = own + input[reg];
    Val upToLane = own;
    for (int64_t distance = 1; distance < kWarpSize; distance *= 2) {
      Val lower = b.shuffle(NVVM::ShflKind::up, upToLane, b.i32(distance));
      upToLane = upToLane + select(b.laneId() >= distance, lower, b.i32(0));
    }
    Val sum = before + upToLane - own;
    for (int64_t reg = first; reg < first + chunk; ++reg) {
      registers.push_back(sum);
      sum = sum + input[reg];
    }
    before = b.shuffle(NVVM::ShflKind::idx, sum, b.i32(kWarpSize - 1));
  }
  return b.pack(registers);
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

LogicalResult moe::verifyDistributable(Operation *op) {
  auto hasVectors = [](TypeRange types) {
    return llvm::any_of(types, llvm::IsaPred<VectorType>);
  };
  if (!hasVectors(op->getOperandTypes()) && !hasVectors(op->getResultTypes()))
    return success();
  for (Type type : op->getResultTypes()) {
    auto vector = dyn_cast<VectorType>(type);
    if (vector &&
        (vector.getRank() != 1 || vector.getNumElements() % kWarpSize != 0))
      return op->emitOpError("expected a vector of a multiple of 32 elements "
                             "on a GPU, got ")
             << type;
  }
  auto constant = dyn_cast<arith::ConstantOp>(op);
  if (op->hasTrait<OpTrait::Elementwise>() ||
      isa<tile::TileDialect, scf::SCFDialect>(op->getDialect()) ||
      isa<vector::ReductionOp>(op) ||
      (isa<vector::BroadcastOp>(op) && !hasVectors(op->getOperandTypes())) ||
      (constant && isa<SplatElementsAttr>(constant.getValue())))
    return success();
  return op->emitOpError("cannot be spread over the lanes of a warp");
}

static void shrinkToOneLane(Operation *op) {
  auto shrink = [](Value value) {
    if (auto type = dyn_cast<VectorType>(value.getType()))
      value.setType(VectorType::get(type.getNumElements() / kWarpSize,
                                    type.getElementType()));
  };
  llvm::for_each(op->getResults(), shrink);
  for (Region &region : op->getRegions())
    if (!region.empty())
      llvm::for_each(region.getArguments(), shrink);
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    if (auto splat = dyn_cast<SplatElementsAttr>(constant.getValue()))
      constant.setValueAttr(
          splat.resizeSplat(llvm::cast<ShapedType>(constant.getType())));
}

static LaunchShape getLaunchShape(tile::KernelOp kernel, TargetAttr target) {
  tile::ForEachOp spread = kernel.getSpreadPhase();
  if (!spread) {
    constexpr int64_t kMaxWarps = 16;
    int64_t items = 0;
    for (tile::ForEachOp phase : kernel.getOps<tile::ForEachOp>())
      items = std::max(items, phase.getMaxCountAttr().getInt());
    return {1, std::min(items, kMaxWarps) * kWarpSize, 0};
  }
  // Beyond a few waves, more blocks only add to the launch's cost.
  constexpr int64_t kWarps = 4;
  constexpr int64_t kMaxBlocksPerProcessor = 64;
  return {std::min(
              llvm::divideCeilSigned(spread.getMaxCountAttr().getInt(), kWarps),
              kMaxBlocksPerProcessor * target.getProcessors()),
          kWarps * kWarpSize, 0};
}

LogicalResult moe::distributeOverLanes(GpuBuilder &b, Operation *root) {
  auto verify = [](Operation *op) -> WalkResult {
    return verifyDistributable(op);
  };
  if (root->walk(verify).wasInterrupted())
    return failure();
  OpBuilder::InsertionGuard guard(b);
  root->walk(shrinkToOneLane);
  root->walk([&](Operation *op) {
    llvm::TypeSwitch<Operation *>(op)
        .Case<tile::LoadOp, tile::StoreOp, tile::IncrementOp, tile::DiscardOp,
              tile::IotaOp, tile::RoundOp, tile::ScanOp, tile::IndirectOp,
              tile::PeerOp, tile::SignalOp, tile::WaitOp, vector::ReductionOp>(
            [&](auto concrete) {
              b.setInsertionPoint(op);
              if (Value result = lower(b, concrete))
                op->getResult(0).replaceAllUsesWith(result);
              op->erase();
            });
  });
  return success();
}

LogicalResult moe::emitPhases(GpuBuilder &b, tile::KernelOp kernel,
                              IRMapping &values, LaunchShape &shape,
                              const Blocks &blocks) {
  for (tile::BufferOp buffer : kernel.getOps<tile::BufferOp>()) {
    Value pointer = addBytes(b, b.sharedMemory(), b.i32(shape.sharedBytes));
    values.map(buffer.getResult(), viewAsBuffer(b, pointer, buffer.getType()));
    shape.sharedBytes += tile::getLocalBytes(buffer.getType());
  }

  int64_t numWarps = shape.threads / kWarpSize;
  IRMapping own = values;
  // Phases that do not depend on each other run side by side, on other warps.
  Accesses open;
  int64_t numOpenItems = 0;
  for (Operation &op : kernel.getOps()) {
    if (numOpenItems > 0 && open.mustPrecede(Accesses(&op))) {
      NVVM::Barrier0Op::create(b);
      open = {};
      numOpenItems = 0;
    }
    open.add(&op);
    auto phase = dyn_cast<tile::ForEachOp>(op);
    if (!phase) {
      if (!isa<tile::BufferOp>(op))
        b.clone(op, own);
      continue;
    }
    if (!phase.getOps<tile::MatmulOp>().empty()) {
      if (numOpenItems > 0 && !blocks.index)
        NVVM::Barrier0Op::create(b);
      break;
    }
    Val first = b.warpId();
    int64_t allWarps = blocks.count * numWarps;
    Val stride = b.i32(allWarps);
    if (blocks.index)
      first = first + blocks.index * numWarps;
    if (phase == kernel.getSpreadPhase()) {
      first = first + b.blockId() * numWarps;
      stride = b.numBlocks() * numWarps;
    } else if (int64_t busy = numOpenItems % allWarps; busy != 0) {
      first = (first + (allWarps - busy)) % allWarps;
    }
    numOpenItems += phase.getMaxCountAttr().getInt();
    b.loop(first, b.wrap(own.lookup(phase.getCount())), stride, [&](Val item) {
      own.map(phase.getBody()->getArgument(0), item.get());
      for (Operation &inner : phase.getOps())
        b.clone(inner, own);
    });
  }
  return distributeOverLanes(b, b.getBlock()->getParentOp());
}

LogicalResult moe::lowerToWarps(tile::KernelOp kernel, KernelTable &table,
                                TargetAttr target) {
  FailureOr<SmallVector<Value>> found = getCaptures(kernel);
  if (failed(found))
    return failure();
  SmallVector<Value> &captures = *found;

  LaunchShape shape = getLaunchShape(kernel, target);
  LLVM::LLVMFuncOp function =
      createGpuKernel(kernel, table, captures, shape.threads);
  GpuBuilder b(function, target);
  IRMapping values = mapCaptures(b, kernel, captures, function.getArguments());
  if (kernel.getEarlyRelease())
    b.releaseNextKernel();
  b.waitForPreviousKernel();
  if (!kernel.getEarlyRelease())
    b.releaseNextKernel();
  if (failed(emitPhases(b, kernel, values, shape)))
    return failure();
  LLVM::ReturnOp::create(b, ValueRange());
  table.launch(kernel, function, captures, shape);
  return success();
}
