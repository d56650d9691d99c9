//===- ConvertMoeToRuntime.cpp - Host functions to runtime calls ----------===//
//
// MoeRuntime/ModuleAbi.h declares what is generated here.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Builder/Memory.h"
#include "MoeDialect/Transforms/Passes.h"
#include "MoeRuntime/DType.h"
#include "MoeRuntime/ModuleAbi.h"
#include "Transforms/Manifest.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::moe {
#define GEN_PASS_DEF_CONVERTMOETORUNTIME
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;
using moert::CollectiveKind;
using moert::Frame;
using moert::RuntimeCalls;

namespace {

class ForwardEmitter {
public:
  ForwardEmitter(LLVM::LLVMFuncOp function, const ModuleIndex &index)
      : b(function.getLoc(), &function.front()), function(function),
        index(index), pointer(LLVM::LLVMPointerType::get(b.getContext())) {}

  void emit();

private:
  /// Loads from `offset` bytes past `base`; a pointer unless `type` is given.
  Value load(Value base, size_t offset, Type type = {});
  Value readFrame(size_t offset, Type type = {}) {
    return load(function.getArgument(1), offset, type);
  }
  Value allocate(int64_t bytes);
  /// Stores `values` in 8-byte slots on the stack, and returns the first.
  Value spill(ArrayRef<Value> values);
  Value callRuntime(size_t fieldOffset, ArrayRef<Value> arguments,
                    Type result = {});
  Value emitTensorMap(tile::TensorMapOp op);
  void emitLaunch(tile::LaunchOp op);
  template <typename Op>
  void emitCollective(Op op, CollectiveKind kind);
  /// Returns what stands for the result of `op`, if it has one.
  Value emitHostOp(Operation *op);
  void emitBody(func::FuncOp host);
  void emitVariant(func::FuncOp variant);

  KernelBuilder b;
  LLVM::LLVMFuncOp function;
  const ModuleIndex &index;
  Type pointer;
  IRMapping values;
};

} // namespace

template <typename Map>
static int64_t positionIn(const Map &map, Attribute key) {
  return map.find(key) - map.begin();
}

Value ForwardEmitter::allocate(int64_t bytes) {
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(&function.front());
  return LLVM::AllocaOp::create(b, pointer, b.getI8Type(), b.i64(bytes),
                                /*alignment=*/moert::kTensorMapBytes);
}

Value ForwardEmitter::spill(ArrayRef<Value> values) {
  auto count = static_cast<int64_t>(values.size());
  Value array = allocate(8 * count);
  for (int64_t i = 0; i < count; ++i)
    LLVM::StoreOp::create(b, values[i], addBytes(b, array, b.i64(8 * i)));
  return array;
}

Value ForwardEmitter::load(Value base, size_t offset, Type type) {
  return LLVM::LoadOp::create(b, type ? type : pointer,
                              addBytes(b, base, b.i64(offset)));
}

Value ForwardEmitter::callRuntime(size_t fieldOffset, ArrayRef<Value> arguments,
                                  Type result) {
  Value calls = function.getArgument(0);
  SmallVector<Value> operands{load(calls, fieldOffset), calls};
  llvm::append_range(operands, arguments);
  auto type = LLVM::LLVMFunctionType::get(
      result ? result : LLVM::LLVMVoidType::get(b.getContext()),
      llvm::to_vector(ValueRange(operands).drop_front().getTypes()));
  return LLVM::CallOp::create(b, type, operands).getResult();
}

