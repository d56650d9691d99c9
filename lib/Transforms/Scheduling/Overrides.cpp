//===- Overrides.cpp - Schedule fields that the user forces ---------------===//

#include "Transforms/Scheduling/Overrides.h"

#include "MoeDialect/Moe/Schedule.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::moe;

LogicalResult moe::parseOverrides(StringRef text, Operation *layer,
                                  Overrides &overrides) {
  auto products = llvm::to_vector(layer->getRegion(0).getOps<FusedGemmOp>());
  llvm::erase_if(products, [](FusedGemmOp op) { return op.isDot(); });
  SmallVector<StringRef> entries;
  llvm::SplitString(text, entries, " ,");
  for (StringRef entry : entries) {
    auto refuse = [&] {
      return emitError(layer->getLoc(), "cannot force '") << entry << "': ";
    };
    auto [key, number] = entry.split('=');
    auto [label, field] =
        key.contains('.') ? key.rsplit('.') : std::pair(StringRef(), key);
    int32_t value = 0;
    if (!Schedule().findField(field) || number.getAsInteger(10, value) ||
        value < 0)
      return refuse() << "expected a field, '=' and a number; the fields are "
                      << llvm::join(Schedule::getFieldNames(), ", ");
    bool applied = false;
    SmallVector<std::string> labels;
    for (FusedGemmOp product : products) {
      labels.push_back(product.getLabel());
      if (label.empty() ? !product.getPlan() : label != labels.back())
        continue;
      overrides[labels.back()][field] = value;
      applied = true;
    }
    if (!applied)
      return refuse() << "no such product; the layer has "
                      << llvm::join(labels, ", ");
  }
  return success();
}
