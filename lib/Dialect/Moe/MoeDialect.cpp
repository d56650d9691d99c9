//===- MoeDialect.cpp - The dialect, its types and attributes -------------===//

#include "MoeDialect/Moe/Moe.h"
#include "MoeTarget/Compression.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::moe;

namespace mlir::moe {
template <typename Enum>
static FailureOr<Enum> parseTableName(AsmParser &parser) {
  SMLoc location = parser.getCurrentLocation();
  std::string name;
  if (parser.parseKeywordOrString(&name))
    return failure();
  if (std::optional<Enum> found = moert::findByName<Enum>(name))
    return *found;
  return parser.emitError(location, "expected one of ")
         << moert::joinNames<Enum>();
}

static FailureOr<ArchRef> parseArch(AsmParser &parser) {
  SMLoc location = parser.getCurrentLocation();
  StringRef name;
  if (parser.parseKeyword(&name))
    return failure();
  const moert::GpuArch *arch = moert::findGpuArch(name);
  if (!arch && name != "cpu")
    return parser.emitError(location, "expected cpu, ")
           << moert::describeGpuArchs();
  return arch;
}
} // namespace mlir::moe

#include "MoeDialect/Moe/GemmSchedule.cpp.inc"
#include "MoeDialect/Moe/MoeDialect.cpp.inc"
#include "MoeDialect/Moe/MoeEnums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "MoeDialect/Moe/MoeAttrs.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "MoeDialect/Moe/MoeTypes.cpp.inc"

void MoeDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "MoeDialect/Moe/MoeAttrs.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "MoeDialect/Moe/MoeTypes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "MoeDialect/Moe/MoeOps.cpp.inc"
      >();
}

LogicalResult MoeDialect::verifyOperationAttribute(Operation *op,
                                                   NamedAttribute attribute) {
  StringRef name = attribute.getName();
  if (name == kTargetAttrName) {
    if (!isa<TargetAttr>(attribute.getValue()))
      return op->emitError("expected moe.target to be a #moe.target");
    return success();
  }
  if (name == kMeshAttrName) {
    if (!isa<MeshAttr>(attribute.getValue()))
      return op->emitError("expected moe.mesh to be a #moe.mesh");
    return success();
  }
  if (name == TaskAttrHelper::getNameStr()) {
    auto task = dyn_cast<StringAttr>(attribute.getValue());
    if (!task || (task != "pack" && task != "unpack"))
      return op->emitError("expected moe.task to be pack or unpack");
    return success();
  }
  if (name == DispatcherAttrHelper::getNameStr()) {
    if (!isa<StringAttr>(attribute.getValue()))
      return op->emitError("expected moe.dispatcher to be a string");
    return success();
  }
  bool isVersion = name == VersionAttrHelper::getNameStr();
  bool isSize = name == WorkspaceBytesAttrHelper::getNameStr();
  if (!isVersion && !isSize && name != MaxTokensAttrHelper::getNameStr() &&
      name != PipelinedAboveAttrHelper::getNameStr())
    return op->emitError("unknown attribute ") << name;

  auto value = dyn_cast<IntegerAttr>(attribute.getValue());
  int64_t least = isSize ? 0 : 1;
  if (!value || !value.getType().isSignlessInteger(64) ||
      value.getInt() < least)
    return op->emitError("expected ")
           << name << " to be an i64 of at least " << least;
  if (isVersion && value.getInt() > kIrVersion)
    return op->emitError("this IR has version ")
           << value.getInt() << ", and this build reads up to " << kIrVersion;
  return success();
}

template <typename Attr>
static Attr getModuleAttr(Operation *op, StringRef name) {
  auto module = dyn_cast<ModuleOp>(op);
  if (!module)
    module = op->getParentOfType<ModuleOp>();
  return module->getAttrOfType<Attr>(name);
}

TargetAttr moe::getTarget(Operation *op) {
  return getModuleAttr<TargetAttr>(op, kTargetAttrName);
}

MeshAttr moe::getMesh(Operation *op) {
  auto mesh = getModuleAttr<MeshAttr>(op, kMeshAttrName);
  return mesh ? mesh
              : MeshAttr::get(op->getContext(), int64_t{1}, int64_t{1},
                              TokenLayout::Replicated);
}

std::optional<int64_t> moe::getMaxTokens(Operation *function) {
  MoeDialect::MaxTokensAttrHelper helper(function->getContext());
  if (IntegerAttr value = helper.getAttr(function))
    return value.getInt();
  return std::nullopt;
}

void moe::setMaxTokens(Operation *function, int64_t maxTokens) {
  MLIRContext *context = function->getContext();
  MoeDialect::MaxTokensAttrHelper(context).setAttr(
      function, Builder(context).getI64IntegerAttr(maxTokens));
}

