//===- CpuLowering.cpp - Tile kernels as vector code ----------------------===//
//
// Vectors stay whole, and LLVM cuts them to the host's registers. Each worker
// thread runs
//
//   while ((first = atomic_add(next, grain)) < count)
//     for item in [first, min(first + grain, count)): body(item)
//
//===----------------------------------------------------------------------===//

#include "Codegen/Cpu/CpuLowering.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Builder/Numbers.h"
#include "Codegen/Builder/SymmetricMemory.h"
#include "Codegen/Cpu/Matmul.h"
#include "Codegen/Cpu/MicroKernels.h"
#include "MoeRuntime/ModuleAbi.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::moe;

//===----------------------------------------------------------------------===//
// Memory access
//===----------------------------------------------------------------------===//

// bf16 travels as i16: LLVM's own conversions call a library or flush
// subnormals, depending on the processor.
static Type getStorageType(KernelBuilder &b, Type element) {
  if (element.getIntOrFloatBitWidth() == 8 || element.isInteger())
    return b.getIntegerType(element.getIntOrFloatBitWidth());
  return element.isBF16() ? b.getI16Type() : element;
}

static Val widen(Val stored, Type element) {
  if (tile::holdsIntegers(element))
    return widenInteger(stored);
  if (element.getIntOrFloatBitWidth() == 8)
    return widenByte(stored, element);
  return widenFloat(stored, element);
}

static Val narrow(KernelBuilder &b, Val value, Type element) {
  if (tile::holdsIntegers(element))
    return narrowInteger(value, element);
  if (element.getIntOrFloatBitWidth() == 8)
    return narrowToByte(value, element);
  if (element.isF16())
    return b.cast<arith::TruncFOp>(value, element);
  if (!element.isBF16())
    return value;
  return b.cast<arith::TruncIOp>(roundToBf16Bits(value), b.getI16Type());
}

namespace {
/// An access, resolved to what LLVM's memory intrinsics take.
struct Access {
  Value address;
  /// Null if nothing is masked off.
  Val mask;
  bool scattered;
  int64_t length;
  Type type;
  unsigned alignment;
  /// The elements of a row's last run, if that is shorter and `mask` leaves it
  /// out, and whether this run is that one. Few CPUs can mask 16-bit elements.
  int64_t tailLength = 0;
  Val isTail;
};
} // namespace

template <typename AccessOp>
static Access resolve(KernelBuilder &b, AccessOp op) {
  Value buffer = op.getBuffer();
  Vals indices = b.wrap(op.getIndices());
  Access access;
  access.scattered = tile::isScattered(op.getIndices());
  access.length = b.wrap(op.getValue()).length();
  access.type = b.getTypeOf(getStorageType(b, getElementTypeOrSelf(buffer)),
                            access.length);
  access.alignment = getElementBytes(buffer);
  access.mask = b.wrap(op.getMask());
  if (access.length && !access.scattered && getColumnStride(buffer) != 1) {
    Val positions = b.sequence(access.length);
    access.mask = both(access.mask, getRowMask(buffer, indices.back(),
                                               access.length, positions));
    indices.back() = indices.back() + positions;
    access.scattered = true;
  }
  access.address =
      getElementAddress(b, buffer, getElementOffset(b, buffer, indices));
  bool isRun = access.length && !access.scattered;
  if (isRun && access.mask && access.mask.length()) {
    access.mask =
        both(access.mask, getRowMask(buffer, indices.back(), access.length,
                                     b.sequence(access.length)));
  } else if (isRun && getRowWidth(buffer) % access.length != 0) {
    access.tailLength = getRowWidth(buffer) % access.length;
    int64_t tailStart = getRowWidth(buffer) - access.tailLength;
    access.isTail = both(access.mask, indices.back() == tailStart);
    access.mask = both(access.mask, indices.back() < tailStart);
  }
  if (access.scattered && !access.mask)
    access.mask = b.i1(true);
  if (access.scattered)
    access.mask = b.splat(access.mask, access.length);
  return access;
}

/// Calls `copy` with each address of a scattered access that is not masked off,
/// and with that of its element in a copy of `values`, which it then returns.
///
/// LLVM's gathers and scatters become a branch for each element on most CPUs,
/// and allocating registers across those takes many seconds.
static Val forEachElement(KernelBuilder &b, const Access &a, Val values,
                          function_ref<void(Value, Value)> copy) {
  auto spill = [&](Value vector, int64_t elementBytes) {
    Value local = cpu::allocateLocal(b, a.length * elementBytes);
    LLVM::StoreOp::create(b, vector, local, elementBytes);
    return local;
  };
  Value addresses = spill(a.address, sizeof(void *));
  Value mask = spill(b.cast<arith::ExtUIOp>(a.mask, b.getI8Type()), 1);
  Value elements = spill(values, a.alignment);
  b.loop(b.i32(0), b.i32(a.length), b.i32(1), [&](Val i) {
    Val isOn = b.make<LLVM::LoadOp>(b.getI8Type(), addBytes(b, mask, i));
    b.when(isOn != 0, [&] {
      Value slot = addBytes(b, addresses, i * sizeof(void *));
      copy(b.make<LLVM::LoadOp>(slot.getType(), slot),
           addBytes(b, elements, i * a.alignment));
    });
  });
  return b.make<LLVM::LoadOp>(a.type, elements, a.alignment);
}

