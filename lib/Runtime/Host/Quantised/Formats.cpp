//===- Formats.cpp - The tensors of each quantised format -----------------===//

#include "Formats.h"

#include "../Shape.h"
#include "MoeRuntime/Rounding.h"
#include "MoeRuntime/TensorFile.h"

#include <algorithm>

using namespace moert;
using namespace moert::quantised;
using Method = Quantisation::Method;
using ZeroPoints = Quantisation::ZeroPoints;

namespace {
/// One way to store a matrix. Names are suffixes to a common stem.
struct Format {
  Method method;
  std::string_view valuesType;
  const char *valuesName;
  Codec codec;
  Storage values;
  std::vector<const char *> scalesNames;
  const char *zerosName = nullptr;
  Storage zeros{Number::Quantised, Storage::OfRows};
  const char *groupsName = nullptr;
  const char *shapeName = nullptr;
};
} // namespace

/// Formats of one method have the same names, and differ in the values' type.
static const std::vector<Format> &getFormats() {
  constexpr Storage kFp4{Number::Quantised, Storage::OfColumns};
  constexpr Storage kAwq{Number::Quantised, Storage::OfRows, true, true};
  static const std::vector<Format> formats{
      {Method::Fp8,
       "F8_E4M3",
       ".weight",
       Codec::E4M3,
       {Number::Quantised},
       {".weight_scale_inv", ".weight_scale", ".scale"},
       ".weight_zero_point"},
      // DeepSeek V4's routed experts.
      {Method::Fp8, "I8", ".weight", Codec::E2M1, kFp4, {}},
      {Method::Int8,
       "I8",
       ".weight",
       Codec::Int8,
       {Number::Quantised},
       {".weight_scale"},
       ".weight_zero_point"},
      {Method::PackedInt4,
       "I32",
       ".weight_packed",
       Codec::Int4,
       {Number::Quantised, Storage::OfColumns},
       {".weight_scale"},
       ".weight_zero_point",
       {Number::Quantised, Storage::OfRows},
       ".weight_g_idx",
       ".weight_shape"},
      {Method::Gptq,
       "I32",
       ".qweight",
       Codec::Int4,
       {Number::Quantised, Storage::OfColumns, true},
       {".scales"},
       ".qzeros",
       {Number::Quantised, Storage::OfRows, true},
       ".g_idx"},
      {Method::Awq,
       "I32",
       ".qweight",
       Codec::Int4,
       kAwq,
       {".scales"},
       ".qzeros",
       kAwq},
      {Method::Mxfp4, "U8", "_blocks", Codec::E2M1, kFp4, {"_scales"}}};
  return formats;
}

static const Format &getFirstFormat(Method method) {
  return *std::find_if(
      getFormats().begin(), getFormats().end(),
      [&](const Format &format) { return format.method == method; });
}

/// `name` without `suffix`; nothing if it ends otherwise.
static std::optional<std::string> getStem(const std::string &name,
                                          std::string_view suffix) {
  if (name.size() < suffix.size() ||
      name.compare(name.size() - suffix.size(), suffix.size(), suffix) != 0)
    return std::nullopt;
  return name.substr(0, name.size() - suffix.size());
}

static std::string getDecodedName(const std::string &stem, Method method) {
  return method == Method::Mxfp4 ? stem : stem + ".weight";
}

/// Nothing unless `name` holds the quantised values of a matrix in the stated
/// format.
static std::optional<Parts> findParts(const Checkpoint &checkpoint,
                                      const Quantisation &quantisation,
                                      const std::string &name) {
  const Format &format = getFirstFormat(quantisation.method);
  std::optional<std::string> stem = getStem(name, format.valuesName);
  if (!stem)
    return std::nullopt;
  auto find = [&](const char *ending) {
    return ending && checkpoint.contains(*stem + ending) ? *stem + ending : "";
  };
  Parts parts{getDecodedName(*stem, format.method),
              name,
              "",
              quantisation.zeroPoints == ZeroPoints::None
                  ? find(format.zerosName)
                  : *stem + format.zerosName,
              find(format.groupsName),
              find(format.shapeName),
              find(".input_scale"),
              find(".input_zero_point")};
  for (const char *ending : format.scalesNames)
    if (parts.scales.empty())
      parts.scales = find(ending);
  // A plain `weight` without scales is not quantised; any other tensor
  // should have had them.
  if (parts.scales.empty() && parts.values == parts.decoded)
    return std::nullopt;
  if (parts.scales.empty())
    parts.scales = *stem + format.scalesNames.front();
  return parts;
}

