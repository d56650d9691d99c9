//===- Scales.h - The scales of a stage, for one thread ---------*- C++ -*-===//

#ifndef CODEGEN_GEMM_SCALES_H
#define CODEGEN_GEMM_SCALES_H

#include "Codegen/Gemm/GemmTile.h"

#include <map>

namespace mlir::moe {

/// A stage's scales in shared memory: `[panel][group][row]` for the weights'
/// scales and then their zeros, and `[group][row]` for the rows' scales.
struct ScaleLayout {
  ScaleLayout(const GemmTiling &tiling, const MmaTypes &types);

  /// The groups that a stage reaches into.
  int64_t weightGroups;
  int64_t inputGroups;
  /// Of one panel and group; 0 for what does not pass through the pipeline.
  int64_t scaleBytes = 0;
  int64_t zeroBytes = 0;
  /// Of one group.
  int64_t inputScaleBytes = 0;
  int64_t zerosOffset;
  int64_t inputScalesOffset;
  int64_t stageBytes;
};

/// Where the scale of a tile's `row` lies among those of a group, in bytes. A
/// thread's four of 16 rows lie together.
Val getInputScaleOffset(Val row);

/// Where exponents are folded, the largest of each of this thread's weight
/// rows, in the order (panel, half). Its sums still lack them. Otherwise there
/// are none.
Vals loadPeaks(GpuBuilder &b, const GemmTile &tile, Val firstPanel,
               int64_t numPanels);

/// Reads the scales that a consumer thread needs, of weights and of the tile's
/// rows. Depths count from the stage's first.
class Scales {
public:
  /// The stage has its scales at `address`, and starts at the depth `k`.
  /// `firstPanel` counts within the tile, and `peaks` are what `loadPeaks`
  /// gave.
  Scales(GpuBuilder &b, const GemmTile &tile, Val address, Val k,
         Val firstPanel, const FragmentLayout &fragments, ArrayRef<Val> peaks)
      : b(b), tile(tile), layout(tile.tiling, tile.types), fragments(fragments),
        address(address), k(k), firstPanel(firstPanel), peaks(peaks) {}

  /// Both are f32, and null if the format has none in the sum. Without
  /// act-order, calls for one group give one value.
  struct Entry {
    Val scale;
    Val zero;
  };
  /// For the column `depth + inStep`, where only act-order looks at `inStep`.
  /// The weight row is `8 half` after this thread's first in the panel.
  Entry ofWeights(int64_t panel, int64_t half, int64_t depth, Val inStep = {});

  /// What `convert` makes of the scales of this thread's two weight rows, which
  /// must be one register, and the same in every call. It gets a format's first
  /// scales as their bytes if there are second ones. Not for act-order.
  Val ofBothRows(int64_t panel, int64_t depth,
                 function_ref<Val(Val, Val)> convert);
  /// Where exponents are folded: how far one lies below its row's largest.
  Val getExponentGap(int64_t panel, int64_t half, int64_t depth);

  /// The rest are factors of promoted sums, and 1 where there is no scale.
  /// With weights as A, these are for one of this thread's weight rows, and for
  /// its rows from `16 i` on, in the order (j, e).
  Val ofPromotion(int64_t panel, int64_t half, int64_t depth);
  Vals ofRows(int64_t depth, int64_t i);
  /// With rows as A, for one of this thread's rows, and for a run of 8 among
  /// the consumer's weight rows.
  Val ofOwnRow(int64_t set, int64_t half, int64_t depth);
  Val ofRun(int64_t run, int64_t depth);

private:
  Entry lookUp(int64_t panel, int64_t half, Val column);
  Val loadInPlace(int64_t panel, int64_t half, int64_t group);
  Val loadPacked(int64_t start, int64_t groupBytes, Type type,
                 std::array<int64_t, 3> place, Val laterGroups = {});
  int64_t findGroup(int64_t depth) const;
  int64_t getInputScalesOffset(int64_t depth) const;
  Val getRow(int64_t half);

  GpuBuilder &b;
  const GemmTile &tile;
  ScaleLayout layout;
  FragmentLayout fragments;
  Val address;
  Val k;
  Val firstPanel;
  Vals peaks;
  /// By panel, half and group.
  std::map<std::array<int64_t, 3>, Entry> known;
  /// Of `ofBothRows`, by the group's place among those of all panels: its
  /// result, and what a lane has converted of the four groups from there on.
  std::map<int64_t, Val> results;
  std::map<int64_t, Val> converted;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_SCALES_H
