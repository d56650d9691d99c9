//===- ConvertMoeToRuntime.cpp - Host functions to runtime calls ----------===//
//
// MoeRuntime/ModuleAbi.h declares what is generated here.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Builder/Memory.h"
#include "MoeDialect/Transforms/Passes.h"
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
using moert::RuntimeCalls;

namespace {

class ForwardEmitter {
public:
  ForwardEmitter(LLVM::LLVMFuncOp function, const ModuleIndex &index)
      : b(function.getLoc(), &function.front()), function(function),
        index(index), pointer(LLVM::LLVMPointerType::get(b.getContext())) {}

  void emit();

private:
  enum Argument : uint8_t { Calls, Tokens, Input, Output, Workspace, Weights };

  Value argument(Argument which) { return function.getArgument(which); }
  Value allocate(int64_t bytes);
  /// Stores `values` in 8-byte slots on the stack, and returns the first.
  Value spill(ArrayRef<Value> values);
  void callRuntime(size_t fieldOffset, ArrayRef<Value> arguments);
  Value emitTensorMap(tile::TensorMapOp op);
  void emitLaunch(tile::LaunchOp op);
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

void ForwardEmitter::callRuntime(size_t fieldOffset,
                                 ArrayRef<Value> arguments) {
  Value field =
      addBytes(b, argument(Calls), b.i64(static_cast<int64_t>(fieldOffset)));
  SmallVector<Value> operands{LLVM::LoadOp::create(b, pointer, field),
                              argument(Calls)};
  llvm::append_range(operands, arguments);
  auto type = LLVM::LLVMFunctionType::get(
      LLVM::LLVMVoidType::get(b.getContext()),
      llvm::to_vector(ValueRange(operands).drop_front().getTypes()));
  LLVM::CallOp::create(b, type, operands);
}

Value ForwardEmitter::emitTensorMap(tile::TensorMapOp op) {
  SmallVector<Value> sizes;
  for (int64_t size : llvm::concat<const int64_t>(op.getShape(), op.getBox()))
    sizes.push_back(size < 0 ? b.cast<arith::ExtUIOp>(b.wrap(argument(Tokens)),
                                                      b.getI64Type())
                             : b.i64(size));
  Value map = allocate(moert::kTensorMapBytes);
  callRuntime(offsetof(RuntimeCalls, encodeTensorMap),
              {map, values.lookup(op.getBuffer()), spill(sizes)});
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

void ForwardEmitter::emitVariant(func::FuncOp variant) {
  values.map(variant.getArguments(), function.getArguments().slice(Tokens, 3));
  for (Operation &inner : variant.front().without_terminator()) {
    llvm::TypeSwitch<Operation *>(&inner)
        .Case([&](tile::BufferOp op) {
          values.map(op.getResult(),
                     addBytes(b, argument(Workspace),
                              b.i64(op.getOffsetAttr().getInt())));
        })
        .Case([&](tile::WeightOp op) {
          int64_t position = positionIn(index.weights, op.getWeightAttr());
          Value slot = addBytes(b, argument(Weights), b.i64(8 * position));
          values.map(op.getResult(),
                     LLVM::LoadOp::create(b, pointer, slot).getResult());
        })
        .Case([&](tile::TensorMapOp op) {
          values.map(op.getResult(), emitTensorMap(op));
        })
        .Case([&](tile::LaunchOp op) { emitLaunch(op); })
        .Default([&](Operation *op) { b.clone(*op, values); });
  }
}

void ForwardEmitter::emit() {
  Val tokens = b.wrap(argument(Tokens));
  int64_t below = 0;
  for (func::FuncOp variant : index.variants) {
    int64_t bound = getMaxTokens(variant).value_or(0);
    b.when((tokens > below) & (tokens < bound + 1),
           [&] { emitVariant(variant); });
    below = bound;
  }
  LLVM::ReturnOp::create(b, ValueRange());
}

static LogicalResult addToIndex(func::FuncOp variant, ModuleIndex &index) {
  ArrayRef<Type> types = variant.getArgumentTypes();
  auto isTokens = [](Type type) {
    return isa<MemRefType>(type) && cast<MemRefType>(type).getRank() == 2;
  };
  if (!getMaxTokens(variant) || !getTarget(variant) ||
      !variant.getBody().hasOneBlock() ||
      !variant->hasAttr(MoeDialect::WorkspaceBytesAttrHelper::getNameStr()) ||
      types.size() != 3 || !types[0].isInteger(32) ||
      !llvm::all_of(types.drop_front(), isTokens))
    return variant.emitError("expected a planned host function (tokens, input, "
                             "output) with moe.max_tokens, for a moe.target");
  index.variants.push_back(variant);
  for (Operation &op : variant.front().without_terminator()) {
    if (auto weight = dyn_cast<tile::WeightOp>(op))
      index.weights.try_emplace(weight.getWeightAttr(), weight);
    else if (auto launch = dyn_cast<tile::LaunchOp>(op);
             launch && !isa<FlatSymbolRefAttr>(launch.getKernel()))
      index.gpuKernels.try_emplace(launch.getKernel(), launch);
    else if (auto buffer = dyn_cast<tile::BufferOp>(op);
             buffer && !buffer.getOffset())
      return op.emitOpError("has no place; run moe-plan-workspace");
    else if (!isa<tile::LaunchOp, tile::BufferOp, tile::TensorMapOp,
                  arith::ConstantOp>(op))
      return op.emitOpError("cannot run on the host; lower the kernels first");
  }
  return success();
}

static LogicalResult convertModule(ModuleOp module) {
  ModuleIndex index;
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
      LLVM::LLVMFunctionType::get(
          LLVM::LLVMVoidType::get(module.getContext()),
          {pointer, b.getI32Type(), pointer, pointer, pointer, pointer}));
  forward.addEntryBlock(b);
  ForwardEmitter(forward, index).emit();

  for (Operation &op : llvm::make_early_inc_range(module.getOps()))
    if (isa<func::FuncOp, WeightOp, PackedWeightOp>(op))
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
