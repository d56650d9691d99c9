//===- Gemm.cpp - The kernel of every GEMM --------------------------------===//
//
//   for each (tile of rows, tile of columns, split of K):
//     sums   = rows, gathered or not, times the expert's weights
//     result = epilogue(sums)
//
// A dense GEMM is one group of all tokens. With split-K the partial sums are
// stored as they are, and a second kernel adds them and runs the epilogue.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Kernels/Kernels.h"

using namespace mlir;
using namespace mlir::moe;

namespace {

/// Where a tile lies in the GEMM.
struct TilePlace {
  Val slot;
  Val firstRow;
  Val numRows;
  Val column;
  Val split;
};

class GemmEmitter {
public:
  GemmEmitter(HostFunction &host, FusedGemmOp op)
      : host(host), b(host.builder()), op(op),
        tiling(op.getScheduleAttr().getTiling()),
        plan(op.getPlan() ? &host.planOf(op.getPlan()) : nullptr),
        numProjections(static_cast<int64_t>(op.getWeights().size())),
        tileWidth(tiling.tileColumns / numProjections),
        numColumnTiles(
            llvm::divideCeilSigned(getWidth(op.getType()), tileWidth)) {}

  void emit();

private:
  using Epilogue = function_ref<void(const Run &, Val split, ArrayRef<Val>)>;

  const Plan::WorkList &getWorkList() const {
    return plan->workLists.at(tiling.tileRows);
  }
  TilePlace decode(Val ordinal);
  tile::MatmulOp createMatmul(const TilePlace &place);
  void scale(MutableArrayRef<Val> sums, const Run &run);
  void emitTiles(Epilogue epilogue);
  void emitEpilogue(const Run &run, ArrayRef<Val> sums);

  HostFunction &host;
  TileBuilder &b;
  FusedGemmOp op;
  GemmTiling tiling;
  const Plan *plan;
  int64_t numProjections;
  int64_t tileWidth;
  int64_t numColumnTiles;
};

} // namespace

/// Tiles that run together should share what they read. So within a band of one
/// group's row tiles the row tile varies fastest: its weights are read from
/// memory once, and the band's rows stay in the cache.
TilePlace GemmEmitter::decode(Val ordinal) {
  constexpr int64_t kBandTiles = 16;
  int64_t tilesPerRowTile = numColumnTiles * tiling.numKSplits;
  Val entry = ordinal / tilesPerRowTile;
  auto field = [&](Plan::WorkField index, Val ifDense) {
    return plan ? b.load(getWorkList().entries, {entry, b.i32(index)})
                : ifDense;
  };
  Val slot = field(Plan::Slot, b.i32(0));
  Val groupStart = field(Plan::FirstRow, b.i32(0));
  auto place = [&](Val firstRow, Val numRows, Val rest) -> TilePlace {
    Val split = tiling.numKSplits > 1 ? rest / numColumnTiles : b.i32(0);
    return {slot, firstRow, numRows, rest % numColumnTiles * tileWidth, split};
  };
  if (plan && plan->keepsOrder)
    return place(groupStart, b.i32(1), ordinal % tilesPerRowTile);

  Val firstTile = field(Plan::FirstTile, b.i32(0));
  Val groupRows = field(Plan::NumRows, host.numTokensOf(op).emit());
  Val numTiles = ceilDiv(groupRows, tiling.tileRows);
  Val bandStart = (entry - firstTile) / kBandTiles * kBandTiles;
  Val bandTiles = min(numTiles - bandStart, kBandTiles);
  Val inBand = ordinal - (firstTile + bandStart) * tilesPerRowTile;
  Val tile = bandStart + inBand % bandTiles;

  // A group's rows are shared out evenly, a step at a time.
  int64_t step = tiling.rowStep * tiling.clusterSize;
  Val tileRows =
      min(ceilDiv(groupRows, numTiles * step) * step, tiling.tileRows);
  Val offset = tile * tileRows;
  return place(groupStart + offset, min(tileRows, groupRows - offset),
               inBand / bandTiles);
}

tile::MatmulOp GemmEmitter::createMatmul(const TilePlace &place) {
  auto getPlane = [&](Plane plane) {
    return host.weight(op.getPackedAttr(), plane);
  };
  Value weights = getPlane(Plane::Values);
  Value input = host.bufferOf(op.getInput());
  Value planes[] = {getPlane(Plane::Scales), getPlane(Plane::Zeros),
                    getPlane(Plane::Groups), getPlane(Plane::Escapes)};
  int64_t inputGroup = op.getGemmTypes().inputGroup;
  auto packed = SymbolTable::lookupNearestSymbolFrom<PackedWeightOp>(
      op, op.getPackedAttr());
  return tile::MatmulOp::create(
      b, input, op.gathers() ? plan->rowToken : Value(), place.firstRow,
      place.numRows, weights, place.slot, place.column, place.split,
      packed.getLayout(), op.getScheduleAttr(),
      op.getFirstWeight().getFormatAttr(), planes[0], planes[1], planes[2],
      planes[3], inputGroup ? host.bufferOf(op.getScales()) : Value(),
      inputGroup ? b.getI64IntegerAttr(inputGroup) : nullptr,
      op.getFirstWeight().isInPlace());
}