int64_t moe::getPipelinedAbove(Operation *function) {
  IntegerAttr value =
      MoeDialect::PipelinedAboveAttrHelper(function->getContext())
          .getAttr(function);
  return value ? value.getInt() : 0;
}

void moe::setPipelinedAbove(Operation *function, int64_t numTokens) {
  MoeDialect::PipelinedAboveAttrHelper helper(function->getContext());
  if (numTokens > 0)
    helper.setAttr(function, Builder(function).getI64IntegerAttr(numTokens));
  else
    function->removeDiscardableAttr(helper.getName());
}

//===----------------------------------------------------------------------===//
// Types
//===----------------------------------------------------------------------===//

bool moe::hasTokenShape(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.getRank() == 2 && !tensor.getEncoding() &&
         tensor.isDynamicDim(0) && tensor.getDimSize(1) >= 1 &&
         tensor.getDimSize(1) <= kMaxWidth;
}

int64_t moe::getWidth(Type type) {
  if (auto rows = dyn_cast<RowsType>(type))
    return rows.getWidth();
  return cast<RankedTensorType>(type).getDimSize(1);
}

Type moe::getElementType(Type type) {
  if (auto rows = dyn_cast<RowsType>(type))
    return rows.getElementType();
  return cast<RankedTensorType>(type).getElementType();
}

bool moe::isQuantisedType(Type element) {
  return isa<Float8E4M3FNType>(element) || element.isSignlessInteger(8);
}

int64_t moe::countGroups(int64_t width, int64_t group) {
  return group ? llvm::divideCeilSigned(width, group) : 1;
}

Type RowsType::parse(AsmParser &parser) {
  SMLoc location = parser.getCurrentLocation();
  int64_t numGroups = 0;
  SmallVector<int64_t> width;
  Type elementType;
  if (parser.parseLess() || parser.parseInteger(numGroups) ||
      parser.parseComma() ||
      parser.parseDimensionList(width, /*allowDynamic=*/false) ||
      parser.parseType(elementType) || parser.parseGreater())
    return {};
  if (width.size() != 1) {
    parser.emitError(location, "expected one width, as in <8, 64xbf16>");
    return {};
  }
  return parser.getChecked<RowsType>(location, parser.getContext(), numGroups,
                                     width[0], elementType);
}

void RowsType::print(AsmPrinter &printer) const {
  printer << '<' << getNumGroups() << ", " << getWidth() << 'x'
          << getElementType() << '>';
}

using ErrorEmitter = function_ref<InFlightDiagnostic()>;

static LogicalResult verifyRange(ErrorEmitter emitError, StringRef what,
                                 int64_t value, int64_t most) {
  if (value >= 1 && value <= most)
    return success();
  return emitError() << "expected " << what << " (" << value
                     << ") to be between 1 and " << most;
}

LogicalResult RowsType::verify(ErrorEmitter emitError, int64_t numGroups,
                               int64_t width, Type elementType) {
  if (!isa<BFloat16Type, Float16Type, Float32Type>(elementType) &&
      !isQuantisedType(elementType))
    return emitError()
           << "expected rows of bf16, f16, f32, f8E4M3FN or i8, got "
           << elementType;
  return success(
      succeeded(verifyRange(emitError, "the number of groups", numGroups,
                            kMaxExperts)) &&
      succeeded(verifyRange(emitError, "the width", width, kMaxWidth)));
}

//===----------------------------------------------------------------------===//
// Attributes
//===----------------------------------------------------------------------===//

static Type getScaleType(MLIRContext *context, moert::ScaleType type) {
  switch (type) {
  case moert::ScaleType::BF16:
    return BFloat16Type::get(context);
  case moert::ScaleType::F16:
    return Float16Type::get(context);
  case moert::ScaleType::E8M0:
    return Float8E8M0FNUType::get(context);
  case moert::ScaleType::E4M3:
    return Float8E4M3FNType::get(context);
  case moert::ScaleType::F32:
    break;
  }
  return Float32Type::get(context);
}

static std::optional<moert::ScaleType> findScaleType(Type type) {
  for (const auto &spec : moert::listSpecs(moert::ScaleType()))
    if (getScaleType(type.getContext(), spec.id) == type)
      return spec.id;
  return std::nullopt;
}

QuantAttr QuantAttr::get(MLIRContext *context,
                         const moert::WeightFormat &format) {
  return get(context, format.codec, getScaleType(context, format.scales),
             format.group, format.rows, format.hasZeros, format.isActOrder);
}

moert::WeightFormat QuantAttr::getValue() const {
  return {getCodes(), *findScaleType(getScales()),
          getGroup(), getRows(),
          getZeros(), getIndexed()};
}

