//===- Outliner.h - From a tile.kernel to a function ------------*- C++ -*-===//

#ifndef CODEGEN_BUILDER_OUTLINER_H
#define CODEGEN_BUILDER_OUTLINER_H

#include "Codegen/Builder/KernelBuilder.h"
#include "MoeDialect/Tile/Tile.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::moe {

SmallVector<tile::KernelOp> collectKernels(ModuleOp module);

/// The values that `kernel` takes from its host function, in order of first
/// use. Fails on any but buffers, i32 values and constants.
FailureOr<SmallVector<Value>> getCaptures(tile::KernelOp kernel);

/// Maps everything that `kernel` takes from outside. `arguments` stand for
/// `captures`, with pointers for the buffers.
IRMapping mapCaptures(KernelBuilder &b, tile::KernelOp kernel,
                      ArrayRef<Value> captures, ValueRange arguments);

/// Copies the body of `kernel` to `b`, under that mapping.
void cloneKernelBody(KernelBuilder &b, tile::KernelOp kernel,
                     ArrayRef<Value> captures, ValueRange arguments);

/// Moves the body of `items` to `b`, for the work item `item`.
void inlineWorkItem(KernelBuilder &b, tile::ForEachOp items, Val item);

struct LaunchShape {
  int64_t blocks = 1;
  int64_t threads = 1;
  int64_t sharedBytes = 0;
};

/// The functions that kernels have become. Variants for different token counts
/// often lower to the same code, which is then compiled once.
class KernelTable {
public:
  explicit KernelTable(Operation *container) : symbols(container) {}

  /// Adds an empty function for `kernel`, with an entry block.
  LLVM::LLVMFuncOp create(tile::KernelOp kernel, ArrayRef<Type> argumentTypes);

  /// Replaces `kernel` with a launch of `function`, or of an equal one.
  void launch(tile::KernelOp kernel, LLVM::LLVMFuncOp function,
              ValueRange arguments, const LaunchShape &shape);

private:
  SymbolTable symbols;
  SmallVector<LLVM::LLVMFuncOp> functions;
};

} // namespace mlir::moe

#endif // CODEGEN_BUILDER_OUTLINER_H
