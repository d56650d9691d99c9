//===- LayerBuilder.h - The function of a layer -----------------*- C++ -*-===//

#ifndef IMPORT_LAYERBUILDER_H
#define IMPORT_LAYERBUILDER_H

#include "Steps.h"

namespace mlir::moe::importer {

/// What a layer holds follows from the weights that have been declared.
class LayerBuilder {
public:
  LayerBuilder(ImplicitLocOpBuilder &b, ModuleOp module,
               const Settings &settings, Type element,
               const StackedExperts &stacked)
      : b(b), symbols(module), settings(settings), element(element),
        stacked(stacked) {}

  void buildFunction();

private:
  /// A GEMM's result, and what is still to be added to it.
  struct Projection {
    Value gemm;
    Value bias;
  };
  struct Routing {
    Value ids;
    Value weights;
    /// Those of the shared experts, if they are scored.
    SmallVector<Value> sharedWeights{};
  };
  /// Gives the element of an input of the map under construction.
  using Read = function_ref<Value(Value)>;

  FlatSymbolRefAttr find(const Twine &name) {
    auto weight = symbols.lookup<WeightOp>(name.str());
    return weight ? FlatSymbolRefAttr::get(weight) : nullptr;
  }
  /// Rows if there is a `plan`.
  Type getType(int64_t width, Type of, Value plan = {}) {
    if (plan)
      return b.getType<RowsType>(settings.numExperts, width, of);
    return RankedTensorType::get({ShapedType::kDynamic, width}, of);
  }

  Value buildMap(Type type, function_ref<Value(Read)> body);
  Value broadcast(const Twine &name, int64_t width, Value plan = {});
  Projection project(const Twine &name, Value input, Value plan = {},
                     Type result = {});
  Value readSum(Read read, const Projection &projection, Value factor = {});
  Value finish(const Projection &projection);
  Value normalise(Value input, StringRef scales, double factor = 1);
  Value addArgument(StringRef name, Type type);

  Value buildHiddenValue(ValueRange sums, float limit);
  Projection buildMlp(const Twine &prefix, Value input, Value plan = {},
                      Value inputWeights = {});
  Projection buildRoutedExperts(const Routing &routing);
  Value buildResult(const Routing &routing);

  Value buildRouterMlp(Value input);
  Value buildLogits();
  RouteOp buildRoute();
  void scoreShared(Routing &routing);
  Routing buildRouting();

  ImplicitLocOpBuilder &b;
  SymbolTable symbols;
  const Settings &settings;
  Type element;
  const StackedExperts &stacked;
  Value tokens;
  /// By what they are of.
  DenseMap<Value, Value> meanSquares;
  /// What a router that is an MLP leaves to the next layer's.
  Value nextState;
};

} // namespace mlir::moe::importer

#endif // IMPORT_LAYERBUILDER_H