static void copyElement(KernelBuilder &b, const Access &a, Value from,
                        Value to) {
  Val element = b.make<LLVM::LoadOp>(getElementTypeOrSelf(a.type), from);
  LLVM::StoreOp::create(b, element, to);
}

static Value lower(KernelBuilder &b, tile::LoadOp op) {
  Access a = resolve(b, op);
  Val zeros = b.splat(b.constant(getElementTypeOrSelf(a.type), 0), a.length);
  auto loadWhole = [&] {
    return Vals{b.make<LLVM::LoadOp>(a.type, a.address, a.alignment)};
  };
  auto loadRest = [&] {
    if (!a.tailLength)
      return Vals{zeros};
    auto loadTail = [&] {
      Type element = getElementTypeOrSelf(a.type);
      Val tail = b.make<LLVM::LoadOp>(b.getTypeOf(element, a.tailLength),
                                      a.address, a.alignment);
      auto positions = llvm::to_vector(llvm::seq(a.tailLength));
      positions.resize(a.length, a.tailLength);
      return Vals{b.make<vector::ShuffleOp>(
          tail, b.splat(b.constant(element, 0), a.tailLength), positions)};
    };
    return b.choose(a.isTail, loadTail, [&] { return Vals{zeros}; });
  };
  Val stored;
  if (a.scattered)
    stored = forEachElement(b, a, zeros, [&](Value address, Value element) {
      copyElement(b, a, address, element);
    });
  else if (!a.mask)
    stored = loadWhole()[0];
  else if (a.mask.length())
    stored = b.make<LLVM::MaskedLoadOp>(a.type, a.address, a.mask, zeros,
                                        a.alignment);
  else
    stored = b.choose(a.mask, loadWhole, loadRest)[0];
  return widen(stored, getElementTypeOrSelf(op.getBuffer()));
}

static Value lower(KernelBuilder &b, tile::StoreOp op) {
  Access a = resolve(b, op);
  Val stored =
      narrow(b, b.wrap(op.getValue()), getElementTypeOrSelf(op.getBuffer()));
  if (a.scattered)
    forEachElement(b, a, stored, [&](Value address, Value element) {
      copyElement(b, a, element, address);
    });
  else if (a.mask && a.mask.length())
    LLVM::MaskedStoreOp::create(b, stored, a.address, a.mask, a.alignment);
  else
    b.when(a.mask,
           [&] { LLVM::StoreOp::create(b, stored, a.address, a.alignment); });
  if (a.tailLength)
    b.when(a.isTail, [&] {
      LLVM::StoreOp::create(b, b.slice(stored, 0, a.tailLength), a.address,
                            a.alignment);
    });
  return {};
}

static Val fetchAndAdd(KernelBuilder &b, Value address, int64_t amount) {
  return b.make<LLVM::AtomicRMWOp>(LLVM::AtomicBinOp::add, address,
                                   b.i32(amount),
                                   LLVM::AtomicOrdering::monotonic);
}

static Value lower(KernelBuilder &b, tile::IncrementOp op) {
  Access a = resolve(b, op);
  auto incrementOne = [&](Val i, ArrayRef<Val> results) {
    auto increment = [&] {
      Val old = fetchAndAdd(b, b.make<LLVM::ExtractElementOp>(a.address, i), 1);
      return Vals{b.make<LLVM::InsertElementOp>(results[0], old, i)};
    };
    return b.choose(b.make<LLVM::ExtractElementOp>(a.mask, i), increment,
                    [&] { return Vals(results); });
  };
  return b.loop(b.i32(0), b.i32(a.length), b.i32(1),
                {b.splat(b.i32(0), a.length)}, incrementOne)[0];
}

//===----------------------------------------------------------------------===//
// Other ops
//===----------------------------------------------------------------------===//

static Value lower(KernelBuilder &b, tile::IotaOp op) {
  return b.sequence(op.getType().getNumElements());
}

static Value lower(KernelBuilder &b, tile::RoundOp op) {
  return widen(narrow(b, b.wrap(op.getInput()), op.getPrecision()),
               op.getPrecision());
}

static Value lower(KernelBuilder &b, tile::ScanOp op) {
  Val input = b.wrap(op.getInput());
  int64_t length = input.length();
  Val zeros = b.splat(b.i32(0), length);
  Val sums = input;
  for (int64_t distance = 1; distance < length; distance *= 2) {
    auto shifted =
        llvm::to_vector(llvm::seq(length - distance, 2 * length - distance));
    sums = sums + b.make<vector::ShuffleOp>(zeros, sums, shifted);
  }
  return sums - input;
}

static Value lower(KernelBuilder &, tile::DiscardOp) { return {}; }

