//===- MergeKernels.cpp - Small kernels as phases of one block ------------===//

#include "MoeDialect/Tile/Tile.h"
#include "MoeDialect/Transforms/Passes.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOEMERGEKERNELS
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

/// One block's warps get through this many items in two rounds, which takes
/// less time than another launch.
constexpr uint64_t kMaxItems = 32;

/// Within what a GPU block may use without asking, and small for a CPU's stack.
constexpr int64_t kMaxLocalBytes = int64_t{40} * 1024;

static bool isSmall(tile::KernelOp kernel) {
  return !kernel.getMatmul() && !kernel.getSchedule() &&
         llvm::all_of(kernel.getOps<tile::ForEachOp>(), [](auto phase) {
           return phase.getMaxCount() <= kMaxItems;
         });
}

/// Moves the phases of `first` to the start of `second`, the later of the two,
/// since all buffers that either uses are defined by then.
static void merge(tile::KernelOp first, tile::KernelOp second) {
  Block *body = second.getBody();
  body->getOperations().splice(body->begin(), first.getBody()->getOperations());
  second.setLabel((first.getLabel() + "_" + second.getLabel()).str());
  first.erase();
}

static void makeBuffersLocal(tile::KernelOp kernel) {
  int64_t bytes = 0;
  for (tile::BufferOp buffer :
       llvm::to_vector(kernel->getBlock()->getOps<tile::BufferOp>())) {
    int64_t size = tile::getSizeInBytes(buffer.getType());
    if (buffer->use_empty() || bytes + size > kMaxLocalBytes ||
        !llvm::all_of(buffer->getUsers(), [&](Operation *user) {
          return kernel->isAncestor(user);
        }))
      continue;
    bytes += size;
    buffer.removeOffsetAttr();
    buffer->moveBefore(&kernel.getBody()->front());
  }
}

namespace {
struct MergeKernels : moe::impl::MoeMergeKernelsBase<MergeKernels> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      tile::KernelOp previous;
      for (auto kernel : llvm::to_vector(function.getOps<tile::KernelOp>())) {
        bool small = isSmall(kernel);
        if (small && previous)
          merge(previous, kernel);
        previous = small ? kernel : nullptr;
      }
      for (auto kernel : llvm::to_vector(function.getOps<tile::KernelOp>()))
        if (kernel.isSingleBlock())
          makeBuffersLocal(kernel);
    }
  }
};
} // namespace