Value ForwardEmitter::emitTensorMap(tile::TensorMapOp op) {
  // A rank may have no tokens, but a tensor map needs some.
  Val tokens = b.wrap(readFrame(offsetof(Frame, numTokens), b.getI32Type()));
  SmallVector<Value> sizes;
  for (int64_t size : llvm::concat<const int64_t>(op.getShape(), op.getBox()))
    sizes.push_back(size < 0
                        ? b.cast<arith::ExtUIOp>(max(tokens, 1), b.getI64Type())
                        : b.i64(size));
  sizes.push_back(b.i64(op.getLinear()));
  Value map = allocate(moert::kTensorMapBytes);
  Value buffer = values.lookup(op.getBuffer());
  if (!op.getStrides()) {
    callRuntime(offsetof(RuntimeCalls, encodeTensorMap),
                {map, buffer, spill(sizes)});
    return map;
  }
  for (int64_t stride : op.getStridesAttr().asArrayRef())
    sizes.push_back(b.i64(stride));
  callRuntime(offsetof(RuntimeCalls, encodeStridedTensorMap),
              {map, buffer, b.i32(op.getShape().size()), spill(sizes)});
  return map;
}

void ForwardEmitter::emitLaunch(tile::LaunchOp op) {
  SmallVector<Value> addresses;
  for (Value operand : op.getArguments()) {
    Value value = values.lookup(operand);
    addresses.push_back(
        isa<tile::TensorMapType>(operand.getType()) ? value : spill(value));
  }
  Value arguments = spill(addresses);
  Value blocks = b.i32(op.getBlocksAttr().getInt());
  if (auto cpuKernel = dyn_cast<FlatSymbolRefAttr>(op.getKernel()))
    callRuntime(
        offsetof(RuntimeCalls, launchCpu),
        {LLVM::AddressOfOp::create(b, pointer, cpuKernel), blocks, arguments});
  else
    callRuntime(offsetof(RuntimeCalls, launchGpu),
                {b.i32(positionIn(index.gpuKernels, op.getKernel())), blocks,
                 arguments});
}

template <typename Op>
void ForwardEmitter::emitCollective(Op op, CollectiveKind kind) {
  SmallVector<Value> transfers;
  for (auto [source, target] : llvm::zip(op.getSources(), op.getTargets())) {
    auto type = cast<MemRefType>(source.getType());
    transfers.append({values.lookup(source), values.lookup(target),
                      b.i64(type.getDimSize(1)),
                      b.i64(static_cast<int64_t>(toDType(type)))});
  }
  callRuntime(offsetof(RuntimeCalls, startCollective),
              {b.i32(static_cast<int64_t>(kind)), values.lookup(op.getRows()),
               b.i32(op.getSources().size()), spill(transfers)});
}

Value ForwardEmitter::emitHostOp(Operation *hostOp) {
  auto place = [&](size_t field, IntegerAttr offset) {
    return addBytes(b, readFrame(field), b.i64(offset.getInt()));
  };
  auto start = [&](auto op, CollectiveKind kind) {
    emitCollective(op, kind);
    return Value();
  };
  return llvm::TypeSwitch<Operation *, Value>(hostOp)
      .Case([&](tile::BufferOp op) {
        return place(offsetof(Frame, workspace), op.getOffsetAttr());
      })
      .Case([&](tile::SymmetricBufferOp op) {
        return place(offsetof(Frame, symmetricMemory), op.getOffsetAttr());
      })
      .Case([&](tile::WeightOp op) {
        return load(readFrame(offsetof(Frame, weights)),
                    8 * positionIn(index.weights, getKey(op)));
      })
      .Case([&](tile::ParameterOp op) {
        Value start =
            load(readFrame(offsetof(Frame, weights)),
                 8 * positionIn(index.parameters, op.getParameterAttr()));
        return addBytes(b, start, b.i64(getOffsetBytes(op.getType())));
      })
      .Case([&](tile::RankOp op) {
        return readFrame(offsetof(Frame, rank), op.getType());
      })
      .Case([&](tile::GroupTokensOp op) {
        return readFrame(offsetof(Frame, groupTokens), op.getType());
      })
      .Case([&](tile::TensorMapOp op) { return emitTensorMap(op); })
      .Case([&](tile::LaunchOp op) {
        emitLaunch(op);
        return Value();
      })
      .Case([&](tile::AllReduceOp op) {
        return start(op, CollectiveKind::AllReduce);
      })
      .Case([&](tile::AllGatherOp op) {
        return start(op, CollectiveKind::AllGather);
      })
      .Case([&](tile::ReduceScatterOp op) {
        return start(op, CollectiveKind::ReduceScatter);
      })
      .Case([&](tile::AllToAllOp op) {
        return start(op, CollectiveKind::AllToAll);
      })
      .Case([&](tile::SendRowsOp op) {
        return start(op, CollectiveKind::SendRows);
      })
      .Case([&](tile::ReturnRowsOp op) {
        return start(op, CollectiveKind::ReturnRows);
      })
      .Case([&](tile::AwaitOp op) {
        if (op.getYielding())
          callRuntime(offsetof(RuntimeCalls, yield), {});
        return callRuntime(offsetof(RuntimeCalls, await), {});
      })
      .Case([&](tile::ReadCountsOp op) {
        return callRuntime(
            offsetof(RuntimeCalls, readCounts),
            {values.lookup(op.getOutgoing()), values.lookup(op.getIncoming())},
            op.getType());
      })
      .Default([&](Operation *op) {
        b.clone(*op, values);
        return Value();
      });
}