/// Nothing unless `name` is that of quantised values which stand in a matrix's
/// place.
static std::optional<Parts> findUnstated(const Checkpoint &checkpoint,
                                         const std::string &name) {
  constexpr std::pair<Method, const char *> kMethods[] = {
      {Method::PackedInt4, "compressed-tensors"},
      {Method::Gptq, "gptq or awq"},
      {Method::Mxfp4, "mxfp4"}};
  for (auto [method, spelling] : kMethods) {
    std::optional<std::string> stem =
        getStem(name, getFirstFormat(method).valuesName);
    if (!stem || checkpoint.contains(getDecodedName(*stem, method)))
      continue;
    Parts parts{};
    parts.decoded = getDecodedName(*stem, method);
    parts.values = name;
    parts.unstatedMethod = spelling;
    return parts;
  }
  return std::nullopt;
}

std::vector<Parts>
quantised::findMatrices(const Checkpoint &checkpoint,
                        const std::optional<Quantisation> &quantisation) {
  std::vector<Parts> found;
  for (const std::string &name : checkpoint.getNames("")) {
    std::optional<Parts> parts;
    if (quantisation)
      parts = findParts(checkpoint, *quantisation, name);
    if (!parts)
      parts = findUnstated(checkpoint, name);
    if (parts)
      found.push_back(std::move(*parts));
  }
  return found;
}

Status quantised::checkIsNotQuantised(const Checkpoint &checkpoint,
                                      const Quantisation &quantisation,
                                      const std::string &name) {
  MOE_ASSIGN(Checkpoint::RawTensor tensor, checkpoint.describeRaw(name));
  if (tensor.typeName != "F8_E4M3" && tensor.typeName != "I8")
    return {};
  const Format &format = getFirstFormat(quantisation.method);
  std::optional<std::string> stem = getStem(name, format.valuesName);
  if (!stem)
    return fail(
        checkpoint.getPath(), ": tensor '", name, "' is ", tensor.typeName,
        ", but the stated format has its quantised values in '*",
        format.valuesName, "'",
        tensor.shape.size() > 2 ? "; stacked experts are read only in mxfp4"
                                : "");
  std::string names;
  for (const char *ending : format.scalesNames)
    names += (names.empty() ? "'" : " or '") + *stem + ending + "'";
  return fail("'", checkpoint.getPath(), "' has no scales for the ",
              tensor.typeName, " tensor '", name, "'; expected ", names);
}

namespace {
class Opener {
public:
  Opener(const Checkpoint &checkpoint, const Quantisation &quantisation,
         const Parts &parts)
      : checkpoint(checkpoint), quantisation(quantisation), parts(parts) {}

  Result<Matrix> open() const;

private:
  Error refuse(const std::string &tensor, const std::string &expected) const {
    return fail(checkpoint.getPath(), ": expected tensor '", tensor, "' ",
                expected);
  }
  bool isStacked() const { return quantisation.method == Method::Mxfp4; }

  Result<const Format *> findFormat(std::string_view valuesType) const;
  Result<Shape> findShape(const Shape &stored, const Format &format) const;
  Result<Plane> openPlane(const std::string &tensor, Storage storage,
                          std::string_view type, Shape grid) const;
  Result<std::vector<int32_t>> readGroups(int64_t depth,
                                          const Quantisation &scheme) const;
  Status checkIsSymmetric(const std::string &zeros) const;

  const Checkpoint &checkpoint;
  const Quantisation &quantisation;
  const Parts &parts;
};
} // namespace

Result<const Format *> Opener::findFormat(std::string_view valuesType) const {
  for (const Format &format : getFormats())
    if (format.method == quantisation.method && format.valuesType == valuesType)
      return &format;
  return refuse(
      parts.values,
      "to be " + std::string(getFirstFormat(quantisation.method).valuesType) +
          ", found " + std::string(valuesType));
}

