//===- Gemv.cpp - Few rows times weights, straight from memory ------------===//
//
// A few rows cannot repay the making of a panel. These kernels read each weight
// once, in the order in which it lies, and use it from a register. Each adds in
// an order of its own, which is the same for any number of rows.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Cpu/Gemv.h"

#include "Codegen/Builder/Memory.h"
#include "Codegen/Builder/Numbers.h"
#include "Codegen/Cpu/Decoder.h"
#include "Codegen/Cpu/Digits.h"
#include "Codegen/Cpu/MicroKernels.h"
#include "Codegen/Cpu/Panels.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::cpu;

/// So many independent sums hide the latency of a multiply-add.
constexpr int64_t kChains = 8;
/// The extent of K whose rows are on the stack at once.
constexpr int64_t kSpanDepth = 8192;
/// Of 8-bit weights in place.
constexpr int64_t kWordsInUnit = kDepthUnit / 4;

bool cpu::hasGemv(const OperandTypes &types) {
  if (!types.inPlace)
    return types.format && !types.format->isActOrder &&
           types.format->group % types.format->getCodec().getValuesPerWord() ==
               0;
  if (types.depth % kDepthUnit != 0 || types.getWeightGroup() % kDepthUnit != 0)
    return false;
  return types.inPlace.getStridesAndOffset().first.back() == 1 ||
         (isTransposed(types.inPlace) && !types.format &&
          types.inPlace.getDimSize(2) % kDepthUnit == 0);
}

namespace {
/// For one number of rows, and one span of K.
class Gemv {
public:
  Gemv(TileBuilder &b, tile::MatmulOp op, const LocalRows &rows,
       const LocalRows &sums, int64_t numRows, Val begin, Val end)
      : b(b), op(op), rows(rows), sums(sums), numRows(numRows),
        lanes(Schedule::getLanes(op)), begin(begin), end(end),
        slot(b.wrap(op.getSlot())), column(b.wrap(op.getColumn())) {}

  void multiplyWords();
  void multiplyDigits(Digits &digits);
  void multiplyAlongDepth();
  void multiplyTransposed();

private:
  Val load(Value address, Type element, int64_t length) {
    return b.make<LLVM::LoadOp>(b.getTypeOf(element, length), address,
                                /*alignment=*/1);
  }
  /// `inSpan` is an i64, and `further` counts values from there.
  Val loadRow(int64_t row, Val inSpan, int64_t further, int64_t length) {
    Value address = addBytes(b, rows.start, inSpan * 4);
    return load(addBytes(b, address, b.i64(row * rows.rowBytes + further * 4)),
                b.getF32Type(), length);
  }
  Val toSpan(Val k) {
    return b.cast<arith::ExtUIOp>(k - begin, b.getI64Type());
  }
  /// Panels that advance together, each as a stream of memory. A *vector*
  /// counts through the lanes of all.
  struct Streams {
    Val step;
    /// The panels of each.
    int64_t length;
    Vals panels{};
    SmallVector<Value> starts{};
  };
  int64_t getPanelVectors() { return op.getLayout().getRows() / lanes; }
  int64_t countStreams(int64_t wantedVectors);
  void forEachStep(int64_t numStreams,
                   function_ref<void(const Streams &)> body);
  Val loadPlane(const Streams &streams, Value plane, Val group, int64_t vector);
  void addToSum(const Streams &streams, int64_t row, int64_t vector, Val part,
                Val scale);

  Val loadFloats(Value address, int64_t length);
  Val loadWords(const Streams &streams, Val inSpan, int64_t vector);
  void prefetchLines(Value address, int64_t distance, int64_t bytes);
  void updateSum(int64_t row, int64_t projection, Val inTile, int64_t length,
                 function_ref<Val(Val)> update);
  Vals forEachGroup(
      ArrayRef<Val> initial,
      function_ref<Vals(Val group, Val first, Val last, ArrayRef<Val> carried)>
          body);

  TileBuilder &b;
  tile::MatmulOp op;
  LocalRows rows, sums;
  int64_t numRows, lanes;
  Val begin, end, slot, column;
};
} // namespace

