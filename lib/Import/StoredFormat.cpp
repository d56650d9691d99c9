//===- StoredFormat.cpp - Quantised experts in the caller's tensors -------===//

#include "MoeRuntime/TensorFile.h"
#include "Steps.h"

#include <numeric>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using llvm::divideCeilSigned;
using moert::DType;
using moert::fail;
using moert::formatShape;
using moert::Result;
using moert::ScaleType;
using moert::Shape;
using moert::Status;
using moert::StoredTensor;

static bool isInteger(Codec codec) {
  return moert::getSpec(codec).kind != CodecSpec::Kind::Float;
}

/// The values or zero points in one element.
static Result<int64_t> getPack(Codec codec, const std::string &name,
                               const StoredTensor &tensor) {
  int bits = moert::getSpec(codec).bits;
  if (tensor.shape.size() != 3 ||
      (tensor.type != DType::I8 &&
       (tensor.type != DType::I32 || codec == Codec::E4M3)))
    return fail("expected tensor '", name, "' to have 3 dimensions of ",
                codec == Codec::E4M3 ? "bytes" : "bytes or i32", " for ",
                getName(codec), ", found ", formatShape(tensor.shape), " of ",
                nameOf(tensor.type));
  return static_cast<int64_t>(8 * sizeOf(tensor.type) / bits);
}

Result<Shape> importer::getUnpackedShape(const StoredFormat &format,
                                         const std::string &name,
                                         const StoredTensor &tensor) {
  MOE_ASSIGN(int64_t pack, getPack(format.codec, name, tensor));
  if ((format.isAwq && (format.codec != Codec::Int4 || pack != 8)) ||
      (format.hasZerosLessOne && !isInteger(format.codec)))
    return fail("expected AWQ's packing only for int4 in i32, and zero points "
                "less one only for integers");
  Shape shape = tensor.shape;
  shape[format.isAwq ? 1 : 2] *= pack;
  return shape;
}

namespace {
/// The tensors of one matrix, whose names start with its source's.
class PlaneReader {
public:
  PlaneReader(Weight &weight, const StoredFormat &stored,
              const moert::TensorCatalog &tensors)
      : weight(weight), stored(stored), tensors(tensors),
        format(weight.format.emplace(moert::WeightFormat{stored.codec})),
        numSlots(weight.shape[0]), numRows(weight.shape[1]),
        depth(weight.shape[2]) {}

  Status read();

private:
  bool has(const char *suffix) const {
    return tensors.contains(weight.source + suffix);
  }
  Result<StoredTensor> open(const char *suffix, View &view) const;
  Status addValues();
  Status placeRows(int64_t numBlocks, View &view);
  Status addScales();
  Status addSecondScales();
  Status addZeros();
  Status addGroups();
  Status addInputScales();
  Status checkCombination() const;

  Weight &weight;
  const StoredFormat &stored;
  const moert::TensorCatalog &tensors;
  moert::WeightFormat &format;
  int64_t numSlots, numRows, depth;
  int64_t numGroups = 1;
};
} // namespace

/// Starts a view with a row for each of the weight's.
Result<StoredTensor> PlaneReader::open(const char *suffix, View &view) const {
  view.tensor = weight.source + suffix;
  MOE_ASSIGN(StoredTensor tensor, tensors.describe(view.tensor));
  Shape strides = getStrides(tensor);
  strides.resize(3);
  llvm::copy(strides, view.strides.begin());
  view.firstRow = weight.part * (weight.isInterleaved ? 1 : numRows);
  view.rowStep = weight.isInterleaved ? weight.numParts : 1;
  return tensor;
}

Status PlaneReader::addValues() {
  View &view = weight.views.emplace_back();
  MOE_ASSIGN(StoredTensor tensor, open("", view));
  MOE_ASSIGN((stored.isAwq ? view.rows : view.columns),
             getPack(stored.codec, view.tensor, tensor));
  view.isShuffled = stored.isAwq;
  return {};
}

