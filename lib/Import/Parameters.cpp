//===- Parameters.cpp - Weights in the caller's tensors -------------------===//

#include "MoeRuntime/ModuleImage.h"
#include "MoeRuntime/TensorFile.h"
#include "MoeTarget/ExpertNames.h"
#include "Steps.h"

#include "llvm/ADT/StringMap.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::DType;
using moert::fail;
using moert::Shape;
using moert::Status;
using moert::StoredTensor;

Shape importer::getStrides(const StoredTensor &tensor) {
  Shape strides(tensor.shape.size());
  int64_t count = 1;
  for (size_t i = strides.size(); i-- > 0; count *= tensor.shape[i])
    strides[i] = tensor.shape[i] == 1     ? 0
                 : tensor.strides.empty() ? count
                                          : tensor.strides[i];
  return strides;
}

Status importer::viewFloats(Weight &weight,
                            const moert::TensorCatalog &tensors) {
  if (moert::hasExpertMark(weight.source))
    return fail("'", tensors.getPath(),
                "' has a tensor for each expert, such as '", weight.source,
                "'; only stacked experts can be read in place");
  if (weight.isQuantised || (weight.format && !weight.isRepacked))
    return fail(
        "'", weight.source,
        "' is quantised while it is loaded, so it cannot be read in place");
  MOE_ASSIGN(StoredTensor stored, tensors.describe(weight.source));
  if (weight.role == Role::Table
          ? sizeOf(stored.type) < 4 || !isInteger(stored.type)
          : isInteger(stored.type) || stored.type == DType::F64)
    return fail("expected tensor '", weight.source, "' to hold ",
                weight.role == Role::Table ? "i32 or i64" : "bf16, f16 or f32",
                ", found ", nameOf(stored.type));
  if (!weight.format)
    weight.storedType = stored.type;

  // The two shapes differ in dimensions of size 1, and in whether the first two
  // are joined.
  Shape sizes, given;
  for (auto [size, stride] : llvm::zip(stored.shape, getStrides(stored)))
    if (size > 1) {
      sizes.push_back(size);
      given.push_back(stride);
    }
  Shape wanted = getTensorShape(weight);
  llvm::erase(wanted, 1);
  if (wanted.size() > sizes.size())
    given.insert(given.begin(), given[0] * wanted[1]);
  if (wanted.size() < sizes.size()) {
    if (given[0] != given[1] * sizes[1])
      return fail("expected the first two dimensions of tensor '",
                  weight.source, "' to be contiguous together");
    given.erase(given.begin());
  }
  View view{weight.source};
  auto next = given.begin();
  for (auto [index, size] : llvm::enumerate(getTensorShape(weight)))
    view.strides[index + (weight.shape.size() < 3)] = size > 1 ? *next++ : 0;
  if (weight.isTransposed)
    std::swap(view.strides[1], view.strides[2]);
  if (weight.numParts > 1) {
    view.firstRow =
        weight.part * (weight.isInterleaved ? 1 : weight.getPartRows());
    view.rowStep = weight.isInterleaved ? weight.numParts : 1;
  }
  weight.views = {view};
  return {};
}

/// Layers of one shape share a module, so its names are those of layer 0.
static moert::Result<ParameterOp> declare(OpBuilder &b, Location loc,
                                          const std::string &name,
                                          const moert::TensorCatalog &tensors) {
  MOE_ASSIGN(StoredTensor stored, tensors.describe(name));
  if (stored.shape.empty() || stored.shape.size() > 3)
    return fail("expected tensor '", name,
                "' to have 1 to 3 dimensions, found ",
                moert::formatShape(stored.shape));
  moert::Result<std::string> general = moert::renumberTensor(name, 0);
  return ParameterOp::create(
      b, loc, "parameter", general.ok() ? *general : name,
      getStridedType(stored.shape, importer::getElementType(b, stored.type),
                     getStrides(stored)));
}

Status importer::declareParameters(ModuleOp module, ArrayRef<Weight> weights,
                                   const moert::TensorCatalog &tensors) {
  SymbolTable symbols(module);
  OpBuilder b(module.getContext());
  Block::iterator place = module.getBody()->begin();
  llvm::StringMap<FlatSymbolRefAttr> declared;
  for (const Weight &weight : weights) {
    SmallVector<Attribute> views;
    for (const View &view : weight.views) {
      FlatSymbolRefAttr &name = declared[view.tensor];
      if (!name) {
        MOE_ASSIGN(ParameterOp op,
                   declare(b, module.getLoc(), view.tensor, tensors));
        op.setSymName(weight.symbol + "." +
                      std::string(moert::getName(view.plane)));
        name = FlatSymbolRefAttr::get(symbols.insert(op, place));
      }
      auto [expertStride, rowStride, columnStride] = view.strides;
      std::string fault;
      ScopedDiagnosticHandler handler(
          b.getContext(), [&](Diagnostic &found) { fault = found.str(); });
      views.push_back(ViewAttr::getChecked(
          [&] { return emitError(module.getLoc()); }, b.getContext(), name,
          view.plane, expertStride, rowStride, columnStride, view.firstRow,
          view.rowStep, view.rows, view.columns, view.width, view.isShuffled,
          view.addend));
      if (!views.back())
        return fail("cannot read tensor '", view.tensor, "': ", fault);
    }
    auto op = symbols.lookup<WeightOp>(weight.symbol);
    op.setViewsAttr(b.getArrayAttr(views));
    op.setRepacked(weight.isRepacked);
    op.setCompact(weight.isCompact);
  }
  return {};
}
