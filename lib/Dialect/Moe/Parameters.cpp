//===- Parameters.cpp - Weights in the caller's tensors -------------------===//

#include "Dialect/Moe/Verifiers.h"
#include "MoeDialect/Moe/Moe.h"
#include "mlir/IR/Builders.h"

using namespace mlir;
using namespace mlir::moe;

/// TMA's limit. With `kMaxWidth`, it keeps offsets from overflowing.
constexpr int64_t kMaxStride = int64_t{1} << 38;

MemRefType moe::getStridedType(ArrayRef<int64_t> shape, Type element,
                               ArrayRef<int64_t> strides, int64_t offset) {
  SmallVector<int64_t> used;
  for (auto [size, stride] : llvm::zip_equal(shape, strides))
    used.push_back(size == 1 ? 0 : stride);
  return MemRefType::get(
      shape, element,
      StridedLayoutAttr::get(element.getContext(), offset, used));
}

int64_t moe::getSpanBytes(MemRefType type) {
  int64_t last = 0;
  for (auto [size, stride] :
       llvm::zip(type.getShape(), type.getStridesAndOffset().first))
    last += (size - 1) * stride;
  return (last + 1) * type.getElementTypeBitWidth() / 8;
}

int64_t moe::getOffsetBytes(MemRefType type) {
  return type.getStridesAndOffset().second * type.getElementTypeBitWidth() / 8;
}

ParameterOp moe::lookupParameter(Operation *user, FlatSymbolRefAttr name) {
  return SymbolTable::lookupNearestSymbolFrom<ParameterOp>(user, name);
}

bool moe::isForEngine(ModuleOp layer) {
  auto isUnusual = [](Value routing) {
    return routing &&
           getElementType(routing.getType()).getIntOrFloatBitWidth() != 32;
  };
  auto find = [&](Operation *op) {
    auto combine = dyn_cast<CombineOp>(op);
    auto dispatch = dyn_cast<DispatchOp>(op);
    bool isFound =
        isa<ParameterOp>(op) || (combine && isUnusual(combine.getWeights())) ||
        (dispatch && isUnusual(dispatch.getIds())) ||
        (isa<SpreadOp, RouteOp, LookupOp>(op) && isUnusual(op->getOperand(0)));
    return isFound ? WalkResult::interrupt() : WalkResult::advance();
  };
  return layer.walk(find).wasInterrupted();
}

LogicalResult ParameterOp::verify() {
  MemRefType type = getBufferType();
  SmallVector<int64_t> strides;
  int64_t offset = 0;
  if (type.getRank() < 1 || type.getRank() > 3 ||
      failed(type.getStridesAndOffset(strides, offset)) || offset != 0)
    return emitOpError(
               "expected 1 to 3 dimensions with strides, and no offset, got ")
           << type;
  for (auto [size, stride] : llvm::zip(type.getShape(), strides))
    if (size < 1 || stride < 0 || stride > kMaxStride ||
        size > kMaxStride * kMaxWidth / std::max<int64_t>(stride, 1))
      return emitOpError("expected positive sizes, and strides from 0 to ")
             << kMaxStride << ", got " << type;
  return success();
}

//===----------------------------------------------------------------------===//
// Views
//===----------------------------------------------------------------------===//

LogicalResult ViewAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                               FlatSymbolRefAttr, Plane, int64_t expertStride,
                               int64_t rowStride, int64_t columnStride,
                               int64_t firstRow, int64_t rowStep, int64_t rows,
                               int64_t columns, int64_t width, bool,
                               int64_t addend) {
  auto areWithin = [](std::initializer_list<int64_t> values, int64_t least,
                      int64_t most) {
    return std::min(values) >= least && std::max(values) <= most;
  };
  constexpr int64_t kMaxRowStep = 4;
  if (!areWithin({expertStride, rowStride, columnStride}, 0, kMaxStride) ||
      !areWithin({firstRow, width}, 0, 2 * kMaxWidth) ||
      !areWithin({rowStep}, 0, kMaxRowStep) ||
      !areWithin({rows, columns}, 1, kMaxWidth) ||
      !areWithin({addend}, 0, INT32_MAX))
    return emitError() << "expected strides up to " << kMaxStride
                       << ", a row_step up to " << kMaxRowStep
                       << ", other counts up to " << kMaxWidth
                       << ", and none that is negative";
  return success();
}