LogicalResult QuantAttr::verify(ErrorEmitter emitError, Codec codes,
                                Type scales, int64_t group, int64_t rows,
                                bool zeros, bool indexed) {
  if (!findScaleType(scales))
    return emitError() << "expected scales of one of "
                       << moert::joinNames<moert::ScaleType>() << ", got "
                       << scales;
  if (zeros && moert::getSpec(codes).kind == CodecSpec::Kind::Float)
    return emitError() << "expected zeros only for integers";
  if (isa<Float8E4M3FNType>(scales) &&
      (codes != Codec::E2M1 || rows != 1 || indexed))
    return emitError() << "expected scales of e4m3 only for e2m1, for single "
                          "rows and without act-order";
  if (group == 0 && (indexed || rows != 1))
    return emitError()
           << "expected a group for act-order (indexed), and for rows";
  return success((group == 0 || succeeded(verifyRange(emitError, "the group",
                                                      group, kMaxWidth))) &&
                 succeeded(verifyRange(emitError, "rows", rows, kMaxWidth)));
}

LogicalResult ScalingAttr::verify(ErrorEmitter emitError, Codec codes,
                                  int64_t group, ScaleRule scale) {
  if (!moert::getSpec(codes).isActivationType())
    return emitError() << "expected activations of e4m3 or int8";
  constexpr int64_t kLargestGroup = 1024;
  if (group < 0 || group > kLargestGroup || group % 32 != 0)
    return emitError() << "expected the group (" << group
                       << ") to be a multiple of 32 up to " << kLargestGroup;
  if (scale == ScaleRule::Static && group != 0)
    return emitError() << "expected no group with a static scale";
  return success();
}

Type ScalingAttr::getElementType() const {
  if (getCodes() == Codec::Int8)
    return IntegerType::get(getContext(), 8);
  return Float8E4M3FNType::get(getContext());
}

LogicalResult MeshAttr::verify(ErrorEmitter emitError, int64_t ep, int64_t tp,
                               TokenLayout) {
  return success(
      succeeded(verifyRange(emitError, "ep", ep, kMaxRanks)) &&
      succeeded(verifyRange(emitError, "tp", tp, kMaxRanks)) &&
      succeeded(verifyRange(emitError, "the ranks", ep * tp, kMaxRanks)));
}

int64_t MeshAttr::getSize(Axis axis) const {
  return (axis == Axis::Ep || axis == Axis::All ? getEp() : 1) *
         (axis == Axis::Tp || axis == Axis::All ? getTp() : 1);
}

LogicalResult TargetAttr::verify(ErrorEmitter emitError, ArchRef,
                                 int64_t processors, int64_t vectorBits,
                                 CpuUnit unit, StringRef device, int64_t mhz,
                                 int64_t memoryGbps, int64_t l2Bytes) {
  if (!device.empty() && !moert::findGpuDevice(device))
    return emitError() << "the table of targets has no device '" << device
                       << "'";
  constexpr int64_t kMostL2Bytes = 1 << 30;
  if (std::min({mhz, memoryGbps, l2Bytes}) < 0 || l2Bytes > kMostL2Bytes)
    return emitError()
           << "expected no negative rate, and an L2 of at most 1 GiB";
  if (unit != CpuUnit::Simd && vectorBits != 512)
    return emitError()
           << "expected the unit simd, or dot or amx with 512 vector bits";
  if (!llvm::is_contained({128, 256, 512}, vectorBits))
    return emitError() << "expected vector_bits (" << vectorBits
                       << ") to be 128, 256 or 512";
  return verifyRange(emitError, "processors", processors, 1 << 16);
}

moert::GpuDevice TargetAttr::describeGpu() const {
  return moert::findGpuDevice(getDevice().empty()
                                  ? getArch()->referenceDevice
                                  : std::string_view(getDevice()))
      ->with(getMhz(), getMemoryGbps(), getL2Bytes());
}

LogicalResult LayoutAttr::verify(ErrorEmitter emitError, int64_t rows,
                                 int64_t depth, int64_t interleave,
                                 int64_t fragment, int64_t scaleRows,
                                 bool compressed) {
  constexpr int64_t kMaxExtent = 1024;
  if (compressed && (rows != moert::compression::kBlockSide || depth != rows))
    return emitError() << "expected compressed blocks to be 64 by 64";
  if (fragment != 0 &&
      ((fragment != 2 && fragment != 4) || rows != moert::kFragmentBlockRows))
    return emitError() << "expected a fragment of 2 or 4, in blocks of 64 rows";
  if (scaleRows < 1 || rows % scaleRows != 0)
    return emitError() << "expected scale_rows to divide rows";
  return success(
      succeeded(verifyRange(emitError, "rows", rows, kMaxExtent)) &&
      succeeded(verifyRange(emitError, "depth", depth, kMaxExtent)) &&
      succeeded(verifyRange(emitError, "interleave", interleave, rows)));
}
