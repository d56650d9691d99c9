//===- Consumer.h - The role that empties the pipeline ----------*- C++ -*-===//

#ifndef CODEGEN_SM90_CONSUMER_H
#define CODEGEN_SM90_CONSUMER_H

#include "Codegen/Gemm/Epilogue.h"
#include "Codegen/Sm90/Stage.h"

namespace mlir::moe::sm90 {

/// A warpgroup that multiplies tiles and runs their epilogues.
class Consumer {
public:
  /// `index` counts the consumers of a block.
  Consumer(GpuBuilder &b, Pipeline &pipeline, Accumulators &accumulators,
           Val sharedBase, Val index);

  /// Emits this consumer's part in a tile, and returns where that leaves it.
  Pipeline::Position consume(const GemmTile &tile, Pipeline::Position position);

  /// Takes the turn that the last tile passed on.
  void finish(Val numTiles);

private:
  Pipeline::Position run(const GemmTile &tile, Pipeline::Position position);
  Pipeline::Position multiply(const GemmTile &tile, int64_t width,
                              Pipeline::Position position);
  Pipeline::Position multiplyByStages(const GemmTile &tile, int64_t width,
                                      Pipeline::Position position);
  Pipeline::Position multiplyAhead(const GemmTile &tile, int64_t width,
                                   Pipeline::Position position);
  Stage getStage(const GemmTile &tile, Val stage, Val k, int64_t width);
  Stage awaitStage(const GemmTile &tile, Pipeline::Position position, Val k,
                   int64_t width);
  Val getUsefulRows(const GemmTile &tile);
  void awaitTurn(Val ordinal);
  void passTurn();

  GpuBuilder &b;
  Pipeline &pipeline;
  Accumulators &accumulators;
  const Schedule &schedule;
  ConsumerThread self;
  /// Of the tile in hand; see `loadPeaks`.
  Vals peaks;
};

} // namespace mlir::moe::sm90

#endif // CODEGEN_SM90_CONSUMER_H
