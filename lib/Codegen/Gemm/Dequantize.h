//===- Dequantize.h - Weights to MMA fragments ------------------*- C++ -*-===//

#ifndef CODEGEN_GEMM_DEQUANTIZE_H
#define CODEGEN_GEMM_DEQUANTIZE_H

#include "Codegen/Gemm/Scales.h"

namespace mlir::moe {

/// Dequantised weights are smaller by 2 to this power, which the accumulators
/// must make up when they are read.
int getDeferredExponent(const MmaTypes &types);

/// Dequantises a stage's weights to the type of the rows. They are packed so
/// that a thread reads just its own, and a shift and a mask give all those of a
/// register. Values of 16 bits are scaled here; those of 8 bits only by folded
/// exponents.
class Dequantizer {
public:
  /// Loads this thread's four words of one of the stage's blocks of weights.
  using WordLoader = std::function<Vals(int64_t panel, int64_t block)>;

  Dequantizer(GpuBuilder &b, const GemmTile &tile, Scales &scales,
              WordLoader loadWords)
      : b(b), types(tile.types), codec(types.format->getCodec()),
        layout(tile.matmul.getLayout().getValue()), scales(scales),
        loadWords(std::move(loadWords)) {}

  /// The four registers of the MMA's A operand at `depth` within the stage.
  Vals getFragment(int64_t panel, int64_t depth);

private:
  /// Of a register: its weight row, as for `Scales::ofWeights`, and its MMA.
  struct Place {
    int64_t panel;
    int64_t half;
    int64_t depth;
  };

  Val getWord(int64_t panel, int64_t block, int64_t index);
  Val toInt8(Val word, int64_t shift, Val zero);
  Val integersToE4m3(Val word, int64_t shift, Val zero);
  Val lookUpE4m3(Val word, int64_t shift, Val gap);
  Val getZeroPoint(Val zero);
  Val toPair(Val word, int64_t shift, Val zeros);
  Val widenFloats(Val word, int64_t shift);
  Val scaleIntegers(Val word, int64_t shift, const Place &place);
  Val getScale(const Place &place, double factor = 1);
  Val widenSmallScales(Val low, Val high);
  double getScaleFactor() const;
  Val makePair(Val low, Val high);
  Val multiply(Val pair, double factor);
  bool isBf16() const { return types.rowType.isBF16(); }

  GpuBuilder &b;
  const MmaTypes &types;
  const CodecSpec &codec;
  moert::WeightLayout layout;
  Scales &scales;
  WordLoader loadWords;
  std::map<std::pair<int64_t, int64_t>, Vals> words;
  /// What `getScale` gave, by both rows' scales, the half and the factor.
  std::map<std::tuple<void *, int64_t, double>, Val> repeated;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_DEQUANTIZE_H
