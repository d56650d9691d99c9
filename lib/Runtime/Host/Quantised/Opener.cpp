//===- Opener.cpp - Checking a matrix's tensors against a scheme ----------===//

#include "Opener.h"

#include "../Shape.h"
#include "MoeRuntime/Rounding.h"
#include "MoeRuntime/TensorFile.h"

#include <algorithm>

using namespace moert;
using namespace moert::quantised;
using Method = Scheme::Method;
using ZeroPoints = Scheme::ZeroPoints;

namespace {
class Opener {
public:
  Opener(const Checkpoint &checkpoint, const Scheme &scheme, const Parts &parts,
         bool isTransposed)
      : checkpoint(checkpoint), scheme(scheme), parts(parts),
        format(getFormat(scheme.method)) {
    matrix.isTransposed = isTransposed;
    matrix.blockRows = scheme.blockRows;
  }

  Result<Matrix> open();

private:
  Error refuse(const std::string &tensor, const std::string &expected) const {
    return fail(checkpoint.getPath(), ": expected tensor '", tensor, "' ",
                expected);
  }
  Result<Shape> getShape(const std::string &tensor) const;

  Status findShape();
  Result<Plane> openPlane(const std::string &tensor, Storage storage,
                          std::string_view type, Shape grid) const;
  Result<ScaleType> openScales();
  Result<std::optional<SlotNumbers>> openNumbers(const std::string &tensor);
  Status openSecondScales();
  Status openZeros();
  Status readGroups();
  Status checkIsSymmetric(const std::string &zeros) const;

  const Checkpoint &checkpoint;
  const Scheme &scheme;
  const Parts &parts;
  const Format &format;
  Matrix matrix{};
  /// Of the scales and zero points of one matrix.
  Shape blocks;
};
} // namespace

/// gpt-oss gives the bytes of a group a dimension of their own.
Result<Shape> Opener::getShape(const std::string &tensor) const {
  MOE_ASSIGN(Checkpoint::RawTensor found, checkpoint.describeRaw(tensor));
  if (Shape &s = found.shape; parts.naming == Naming::Blocks && s.size() == 4)
    s = {s[0], s[1], s[2] * s[3]};
  return found.shape;
}

/// That of the decoded tensor, from that of its quantised values.
Status Opener::findShape() {
  MOE_ASSIGN(Shape shape, getShape(parts.values));
  if (shape.size() < (matrix.isTransposed ? 3 : 2) || shape.size() > 3 ||
      countElements(shape) == 0)
    return refuse(parts.values,
                  "to have 2 or 3 dimensions, found " + formatShape(shape));
  auto sides = shape.end() - 2;
  if (format.values.isTransposed != matrix.isTransposed)
    std::swap(sides[0], sides[1]);
  if (format.values.packing != Storage::Unpacked)
    sides[format.values.packing == Storage::OfColumns] *=
        (format.valuesType == "I32" ? 32 : 8) / scheme.bits;
  if (!parts.shape.empty()) {
    // A stack may have its own shape there, or that of each of its matrices.
    MOE_ASSIGN(Shape stored, getShape(parts.shape));
    const int64_t count = *countElements(stored);
    if (shape.size() == 2 || count < 2)
      stored = {2};
    Shape exact(2);
    MOE_TRY(checkpoint.read(parts.shape, stored, *countElements(stored) - 2, 2,
                            DType::I64, exact.data()));
    if (exact[0] != sides[0] || exact[1] < 1 || exact[1] > sides[1])
      return refuse(parts.shape, "to fit in " + formatShape(shape) +
                                     ", found " + formatShape(exact));
    sides[1] = exact[1];
  }
  matrix.numSlots = shape.size() == 3 ? shape[0] : 1;
  matrix.numRows = matrix.partRows = sides[0];
  matrix.depth = sides[1];
  if (matrix.isTransposed)
    std::swap(sides[0], sides[1]);
  matrix.shape = std::move(shape);
  return {};
}

/// `grid` has the numbers of rows and of columns. Floats may have any `type`.
Result<Plane> Opener::openPlane(const std::string &tensor, Storage storage,
                                std::string_view type, Shape grid) const {
  MOE_ASSIGN(Checkpoint::RawTensor found, checkpoint.describeRaw(tensor));
  if (storage.number != Number::Float && found.typeName != type)
    return refuse(tensor, "to be " + std::string(type) + ", found " +
                              std::string(found.typeName));
  storage.isTransposed ^= matrix.isTransposed;
  Plane plane{
      tensor,     storage, found.shape, std::move(grid), type == "I32" ? 4 : 1,
      scheme.bits};
  int64_t &packed = plane.shape[storage.packing == Storage::OfColumns];
  packed = divideUp(packed, plane.getPack());
  if (storage.isTransposed)
    std::swap(plane.shape[0], plane.shape[1]);
  Shape expected = plane.shape;
  // One scale may serve a whole stack.
  if (matrix.shape.size() == 3 &&
      (expected != Shape{1, 1} || countElements(found.shape) != 1)) {
    expected.insert(expected.begin(), matrix.numSlots);
    plane.slotStride = plane.shape[0] * plane.shape[1];
  }
  MOE_ASSIGN(Shape shape, getShape(tensor));
  MOE_TRY(checkShape(checkpoint.getPath(), tensor, expected, shape));
  return plane;
}