Val Gemv::loadFloats(Value address, int64_t length) {
  Type element = op.getWeights().getType().getElementType();
  return widenFloat(
      load(address, element.isBF16() ? b.getI16Type() : element, length),
      element);
}

/// One vector of a packed panel. The first also prefetches for all of them.
Val Gemv::loadWords(const Streams &streams, Val inSpan, int64_t vector) {
  Value panel = streams.starts[vector / getPanelVectors()];
  vector %= getPanelVectors();
  constexpr int64_t kPrefetchBytes = 2048;
  const int64_t lineBytes = op.getLayout().getRows() * 4;
  Value line =
      addBytes(b, panel, inSpan / op.getLayout().getDepth() * lineBytes);
  if (vector == 0)
    prefetchLines(line, kPrefetchBytes, lineBytes);
  return load(addBytes(b, line, b.i64(vector * lanes * 4)), b.getI32Type(),
              lanes);
}

void Gemv::prefetchLines(Value address, int64_t distance, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += kLineBytes)
    prefetch(b, addBytes(b, address, b.i64(distance + line)));
}

void Gemv::updateSum(int64_t row, int64_t projection, Val inTile,
                     int64_t length, function_ref<Val(Val)> update) {
  Value address = locateSum(b, op, sums, b.i32(row), projection, inTile);
  LLVM::StoreOp::create(b, update(load(address, b.getF32Type(), length)),
                        address, /*alignment=*/4);
}

/// `first` and `last` bound the part of the span that has one scale, as i64
/// from the span's start.
Vals Gemv::forEachGroup(
    ArrayRef<Val> initial,
    function_ref<Vals(Val group, Val first, Val last, ArrayRef<Val> carried)>
        body) {
  int64_t size = op.getGemmTypes().getWeightGroup();
  if (size == 0)
    return body(b.i32(0), b.i64(0), toSpan(end), initial);
  return b.loop(begin / size, ceilDiv(end, size), b.i32(1), initial,
                [&](Val group, ArrayRef<Val> carried) {
                  return body(group, toSpan(max(group * size, begin)),
                              toSpan(min((group + 1) * size, end)), carried);
                });
}

int64_t Gemv::countStreams(int64_t wantedVectors) {
  return std::gcd(op.getTiling().tileColumns / op.getLayout().getRows(),
                  std::max<int64_t>(wantedVectors / getPanelVectors(), 1));
}

void Gemv::forEachStep(int64_t numStreams,
                       function_ref<void(const Streams &)> body) {
  LayoutAttr layout = op.getLayout();
  const int64_t length =
      op.getTiling().tileColumns / layout.getRows() / numStreams;
  Val firstPanel = column / layout.getInterleave();
  Val numSteps = min(b.i32(op.getNumPanels()) - firstPanel, length);
  b.loop(b.i32(0), numSteps, b.i32(1), [&](Val step) {
    Streams streams{step, length};
    // Past the weights' end, the last panel repeats.
    for (int64_t i = 0; i < numStreams; ++i) {
      streams.panels.push_back(
          min(firstPanel + step + i * length, op.getNumPanels() - 1));
      streams.starts.push_back(locateWeights(
          b, op, {slot, streams.panels[i], begin / layout.getDepth()}));
    }
    body(streams);
  });
}

Val Gemv::loadPlane(const Streams &streams, Value plane, Val group,
                    int64_t vector) {
  return loadForGroup(b, op, plane, streams.panels[vector / getPanelVectors()],
                      group, vector % getPanelVectors() * lanes);
}

void Gemv::addToSum(const Streams &streams, int64_t row, int64_t vector,
                    Val part, Val scale) {
  const int64_t run = op.getLayout().getInterleave();
  int64_t inPanel = vector % getPanelVectors() * lanes;
  updateSum(row, inPanel / run,
            (streams.step + vector / getPanelVectors() * streams.length) * run +
                inPanel % run,
            lanes, [&](Val sum) {
              return scale ? fma(part, scale, sum) : sum + part;
            });
}