/// Blocks of rows may be counted over the whole tensor, or start anew with each
/// projection.
Status PlaneReader::placeRows(int64_t numBlocks, View &view) {
  const int64_t parts = weight.numParts;
  const int64_t size = stored.blockRows;
  const int64_t ofAll = size ? divideCeilSigned(parts * numRows, size) : 1;
  const int64_t ofEach = size ? divideCeilSigned(numRows, size) : 1;
  const bool startsAnew =
      numBlocks == parts * ofEach && (!size || !weight.isInterleaved);
  if (numBlocks != ofAll && !startsAnew)
    return fail("expected tensor '", view.tensor, "' to have ", ofAll,
                " blocks of rows",
                ofAll == parts * ofEach
                    ? ""
                    : ", or " + std::to_string(ofEach) + " for each projection",
                ", found ", numBlocks);
  if (!size) {
    view.firstRow = startsAnew ? weight.part : 0;
    view.rowStep = 0;
    return {};
  }
  view.rows = size;
  if (startsAnew)
    view.firstRow = weight.part * ofEach * size;
  if (format.group == 0)
    return {};
  if (weight.isInterleaved)
    format.rows = size % parts == 0 ? size / parts : 1;
  else
    format.rows = startsAnew ? size : std::gcd(size, numRows);
  return {};
}

Status PlaneReader::addScales() {
  View view;
  MOE_ASSIGN(StoredTensor tensor, open("_scales", view));
  std::optional<ScaleType> type =
      tensor.type == DType::I8
          ? has("_global_scales") ? ScaleType::E4M3 : ScaleType::E8M0
          : moert::findByName<ScaleType>(nameOf(tensor.type));
  format.isActOrder = has("_groups");
  numGroups = format.isActOrder && tensor.shape.size() == 3
                  ? tensor.shape[2]
                  : countGroups(depth, stored.blockColumns);
  if (!type || tensor.shape.size() != 3 || tensor.shape[0] != numSlots ||
      tensor.shape[2] != numGroups || numGroups < 1 || numGroups > depth)
    return fail("expected tensor '", view.tensor,
                "' to hold floats or E8M0 bytes, for ", numSlots,
                " experts by blocks of rows by ", numGroups,
                " blocks of columns, found ", formatShape(tensor.shape), " of ",
                nameOf(tensor.type));
  format.scales = *type;
  format.hasZeros = has("_zeros");
  // With act-order the size of a group only says how many there are.
  if (format.isActOrder)
    format.group =
        static_cast<int64_t>(llvm::bit_floor<uint64_t>(depth / numGroups));
  else if (numGroups > 1 || stored.codec == Codec::E2M1 ||
           (stored.blockColumns && stored.blockRows > 1))
    format.group = stored.blockColumns;
  MOE_TRY(placeRows(tensor.shape[1], view));
  view.plane = format.scalesLast() ? Plane::RowScales : Plane::Scales;
  view.width = format.isActOrder ? numGroups : 0;
  weight.views.push_back(view);
  return {};
}

Status PlaneReader::addSecondScales() {
  View view{{}, Plane::SecondScales};
  MOE_ASSIGN(StoredTensor tensor, open("_global_scales", view));
  if (!format.hasSecondScales() || stored.codec != Codec::E2M1 ||
      stored.blockRows != 1 || format.inputs)
    return fail("expected tensor '", view.tensor,
                "' only for e2m1 with scales of e4m3 for each row, and without "
                "quantised inputs");
  const bool isForEach = tensor.shape == Shape{numSlots, weight.numParts};
  if (tensor.type != DType::F32 ||
      (!isForEach && tensor.shape != Shape{numSlots}))
    return fail("expected tensor '", view.tensor, "' to be ",
                formatShape({numSlots}), " or ",
                formatShape({numSlots, weight.numParts}), " of f32, found ",
                formatShape(tensor.shape), " of ", nameOf(tensor.type));
  view.firstRow = isForEach ? weight.part : 0;
  view.rowStep = 0;
  weight.views.push_back(view);
  return {};
}

Status PlaneReader::addZeros() {
  View view{{}, Plane::Zeros};
  MOE_ASSIGN(StoredTensor tensor, open("_zeros", view));
  if (!isInteger(stored.codec) || stored.blockRows != 1 ||
      (stored.codec == Codec::Int8 && stored.inputs))
    return fail("expected tensor '", view.tensor,
                "' only for integers with scales for each row, and for int8 "
                "only without quantised inputs");
  MOE_ASSIGN(view.rows, getPack(stored.codec, view.tensor, tensor));
  Shape shape{numSlots, divideCeilSigned(weight.numParts * numRows, view.rows),
              numGroups};
  if (tensor.shape != shape ||
      ((stored.isAwq || stored.hasZerosLessOne) && tensor.type != DType::I32))
    return fail("expected tensor '", view.tensor, "' to be ",
                formatShape(shape),
                ", and of i32 for AWQ and for zero points less one, found ",
                formatShape(tensor.shape), " of ", nameOf(tensor.type));
  view.width = weight.views.back().width;
  view.isShuffled = stored.isAwq;
  view.addend = !stored.hasZerosLessOne       ? 0
                : stored.codec == Codec::Int8 ? 0x01010101
                                              : 0x11111111;
  weight.views.push_back(view);
  return {};
}