ViewAttr ViewAttr::withFirstRow(int64_t row) const {
  return get(getContext(), getOf(), getPlane(), getExpertStride(),
             getRowStride(), getColumnStride(), row, getRowStep(), getRows(),
             getColumns(), getWidth(), getShuffled(), getAddend());
}

ViewAttr WeightOp::getView(Plane plane) {
  if (ArrayAttr views = getViewsAttr())
    for (ViewAttr view : views.getAsRange<ViewAttr>())
      if (view.getPlane() == plane)
        return view;
  return {};
}

bool WeightOp::canPrecede(WeightOp next) {
  if (!getViews() || !next.getViews())
    return !getViews() && !next.getViews();
  auto follows = [](Attribute first, Attribute second) {
    auto own = cast<ViewAttr>(first);
    int64_t row = cast<ViewAttr>(second).getFirstRow();
    return row >= own.getFirstRow() && own.withFirstRow(row) == second;
  };
  return getRepacked() == next.getRepacked() &&
         getCompact() == next.getCompact() &&
         llvm::equal(getViewsAttr(), next.getViewsAttr(), follows);
}

/// The slots, the rows and the columns of a weight's plane.
static std::array<int64_t, 3> getExtents(WeightOp weight, Plane plane) {
  ArrayRef<int64_t> shape = cast<ShapedType>(weight.getType()).getShape();
  int64_t slots = shape.size() == 3 ? shape[0] : 1;
  int64_t rows = shape[shape.size() == 3];
  int64_t columns = shape.size() > 1 ? shape.back() : 1;
  if (isInputScale(plane))
    return {slots, 1, 1};
  if (plane == Plane::Values || plane == Plane::Groups)
    return {slots, rows, columns};
  if (plane == Plane::SecondScales)
    return {slots, rows, 1};
  int64_t groups = countGroups(columns, weight.getFormatAttr().getGroup());
  int64_t width = weight.getView(plane).getWidth();
  return {slots, rows, width ? std::min(width, groups) : groups};
}

/// What the plane's numbers are to a kernel that reads them in place.
static Type getInPlaceElement(WeightOp weight, ViewAttr view) {
  QuantAttr format = weight.getFormatAttr();
  Builder b(weight);
  if (!format || isInputScale(view.getPlane()))
    return lookupParameter(weight, view.getOf())
        .getBufferType()
        .getElementType();
  if (view.getPlane() != Plane::Values)
    return format.getScales();
  return format.getCodes() == Codec::E4M3 ? Type(b.getType<Float8E4M3FNType>())
                                          : b.getI8Type();
}

/// The strides of a plane of one projection, and its offset.
static MemRefType describeInPlace(WeightOp weight, Plane plane) {
  ViewAttr view = weight.getView(plane);
  if (!view || view.getPack() > 1 || view.getColumns() > 1 ||
      plane == Plane::Zeros || plane == Plane::Groups ||
      plane == Plane::SecondScales)
    return {};
  auto [slots, rows, columns] = getExtents(weight, plane);
  int64_t sharing =
      plane == Plane::Scales ? weight.getFormatAttr().getRows() : 1;
  // Each run of rows that share a scale must start as far into its block.
  int64_t step = sharing * view.getRowStep();
  if (rows > sharing && step % view.getRows() != 0)
    return {};
  return getStridedType(
      {slots, 1, llvm::divideCeilSigned(rows, sharing), columns},
      getInPlaceElement(weight, view),
      {view.getExpertStride(), 0, step / view.getRows() * view.getRowStride(),
       view.getColumnStride()},
      view.getFirstRow() / view.getRows() * view.getRowStride());
}

MemRefType moe::getInPlaceType(Operation *user, ArrayAttr weights,
                               Plane plane) {
  MemRefType first = describeInPlace(lookupWeight(user, weights[0]), plane);
  MemRefType last =
      describeInPlace(lookupWeight(user, weights.getValue().back()), plane);
  if (!first || !last)
    return {};
  auto shape = llvm::to_vector(first.getShape());
  auto [strides, offset] = first.getStridesAndOffset();
  shape[1] = static_cast<int64_t>(weights.size());
  strides[1] = last.getStridesAndOffset().second - offset;
  size_t rank = isInputScale(plane) ? 1 : plane == Plane::RowScales ? 3 : 4;
  return getStridedType(ArrayRef(shape).take_front(rank),
                        first.getElementType(),
                        ArrayRef(strides).take_front(rank), offset);
}