/// Packed and quantised: a lane is a row of weights. A group's sum is scaled
/// when it is complete. The fewer the rows, the more panels advance together.
void Gemv::multiplyWords() {
  const int64_t count = op.getLayout().getDepth();
  // The vectors whose multiply-adds alternate.
  const int64_t wanted = std::max<int64_t>(kChains / 2 / numRows, 1);
  const int64_t numVectors = countStreams(wanted) * getPanelVectors();
  const int64_t atOnce = std::min(wanted, numVectors);
  Decoder decoder(b, op);
  forEachStep(countStreams(wanted), [&](const Streams &streams) {
    forEachGroup({}, [&](Val group, Val first, Val last, ArrayRef<Val>) {
      Vals zeros;
      for (int64_t i = 0; i < numVectors; ++i)
        zeros.push_back(
            decoder.prepareZeros(loadPlane(streams, op.getZeros(), group, i)));
      auto addLine = [&](Val k, ArrayRef<Val> before) {
        Vals after(before);
        for (int64_t least = 0; least < numVectors; least += atOnce) {
          // The sums need the registers in which LLVM would keep the rows.
          forgetLoads(b);
          SmallVector<Decoder::Values, 4> values;
          for (int64_t i = least; i < least + atOnce; ++i)
            values.push_back(
                decoder.decode(loadWords(streams, k, i), zeros[i]));
          for (int64_t place = 0; place < count; ++place)
            for (int64_t i = least; i < least + atOnce; ++i) {
              Val weights = values[i - least](place);
              for (int64_t row = 0; row < numRows; ++row) {
                Val &sum = after[row * numVectors + i];
                sum = fma(loadRow(row, k, place, 0), weights, sum);
              }
            }
        }
        return after;
      };
      Vals parts =
          b.loop(first, last, b.i64(count),
                 Vals(numRows * numVectors, b.splat(b.f32(0), lanes)), addLine);
      for (int64_t i = 0; i < numVectors; ++i) {
        Val scale = loadPlane(streams, op.getScales(), group, i);
        for (int64_t row = 0; row < numRows; ++row)
          addToSum(streams, row, i, parts[row * numVectors + i], scale);
      }
      return Vals();
    });
  });
}

/// The same with dot products of bytes. As many vectors go through a group
/// together as have registers for the sums of all digits.
void Gemv::multiplyDigits(Digits &digits) {
  constexpr int64_t kMostVectors = 8;
  const int64_t perVector = numRows * digits.getCount();
  const auto wanted =
      static_cast<int64_t>(llvm::bit_floor<uint64_t>(std::clamp<int64_t>(
          (lanes == 16 ? 24 : 8) / perVector, 1, kMostVectors)));
  const int64_t numVectors = countStreams(wanted) * getPanelVectors();
  const int64_t atOnce = std::min(wanted, numVectors);
  const int64_t weightGroup = op.getGemmTypes().getWeightGroup();
  Decoder decoder(b, op);
  auto addGroup = [&](const Streams &streams, Val k, int64_t least) {
    Val first = toSpan(k);
    SmallVector<Value> own;
    for (int64_t row = 0; row < numRows; ++row)
      own.push_back(digits.locate(row, first));
    auto addLine = [&](Val inGroup, ArrayRef<Val> before) {
      Vals after;
      for (int64_t i = least; i < least + atOnce; ++i) {
        Vals weights =
            decoder.toUnsigned(loadWords(streams, first + inGroup, i));
        for (Value row : own)
          for (int64_t digit = 0; digit < digits.getCount(); ++digit)
            after.push_back(addDotProducts(b, op, before[after.size()], weights,
                                           digits.load(row, inGroup, digit)));
      }
      return after;
    };
    Vals parts =
        b.loop(b.i64(0), min(toSpan(end) - first, digits.getGroup()),
               b.i64(op.getLayout().getDepth()),
               Vals(atOnce * perVector, b.splat(b.i32(0), lanes)), addLine);
    Val group = weightGroup ? k / weightGroup : b.i32(0);
    ArrayRef<Val> rest = parts;
    for (int64_t i = least; i < least + atOnce; ++i) {
      Val zeros = loadPlane(streams, op.getZeros(), group, i);
      Val scale = loadPlane(streams, op.getScales(), group, i);
      for (int64_t row = 0; row < numRows; ++row) {
        Val part =
            digits.join(own[row], rest.take_front(digits.getCount()),
                        zeros ? zeros : b.f32(decoder.getUnsignedZero()));
        addToSum(streams, row, i, part * decoder.getUnit(), scale);
        rest = rest.drop_front(digits.getCount());
      }
    }
  };
  forEachStep(countStreams(wanted), [&](const Streams &streams) {
    b.loop(begin, end, b.i32(digits.getGroup()), [&](Val k) {
      for (int64_t least = 0; least < numVectors; least += atOnce)
        addGroup(streams, k, least);
    });
  });
}

