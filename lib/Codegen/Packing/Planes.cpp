//===- Planes.cpp - A plane, stored and packed ----------------------------===//

#include "Codegen/Packing/Planes.h"

#include "Codegen/Builder/Numbers.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::packing;

/// The elements that an item writes at a time, and how often it does.
constexpr int64_t kLength = 4 * kWarpSize;
constexpr int64_t kRunsPerItem = 16;

static Type getRawType(Type element) {
  unsigned bits = element.getIntOrFloatBitWidth();
  return IntegerType::get(element.getContext(), bits,
                          bits < 32 ? IntegerType::Unsigned
                                    : IntegerType::Signless);
}

/// Calls `body` for runs that cover a buffer of `[slot, line, element]`.
static void forEachRun(TileBuilder &b, StringRef label, ArrayRef<int64_t> shape,
                       function_ref<void(Val slot, Val line, Val first)> body) {
  constexpr int64_t kItemLength = kLength * kRunsPerItem;
  int64_t itemsPerLine = llvm::divideCeilSigned(shape[2], kItemLength);
  b.kernel(label, b.fixed(shape[0] * shape[1]), itemsPerLine, [&](Val item) {
    Val line = item / itemsPerLine;
    Val first = item % itemsPerLine * kItemLength;
    b.loop(first, min(first + kItemLength, shape[2]), b.i32(kLength),
           [&](Val at) { body(line / shape[1], line % shape[1], at); });
  });
}

static ArrayRef<int64_t> getShape(Value buffer) {
  return cast<MemRefType>(buffer.getType()).getShape();
}

//===----------------------------------------------------------------------===//
// PackedPlane
//===----------------------------------------------------------------------===//

static int64_t countColumns(const moert::PackedWeight &weight, Plane plane) {
  if (plane == Plane::Values || plane == Plane::Groups)
    return weight.depth;
  return isRowScale(plane) ? 1
                           : countGroups(weight.depth, weight.format->group);
}

CompressedPlanes packing::getCompressedPlanes(TileBuilder &b,
                                              PackedWeightOp op) {
  auto view = [&](Plane plane) -> Value {
    return tile::ParameterOp::create(b, op.getBufferType(plane),
                                     op.getIntoAttr());
  };
  if (!op.getEscapes())
    return {view(Plane::Values), view(Plane::Escapes)};
  return {view(Plane::Values),
          tile::ParameterOp::create(b, MemRefType::get(1, b.getI64Type()),
                                    op.getEscapesAttr()),
          op.getBufferType(Plane::Escapes)};
}

PackedPlane::PackedPlane(TileBuilder &b, PackedWeightOp op, Plane plane)
    : weight(op.describe()), plane(plane),
      numColumns(countColumns(weight, plane)), b(b),
      label("pack_" + std::string(moert::getName(plane))) {
  if (weight.layout.isCompressed) {
    compressed = getCompressedPlanes(b, op);
    return;
  }
  // Where there are no panels, the second dimension counts projections.
  MemRefType type = op.getBufferType(plane);
  auto [strides, offset] = type.getStridesAndOffset();
  auto view = [&, &strides = strides, offset = offset](Type element) -> Value {
    int64_t count = llvm::product_of(type.getShape().drop_front(2));
    return tile::ParameterOp::create(
        b,
        getStridedType({type.getDimSize(0), type.getDimSize(1), count}, element,
                       {strides[0], count, 1}, offset),
        op.getIntoAttr());
  };
  bits = view(getRawType(type.getElementType()));
  if (plane == Plane::Scales || plane == Plane::RowScales)
    floats = view(type.getElementType());
}

const CodecSpec *PackedPlane::getCodec() const {
  return weight.format && plane == Plane::Values ? &weight.format->getCodec()
                                                 : nullptr;
}

int64_t PackedPlane::getRowElements() const {
  return weight.getShape(Plane::Values).back();
}

PackedPlane::Place PackedPlane::locate(const Number &number) {
  const moert::WeightLayout &layout = weight.layout;
  if (plane == Plane::Groups || isRowScale(plane))
    return {{number.slot, number.projection,
             plane == Plane::Groups ? number.column : number.row},
            {}};
  auto [panel, row] =
      layout.locateRow(number.row, number.projection, weight.numProjections);
  if (plane != Plane::Values)
    return {{number.slot, panel,
             (number.column * layout.rows + row) / layout.scaleRows},
            {}};
  auto place = layout.locateValue(row, number.column, getCodec());
  return {{number.slot, panel,
           (place.block * layout.rows + place.row) * getRowElements() +
               place.element},
          place.shift};
}

