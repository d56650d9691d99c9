//===- WorkItem.h - A product's work item, as one role sees it --*- C++ -*-===//

#ifndef CODEGEN_HOPPER_WORKITEM_H
#define CODEGEN_HOPPER_WORKITEM_H

#include "Codegen/Gpu/GpuBuilder.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::moe::hopper {

/// Every role works out its items by itself, from the scalar ops that lead up
/// to the `tile.matmul`. What a role does not use is dead code.
class WorkItem {
public:
  WorkItem(GpuBuilder &b, tile::MatmulOp matmul, IRMapping values)
      : matmul(matmul), b(b), values(std::move(values)) {}

  /// What `value`, defined before the product, is for this item.
  Val operator[](Value value) const { return b.wrap(values.lookup(value)); }
  const IRMapping &mapping() const { return values; }

  /// The range of K that the item covers.
  Val beginDepth() const;
  Val endDepth() const;

  mutable tile::MatmulOp matmul;

private:
  GpuBuilder &b;
  IRMapping values;
};

/// Emits a scalar op, which may be a `tile.load`, and maps its results.
void emitScalarOp(GpuBuilder &b, Operation *op, IRMapping &values);

/// Whether `emitScalarOp` takes `op`.
bool isScalarOp(Operation *op);

using ItemBody = function_ref<Vals(const WorkItem &, ArrayRef<Val> carried)>;

/// Emits the persistent loop over this block's items. `outer` maps what the
/// kernel takes from the host.
void forEachItem(GpuBuilder &b, tile::KernelOp kernel, IRMapping outer,
                 ArrayRef<Val> initial, ItemBody body);

} // namespace mlir::moe::hopper

#endif // CODEGEN_HOPPER_WORKITEM_H
