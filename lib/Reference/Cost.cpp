//===- Cost.cpp - The work that a forward cannot avoid --------------------===//

#include "Gemm.h"
#include "Interpreter.h"
#include "MoeDialect/Reference/Reference.h"
#include "llvm/ADT/BitVector.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::reference;
using moert::Result;

namespace {

/// What the routing sends through one `moe.dispatch`.
class Traffic {
public:
  Traffic(DispatchOp dispatch, int64_t numTokens)
      : reached(dispatch.getRows().getType().getNumGroups()),
        numRows(numTokens * getWidth(dispatch.getIds().getType())) {
    auto route = dispatch.getIds().getDefiningOp<RouteOp>();
    mayDrop = !route || route.getGiven() || dispatch.getLimit();
    numReachable = std::min<int64_t>(
        reached.size(),
        route ? getWidth(route.getLogits().getType()) : kMaxExperts);
  }

  void record(const Matrix &ids) {
    for (double id : ids.values) {
      if (id >= 0 && id < reached.size())
        reached.set(unsigned(id));
      else
        --numRows;
    }
  }

  /// Whether the remaining tokens can change nothing.
  bool isSettled() const { return !mayDrop && reached.count() == numReachable; }

  /// The experts that get a row.
  llvm::BitVector reached;
  /// Every choice, less those seen to have no group.
  int64_t numRows;

private:
  bool mayDrop;
  int64_t numReachable;
};

using TrafficByPlan = DenseMap<Value, Traffic>;

} // namespace

static Result<TrafficByPlan> measureTraffic(Block &body,
                                            ArrayRef<Operation *> ops,
                                            const moert::TensorSource &weights,
                                            const ReferenceTensors &inputs,
                                            int64_t numTokens) {
  TrafficByPlan traffic;
  SmallVector<Value> ids;
  for (Operation *op : ops) {
    if (auto dispatch = dyn_cast<DispatchOp>(op)) {
      traffic.try_emplace(dispatch.getPlan(), dispatch, numTokens);
      ids.push_back(dispatch.getIds());
    }
  }
  Interpreter interpreter(body, ids, weights);
  int64_t batch = std::min<int64_t>(64, interpreter.getMaxBatch());
  auto isSettled = [](auto &entry) { return entry.second.isSettled(); };
  for (int64_t first = 0;
       first < numTokens && !llvm::all_of(traffic, isSettled); first += batch) {
    MOE_TRY(interpreter.run(inputs, first, std::min(batch, numTokens - first)));
    for (auto &[plan, seen] : traffic)
      seen.record(interpreter.get(plan.getDefiningOp<DispatchOp>().getIds()));
  }
  return traffic;
}

Result<LayerCost> moe::measureCost(ModuleOp module,
                                   const moert::TensorSource &weights,
                                   const ReferenceTensors &inputs,
                                   int64_t numTokens) {
  MOE_ASSIGN(Block * body, getBody(module, inputs, numTokens));
  SmallVector<Value> outputs = body->getTerminator()->getOperands();
  SmallVector<Operation *> ops = getNeededOps(*body, outputs);
  MOE_ASSIGN(TrafficByPlan traffic,
             measureTraffic(*body, ops, weights, inputs, numTokens));

  LayerCost cost{};
  for (ValueRange ports :
       {ValueRange(body->getArguments()), ValueRange(outputs)})
    for (Value port : ports)
      cost.bytes += numTokens * getRowBytes(port);
  // A matrix that two GEMMs use need only be fetched once.
  DenseSet<std::pair<Attribute, unsigned>> fetched;
  auto addGemm = [&](auto op, int64_t numRows, const llvm::BitVector &experts) {
    WeightReader weight(op, op.getWeightAttr(), weights);
    double flops = 2.0 * numRows * weight.getNumRows() * weight.getWidth();
    cost.flops += flops;
    if (lookupWeight(op, op.getWeightAttr()).getInputs())
      cost.narrowFlops += flops;
    for (unsigned expert : experts.set_bits())
      if (fetched.insert({op.getWeightAttr(), expert}).second)
        cost.bytes += weight.getMatrixBytes();
  };
  for (Operation *op : ops) {
    if (auto linear = dyn_cast<LinearOp>(op)) {
      addGemm(linear, numTokens, llvm::BitVector(1, numTokens > 0));
    } else if (auto gemm = dyn_cast<ExpertGemmOp>(op)) {
      const Traffic &seen = traffic.at(gemm.getPlan());
      addGemm(gemm, seen.numRows, seen.reached);
    }
  }
  return cost;
}