Number PackedPlane::find(Val slot, Val panel, Val element, int64_t shift) {
  const moert::WeightLayout &layout = weight.layout;
  if (plane == Plane::Groups)
    return {slot, panel, b.i32(0), element};
  if (isRowScale(plane))
    return {slot, panel, element, b.i32(0)};
  Val row = element * layout.scaleRows % layout.rows;
  Val column = element * layout.scaleRows / layout.rows;
  if (plane == Plane::Values) {
    Val line = element / getRowElements();
    auto value = layout.findValue(
        line % layout.rows, element % getRowElements(), shift, getCodec());
    row = value.row;
    column = line / layout.rows * layout.depth + value.column;
  }
  auto source = layout.findRow<Val>({panel, row}, weight.numProjections);
  return {slot, source.projection, source.row, column};
}

void PackedPlane::fill(Reader read) {
  const CodecSpec *codec = getCodec();
  forEachRun(b, label, getShape(bits), [&](Val slot, Val panel, Val first) {
    Val element = b.iota(kLength) + first;
    Val word = b.splat(b.i32(0), kLength);
    for (int64_t shift = 0; shift < 32; shift += codec ? codec->bits : 32) {
      Number number = find(slot, panel, element, shift);
      Val value = read(number, (element < getShape(bits)[2]) &
                                   (number.row < weight.numRows) &
                                   (number.column < numColumns));
      if (!codec || !weight.layout.scattersBits(*codec)) {
        word = word | (value << shift);
        continue;
      }
      for (auto [bit, place] :
           llvm::enumerate(weight.layout.locateBits(*codec, shift)))
        word = word | (((value >> bit) & 1) << place);
    }
    b.store(word, bits, {slot, panel, first});
  });
}

void PackedPlane::addPeaks(Reader readValue) {
  const int64_t rows = weight.layout.rows;
  const int64_t numPanels = getShape(bits)[1];
  b.kernel("pack_peaks", b.fixed(weight.numSlots), numPanels, [&](Val item) {
    Val slot = item / numPanels;
    Val panel = item % numPanels;
    Number number = find(slot, panel, b.iota(rows), 0);
    auto addColumn = [&](Val k, ArrayRef<Val> before) -> Vals {
      number.column = b.splat(k, rows);
      Val magnitude = readValue(number, number.row < weight.numRows) & 7;
      Val scale =
          b.load(bits, {slot, panel, k / weight.format->group * rows}, rows);
      return {select(magnitude != 0, max(before[0], scale), before[0])};
    };
    Vals peaks = b.loop(b.i32(0), b.i32(weight.depth), b.i32(1),
                        b.splat(b.i32(0), rows), addColumn);
    b.store(peaks[0], bits, {slot, panel, b.i32(numColumns * rows)});
  });
}

Val PackedPlane::read(const Number &number, Val exists) {
  if (weight.layout.isCompressed) {
    auto [panel, row] = weight.layout.locateRow(number.row, number.projection,
                                                weight.numProjections);
    return compressed.resolve(b).read(b, number.slot, panel, row, number.column,
                                      exists);
  }
  Place place = locate(number);
  Val word = b.load(bits, place.indices, exists.length(), exists);
  const CodecSpec *codec = getCodec();
  return codec ? extractValue(word, place.shift, weight.layout, *codec) &
                     ((1 << codec->bits) - 1)
               : word;
}

Val PackedPlane::loadScale(const Number &number, Val exists) {
  return b.load(floats, locate(number).indices, exists.length(), exists);
}

void PackedPlane::storeScale(Val scale, const Number &number, Val exists) {
  b.store(b.splat(scale, exists.length()), floats, locate(number).indices,
          exists);
}

//===----------------------------------------------------------------------===//
// StoredPlane
//===----------------------------------------------------------------------===//

StoredPlane::StoredPlane(TileBuilder &b, ArrayRef<WeightOp> weights,
                         Plane plane, int64_t numColumns)
    : b(b), label("unpack_" + std::string(moert::getName(plane))),
      numColumns(numColumns) {
  int64_t lastRow = 0;
  WeightOp first = weights[0];
  ArrayRef<int64_t> shape = cast<ShapedType>(first.getType()).getShape();
  numRows = shape[1];
  for (WeightOp weight : weights) {
    ViewAttr view = views.emplace_back(weight.getView(plane));
    lastRow = std::max(lastRow,
                       view.getFirstRow() + (numRows - 1) * view.getRowStep());
  }
  ViewAttr view = views[0];
  if (view.getWidth())
    this->numColumns = std::min(numColumns, view.getWidth());
  auto make = [&](Type element) -> Value {
    return tile::ParameterOp::create(
        b,
        getStridedType(
            {shape[0], lastRow / view.getRows() + 1,
             llvm::divideCeilSigned(this->numColumns, view.getColumns())},
            element,
            {view.getExpertStride(), view.getRowStride(),
             view.getColumnStride()}),
        view.getOf());
  };
  Type element =
      lookupParameter(first, view.getOf()).getBufferType().getElementType();
  bits = make(getRawType(element));
  if (plane == Plane::Values && !element.isInteger())
    floats = make(element);
}