void ForwardEmitter::emitVariant(func::FuncOp variant) {
  values.map(variant.getArgument(0),
             readFrame(offsetof(Frame, numTokens), b.getI32Type()));
  Value tensors = readFrame(offsetof(Frame, tensors));
  for (BlockArgument tensor : variant.getArguments().drop_front())
    values.map(tensor, load(tensors, 8 * (tensor.getArgNumber() - 1)));
  emitBody(variant);
}

void ForwardEmitter::emitBody(func::FuncOp host) {
  for (Operation &op : host.front().without_terminator())
    if (Value result = emitHostOp(&op))
      values.map(op.getResult(0), result);
}

void ForwardEmitter::emit() {
  Val tokens = b.wrap(readFrame(offsetof(Frame, groupTokens), b.getI32Type()));
  int64_t below = 0;
  for (func::FuncOp variant : index.variants) {
    int64_t bound = getMaxTokens(variant).value_or(0);
    b.when((tokens > below) & (tokens < bound + 1),
           [&] { emitVariant(variant); });
    below = bound;
  }
  for (const auto &entry : index.tasks) {
    Val task = b.wrap(readFrame(offsetof(Frame, task), b.getI32Type()));
    b.when(task == static_cast<int32_t>(entry.first),
           [&] { emitBody(entry.second); });
  }
  LLVM::ReturnOp::create(b, ValueRange());
}

/// The size of a kernel's last local buffer is not in its code, so variants may
/// share a kernel and differ in their shared memory.
static void addGpuKernel(tile::LaunchOp launch, ModuleIndex &index) {
  tile::LaunchOp &largest = index.gpuKernels[launch.getKernel()];
  if (!largest || launch.getSharedBytes() > largest.getSharedBytes())
    largest = launch;
}

static LogicalResult addVariant(func::FuncOp variant, ModuleIndex &index) {
  ArrayRef<Type> types = variant.getArgumentTypes();
  auto isTokens = [](Type type) {
    return isa<MemRefType>(type) && cast<MemRefType>(type).getRank() == 2;
  };
  if (!getMaxTokens(variant) || !getTarget(variant) ||
      !variant.getBody().hasOneBlock() ||
      !variant->hasAttr(MoeDialect::WorkspaceBytesAttrHelper::getNameStr()) ||
      types.size() < 3 || !types[0].isInteger(32) ||
      !llvm::all_of(types.drop_front(), isTokens))
    return variant.emitError(
        "expected a planned host function (tokens, inputs, "
        "results) with moe.max_tokens, for a moe.target");
  for (func::FuncOp other : index.variants)
    if (other.getFunctionType() != variant.getFunctionType() ||
        getMaxTokens(other) == getMaxTokens(variant))
      return variant.emitError("expected the type of @")
             << other.getName() << ", and another moe.max_tokens";
  index.variants.push_back(variant);
  return success();
}