/// The shape of the decoded tensor, from that of its quantised values.
Result<Shape> Opener::findShape(const Shape &stored,
                                const Format &format) const {
  size_t rank = isStacked() ? 4 : 2;
  if (stored.size() != rank || countElements(stored) == 0)
    return refuse(parts.values, "to have " + std::to_string(rank) +
                                    " dimensions, found " +
                                    formatShape(stored));
  if (isStacked())
    return Shape{stored[0], stored[1], stored[2] * stored[3] * 2};
  Shape shape = stored;
  if (format.values.isTransposed)
    std::swap(shape[0], shape[1]);
  if (format.values.packing != Storage::Unpacked)
    shape[format.values.packing == Storage::OfColumns] *=
        format.valuesType == "I32" ? 8 : 2;
  if (parts.shape.empty())
    return shape;
  Shape exact(2);
  MOE_TRY(checkpoint.read(parts.shape, {2}, 0, 2, DType::I64, exact.data()));
  if (exact[0] != shape[0] || exact[1] < 1 || exact[1] > shape[1])
    return refuse(parts.shape, "to fit in " + formatShape(shape) + ", found " +
                                   formatShape(exact));
  return exact;
}

/// `grid` has the numbers of rows and of columns. Floats may have any `type`.
Result<Plane> Opener::openPlane(const std::string &tensor, Storage storage,
                                std::string_view type, Shape grid) const {
  MOE_ASSIGN(Checkpoint::RawTensor found, checkpoint.describeRaw(tensor));
  if (storage.number != Number::Float && found.typeName != type)
    return refuse(tensor, "to be " + std::string(type) + ", found " +
                              std::string(found.typeName));
  Plane plane{tensor, storage, std::move(grid), type == "I32" ? 4 : 1};
  int64_t &packed = plane.shape[storage.packing == Storage::OfColumns];
  packed = divideUp(packed, plane.getPack());
  if (storage.isTransposed)
    std::swap(plane.shape[0], plane.shape[1]);
  if (Shape &s = found.shape; isStacked() && s.size() > 2)
    s = {s[0] * s[1], *countElements(Shape(s.begin() + 2, s.end()))};
  MOE_TRY(checkShape(checkpoint.getPath(), tensor, plane.shape, found.shape));
  return plane;
}

Result<std::vector<int32_t>>
Opener::readGroups(int64_t depth, const Quantisation &scheme) const {
  const int64_t blockDepth = scheme.blockDepth;
  std::vector<int32_t> groups(depth);
  if (parts.groups.empty() && scheme.isReordered && blockDepth < depth)
    return fail("'", checkpoint.getPath(), "' has no g_idx for tensor '",
                parts.values, "', though '",
                scheme.method == Method::Gptq ? "desc_act" : "actorder",
                "' says that its groups are in activation order");
  if (parts.groups.empty()) {
    for (int64_t j = 0; j < depth; ++j)
      groups[j] = static_cast<int32_t>(j / blockDepth);
    return groups;
  }
  MOE_TRY(checkpoint.read(parts.groups, {depth}, 0, depth, DType::I32,
                          groups.data()));
  int64_t count = divideUp(depth, blockDepth);
  for (int32_t group : groups)
    if (group < 0 || group >= count)
      return refuse(parts.groups, "to hold groups from 0 to " +
                                      std::to_string(count - 1) + ", found " +
                                      std::to_string(group));
  return groups;
}

/// Symmetry settles the zero point, so `zeros` may only repeat it. GPTQ's 8 is
/// stored as 7 or as 8, and writers do not always say truly which.
Status Opener::checkIsSymmetric(const std::string &zeros) const {
  constexpr int64_t kBytesAtOnce = 1 << 16;
  if (zeros.empty())
    return {};
  MOE_ASSIGN(Checkpoint::RawTensor tensor, checkpoint.describeRaw(zeros));
  const bool isGptq = quantisation.method == Method::Gptq;
  const bool isPacked = tensor.typeName == "I32";
  if (!isPacked && tensor.typeName != "I8" && tensor.typeName != "F8_E4M3")
    return refuse(zeros, "to be I32, I8 or F8_E4M3, found " +
                             std::string(tensor.typeName));
  auto isCentre = [&](uint8_t byte) {
    return byte == (isGptq ? 0x77 : 0) || (isPacked && byte == 0x88);
  };
  const int64_t size = *countElements(tensor.shape, isPacked ? 4 : 1);
  std::vector<uint8_t> bytes;
  for (int64_t done = 0; done < size; done += kBytesAtOnce) {
    const int64_t count = std::min(kBytesAtOnce, size - done);
    bytes.resize(count);
    MOE_TRY(checkpoint.readRaw(zeros, {done, count, 1, 0}, bytes.data()));
    if (!isCentre(bytes[0]) ||
        std::count(bytes.begin(), bytes.end(), bytes[0]) != count)
      return refuse(zeros, isGptq ? "to hold only the zero point 8, as 'sym' "
                                    "is true"
                                  : "to hold only the zero point 0, as the "
                                    "scheme is symmetric");
  }
  return {};
}

