//===- TileBuilder.h - The kernel builder, with tile ops --------*- C++ -*-===//

#ifndef CODEGEN_BUILDER_TILEBUILDER_H
#define CODEGEN_BUILDER_TILEBUILDER_H

#include "Codegen/Builder/KernelBuilder.h"
#include "MoeDialect/Tile/Tile.h"

namespace mlir::moe {

/// A vector that a GPU spreads over a warp has a multiple of this length.
constexpr int64_t kWarpSize = 32;

constexpr int64_t padToWarp(int64_t length) {
  return (length + kWarpSize - 1) / kWarpSize * kWarpSize;
}

/// A number that is known at run time, and a bound on it.
struct Extent {
  /// Emits the number: inside a kernel, or anywhere if the host knows it.
  std::function<Val()> emit;
  int64_t max;
};

class TileBuilder : public KernelBuilder {
public:
  using KernelBuilder::KernelBuilder;

  Value buffer(ArrayRef<int64_t> shape, Type element);

  /// Emits a kernel that runs `body` for `factor` items for each of `extent`.
  void kernel(StringRef label, const Extent &extent, int64_t factor,
              function_ref<void(Val item)> body, Value counter = {});

  /// Loads `length` elements, or a scalar at length 0.
  Val load(Value buffer, ArrayRef<Val> indices, int64_t length = 0,
           Val mask = {});
  void store(Val value, Value buffer, ArrayRef<Val> indices, Val mask = {});
  Val increment(Value buffer, ArrayRef<Val> indices, int64_t length, Val mask);
  Val iota(int64_t length);
  Val scan(Val vector);

  Extent fixed(int64_t count);

  /// Starts a collective, and returns what `await` takes.
  template <typename Op>
  Value start(ValueRange sources, ValueRange targets, Val rows) {
    return Op::create(*this, getType<tile::PendingType>(), sources, targets,
                      rows);
  }
  void await(Value pending, bool yields = false) {
    tile::AwaitOp::create(*this, pending, yields);
  }
};

} // namespace mlir::moe

#endif // CODEGEN_BUILDER_TILEBUILDER_H
