//===- Memory.cpp - Buffers of an outlined kernel as pointers -------------===//

#include "Codegen/Builder/Memory.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/BuiltinOps.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;

Value moe::viewAsBuffer(KernelBuilder &b, Value pointer, Type bufferType) {
  return UnrealizedConversionCastOp::create(b, bufferType, pointer)
      .getResult(0);
}

void moe::eraseBufferViews(Operation *function) {
  function->walk([](UnrealizedConversionCastOp view) {
    if (view.use_empty())
      view.erase();
  });
}

Value moe::getPointer(Value buffer) {
  return buffer.getDefiningOp<UnrealizedConversionCastOp>().getOperand(0);
}

Value moe::lowerIndirect(KernelBuilder &b, Value address, Type bufferType) {
  Value holder = getPointer(address);
  return viewAsBuffer(
      b, LLVM::LoadOp::create(b, holder.getType(), holder, sizeof(uint64_t)),
      bufferType);
}

int64_t moe::getElementBytes(Value buffer) {
  return cast<MemRefType>(buffer.getType()).getElementTypeBitWidth() / 8;
}

int64_t moe::getRowWidth(Value buffer) {
  return cast<MemRefType>(buffer.getType()).getShape().back();
}

static StridedLayoutAttr getStrides(Value buffer) {
  return dyn_cast<StridedLayoutAttr>(
      cast<MemRefType>(buffer.getType()).getLayout());
}

int64_t moe::getColumnStride(Value buffer) {
  StridedLayoutAttr layout = getStrides(buffer);
  return layout && getRowWidth(buffer) > 1 ? layout.getStrides().back() : 1;
}

int64_t moe::getRunAlignment(Value buffer) {
  int64_t alignment = getColumnStride(buffer) == 1 ? getRowWidth(buffer) : 1;
  if (StridedLayoutAttr layout = getStrides(buffer)) {
    alignment = std::gcd(alignment, layout.getOffset());
    for (int64_t stride : layout.getStrides().drop_back())
      alignment = std::gcd(alignment, stride);
  }
  return alignment;
}

Val moe::getElementOffset(KernelBuilder &b, Value buffer,
                          ArrayRef<Val> indices) {
  if (StridedLayoutAttr layout = getStrides(buffer)) {
    Val offset = b.i64(0);
    for (auto [index, stride] : llvm::zip(indices, layout.getStrides()))
      offset = offset + b.cast<arith::ExtUIOp>(index, b.getI64Type()) * stride;
    return offset;
  }
  ArrayRef<int64_t> shape = cast<MemRefType>(buffer.getType()).getShape();
  Val offset = b.cast<arith::ExtUIOp>(indices[0], b.getI64Type());
  for (size_t i = 1; i < indices.size(); ++i)
    offset =
        offset * shape[i] + b.cast<arith::ExtUIOp>(indices[i], b.getI64Type());
  return offset;
}

static Value advance(KernelBuilder &b, Value pointer, Type element, Val count) {
  Type type = KernelBuilder::getTypeOf(pointer.getType(), count.length());
  return LLVM::GEPOp::create(b, type, element, pointer,
                             ValueRange(count.get()));
}

Value moe::getElementAddress(KernelBuilder &b, Value buffer, Val offset) {
  return advance(b, getPointer(buffer),
                 b.getIntegerType(8 * getElementBytes(buffer)), offset);
}

Value moe::addBytes(KernelBuilder &b, Value pointer, Val bytes) {
  return advance(b, pointer, b.getI8Type(), bytes);
}

Val moe::getRowMask(Value buffer, Val column, int64_t runLength,
                    Val positions) {
  int64_t width = getRowWidth(buffer);
  return width % runLength == 0 ? Val() : column + positions < width;
}