Result<Matrix> Opener::open() const {
  MOE_ASSIGN(Checkpoint::RawTensor values,
             checkpoint.describeRaw(parts.values));
  MOE_ASSIGN(Checkpoint::RawTensor scales,
             checkpoint.describeRaw(parts.scales));
  MOE_ASSIGN(const Format *format, findFormat(values.typeName));
  Matrix matrix{};
  MOE_ASSIGN(matrix.shape, findShape(values.shape, *format));
  int64_t depth = matrix.shape.back();
  int64_t rows = matrix.shape[0] * (isStacked() ? matrix.shape[1] : 1);
  // FP4 is MX's, whatever the configuration says of the other weights.
  Quantisation scheme =
      format->codec == Codec::E2M1 ? quantisation.asMx() : quantisation;
  matrix.blockRows = scheme.blockRows;
  int64_t blockDepth = scheme.blockDepth;
  Shape blocks{divideUp(rows, matrix.blockRows), divideUp(depth, blockDepth)};

  bool isExponent = isStacked() || scales.typeName == "F8_E8M0";
  Storage scaleStorage{isExponent ? Number::E8M0 : Number::Float,
                       Storage::Unpacked, format->values.isTransposed};
  MOE_ASSIGN(matrix.values, openPlane(parts.values, format->values,
                                      values.typeName, {rows, depth}));
  MOE_ASSIGN(matrix.scales, openPlane(parts.scales, scaleStorage,
                                      isStacked() ? "U8" : "F8_E8M0", blocks));
  MOE_ASSIGN(matrix.groups, readGroups(depth, scheme));
  MOE_TRY(checkIsSymmetric(parts.inputZero));
  if (quantisation.zeroPoints == ZeroPoints::None) {
    MOE_TRY(checkIsSymmetric(parts.zeros));
  } else {
    MOE_ASSIGN(matrix.zeros,
               openPlane(parts.zeros, format->zeros, "I32", blocks));
    if (quantisation.zeroPoints == ZeroPoints::StoredLessOne)
      matrix.zeros->subtracted = 0x11111111;
  }

  ScaleType type = scales.typeName == "BF16" ? ScaleType::BF16 : ScaleType::F32;
  type = scales.typeName == "F16" ? ScaleType::F16 : type;
  matrix.format = scheme.getFormat(depth, isExponent ? ScaleType::E8M0 : type);
  matrix.format.isActOrder = false;
  for (int64_t j = 0; j < depth; ++j)
    matrix.format.isActOrder |= matrix.groups[j] != j / blockDepth;
  return matrix;
}

Result<Matrix>
quantised::openMatrix(const Checkpoint &checkpoint,
                      const std::optional<Quantisation> &quantisation,
                      const Parts &parts) {
  if (!quantisation || parts.unstatedMethod)
    return fail("'", checkpoint.getPath(), "' has the quantised tensor '",
                parts.values, "' in place of '", parts.decoded,
                "'; it needs a 'quantization_config' in its folder's "
                "config.json, with the 'quant_method' ",
                parts.unstatedMethod);
  if (parts.values != parts.decoded && checkpoint.contains(parts.decoded))
    return fail("'", checkpoint.getPath(), "' has both '", parts.decoded,
                "' and '", parts.values, "'");
  Result<Matrix> matrix = Opener(checkpoint, *quantisation, parts).open();
  if (matrix.ok() || quantisation->overridden.empty())
    return matrix;
  return fail(matrix.error().message,
              "; the 'bits' or 'group_size' that 'quantization_config.dynamic' "
              "gives to single modules are not read");
}
