//===- Interpreter.cpp - Evaluating the logical ops -----------------------===//
//
// Inserting into `matrices` moves its entries, so an op stores its results only
// once it has finished with its operands.
//
//===----------------------------------------------------------------------===//

#include "Interpreter.h"

#include "Gemm.h"
#include "MoeRuntime/ThreadPool.h"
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

Result<Block *> reference::getBody(ModuleOp module,
                                   const ReferenceTensors &inputs,
                                   int64_t numTokens) {
  auto functions = module.getOps<func::FuncOp>();
  if (!llvm::hasSingleElement(functions) ||
      !(*functions.begin()).getBody().hasOneBlock())
    return fail("the reference needs a module with one function of one block");
  Block &body = (*functions.begin()).front();
  for (Operation &op : body)
    if (!isa<LinearOp, RouteOp, DispatchOp, ExpertGemmOp, MapOp, CombineOp,
             BroadcastOp, SpreadOp, MeanSquareOp, WeightSumOp, LookupOp,
             func::ReturnOp>(op))
      return fail("the reference cannot evaluate '",
                  op.getName().getStringRef().str(), "'");
  auto fits = [&](Type type, const std::vector<double> &values) {
    return hasTokenShape(type) &&
           int64_t(values.size()) == numTokens * getWidth(type);
  };
  if (!llvm::equal(body.getArgumentTypes(), inputs, fits))
    return fail("expected ", numTokens,
                " tokens for each argument of the layer");
  return &body;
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
    if (isa<DispatchOp, RouteOp, LookupOp>(op))
      continue;
    auto type = cast<FloatType>(getElementType(op->getResult(0).getType()));
    error = std::max(error, std::ldexp(1, -int(type.getFPMantissaWidth())));
  }
  return error;
}

// NOLINTNEXTLINE(bugprone-random-generator-seed): a verdict must repeat.
Interpreter::Interpreter(Block &body, ArrayRef<Value> wanted,
                         const moert::TensorSource &source,
                         Perturbation perturbation)
    : body(body), source(source), ops(getNeededOps(body, wanted)),
      perturbation(perturbation) {
  if (perturbation.noise == 0)
    return;
  SmallVector<Value> routing;
  for (Operation *op : ops)
    if (isa<RouteOp, LookupOp>(op))
      routing.push_back(op->getResult(0));
  noisy.insert_range(ops);
  for (Operation *op : getNeededOps(body, routing))
    noisy.erase(op);
}

int64_t Interpreter::getMaxBatch() const {
  // Every batch decodes the weights anew, so large ones get large batches.
  constexpr int64_t kLeastBytes = int64_t{128} << 20;
  constexpr int64_t kMostBytes = int64_t{2} << 30;
  int64_t numWeights = 0;
  int64_t topK = 1;
  int64_t valuesPerToken = getWidth(body.getArgument(0).getType());
  for (Operation *op : ops) {
    Value result = op->getResult(0);
    int64_t width = getWidth(result.getType());
    auto rows = dyn_cast<RowsType>(result.getType());
    auto dispatch = dyn_cast<DispatchOp>(op);
    if (dispatch)
      topK = std::max(topK, getWidth(dispatch.getIds().getType()));
    valuesPerToken += width * (rows && !dispatch ? topK : 1);
    if (auto gemm = dyn_cast<ExpertGemmOp>(op))
      numWeights +=
          rows.getNumGroups() * width * getWidth(gemm.getRows().getType());
  }
  int64_t bytes = std::clamp(numWeights, kLeastBytes, kMostBytes);
  return std::max<int64_t>(1, bytes / (valuesPerToken * sizeof(double)));
}

void Interpreter::addNoise(Matrix &matrix) {
  double reach = std::sqrt(3.0) * perturbation.noise;
  std::uniform_real_distribution<double> factor(1 - reach, 1 + reach);
  for (double &value : matrix.values)
    value *= factor(random);
}