/// Where one of the neighbours that share an element lies in it.
template <typename Index>
static Index getPlace(ViewAttr view, Index neighbour) {
  return view.getShuffled()
             ? neighbour / 2 + neighbour % 2 * (view.getPack() / 2)
             : neighbour;
}

/// Bytes that share a word have 128 added, and those of the codec do not.
static int64_t getFlippedBit(int64_t pack, int64_t width) {
  return pack > 1 && width == 8 ? 128 : 0;
}

Vals StoredPlane::locate(const Number &number, Val &inElement) {
  ViewAttr view = views[0];
  Val row =
      number.projection * (views.back().getFirstRow() - view.getFirstRow()) +
      number.row * view.getRowStep() + view.getFirstRow();
  inElement =
      getPlace(view, row % view.getRows() + number.column % view.getColumns());
  return {number.slot, row / view.getRows(), number.column / view.getColumns()};
}

/// A load gathers if any index is a vector.
static Vals asGather(TileBuilder &b, Vals indices, Val exists) {
  indices.back() = b.splat(indices.back(), exists.length());
  return indices;
}

Val StoredPlane::read(const Number &number, Val exists) {
  exists = exists & (number.column < numColumns);
  Val place;
  Val element = b.load(bits, asGather(b, locate(number, place), exists),
                       exists.length(), exists);
  if (views[0].getPack() == 1)
    return element;
  int64_t width = cast<MemRefType>(bits.getType()).getElementTypeBitWidth() /
                  views[0].getPack();
  return select(exists,
                (((element + views[0].getAddend()) >> (place * width)) &
                 ((1 << width) - 1)) ^
                    getFlippedBit(views[0].getPack(), width),
                b.i32(0));
}

Val StoredPlane::loadFloat(const Number &number, Val exists) {
  Val place;
  return b.load(floats, asGather(b, locate(number, place), exists),
                exists.length(), exists);
}

void StoredPlane::fill(function_ref<Val(int64_t, const Number &, Val)> read) {
  ViewAttr view = views[0];
  const int64_t pack = view.getPack();
  const int64_t width =
      cast<MemRefType>(bits.getType()).getElementTypeBitWidth() / pack;
  // A run follows the dimension that is nearer to being contiguous.
  auto shape = llvm::to_vector(getShape(bits));
  const bool runsAlongRows =
      shape[1] > 1 &&
      (shape[2] == 1 || view.getRowStride() < view.getColumnStride());
  if (runsAlongRows)
    std::swap(shape[1], shape[2]);
  forEachRun(b, label, shape, [&](Val slot, Val line, Val first) {
    Val along = b.iota(kLength) + first;
    Val inside = along < shape[2];
    Val row = runsAlongRows ? along : line;
    Val column = runsAlongRows ? line : along;
    Val element = b.splat(b.i32(0), kLength);
    for (int64_t i = 0; i < pack; ++i) {
      // Of the rows that the number stands for, a weight's first will do.
      Val least = row * view.getRows() + i % view.getRows();
      Val end = least + (pack > 1 ? 1 : view.getRows());
      Val j = column * view.getColumns() + i % view.getColumns();
      Val value = b.i32(0);
      for (auto [index, own] : llvm::enumerate(views)) {
        Val n = own.getRowStep() ? ceilDiv(max(least - own.getFirstRow(), 0),
                                           own.getRowStep())
                                 : b.i32(0);
        Val stored = n * own.getRowStep() + own.getFirstRow();
        Val exists = inside & (n < numRows) & (stored >= least) &
                     (stored < end) & (j < numColumns);
        value = select(
            exists,
            read(static_cast<int64_t>(index),
                 {slot, {}, b.splat(n, kLength), b.splat(j, kLength)}, exists),
            value);
      }
      element = element | ((value ^ getFlippedBit(pack, width))
                           << getPlace(view, i) * width);
    }
    b.store(element - view.getAddend(), bits, {slot, row, column}, inside);
  });
}