/// In place, with K contiguous: a lane is a value of K. Rows of weights from
/// several parts of the tile advance together, each part as one stream.
void Gemv::multiplyAlongDepth() {
  MemRefType type = op.getWeights().getType();
  const int64_t elementBytes = getElementBytes(op.getWeights());
  const int64_t numStreams = numRows * 4 <= kChains ? 4 : 2;
  const int64_t numProjections = op.getNumProjections();
  const int64_t length = op.getNumColumns() * numProjections / numStreams;
  const int64_t rowBytes = type.getStridesAndOffset().first[2] * elementBytes;
  const int64_t width = type.getDimSize(2);
  std::optional<Decoder> decoder;
  if (op.getFormat())
    decoder.emplace(b, op);
  const int64_t vectorLength = decoder ? kWordsInUnit : lanes;
  Val numSteps = min(b.i32(width) - column, length);
  b.loop(b.i32(0), numSteps, b.i32(1), [&](Val step) {
    // Past the weights' end, the last row repeats.
    Vals inTile, own;
    SmallVector<Value> starts;
    for (int64_t i = 0; i < numStreams; ++i) {
      inTile.push_back(step + i / numProjections * length);
      own.push_back(min(column + inTile[i], width - 1));
      starts.push_back(locateWeights(
          b, op, {slot, b.i32(i % numProjections), own[i], begin}));
    }
    auto addGroup = [&](Val group, Val first, Val last, ArrayRef<Val> carried) {
      Vals scales(numStreams);
      for (int64_t i = 0; op.getScales() && i < numStreams; ++i)
        scales[i] = b.load(op.getScales(),
                           {slot, b.i32(i % numProjections),
                            own[i] / op.getFormatAttr().getRows(), group});
      auto addUnit = [&](Val k, ArrayRef<Val> before) {
        Vals after(before);
        for (int64_t i = 0; i < numStreams; ++i) {
          forgetLoads(b);
          Value address = addBytes(b, starts[i], k * elementBytes);
          prefetchLines(address, rowBytes, kDepthUnit * elementBytes);
          Decoder::Values decoded;
          if (decoder)
            decoded = decoder->decode(
                load(address, b.getI32Type(), kWordsInUnit), {});
          for (int64_t at = 0; at < kDepthUnit; at += vectorLength) {
            Val weights =
                decoder
                    ? decoded(at / vectorLength)
                    : loadFloats(addBytes(b, address, b.i64(at * elementBytes)),
                                 vectorLength);
            weights = scales[i] ? weights * scales[i] : weights;
            for (int64_t row = 0; row < numRows; ++row) {
              Val &sum = after[row * numStreams + i];
              sum = fma(loadRow(row, k, at, vectorLength), weights, sum);
            }
          }
        }
        return after;
      };
      return b.loop(first, last, b.i64(kDepthUnit), carried, addUnit);
    };
    Vals parts = forEachGroup(
        Vals(numRows * numStreams, b.splat(b.f32(0), vectorLength)), addGroup);
    for (int64_t i = 0; i < numRows * numStreams; ++i) {
      Val part = parts[i];
      for (int64_t half = vectorLength / 2; half >= 1; half /= 2)
        part = b.slice(part, 0, half) + b.slice(part, half, half);
      updateSum(i / numStreams, i % numProjections, inTile[i % numStreams], 1,
                [&](Val sum) { return sum + part; });
    }
  });
}

