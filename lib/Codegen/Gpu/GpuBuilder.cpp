//===- GpuBuilder.cpp - The kernel builder, for NVIDIA GPUs ---------------===//

#include "Codegen/Gpu/GpuBuilder.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Builder/Numbers.h"
#include "MoeRuntime/ModuleAbi.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::moe;

static Type getPointerType(MLIRContext *context, NVVM::NVVMMemorySpace space) {
  return LLVM::LLVMPointerType::get(context, static_cast<unsigned>(space));
}

Val GpuBuilder::warpId() {
  return shuffle(NVVM::ShflKind::idx, threadId() / kWarpSize, i32(0));
}

Value GpuBuilder::sharedMemory() {
  return LLVM::AddressOfOp::create(
      *this, getPointerType(getContext(), NVVM::NVVMMemorySpace::Shared),
      kSharedMemoryName);
}

Value GpuBuilder::sharedPointer(Val address) {
  return LLVM::IntToPtrOp::create(
      *this, getPointerType(getContext(), NVVM::NVVMMemorySpace::Shared),
      address.get());
}

Val GpuBuilder::shuffle(NVVM::ShflKind kind, Val value, Val lane,
                        int64_t width) {
  Val clamp = i32((kWarpSize - width) << 8 |
                  (kind == NVVM::ShflKind::up ? 0 : kWarpSize - 1));
  return make<NVVM::ShflOp>(value.getType(), i32(-1), value, lane, clamp, kind,
                            UnitAttr());
}

Val GpuBuilder::shuffleAny(Val value, Val lane) {
  if (!value.getType().isInteger(1))
    return shuffle(NVVM::ShflKind::idx, value, lane);
  return shuffle(NVVM::ShflKind::idx, select(value, i32(1), i32(0)), lane) != 0;
}

Val GpuBuilder::reduceAcrossWarp(vector::CombiningKind kind, Val value) {
  using Kind = vector::CombiningKind;
  static const DenseMap<Kind, NVVM::ReduxKind> kInOneInstruction{
      {Kind::ADD, NVVM::ReduxKind::ADD},
      {Kind::MINSI, NVVM::ReduxKind::MIN},
      {Kind::MAXSI, NVVM::ReduxKind::MAX}};
  auto redux = kInOneInstruction.find(kind);
  if (has(GpuFeature::Redux) && value.getType().isInteger(32) &&
      redux != kInOneInstruction.end())
    return make<NVVM::ReduxOp>(value.getType(), value, redux->second, i32(-1));
  for (int64_t distance = kWarpSize / 2; distance > 0; distance /= 2)
    value = wrap(vector::makeArithReduction(
        *this, getLoc(), kind, value,
        shuffle(NVVM::ShflKind::bfly, value, i32(distance))));
  return value;
}

void GpuBuilder::waitForPreviousKernel() {
  if (has(GpuFeature::Pdl))
    NVVM::GriddepcontrolOp::create(*this, NVVM::GridDepActionKind::wait);
}

void GpuBuilder::releaseNextKernel() {
  if (has(GpuFeature::Pdl))
    NVVM::GriddepcontrolOp::create(*this,
                                   NVVM::GridDepActionKind::launch_dependents);
}

/// `cvt` converts e4m3 two at a time, through f16 on the way up.
bool GpuBuilder::convertsPairs(Type element, int64_t count) const {
  return has(GpuFeature::Fp8Convert) && isa<Float8E4M3FNType>(element) &&
         count % 2 == 0;
}

Vals GpuBuilder::loadFrom(Value address, Type element, int64_t count,
                          LoadKind kind) {
  int64_t bits = element.getIntOrFloatBitWidth();
  auto load = [&](Type type, int64_t length) {
    return make<LLVM::LoadOp>(getTypeOf(type, length > 1 ? length : 0), address,
                              count * bits / 8, kind == LoadKind::Volatile);
  };
  Vals elements;
  if (convertsPairs(element, count)) {
    Val pairs = load(getI16Type(), count / 2);
    for (int64_t i = 0; i < count / 2; ++i) {
      Val halves = callIntrinsic("llvm.nvvm.e4m3x2.to.f16x2.rn",
                                 getTypeOf(getF16Type(), 2), {pairs[i]});
      halves = cast<arith::ExtFOp>(halves, getF32Type());
      elements.append({halves[0], halves[1]});
    }
    return elements;
  }
  if (tile::holdsIntegers(element)) {
    Val values = load(getIntegerType(bits), count);
    for (int64_t i = 0; i < count; ++i)
      elements.push_back(widenInteger(values[i]));
    return elements;
  }
  Val values = load(bits == 8 ? getI8Type() : element, count);
  if (bits == 16)
    values = cast<arith::ExtFOp>(values, getF32Type());
  for (int64_t i = 0; i < count; ++i)
    elements.push_back(bits == 8 ? widenByte(values[i], element) : values[i]);
  return elements;
}