Status PlaneReader::addGroups() {
  View view{{}, Plane::Groups};
  MOE_ASSIGN(StoredTensor tensor, open("_groups", view));
  if (tensor.type != DType::I32 || tensor.shape != Shape{numSlots, depth})
    return fail("expected tensor '", view.tensor, "' to be ",
                formatShape({numSlots, depth}), " of i32, found ",
                formatShape(tensor.shape), " of ", nameOf(tensor.type));
  std::swap(view.strides[1], view.strides[2]);
  view.firstRow = view.rowStep = 0;
  weight.views.push_back(view);
  return {};
}

Status PlaneReader::addInputScales() {
  View view{{}, Plane::SlotInputScales};
  MOE_ASSIGN(StoredTensor tensor, open("_input_scales", view));
  if (!format.inputs || format.inputs->group ||
      format.inputs->scale != ScaleRule::Peak)
    return fail("expected tensor '", view.tensor,
                "' only for a format with inputs, and without their group or "
                "powers of two");
  if (tensor.type != DType::F32 || tensor.shape != Shape{numSlots})
    return fail("expected tensor '", view.tensor, "' to be ",
                formatShape({numSlots}), " of f32, found ",
                formatShape(tensor.shape), " of ", nameOf(tensor.type));
  format.inputs->scale = ScaleRule::Static;
  view.firstRow = view.rowStep = 0;
  weight.views.push_back(view);
  return {};
}

/// These are the ones that checkpoints have, and that tensor cores decode.
Status PlaneReader::checkCombination() const {
  const bool isFloat = format.getCodec().kind == CodecSpec::Kind::Float;
  const bool isMx = stored.codec == Codec::E2M1;
  if (isMx ? getSpec(format.scales).bytes > 1 || !format.group
           : format.scales == ScaleType::E8M0 && !isFloat)
    return fail(
        "expected E8M0 or e4m3 scales for blocks of columns with e2m1, and for "
        "no integers");
  if (format.inputs &&
      (format.inputs->codec == Codec::E4M3 ? stored.codec == Codec::Int8
                                           : isFloat))
    return fail("expected inputs of int8 only for integers, and inputs of e4m3 "
                "for no weights of int8");
  if (format.isActOrder && (isFloat || stored.blockRows != 1 || format.inputs))
    return fail(
        "expected act-order only for integers with scales for each row, "
        "and without quantised inputs");
  if (!weight.isRepacked && format.getCodec().bits < 8)
    return fail("weights of 4 bits cannot be read in place; have them packed");
  if (!weight.isRepacked &&
      (weight.views[0].columns > 1 || format.hasZeros || format.isActOrder))
    return fail("weights in words of i32, or with zero points or act-order, "
                "cannot be read in place; have them packed");
  const View &scales = weight.views[1];
  if (!weight.isRepacked && numRows > format.rows &&
      format.rows * scales.rowStep % scales.rows != 0)
    return fail("the blocks of tensor '", scales.tensor,
                "' do not start with each projection, so they cannot be read "
                "in place; have them packed");
  return {};
}

Status PlaneReader::read() {
  format.inputs = stored.inputs;
  MOE_TRY(addValues());
  MOE_TRY(addScales());
  if (format.hasZeros)
    MOE_TRY(addZeros());
  if (format.isActOrder)
    MOE_TRY(addGroups());
  if (has("_global_scales"))
    MOE_TRY(addSecondScales());
  if (has("_input_scales"))
    MOE_TRY(addInputScales());
  return checkCombination();
}

Status importer::viewQuantised(Weight &weight, const StoredFormat &format,
                               const moert::TensorCatalog &tensors) {
  return PlaneReader(weight, format, tensors).read();
}