static Value lower(KernelBuilder &b, tile::BufferOp op) {
  Value pointer = cpu::allocateLocal(b, tile::getSizeInBytes(op.getType()));
  return viewAsBuffer(b, pointer, op.getType());
}

static Lanes getLanes(KernelBuilder &b) {
  return {b.i32(0), 1, [](Val value) { return value; }};
}

static Value lower(KernelBuilder &b, tile::IndirectOp op) {
  return lowerIndirect(b, op.getAddress(), op.getType());
}

static Value lower(KernelBuilder &b, tile::PeerOp op) {
  return lowerPeer(b, op);
}

static Value lower(KernelBuilder &b, tile::SignalOp op) {
  lowerSignal(b, op, getLanes(b));
  return {};
}

static Value lower(KernelBuilder &b, tile::WaitOp op) {
  lowerWait(b, op, getLanes(b), [&](Value header) {
    Type pointer = header.getType();
    Value field =
        addBytes(b, header, b.i32(offsetof(moert::SymmetricHeader, pause)));
    auto type = LLVM::LLVMFunctionType::get(
        LLVM::LLVMVoidType::get(b.getContext()), pointer);
    LLVM::CallOp::create(
        b, type, ValueRange{LLVM::LoadOp::create(b, pointer, field), header});
  });
  return {};
}

static void emitItemLoop(KernelBuilder &b, tile::ForEachOp items, Val begin,
                         Val end) {
  b.loop(begin, end, b.i32(1),
         [&](Val item) { inlineWorkItem(b, items, item); });
}

static void emitSharedLoop(KernelBuilder &b, tile::ForEachOp items, Value next,
                           int64_t grain) {
  Val count = b.wrap(items.getCount());
  b.loopWhileBelow(
      count, fetchAndAdd(b, next, grain), [&](ArrayRef<Val> first) {
        emitItemLoop(b, items, first[0], min(first[0] + grain, count));
        return Vals{fetchAndAdd(b, next, grain)};
      });
}

/// Loads each capture through the array of pointers to arguments.
static SmallVector<Value> loadArguments(KernelBuilder &b, Value array,
                                        ArrayRef<Value> captures) {
  Type pointer = array.getType();
  SmallVector<Value> arguments;
  for (auto [index, capture] : llvm::enumerate(captures)) {
    Value slot = LLVM::GEPOp::create(b, pointer, pointer, array,
                                     LLVM::GEPArg(static_cast<int32_t>(index)));
    Type type = isa<MemRefType>(capture.getType()) ? pointer : b.getI32Type();
    arguments.push_back(
        LLVM::LoadOp::create(b, type, LLVM::LoadOp::create(b, pointer, slot)));
  }
  return arguments;
}

LogicalResult moe::lowerToCpu(tile::KernelOp kernel, KernelTable &table) {
  tile::MatmulOp matmul = kernel.getMatmul();
  if (matmul && !isa<CpuScheduleAttr>(matmul.getSchedule()))
    return matmul.emitOpError("must be expanded first; run moe-expand-matmul");
  FailureOr<SmallVector<Value>> found = getCaptures(kernel);
  if (failed(found))
    return failure();
  SmallVector<Value> &captures = *found;

  Type pointer = LLVM::LLVMPointerType::get(kernel.getContext());
  LLVM::LLVMFuncOp function = table.create(kernel, {pointer, pointer});
  KernelBuilder b(kernel.getLoc(), &function.front());
  cloneKernelBody(b, kernel, captures,
                  loadArguments(b, function.getArgument(0), captures));
  LLVM::ReturnOp::create(b, ValueRange());

  function.walk(cpu::lowerMatmul);
  function.walk([&](Operation *op) {
    llvm::TypeSwitch<Operation *>(op)
        .Case<tile::LoadOp, tile::StoreOp, tile::IncrementOp, tile::DiscardOp,
              tile::IotaOp, tile::RoundOp, tile::ScanOp, tile::BufferOp,
              tile::IndirectOp, tile::PeerOp, tile::SignalOp, tile::WaitOp>(
            [&](auto concrete) {
              b.setInsertionPoint(op);
              if (Value result = lower(b, concrete))
                op->getResult(0).replaceAllUsesWith(result);
              op->erase();
            });
  });

  // A GEMM's tiles are long; the items of other kernels are taken in batches.
  int64_t grain = matmul || kernel.getSchedule() ? 1 : 16;
  LaunchShape shape;
  auto phases = llvm::to_vector(function.getOps<tile::ForEachOp>());
  for (tile::ForEachOp items : phases) {
    b.setInsertionPoint(items);
    if (items != phases.back() || !kernel.getSpreadPhase()) {
      emitItemLoop(b, items, b.i32(0), b.wrap(items.getCount()));
    } else {
      emitSharedLoop(b, items, function.getArgument(1), grain);
      shape.blocks =
          llvm::divideCeilSigned(items.getMaxCountAttr().getInt(), grain);
    }
    items.erase();
  }
  table.launch(kernel, function, captures, shape);
  return success();
}
