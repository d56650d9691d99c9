//===- Interpreter.cpp - Evaluating the logical ops -----------------------===//
//
// Inserting into `matrices` moves its entries, so an op stores its results only
// once it has finished with its operands.
//
//===----------------------------------------------------------------------===//

#include "Interpreter.h"

#include "Products.h"
#include "Routing.h"
#include "ScalarProgram.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::reference;
using moert::fail;
using moert::Result;
using moert::Status;

static bool isFloatTokens(Type type) {
  return hasTokenShape(type) && isa<FloatType>(getElementType(type));
}

Result<Signature> reference::getSignature(ModuleOp module,
                                          ArrayRef<float> input,
                                          int64_t numTokens) {
  auto functions = module.getOps<func::FuncOp>();
  if (!llvm::hasSingleElement(functions))
    return fail("the reference needs a module with exactly one function");
  func::FuncOp function = *functions.begin();
  if (!function.getBody().hasOneBlock() || function.getNumArguments() != 1 ||
      function.getNumResults() != 1 ||
      !isFloatTokens(function.getArgumentTypes()[0]) ||
      !isFloatTokens(function.getResultTypes()[0]))
    return fail("the reference needs '", function.getName().str(),
                "' to be one block from a ?xH float tensor to a ?xN one");
  for (Operation &op : function.front())
    if (!isa<LinearOp, RouteOp, DispatchOp, ExpertGemmOp, MapOp, CombineOp,
             func::ReturnOp>(op))
      return fail("the reference cannot evaluate '",
                  op.getName().getStringRef().str(), "'");
  int64_t width = getWidth(function.getArgumentTypes()[0]);
  if (input.size() % width != 0 || int64_t(input.size() / width) != numTokens)
    return fail("expected ", numTokens, " tokens of width ", width, ", found ",
                input.size(), " values");
  return Signature{function.getArgument(0),
                   function.front().getTerminator()->getOperand(0)};
}

SmallVector<Operation *> reference::getNeededOps(Block &block,
                                                 ArrayRef<Value> values) {
  DenseSet<Value> needed(values.begin(), values.end());
  SmallVector<Operation *> ops;
  for (Operation &op : llvm::reverse(block)) {
    if (llvm::none_of(op.getResults(),
                      [&](Value result) { return needed.contains(result); }))
      continue;
    needed.insert(op.operand_begin(), op.operand_end());
    ops.push_back(&op);
  }
  std::reverse(ops.begin(), ops.end());
  return ops;
}

/// The relative error that a sound implementation may have in `logits`: that of
/// a long f32 sum, or of the coarsest value that they are computed from.
static double getLogitError(Value logits) {
  double error = 1e-5;
  for (Operation *op : getNeededOps(*logits.getParentBlock(), logits)) {
    // A dispatch only copies.
    if (isa<DispatchOp, RouteOp>(op))
      continue;
    auto type = cast<FloatType>(getElementType(op->getResult(0).getType()));
    error = std::max(error, std::ldexp(1, -int(type.getFPMantissaWidth())));
  }
  return error;
}

Interpreter::Interpreter(BlockArgument input, ArrayRef<Value> wanted,
                         const moert::TensorSource &source)
    : input(input), source(source),
      ops(getNeededOps(*input.getOwner(), wanted)) {}

int64_t Interpreter::getMaxBatch() const {
  constexpr int64_t kBudgetBytes = 128 << 20;
  int64_t valuesPerToken = getWidth(input.getType());
  for (Operation *op : ops) {
    Value result = op->getResult(0);
    Value plan = getPlanOf(result);
    valuesPerToken +=
        getWidth(result.getType()) * (plan ? getPlanShape(plan)->topK : 1);
  }
  return std::max<int64_t>(1, kBudgetBytes / (valuesPerToken * sizeof(double)));
}