Result<ScaleType> Opener::openScales() {
  MOE_ASSIGN(Checkpoint::RawTensor found, checkpoint.describeRaw(parts.scales));
  ScaleType type = found.typeName == "BF16"  ? ScaleType::BF16
                   : found.typeName == "F16" ? ScaleType::F16
                                             : ScaleType::F32;
  Storage storage{Number::Float, Storage::Unpacked, format.values.isTransposed};
  std::string_view typeName = "F8_E8M0";
  if (scheme.scales == ScaleType::E4M3) {
    type = ScaleType::E4M3;
    storage.number = Number::E4M3;
    typeName = "F8_E4M3";
  } else if (found.typeName == typeName || parts.naming == Naming::Blocks ||
             (found.typeName == "U8" && scheme.scales == ScaleType::E8M0)) {
    type = ScaleType::E8M0;
    storage.number = Number::E8M0;
    typeName = found.typeName == typeName ? typeName : "U8";
  }
  blocks = {divideUp(matrix.numRows, scheme.blockRows),
            divideUp(matrix.depth, scheme.blockDepth)};
  Result<Plane> scales = openPlane(parts.scales, storage, typeName, blocks);
  // The blocks of a gate and an up projection may start anew with each.
  if (const int64_t half = matrix.numRows / 2;
      !scales.ok() && matrix.shape.size() == 3 && matrix.numRows % 2 == 0) {
    Shape anew{2 * divideUp(half, scheme.blockRows), blocks[1]};
    if (auto own = openPlane(parts.scales, storage, typeName, anew); own.ok()) {
      scales = own;
      blocks = anew;
      matrix.partRows = half;
    }
  }
  // ModelOpt gives a stack one scale for each expert in place of each channel.
  if (!scales.ok() && matrix.shape.size() == 3 && scheme.blockRows == 1 &&
      scheme.blockDepth == Scheme::kWhole &&
      countElements(found.shape) == matrix.numSlots) {
    blocks = {1, 1};
    matrix.blockRows = Scheme::kWhole;
    scales = openPlane(parts.scales, storage, typeName, blocks);
  }
  MOE_ASSIGN(matrix.scales, scales);
  return type;
}

Result<std::optional<SlotNumbers>>
Opener::openNumbers(const std::string &tensor) {
  if (tensor.empty())
    return std::nullopt;
  MOE_ASSIGN(Shape shape, getShape(tensor));
  const int64_t count = *countElements(shape);
  const bool hasHalves =
      matrix.shape.size() == 3 && count == 2 * matrix.numSlots;
  if (count != 1 && !hasHalves)
    MOE_TRY(checkShape(checkpoint.getPath(), tensor, {matrix.numSlots}, shape));
  return SlotNumbers{tensor, shape, hasHalves ? 2 : 1, count > 1};
}

Status Opener::openSecondScales() {
  matrix.divides = scheme.method == Method::PackedNvfp4;
  const std::string &own = matrix.divides ? parts.divisor : parts.factor;
  const bool isWanted = scheme.scales == ScaleType::E4M3;
  if (isWanted && own.empty())
    return fail(
        "'", checkpoint.getPath(), "' has no tensor '",
        parts.spell(matrix.divides ? "weight_global_scale" : "weight_scale_2")
            .back(),
        "', which NVFP4 needs");
  for (const std::string *name : {&parts.factor, &parts.divisor})
    if (!name->empty() && (!isWanted || name != &own))
      return fail("'", checkpoint.getPath(), "' has the tensor '", *name,
                  "', which is no part of the stated format");
  MOE_ASSIGN(matrix.secondScales, openNumbers(own));
  return {};
}

Status Opener::readGroups() {
  const int64_t depth = matrix.depth;
  if (parts.groups.empty() && scheme.isReordered && scheme.blockDepth < depth)
    return fail("'", checkpoint.getPath(), "' has no g_idx for tensor '",
                parts.values, "', though '",
                scheme.method == Method::Gptq ? "desc_act" : "actorder",
                "' says that its groups are in activation order");
  if (parts.groups.empty())
    return {};
  Shape shape{depth};
  if (matrix.shape.size() == 3)
    shape.insert(shape.begin(), matrix.numSlots);
  MOE_TRY(checkpoint.check(parts.groups, shape));
  std::vector<int32_t> groups(matrix.numSlots * depth);
  MOE_TRY(checkpoint.read(parts.groups, shape, 0, matrix.numSlots * depth,
                          DType::I32, groups.data()));
  bool isInOrder = true;
  for (int64_t at = 0; at < matrix.numSlots * depth; ++at) {
    if (groups[at] < 0 || groups[at] >= blocks[1])
      return refuse(parts.groups, "to hold groups from 0 to " +
                                      std::to_string(blocks[1] - 1) +
                                      ", found " + std::to_string(groups[at]));
    isInOrder &= groups[at] == at % depth / scheme.blockDepth;
  }
  if (!isInOrder)
    matrix.groups = std::move(groups);
  return {};
}

