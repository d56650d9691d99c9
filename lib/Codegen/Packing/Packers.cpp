//===- Packers.cpp - The kernels that pack and unpack ---------------------===//

#include "Codegen/Packing/Packers.h"

#include "Codegen/Packing/Compressor.h"
#include "Codegen/Packing/Quantiser.h"
#include "llvm/ADT/MapVector.h"

#include <deque>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::packing;

bool packing::quantises(PackedWeightOp op) {
  WeightOp weight = op.getFirstWeight();
  return weight.getFormat() && !lookupParameter(op, weight.getView().getOf())
                                    .getBufferType()
                                    .getElementType()
                                    .isInteger();
}

static SmallVector<WeightOp> listWeights(PackedWeightOp op) {
  return llvm::map_to_vector(
      op.getWeights(), [&](Attribute name) { return lookupWeight(op, name); });
}

static SmallVector<Plane> listPlanes(PackedWeightOp op) {
  SmallVector<Plane> planes;
  for (ViewAttr view :
       op.getFirstWeight().getViewsAttr().getAsRange<ViewAttr>())
    if (!isInputScale(view.getPlane()))
      planes.push_back(view.getPlane());
  return planes;
}

void packing::emitPacking(TileBuilder &b, PackedWeightOp op) {
  if (quantises(op) || op.getLayout().getCompressed()) {
    StoredPlane source(b, listWeights(op), Plane::Values, op.describe().depth);
    return quantises(op) ? quantise(b, op, source) : compress(b, op, source);
  }
  for (Plane plane : listPlanes(op)) {
    PackedPlane packed(b, op, plane);
    StoredPlane stored(b, listWeights(op), plane, packed.numColumns);
    packed.fill([&](const Number &number, Val exists) {
      Val value = stored.read(number, exists);
      if (plane != Plane::Groups)
        return value;
      // A GEMM uses these as indices.
      return min(max(value, 0),
                 countGroups(packed.weight.depth, packed.weight.format->group) -
                     1);
    });
    if (plane == Plane::Scales &&
        packed.weight.layout.keepsPeaks(*packed.weight.format)) {
      StoredPlane values(b, listWeights(op), Plane::Values,
                         packed.weight.depth);
      packed.addPeaks([&](const Number &number, Val exists) {
        return values.read(number, exists);
      });
    }
  }
}

namespace {
/// The weights whose numbers may share the elements of a parameter.
struct Sharers {
  SmallVector<WeightOp> weights;
  SmallVector<std::pair<PackedPlane *, int64_t>> places;
};
} // namespace

void packing::emitUnpacking(TileBuilder &b, ArrayRef<PackedWeightOp> ops) {
  std::deque<PackedPlane> planes;
  llvm::MapVector<std::pair<Attribute, Type>, Sharers> all;
  for (PackedWeightOp op : ops) {
    for (Plane plane : listPlanes(op)) {
      PackedPlane &packed = planes.emplace_back(b, op, plane);
      for (auto [projection, weight] : llvm::enumerate(listWeights(op))) {
        Sharers &sharers =
            all[{weight.getView(plane).withFirstRow(0), weight.getType()}];
        sharers.weights.push_back(weight);
        sharers.places.emplace_back(&packed, projection);
      }
    }
  }
  for (Sharers &sharers : llvm::make_second_range(all)) {
    const PackedPlane &first = *sharers.places[0].first;
    StoredPlane(b, sharers.weights, first.plane, first.numColumns)
        .fill([&](int64_t index, Number number, Val exists) {
          auto [packed, projection] = sharers.places[index];
          number.projection = b.i32(projection);
          return packed->read(number, exists);
        });
  }
}