/// Whether `stored` can be the elements of the view's parameter.
static bool suitsPlane(WeightOp weight, ViewAttr view, Type stored) {
  QuantAttr format = weight.getFormatAttr();
  auto type = cast<ShapedType>(weight.getType());
  int64_t bits = stored.getIntOrFloatBitWidth();
  bool isWhole = view.getRows() == 1 && view.getColumns() == 1;
  switch (view.getPlane()) {
  case Plane::Values:
    if (type.getElementType().isInteger())
      return isWhole && stored.isInteger() && bits >= 32;
    // A GEMM takes its weights in their own type. All else widens them.
    if (!format || !stored.isInteger())
      return isWhole && !stored.isInteger() &&
             (format || type.getRank() == 1 || type.getShape().back() == 1 ||
              stored == type.getElementType());
    return bits <= 32 && view.getPack() * format.getCodec().bits == bits &&
           (view.getRows() == 1 || view.getColumns() == 1);
  case Plane::Zeros:
    return stored.isInteger() && bits <= 32 &&
           view.getRows() * format.getCodec().bits == bits &&
           view.getColumns() == 1;
  case Plane::Groups:
    return isWhole && stored.isInteger(32) && view.getRowStep() == 0;
  case Plane::Scales:
  case Plane::RowScales:
    return view.getColumns() == 1 &&
           (stored == format.getScales() ||
            (bits == 8 && format.getScales().getIntOrFloatBitWidth() == 8));
  case Plane::SecondScales:
    return view.getColumns() == 1 && stored.isF32();
  default:
    return isWhole && stored.isF32();
  }
}

static LogicalResult verifyView(WeightOp op, ViewAttr view) {
  auto refuse = [&] {
    return op.emitOpError("expected the view of its ")
           << moert::getName(view.getPlane());
  };
  ParameterOp parameter = lookupParameter(op, view.getOf());
  if (!parameter)
    return refuse() << " to name a moe.parameter";
  MemRefType type = parameter.getBufferType();
  if (!suitsPlane(op, view, type.getElementType()))
    return refuse() << " to suit the elements of " << type;
  auto [slots, rows, columns] = getExtents(op, view.getPlane());
  int64_t last = (slots - 1) * view.getExpertStride() +
                 (view.getFirstRow() + (rows - 1) * view.getRowStep()) /
                     view.getRows() * view.getRowStride() +
                 (columns - 1) / view.getColumns() * view.getColumnStride();
  if (last >= getSpanBytes(type) / (type.getElementTypeBitWidth() / 8))
    return refuse() << " to stay within " << type;
  if (op.isInPlace() && !describeInPlace(op, view.getPlane()))
    return refuse() << " to need only strides, as it is read in place";
  return success();
}

LogicalResult moe::verifyViews(WeightOp op) {
  if (op.getCompact() && !op.getRepacked())
    return op.emitOpError("expected only a repacked weight to be compact");
  if (!op.getViews())
    return op.getRepacked()
               ? op.emitOpError(
                     "expected only a weight in parameters to be repacked")
               : success();
  if (op.getShard() || op.getPlaced() || op.getState() || op.getAppending() ||
      (op.getRepacked() && cast<ShapedType>(op.getType()).getRank() != 3))
    return op.emitOpError("expected a weight in parameters to be as it was "
                          "stated, and only experts to be repacked");
  ViewAttr values = op.getView();
  ParameterOp parameter =
      values ? lookupParameter(op, values.getOf()) : nullptr;
  std::optional<moert::WeightFormat> format = op.getWeightFormat();
  bool isConverted = format && parameter &&
                     !parameter.getBufferType().getElementType().isInteger();
  if (isConverted && (!op.getRepacked() || format->hasZeros ||
                      format->isActOrder || getSpec(format->scales).bytes == 1))
    return op.emitOpError("expected floats to be quantised only as they are "
                          "repacked, and only with scales of floats");
  SmallVector<Plane> planes;
  for (const moert::PlaneSpec &plane : moert::listSpecs(Plane()))
    if (plane.id == Plane::Values ||
        (format && plane.isPartOf(*format) &&
         (isInputScale(plane.id) ? plane.id == Plane::SlotInputScales
                                 : !isConverted)))
      planes.push_back(plane.id);
  auto views = op.getViewsAttr().getAsRange<ViewAttr>();
  if (!llvm::equal(views, planes, [](ViewAttr view, Plane plane) {
        return view.getPlane() == plane;
      }))
    return op.emitOpError(
        "expected a view for each plane of its format, in their order");
  return success(llvm::all_of(
      views, [&](ViewAttr view) { return succeeded(verifyView(op, view)); }));
}
