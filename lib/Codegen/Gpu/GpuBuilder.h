//===- GpuBuilder.h - The kernel builder, for NVIDIA GPUs -------*- C++ -*-===//

#ifndef CODEGEN_GPU_GPUBUILDER_H
#define CODEGEN_GPU_GPUBUILDER_H

#include "Codegen/Builder/Outliner.h"
#include "Codegen/Builder/TileBuilder.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

namespace mlir::moe {

/// The module's array of dynamic shared memory.
constexpr llvm::StringLiteral kSharedMemoryName = "shared_memory";

/// Before a kernel has waited for its predecessor, nothing has dropped an
/// earlier forward's values from its multiprocessor's cache. A volatile load
/// does not look there.
enum class LoadKind : uint8_t { Cached, Volatile };

class GpuBuilder : public KernelBuilder {
public:
  GpuBuilder(LLVM::LLVMFuncOp function, TargetAttr target)
      : KernelBuilder(function.getLoc(), &function.front()), target(target) {}

  bool has(GpuFeature feature) const { return target.has(feature); }

  Val threadId() {
    return threadStandIn ? threadStandIn
                         : make<NVVM::ThreadIdXOp>(getI32Type());
  }
  /// What `threadId` gives in place of the register, unless it is null.
  Val threadStandIn;
  Val blockId() { return make<NVVM::BlockIdXOp>(getI32Type()); }
  Val numBlocks() { return make<NVVM::GridDimXOp>(getI32Type()); }
  Val laneId() { return threadId() % kWarpSize; }
  /// The warp's index, in a form that ptxas knows to be the same in all lanes.
  Val warpId();

  Value sharedMemory();
  /// The pointer for a 32-bit address in it.
  Value sharedPointer(Val address);

  /// `lane` counts within a run of `width` lanes.
  Val shuffle(NVVM::ShflKind kind, Val value, Val lane,
              int64_t width = kWarpSize);
  /// Reads `value`, which may be an i1, from another lane.
  Val shuffleAny(Val value, Val lane);
  /// Reduces one scalar from each lane; every lane gets the result.
  Val reduceAcrossWarp(vector::CombiningKind kind, Val value);

  /// Waits until the previous kernel's writes are visible. With PDL, kernels
  /// are launched early, and must call it before they touch what that kernel
  /// may.
  void waitForPreviousKernel();
  /// Lets the next kernel start. After `waitForPreviousKernel`, that one knows
  /// all but this one to have finished.
  void releaseNextKernel();

  /// Loads `count` neighbouring elements, aligned to their total size, widened
  /// to f32 or as i32. They read as zero unless `mask` (null: always) holds;
  /// the buffer's first elements are then read in their place.
  Vals loadElements(Value buffer, Val offset, int64_t count, Val mask,
                    LoadKind kind = LoadKind::Cached);
  void storeElements(ArrayRef<Val> values, Value buffer, Val offset, Val mask);
  /// Loads likewise from `offset` bytes past an address in shared memory.
  Vals loadShared(Val address, int64_t offset, Type element, int64_t count);

private:
  bool convertsPairs(Type element, int64_t count) const;
  Vals loadFrom(Value address, Type element, int64_t count, LoadKind kind);

  TargetAttr target;
};

/// Adds a function of `threads` threads for `kernel`. It takes pointers and i32
/// values for `captures`, and then `numTensorMaps` descriptors. Its registers
/// leave room for `occupancy` blocks on a multiprocessor.
LLVM::LLVMFuncOp createGpuKernel(tile::KernelOp kernel, KernelTable &table,
                                 ArrayRef<Value> captures, int64_t threads,
                                 int64_t numTensorMaps = 0,
                                 int64_t occupancy = 1);

} // namespace mlir::moe

#endif // CODEGEN_GPU_GPUBUILDER_H