/// In place, with the rows of weights contiguous: a lane is one of those. The
/// sums stay in memory, and take a few values of K in each pass.
void Gemv::multiplyTransposed() {
  constexpr int64_t kPassDepth = 4;
  constexpr int64_t kPrefetchDepth = 8;
  MemRefType type = op.getWeights().getType();
  SmallVector<int64_t> strides = type.getStridesAndOffset().first;
  const int64_t elementBytes = getElementBytes(op.getWeights());
  const int64_t depthBytes = strides[3] * elementBytes;
  // The projections that alternate.
  const int64_t together = strides[2];
  const int64_t numParts = op.getNumProjections() / together;
  const int64_t stride = std::gcd(op.getNumColumns(), kDepthUnit / together);
  Val numColumns = min(b.i32(type.getDimSize(2)) - column, op.getNumColumns());
  b.loop(begin, end, b.i32(kPassDepth), [&](Val k) {
    for (int64_t part = 0; part < numParts; ++part) {
      Value start = locateWeights(b, op, {slot, b.i32(part), column, k});
      b.loop(b.i32(0), numColumns, b.i32(stride), [&](Val first) {
        Value corner = addBytes(b, start, first * (together * elementBytes));
        for (int64_t i = 0; i < kPassDepth; ++i)
          prefetchLines(corner, (kPrefetchDepth + i) * depthBytes,
                        stride * together * elementBytes);
        for (int64_t at = 0; at < stride * together; at += lanes) {
          int64_t projection = at / lanes % together;
          int64_t inRun = at - projection * lanes;
          Vals weights;
          for (int64_t i = 0; i < kPassDepth; ++i) {
            Val run = loadFloats(
                addBytes(b, corner,
                         b.i64(i * depthBytes + inRun * elementBytes)),
                together * lanes);
            weights.push_back(b.shuffle(run, run, lanes, [&](int64_t lane) {
              return lane * together + projection;
            }));
          }
          for (int64_t row = 0; row < numRows; ++row)
            updateSum(row, part + projection, first + inRun / together, lanes,
                      [&](Val sum) {
                        for (int64_t i = 0; i < kPassDepth; ++i)
                          sum = fma(loadRow(row, toSpan(k), i, 0), weights[i],
                                    sum);
                        return sum;
                      });
        }
      });
    }
  });
}

void cpu::emitGemv(TileBuilder &b, tile::MatmulOp op, Val begin, Val end,
                   const LocalRows &sums) {
  const int64_t mostRows = op.getTiling().tileRows;
  const int64_t span = std::min(op.getSplitDepth(), kSpanDepth);
  LocalRows rows{{}, span * 4 + kLineBytes};
  std::optional<Digits> digits;
  if (Digits::apply(op))
    digits.emplace(b, op, span);
  else
    rows.start = allocateLocal(b, mostRows * rows.rowBytes);
  auto prepare = [&](Val values) {
    if (!op.getFormat())
      return values;
    // In place, a vector of weights has the same place of neighbouring words.
    if (op.getInPlace())
      values = b.shuffle(values, values, kDepthUnit, [](int64_t i) {
        return i % kWordsInUnit * 4 + i / kWordsInUnit;
      });
    return values * Decoder(b, op).getFactor();
  };
  b.loop(begin, end, b.i32(span), [&](Val first) {
    Val last = min(first + span, end);
    if (digits)
      digits->write(first, last);
    else
      copyRows(b, op, first, last, b.getF32Type(), rows, prepare);
    for (int64_t numRows = 1; numRows <= mostRows; ++numRows)
      b.when(b.wrap(op.getNumRows()) == numRows, [&] {
        Gemv gemv(b, op, rows, sums, numRows, first, last);
        if (digits)
          gemv.multiplyDigits(*digits);
        else if (!op.getInPlace())
          gemv.multiplyWords();
        else if (isTransposed(op.getWeights().getType()))
          gemv.multiplyTransposed();
        else
          gemv.multiplyAlongDepth();
      });
  });
}