/// Symmetry settles the zero point, so `zeros` may only repeat it. GPTQ's 8 is
/// stored as 7 or as 8, and writers do not always say truly which.
Status Opener::checkIsSymmetric(const std::string &zeros) const {
  constexpr int64_t kBytesAtOnce = 1 << 16;
  if (zeros.empty())
    return {};
  MOE_ASSIGN(Checkpoint::RawTensor tensor, checkpoint.describeRaw(zeros));
  const bool isGptq = scheme.method == Method::Gptq;
  const bool isPacked = tensor.typeName == "I32";
  if (!isPacked && tensor.typeName != "I8" && tensor.typeName != "F8_E4M3")
    return refuse(zeros, "to be I32, I8 or F8_E4M3, found " +
                             std::string(tensor.typeName));
  const int ones = scheme.bits == 8 ? 1 : 0x11;
  const int centre = 1 << (scheme.bits - 1);
  auto isCentre = [&](uint8_t byte) {
    return byte == (isGptq ? (centre - 1) * ones : 0) ||
           (isPacked && byte == centre * ones);
  };
  const int64_t size = *countElements(tensor.shape, isPacked ? 4 : 1);
  std::vector<uint8_t> bytes;
  for (int64_t done = 0; done < size; done += kBytesAtOnce) {
    const int64_t count = std::min(kBytesAtOnce, size - done);
    bytes.resize(count);
    MOE_TRY(checkpoint.readRaw(zeros, {done, count, 1, 0}, bytes.data()));
    if (!isCentre(bytes[0]) ||
        std::count(bytes.begin(), bytes.end(), bytes[0]) != count)
      return refuse(zeros, isGptq ? "to hold only the zero point " +
                                        std::to_string(centre) +
                                        ", as 'sym' is true"
                                  : "to hold only the zero point 0, as the "
                                    "scheme is symmetric");
  }
  return {};
}

Status Opener::openZeros() {
  if (scheme.zeroPoints == ZeroPoints::None)
    return checkIsSymmetric(parts.zeros);
  const char *name =
      parts.naming == Naming::Qweight ? "qzeros" : "weight_zero_point";
  const std::string tensor =
      parts.zeros.empty() ? parts.spell(name)[0] : parts.zeros;
  // compressed-tensors packs only those that each row has.
  const bool arePacked = scheme.blockRows == 1;
  MOE_ASSIGN(matrix.zeros,
             openPlane(tensor,
                       arePacked ? format.zeros : Storage{Number::Quantised},
                       arePacked ? "I32" : "I8", blocks));
  if (arePacked == (scheme.bits == 8))
    matrix.zerosOffset = 1 << (scheme.bits - 1);
  if (scheme.zeroPoints == ZeroPoints::StoredLessOne)
    matrix.zeros->subtracted = scheme.bits == 8 ? 0x01010101 : 0x11111111;
  return {};
}

Result<Matrix> Opener::open() {
  MOE_TRY(findShape());
  MOE_ASSIGN(matrix.values,
             openPlane(parts.values, format.values, format.valuesType,
                       {matrix.numRows, matrix.depth}));
  MOE_ASSIGN(ScaleType type, openScales());
  MOE_TRY(openSecondScales());
  MOE_TRY(readGroups());
  MOE_TRY(checkIsSymmetric(parts.inputZero));
  MOE_TRY(openZeros());
  matrix.format = scheme.getFormat(matrix.depth, type);
  matrix.format.isActOrder = !matrix.groups.empty();
  if (scheme.mayLackInputs && parts.inputScale.empty())
    matrix.format.inputs.reset();
  // Only a layer with static scales minds a fault in these.
  matrix.inputScales = openNumbers(parts.inputScale);
  // The codec int8 is in two's complement, and int4 has 8 added.
  const CodecSpec &codec = matrix.format.getCodec();
  if (codec.kind != CodecSpec::Kind::Float &&
      format.isOffset != (codec.kind == CodecSpec::Kind::Unsigned))
    matrix.offset = 1 << (codec.bits - 1);
  return std::move(matrix);
}

Result<Matrix> quantised::openAs(const Checkpoint &checkpoint,
                                 const Scheme &scheme, const Parts &parts,
                                 bool isTransposed) {
  return Opener(checkpoint, scheme, parts, isTransposed).open();
}