Vals GpuBuilder::loadElements(Value buffer, Val offset, int64_t count, Val mask,
                              LoadKind kind) {
  // A load that is masked off reads the buffer's start instead. Without a
  // branch, neighbouring loads are all in flight together.
  if (mask)
    offset = select(mask, offset, i64(0));
  Vals elements = loadFrom(getElementAddress(*this, buffer, offset),
                           getElementTypeOrSelf(buffer), count, kind);
  for (Val &value : elements)
    value = mask ? select(mask, value, value.constant(0)) : value;
  return elements;
}

Vals GpuBuilder::loadShared(Val address, int64_t offset, Type element,
                            int64_t count) {
  return loadFrom(addBytes(*this, sharedPointer(address), i32(offset)), element,
                  count, LoadKind::Cached);
}

void GpuBuilder::storeElements(ArrayRef<Val> values, Value buffer, Val offset,
                               Val mask) {
  Type element = getElementTypeOrSelf(buffer);
  Vals parts;
  auto count = static_cast<int64_t>(values.size());
  if (convertsPairs(element, count))
    for (int64_t i = 0; i < count; i += 2)
      parts.push_back(callIntrinsic("llvm.nvvm.ff.to.e4m3x2.rn", getI16Type(),
                                    {values[i + 1], values[i]}));
  else
    for (Val value : values)
      parts.push_back(tile::holdsIntegers(element)
                          ? narrowInteger(value, element)
                      : isQuantisedType(element) ? narrowToByte(value, element)
                                                 : value);
  Val stored = parts.size() > 1 ? pack(parts) : parts[0];
  if (element.isBF16() || element.isF16())
    stored = cast<arith::TruncFOp>(stored, element);
  Value address = getElementAddress(*this, buffer, offset);
  when(mask, [&] {
    LLVM::StoreOp::create(*this, stored, address,
                          values.size() * getElementBytes(buffer));
  });
}

LLVM::LLVMFuncOp moe::createGpuKernel(tile::KernelOp kernel, KernelTable &table,
                                      ArrayRef<Value> captures, int64_t threads,
                                      int64_t numTensorMaps,
                                      int64_t occupancy) {
  MLIRContext *context = kernel.getContext();
  Builder b(context);
  SmallVector<Type> types;
  for (Value capture : captures)
    types.push_back(isa<MemRefType>(capture.getType())
                        ? getPointerType(context, NVVM::NVVMMemorySpace::Global)
                        : capture.getType());
  types.append(numTensorMaps, LLVM::LLVMPointerType::get(context));

  using NVVM::NVVMDialect;
  LLVM::LLVMFuncOp function = table.create(kernel, types);
  function->setAttr(NVVMDialect::getKernelFuncAttrName(), b.getUnitAttr());
  // Together these fix the register count on entry, without which ptxas ignores
  // setmaxnreg.
  function->setAttr(
      NVVMDialect::getMaxntidAttrName(),
      b.getDenseI32ArrayAttr({static_cast<int32_t>(threads), 1, 1}));
  function->setAttr(NVVMDialect::getMinctasmAttrName(),
                    b.getI32IntegerAttr(static_cast<int32_t>(occupancy)));

  using moert::kTensorMapBytes;
  for (unsigned i = captures.size(); i < types.size(); ++i) {
    function.setArgAttr(i, LLVM::LLVMDialect::getByValAttrName(),
                        TypeAttr::get(LLVM::LLVMArrayType::get(
                            b.getI8Type(), kTensorMapBytes)));
    function.setArgAttr(i, LLVM::LLVMDialect::getAlignAttrName(),
                        b.getI64IntegerAttr(kTensorMapBytes));
    function.setArgAttr(i, NVVMDialect::getGridConstantAttrName(),
                        b.getUnitAttr());
  }
  return function;
}
