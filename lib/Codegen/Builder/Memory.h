//===- Memory.h - Buffers of an outlined kernel as pointers -----*- C++ -*-===//

#ifndef CODEGEN_BUILDER_MEMORY_H
#define CODEGEN_BUILDER_MEMORY_H

#include "Codegen/Builder/KernelBuilder.h"

namespace mlir::moe {

/// Gives `pointer` the type of a buffer, so that tile ops can keep using it
/// until they are lowered.
Value viewAsBuffer(KernelBuilder &b, Value pointer, Type bufferType);

/// Erases the views in `function`, once nothing uses them.
void eraseBufferViews(Operation *function);

/// The pointer behind a view. It points at the first element, so it includes
/// any offset of the buffer's type.
Value getPointer(Value buffer);

/// The position of an element in `buffer`, as i64; a vector of them if an index
/// is a vector.
Val getElementOffset(KernelBuilder &b, Value buffer, ArrayRef<Val> indices);

/// The address of the element at `offset`; a vector of them for a vector.
Value getElementAddress(KernelBuilder &b, Value buffer, Val offset);

/// `pointer` plus a number of bytes.
Value addBytes(KernelBuilder &b, Value pointer, Val bytes);

/// Whether `column + positions` stays inside a row of `buffer`, for positions
/// in a run of `runLength`; null if it always does.
Val getRowMask(Value buffer, Val column, int64_t runLength, Val positions);

/// The elements from one column to the next.
int64_t getColumnStride(Value buffer);
/// The most elements that divide the start of every row, and lie side by side.
int64_t getRunAlignment(Value buffer);

Value lowerIndirect(KernelBuilder &b, Value address, Type bufferType);

int64_t getElementBytes(Value buffer);
int64_t getRowWidth(Value buffer);

} // namespace mlir::moe

#endif // CODEGEN_BUILDER_MEMORY_H
