//===- Mainloop.h - A warp's MMAs on one tile -------------------*- C++ -*-===//
//
//   for each step:
//     wait for its copies, and meet the other warps
//     for each part:
//       load the part's operands into registers
//       start some copies into the stage that the last step emptied
//       multiply the part before, which is at first the last step's last
//
// So the tensor cores have work while a step's first loads are under way, and
// one barrier tells both that a stage is full and that the one before it is
// empty.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_SM80_MAINLOOP_H
#define CODEGEN_SM80_MAINLOOP_H

#include "Codegen/Gemm/Sums.h"
#include "Codegen/Sm80/Loader.h"

namespace mlir::moe::sm80 {

/// Where a block stands between two steps.
struct Position {
  /// The stage to multiply next. The one before it is the next to fill.
  Val stage;
  Loader::Cursor cursor;

  static Position unpack(ArrayRef<Val> carried) {
    return {carried[0], Loader::Cursor::unpack(carried.drop_front())};
  }
  Vals pack() const {
    Vals carried{stage};
    carried.append(cursor.pack());
    return carried;
  }
};

/// A warpgroup's place in a tile.
struct Share {
  /// Which part of the columns it has.
  Val index;
  /// The first of its rows in a stage, and the most that any warpgroup has.
  Val firstRow;
  Val numRows;
  /// See `loadPeaks`.
  Vals peaks;
};

class Mainloop {
public:
  /// Declares the registers; `b` must be in the kernel's entry block.
  Mainloop(GpuBuilder &b, const Schedule &schedule, const MmaTypes &types,
           Val sharedBase);

  /// Leaves the products of `width` rows in the sums, which must have been
  /// cleared. All warps call it with the same width.
  Position emit(const GemmTile &tile, const Share &share, int64_t width,
                Loader &loader, const Position &start);

  Sums sums;

private:
  struct Part {
    int64_t depth;
    int64_t firstRow;
    int64_t numRows;
  };
  /// What a thread holds for a part.
  struct Operands {
    /// By MMA along K, then by panel, then by term.
    Vals weights;
    /// By MMA along K, then for each 8 rows.
    Vals rows;
    /// If the sums are promoted: two for each panel, and two for each 8 rows.
    Vals weightScales;
    Vals rowScales;

    Vals pack() const;
    /// Takes values that are laid out as those of `pack`.
    void assign(ArrayRef<Val> carried);
  };
  class Reader;

  SmallVector<Part> listParts(int64_t width) const;
  Operands makeZeros(const Part &part, Val zero);
  void multiply(const Part &part, const Operands &operands);

  GpuBuilder &b;
  Schedule schedule;
  MmaTypes types;
  Val sharedBase;
  SharedLayout layout;
  int64_t numPanels;
  /// The MMAs along K in a part.
  int64_t numSteps;
  int64_t numTerms;
  ptx::Registers partials;
};

} // namespace mlir::moe::sm80

#endif // CODEGEN_SM80_MAINLOOP_H