static LogicalResult addTask(func::FuncOp host, StringRef task,
                             ModuleIndex &index) {
  if (host.getNumArguments() > 0 || !host.getBody().hasOneBlock() ||
      !host.getOps<tile::BufferOp>().empty())
    return host.emitError(
        "expected a moe.task to have no arguments and no workspace");
  index.tasks.emplace_back(
      task == "pack" ? moert::Task::Pack : moert::Task::Unpack, host);
  return success();
}

static LogicalResult addToIndex(func::FuncOp host, ModuleIndex &index) {
  StringAttr task = MoeDialect::TaskAttrHelper(host.getContext()).getAttr(host);
  if (failed(task ? addTask(host, task, index) : addVariant(host, index)))
    return failure();
  for (Operation &op : host.front().without_terminator()) {
    if (auto parameter = dyn_cast<tile::ParameterOp>(op))
      (task ? index.inTasks : index.inVariants)
          .insert(parameter.getParameterAttr());
    else if (auto weight = dyn_cast<tile::WeightOp>(op))
      index.weights.try_emplace(getKey(weight), weight);
    else if (auto launch = dyn_cast<tile::LaunchOp>(op);
             launch && !isa<FlatSymbolRefAttr>(launch.getKernel()))
      addGpuKernel(launch, index);
    else if (isa<tile::BufferOp, tile::SymmetricBufferOp>(op) &&
             !op.hasAttr("offset"))
      return op.emitOpError("has no place; run moe-plan-workspace");
    else if (!isa<tile::LaunchOp, tile::BufferOp, tile::SymmetricBufferOp,
                  tile::TensorMapOp, tile::RankOp, tile::GroupTokensOp>(op) &&
             !tile::isCommunication(&op) &&
             !(isa_and_present<arith::ArithDialect>(op.getDialect()) &&
               (op.getNumOperands() == 0 ||
                op.getResult(0).getType().isInteger())))
      return op.emitOpError("cannot run on the host; lower the kernels first");
  }
  return success();
}

static LogicalResult convertModule(ModuleOp module) {
  ModuleIndex index;
  for (auto parameter : module.getOps<ParameterOp>())
    index.parameters[FlatSymbolRefAttr::get(parameter)] = parameter;
  for (auto variant : module.getOps<func::FuncOp>())
    if (failed(addToIndex(variant, index)))
      return failure();
  if (index.variants.empty())
    return emitError(module.getLoc(), "expected at least one host function");
  llvm::sort(index.variants, [](func::FuncOp a, func::FuncOp b) {
    return getMaxTokens(a) < getMaxTokens(b);
  });

  KernelBuilder b(module.getLoc(), module.getBody());
  std::string manifest = writeManifest(index) + '\0';
  LLVM::GlobalOp::create(
      b, LLVM::LLVMArrayType::get(b.getI8Type(), manifest.size()),
      /*isConstant=*/true, LLVM::Linkage::External, moert::kManifestSymbol,
      b.getStringAttr(manifest));

  Type pointer = LLVM::LLVMPointerType::get(module.getContext());
  auto forward = LLVM::LLVMFuncOp::create(
      b, moert::kForwardSymbol,
      LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(module.getContext()),
                                  {pointer, pointer}));
  forward.addEntryBlock(b);
  ForwardEmitter(forward, index).emit();

  for (Operation &op : llvm::make_early_inc_range(module.getOps()))
    if (isa<func::FuncOp, ParameterOp, WeightOp, PackedWeightOp>(op))
      op.erase();
  return success();
}

namespace {
struct ConvertMoeToRuntime
    : moe::impl::ConvertMoeToRuntimeBase<ConvertMoeToRuntime> {
  void runOnOperation() override {
    if (failed(convertModule(getOperation())))
      signalPassFailure();
  }
};
} // namespace
