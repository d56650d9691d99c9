//===- GpuBuilder.h - The kernel builder, for NVIDIA GPUs -------*- C++ -*-===//

#ifndef CODEGEN_GPU_GPUBUILDER_H
#define CODEGEN_GPU_GPUBUILDER_H

#include "Codegen/Builder/Outliner.h"
#include "Codegen/Builder/TileBuilder.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

namespace mlir::moe {

/// The module's array of dynamic shared memory.
constexpr llvm::StringLiteral kSharedMemoryName = "shared_memory";

class GpuBuilder : public KernelBuilder {
public:
  GpuBuilder(LLVM::LLVMFuncOp function, TargetAttr target)
      : KernelBuilder(function.getLoc(), &function.front()), target(target) {}

  bool isHopper() const { return target.getKind() == DeviceKind::Hopper; }

  Val threadId() { return make<NVVM::ThreadIdXOp>(getI32Type()); }
  Val blockId() { return make<NVVM::BlockIdXOp>(getI32Type()); }
  Val numBlocks() { return make<NVVM::GridDimXOp>(getI32Type()); }
  Val laneId() { return threadId() % kWarpSize; }
  /// The warp's index, in a form that ptxas knows to be the same in all lanes.
  Val warpId();

  Value sharedMemory();
  /// The pointer for a 32-bit address in it.
  Value sharedPointer(Val address);

  Val shuffle(NVVM::ShflKind kind, Val value, Val lane);
  /// Reads `value`, which may be an i1, from another lane.
  Val shuffleAny(Val value, Val lane);
  /// Reduces one scalar from each lane; every lane gets the result.
  Val reduceAcrossWarp(vector::CombiningKind kind, Val value);

  /// Runs `body` in one lane of a converged warp. Unlike a test of the lane's
  /// index, this tells ptxas so, which spares it a loop round each TMA copy.
  void inOneLane(function_ref<void()> body);

  /// Waits for `numThreads` threads at the barrier `id`, which is not 0.
  void synchroniseGroup(Val id, int64_t numThreads);

  /// Waits until the previous kernel's writes are visible. Hopper kernels are
  /// launched early, and must call it before they touch what that kernel may.
  void waitForPreviousKernel();
  /// Lets the next kernel start. After `waitForPreviousKernel`, that one knows
  /// all but this one to have finished.
  void releaseNextKernel();

  /// Emits inline PTX with side effects, which keeps its place among the other
  /// such statements. `$0` is the first result; the operands follow.
  Vals ptx(const Twine &text, ArrayRef<Val> operands = {},
           ArrayRef<Type> results = {});

  /// Loads `count` neighbouring elements, aligned to their total size, widened
  /// to f32 or as i32. They read as zero unless `mask` (null: always) holds;
  /// the buffer's first elements are then read in their place.
  Vals loadElements(Value buffer, Val offset, int64_t count, Val mask);
  void storeElements(ArrayRef<Val> values, Value buffer, Val offset, Val mask);
  /// Loads likewise from `offset` bytes past an address in shared memory.
  Vals loadShared(Val address, int64_t offset, Type element, int64_t count);

private:
  bool convertsPairs(Type element, int64_t count) const;
  Vals loadFrom(Value address, Type element, int64_t count);

  TargetAttr target;
};

/// Adds a function of `threads` threads for `kernel`. It takes pointers and i32
/// values for `captures`, and then `numTensorMaps` descriptors.
LLVM::LLVMFuncOp createGpuKernel(tile::KernelOp kernel, KernelTable &table,
                                 ArrayRef<Value> captures, int64_t threads,
                                 int64_t numTensorMaps = 0);

/// The PTX of an instruction with `.L2::cache_hint`, given without its policy.
std::string withCachePolicy(StringRef priority, StringRef instruction);

} // namespace mlir::moe

#endif // CODEGEN_GPU_GPUBUILDER_H
