//===- Accesses.h - The buffers that ops touch ------------------*- C++ -*-===//

#ifndef CODEGEN_BUILDER_ACCESSES_H
#define CODEGEN_BUILDER_ACCESSES_H

#include "MoeDialect/Tile/Tile.h"

namespace mlir::moe {

/// What some tile ops, with all that they hold, read and write.
class Accesses {
public:
  Accesses() = default;
  explicit Accesses(Operation *root) { add(root); }

  /// Whether `op` writes the buffers among its operands.
  static bool isWrite(Operation *op) {
    return isa<tile::StoreOp, tile::IncrementOp, tile::DiscardOp,
               tile::SignalOp, tile::ForEachOp>(op);
  }

  void add(Operation *root);
  bool writes(Value buffer) const { return written.contains(buffer); }

  /// Whether the result could change if `later` ran first.
  bool mustPrecede(const Accesses &later) const;

private:
  bool touchesAny() const {
    return touchesAll || !read.empty() || !written.empty();
  }

  DenseSet<Value> read;
  DenseSet<Value> written;
  /// Signals order all memory, and a peer's buffer may be this rank's own.
  bool touchesAll = false;
};

/// Whether a collective starts or ends between two ops of a block.
inline bool communicatesBetween(Operation *first, Operation *second) {
  return std::any_of(first->getIterator(), second->getIterator(),
                     [](Operation &op) { return tile::isCommunication(&op); });
}

} // namespace mlir::moe

#endif // CODEGEN_BUILDER_ACCESSES_H