Status Interpreter::run(ArrayRef<float> tokens, int64_t first, int64_t count) {
  matrices.clear();
  plans.clear();
  nearTies.assign(count, false);
  Matrix batch(count, getWidth(input.getType()));
  llvm::copy(tokens.slice(first * batch.width, count * batch.width), batch[0]);
  matrices[input] = std::move(batch);
  for (Operation *op : ops) {
    Status status =
        TypeSwitch<Operation *, Status>(op)
            .Case<LinearOp, RouteOp, DispatchOp, ExpertGemmOp, MapOp,
                  CombineOp>([&](auto typed) { return evaluate(typed); });
    MOE_TRY(status);
  }
  return {};
}

Status Interpreter::evaluate(LinearOp op) {
  const Matrix &tokens = get(op.getInput());
  RowsByExpert all(1, std::vector<int64_t>(tokens.numRows));
  std::iota(all[0].begin(), all[0].end(), 0);
  WeightReader weight(op, op.getWeightAttr(), source);
  MOE_ASSIGN(matrices[op.getResult()], multiply(tokens, all, weight));
  return {};
}

Status Interpreter::evaluate(RouteOp op) {
  const Matrix &logits = get(op.getLogits());
  Matrix bias;
  if (op.getBiasAttr()) {
    WeightReader weight(op, op.getBiasAttr(), source);
    MOE_ASSIGN(bias, weight.read(0, 0, logits.width));
  }
  double logitError = getLogitError(op.getLogits());
  Matrix ids(logits.numRows, op.getTopK());
  Matrix weights(logits.numRows, op.getTopK());
  for (int64_t token = 0; token < logits.numRows; ++token) {
    Choices choices = routeToken(op, ArrayRef(logits[token], logits.width),
                                 bias.values, logitError);
    llvm::copy(choices.ids, ids[token]);
    llvm::copy(choices.weights, weights[token]);
    if (choices.isNearTie)
      nearTies[token] = true;
  }
  matrices[op.getIds()] = std::move(ids);
  matrices[op.getWeights()] = std::move(weights);
  return {};
}

Status Interpreter::evaluate(DispatchOp op) {
  const Matrix &tokens = get(op.getTokens());
  const Matrix &ids = get(op.getIds());
  Matrix rows(ids.numRows * ids.width, tokens.width);
  RowsByExpert plan(op.getRows().getType().getNumGroups());
  for (int64_t row = 0; row < rows.numRows; ++row) {
    auto expert = static_cast<size_t>(ids.values[row]);
    if (expert >= plan.size())
      continue;
    plan[expert].push_back(row);
    std::copy_n(tokens[row / ids.width], tokens.width, rows[row]);
  }
  matrices[op.getRows()] = std::move(rows);
  plans[op.getPlan()] = std::move(plan);
  return {};
}

Status Interpreter::evaluate(ExpertGemmOp op) {
  WeightReader weight(op, op.getWeightAttr(), source);
  MOE_ASSIGN(matrices[op.getResult()],
             multiply(get(op.getRows()), plans.at(op.getPlan()), weight));
  return {};
}

Status Interpreter::evaluate(MapOp op) {
  MOE_ASSIGN(ScalarProgram program,
             ScalarProgram::compile(op.getBody().front()));
  SmallVector<const Matrix *> inputs;
  for (Value operand : op.getInputs())
    inputs.push_back(&get(operand));
  Matrix result = program.apply(inputs, getWidth(op.getType()));
  matrices[op.getResult()] = std::move(result);
  return {};
}

Status Interpreter::evaluate(CombineOp op) {
  const Matrix &rows = get(op.getRows());
  const Matrix &weights = get(op.getWeights());
  std::vector<bool> exists(rows.numRows);
  for (const std::vector<int64_t> &group : plans.at(op.getPlan()))
    for (int64_t row : group)
      exists[row] = true;
  Matrix result(weights.numRows, rows.width);
  for (int64_t row = 0; row < rows.numRows; ++row)
    if (exists[row])
      for (int64_t n = 0; n < rows.width; ++n)
        result[row / weights.width][n] += weights.values[row] * rows[row][n];
  matrices[op.getResult()] = std::move(result);
  return {};
}