/// Applies the scales that are the same all along K.
void GemmEmitter::scale(MutableArrayRef<Val> sums, const Run &run) {
  for (Plane plane : {Plane::RowScales, Plane::SecondScales})
    if (Value scales = host.weight(op.getPackedAttr(), plane))
      for (auto [index, sum] : llvm::enumerate(sums))
        sum = sum *
              b.load(scales, {run.group, b.i32(index), run.column}, run.length);
  if (!op.getScales() || op.getGemmTypes().inputGroup)
    return;
  Val source = op.gathers() ? b.load(plan->rowToken, {run.row}) : run.row;
  Val factor = b.load(host.bufferOf(op.getScales()), {source, b.i32(0)});
  for (Val &sum : sums)
    sum = sum * factor;
}

void GemmEmitter::emitTiles(Epilogue epilogue) {
  Extent tokens = host.numTokensOf(op);
  int64_t rows = tiling.tileRows;
  Extent rowTiles = plan ? getWorkList().numTiles
                         : Extent{[&] { return ceilDiv(tokens.emit(), rows); },
                                  llvm::divideCeilSigned(tokens.max, rows)};
  int64_t tilesPerRowTile = numColumnTiles * tiling.numKSplits;
  auto emitTile = [&](Val ordinal) {
    TilePlace place = decode(ordinal);
    tile::MatmulOp matmul = createMatmul(place);
    Block *body =
        b.createBlock(&matmul.getRegion(), {}, b.getI32Type(), b.getLoc());
    Vals sums;
    for (int64_t i = 0; i < numProjections; ++i)
      sums.push_back(b.wrap(body->addArgument(
          VectorType::get(tileWidth, b.getF32Type()), b.getLoc())));
    Run run{b.wrap(body->getArgument(0)), place.column, tileWidth, place.slot};
    scale(sums, run);
    epilogue(run, place.split, sums);
  };
  b.kernel(op.getLabel(), rowTiles, tilesPerRowTile, emitTile,
           plan ? plan->tileCounters.lookup(op) : Value());
}

void GemmEmitter::emitEpilogue(const Run &run, ArrayRef<Val> sums) {
  Val value = emitScalarBody(host, op.getBody(), sums, op.getExtras(), run);
  if (op.getRouting())
    value = value * loadForChoice(host, *plan, op.getRouting(), run.row);
  if (op.fusesQuantiser())
    return emitQuantisation(
        host, op.getQuantiser(),
        b.make<tile::RoundOp>(value.get(), getElementType(op.getType())), run);
  b.store(value, host.bufferOf(op), {run.row, run.column});
}

void GemmEmitter::emit() {
  int64_t numKSplits = tiling.numKSplits;
  if (numKSplits == 1)
    return emitTiles([&](const Run &run, Val, ArrayRef<Val> sums) {
      emitEpilogue(run, sums);
    });

  Value partials = b.buffer({host.numRowsOf(op).max, numKSplits, numProjections,
                             getWidth(op.getType())},
                            b.getF32Type());
  emitTiles([&](const Run &run, Val split, ArrayRef<Val> sums) {
    for (int64_t i = 0; i < numProjections; ++i)
      b.store(sums[i], partials, {run.row, split, b.i32(i), run.column});
  });
  emitRunKernel(host, op.getLabel() + "_sum", op, [&](const Run &run) {
    auto addSplit = [&](Val split, ArrayRef<Val> sums) {
      Vals next;
      for (int64_t i = 0; i < numProjections; ++i)
        next.push_back(sums[i] + b.load(partials,
                                        {run.row, split, b.i32(i), run.column},
                                        run.length));
      return next;
    };
    Vals zeros(numProjections, b.splat(b.f32(0), run.length));
    emitEpilogue(run, b.fold(numKSplits, zeros, addSplit));
  });
}

static void emitDot(HostFunction &host, FusedGemmOp op) {
  TileBuilder &b = host.builder();
  Value weights = host.weight(cast<FlatSymbolRefAttr>(op.getWeights()[0]));
  b.kernel(op.getLabel(), host.numTokensOf(op), 1, [&](Val token) {
    Val sum = emitRowSum(
        b, getWidth(op.getInput().getType()), [&](Val column, int64_t length) {
          return b.load(host.bufferOf(op.getInput()), {token, column}, length) *
                 b.load(weights, {b.i32(0), column}, length);
        });
    Val value = emitScalarBody(host, op.getBody(), sum, op.getExtras(),
                               {token, b.i32(0), 0});
    b.store(value, host.bufferOf(op), {token, b.i32(0)});
  });
}

void moe::emitKernels(HostFunction &host, FusedGemmOp op) {
  if (op.isDot())
    return emitDot(host, op);
  GemmEmitter(host, op).emit();
}
