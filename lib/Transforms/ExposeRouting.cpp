//===- ExposeRouting.cpp - Routing as arguments and results ---------------===//

#include "MoeDialect/Moe/Moe.h"
#include "MoeDialect/Transforms/Passes.h"
#include "Transforms/Layer.h"

namespace mlir::moe {
#define GEN_PASS_DEF_MOEEXPOSEROUTING
#include "MoeDialect/Transforms/Passes.h.inc"
} // namespace mlir::moe

using namespace mlir;
using namespace mlir::moe;

static DictionaryAttr makeName(MLIRContext *context, StringRef name) {
  return DictionaryAttr::get(
      context, {NamedAttribute(kNameAttrName, StringAttr::get(context, name))});
}

static Value addArgument(func::FuncOp layer, StringRef name, Type type) {
  unsigned index = layer.getNumArguments();
  (void)layer.insertArgument(index, type, makeName(layer.getContext(), name),
                             layer.getLoc());
  return layer.getArgument(index);
}

namespace {
struct ExposeRouting : moe::impl::MoeExposeRoutingBase<ExposeRouting> {
  using Base::Base;

  LogicalResult expose(func::FuncOp layer) {
    if (!llvm::hasSingleElement(layer.getOps<RouteOp>()))
      return emitError(layer.getLoc(),
                       "expected one moe.route, to expose its routing");
    RouteOp route = *layer.getOps<RouteOp>().begin();
    if (giveWeights && !giveIds)
      return emitError(layer.getLoc(), "expected ids to be given with weights");
    if (giveIds)
      route.getGivenMutable().assign(
          addArgument(layer, "topk_ids", route.getIds().getType()));
    if (giveWeights) {
      route.getIds().replaceAllUsesWith(route.getGiven());
      route.getWeights().replaceAllUsesWith(
          addArgument(layer, "topk_weights", route.getWeights().getType()));
    }

    llvm::StringMap<Value> values{{"router_logits", route.getLogits()}};
    if (!giveWeights) {
      values["topk_ids"] = route.getIds();
      values["topk_weights"] = route.getWeights();
    }
    for (const std::string &name : outputs) {
      Value value = values.lookup(name);
      if (!value)
        return emitError(layer.getLoc(), "cannot output '")
               << name
               << "': expected router_logits, or topk_ids or topk_weights "
                  "unless both are given";
      Operation *end = layer.front().getTerminator();
      (void)layer.insertResult(end->getNumOperands(), value.getType(),
                               makeName(&getContext(), name));
      end->insertOperands(end->getNumOperands(), value);
    }
    eraseUnusedOps(layer.front());
    return verifyLayerFunction(layer);
  }

  void runOnOperation() override {
    func::FuncOp layer = findLayerFunction(getOperation());
    if (!layer || failed(expose(layer)))
      signalPassFailure();
  }
};
} // namespace