Status Interpreter::run(const ReferenceTensors &inputs, int64_t first,
                        int64_t count) {
  matrices.clear();
  plans.clear();
  nearTies.assign(count, 0);
  for (auto [argument, values] : llvm::zip(body.getArguments(), inputs)) {
    Matrix batch(count, getWidth(argument.getType()));
    std::copy_n(values.data() + first * batch.width, count * batch.width,
                batch[0]);
    matrices[argument] = std::move(batch);
  }
  for (Operation *op : ops) {
    Status status =
        TypeSwitch<Operation *, Status>(op)
            .Case<LinearOp, RouteOp, DispatchOp, ExpertGemmOp, MapOp, CombineOp,
                  BroadcastOp, SpreadOp, MeanSquareOp, WeightSumOp, LookupOp>(
                [&](auto typed) { return evaluate(typed); });
    MOE_TRY(status);
    if (noisy.contains(op))
      addNoise(matrices[op->getResult(0)]);
  }
  return {};
}

Status Interpreter::evaluate(LinearOp op) {
  Matrix tokens = get(op.getInput());
  // The routing may read the same tokens, and so have kept them exact.
  if (noisy.contains(op) && !noisy.contains(op.getInput().getDefiningOp()))
    addNoise(tokens);
  RowsByExpert all(1, std::vector<int64_t>(tokens.numRows));
  std::iota(all[0].begin(), all[0].end(), 0);
  WeightReader weight(op, op.getWeightAttr(), source);
  MOE_ASSIGN(matrices[op.getResult()], multiply(tokens, all, weight));
  return {};
}

/// For each token, the typical L2 norm of the terms that one of its logits adds
/// up. It is 0 unless a GEMM gives the logits, through any maps.
Result<std::vector<double>> Interpreter::measureTerms(Value logits) const {
  while (auto map = logits.getDefiningOp<MapOp>())
    logits = map.getInputs()[0];
  std::vector<double> norms(nearTies.size());
  auto linear = logits.getDefiningOp<LinearOp>();
  if (!linear)
    return norms;
  WeightReader reader(linear, linear.getWeightAttr(), source);
  MOE_ASSIGN(Matrix weights, reader.read(0, 0, reader.getNumRows()));
  // The mean over the experts takes one pass over each token.
  std::vector<double> squares(weights.width);
  for (auto [index, weight] : llvm::enumerate(weights.values))
    squares[index % weights.width] += weight * weight / double(weights.numRows);
  const Matrix &tokens = get(linear.getInput());
  for (auto [token, norm] : llvm::enumerate(norms)) {
    for (auto [i, square] : llvm::enumerate(squares))
      norm += tokens[token][i] * tokens[token][i] * square;
    norm = std::isfinite(norm) ? std::sqrt(norm) : 0;
  }
  return norms;
}

/// Whether a result depends on the order of the choices. A sum with the
/// router's own weights does not.
static bool dependsOnOrder(RouteOp route) {
  auto depends = [&](Operation *user) {
    if (auto combine = dyn_cast<CombineOp>(user))
      return combine.getApart() || (combine.getWeights() &&
                                    combine.getWeights() != route.getWeights());
    return isa<SpreadOp>(user) && user->getOperand(0) != route.getWeights();
  };
  return llvm::any_of(route.getIds().getUsers(), [&](Operation *user) {
    auto dispatch = dyn_cast<DispatchOp>(user);
    return dispatch && llvm::any_of(dispatch.getPlan().getUsers(), depends);
  });
}

Status Interpreter::evaluate(RouteOp op) {
  const Matrix &logits = get(op.getLogits());
  Matrix bias;
  Matrix scales;
  for (auto [name, values] : {std::pair(op.getBiasAttr(), &bias),
                              {op.getExpertScaleAttr(), &scales}}) {
    if (!name)
      continue;
    MOE_ASSIGN(*values,
               WeightReader(op, name, source).read(0, 0, logits.width));
  }
  double logitError = getLogitError(op.getLogits());
  MOE_ASSIGN(std::vector<double> termNorms, measureTerms(op.getLogits()));
  bool countsOrder = dependsOnOrder(op);
  Matrix ids(logits.numRows, op.getTopK());
  Matrix weights(logits.numRows, op.getTopK());
  for (int64_t token = 0; token < logits.numRows; ++token) {
    ArrayRef<double> given;
    if (op.getGiven())
      given = ArrayRef(get(op.getGiven())[token], ids.width);
    Choices choices =
        routeToken(op,
                   {ArrayRef(logits[token], logits.width), bias.values,
                    scales.values, given, countsOrder},
                   {logitError, termNorms[token],
                    perturbation.breaksNearTies ? &random : nullptr});
    llvm::copy(choices.ids, ids[token]);
    llvm::copy(choices.weights, weights[token]);
    nearTies[token] += choices.numNearTies;
  }
  matrices[op.getIds()] = std::move(ids);
  matrices[op.getWeights()] = std::move(weights);
  return {};
}

Status Interpreter::evaluate(DispatchOp op) {
  const Matrix &ids = get(op.getIds());
  Matrix rows = get(op.getTokens());
  rows.numCopies = ids.width;
  rows.numRows *= ids.width;
  RowsByExpert plan(op.getRows().getType().getNumGroups());
  const size_t limit =
      std::min(plan.size(), op.getLimit().value_or(plan.size()));
  for (int64_t row = 0; row < rows.numRows; ++row) {
    auto expert = static_cast<size_t>(static_cast<int64_t>(ids.values[row]));
    if (expert < limit)
      plan[expert].push_back(row);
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
  int64_t topK = getPlanShape(op.getPlan())->topK;
  std::vector<bool> exists(rows.numRows);
  for (const std::vector<int64_t> &group : plans.at(op.getPlan()))
    for (int64_t row : group)
      exists[row] = true;
  Matrix result(rows.numRows / topK, getWidth(op.getType()));
  MOE_TRY(moert::parallelFor(result.numRows, [&](int64_t token) {
    for (int64_t choice = 0; choice < topK; ++choice) {
      int64_t row = token * topK + choice;
      if (!exists[row])
        continue;
      double weight = op.getWeights() ? get(op.getWeights()).values[row] : 1;
      const double *from = rows[row];
      double *into = result[token] + (op.getApart() ? choice * rows.width : 0);
      for (int64_t n = 0; n < rows.width; ++n)
        into[n] += weight * from[n];
    }
    return Status();
  }));
  matrices[op.getResult()] = std::move(result);
  return {};
}

Status Interpreter::evaluate(BroadcastOp op) {
  auto numRows = static_cast<int64_t>(nearTies.size());
  RowsByExpert groups(1, std::vector<int64_t>(numRows));
  std::iota(groups[0].begin(), groups[0].end(), 0);
  if (isa<RowsType>(op.getType())) {
    groups = plans.at(op.getLike());
    numRows *= getPlanShape(op.getLike())->topK;
  }
  Matrix result(numRows, getWidth(op.getType()));
  WeightReader weight(op, op.getWeightAttr(), source);
  for (auto [expert, rows] : llvm::enumerate(groups)) {
    MOE_ASSIGN(Matrix column, weight.read(expert, 0, result.width));
    for (int64_t row : rows)
      llvm::copy(column.values, result[row]);
  }
  matrices[op.getResult()] = std::move(result);
  return {};
}

Status Interpreter::evaluate(SpreadOp op) {
  Matrix result = get(op.getValues());
  result.numRows *= std::exchange(result.width, 1);
  matrices[op.getResult()] = std::move(result);
  return {};
}

Status Interpreter::evaluate(MeanSquareOp op) {
  const Matrix &input = get(op.getInput());
  Matrix result(input.numRows, 1);
  for (auto [index, value] : llvm::enumerate(input.values))
    result.values[index / input.width] += value * value / double(input.width);
  matrices[op.getResult()] = std::move(result);
  return {};
}

Status Interpreter::evaluate(WeightSumOp op) {
  const Matrix &ids = get(op.getIds());
  Matrix result(ids.numRows, 1);
  for (auto [index, weight] : llvm::enumerate(get(op.getWeights()).values))
    if (ids.values[index] >= double(op.getFirst()))
      result.values[index / ids.width] += weight;
  matrices[op.getResult()] = std::move(result);
  return {};
}

Status Interpreter::evaluate(LookupOp op) {
  const Matrix &keys = get(op.getKeys());
  WeightReader table(op, op.getWeightAttr(), source);
  Matrix result(keys.numRows, getWidth(op.getType()));
  llvm::fill(result.values, -1);
  for (auto [index, key] : llvm::enumerate(keys.values)) {
    if (key < 0 || key >= double(table.getNumRows()))
      continue;
    MOE_ASSIGN(Matrix row, table.read(0, int64_t(key), 1));
    llvm::copy(row.values, &result.values[index * table.getWidth()]);
  }
  matrices[op.getResult()] = std::move(result);
  return {};
}
