//===- Interpreter.h - Evaluating the logical ops ---------------*- C++ -*-===//

#ifndef MOE_REFERENCE_INTERPRETER_H
#define MOE_REFERENCE_INTERPRETER_H

#include "Matrix.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeDialect/Reference/Reference.h"

#include <random>

namespace mlir::moe::reference {

/// The body of the module's one function. Fails unless that is made of logical
/// ops alone, and `inputs` hold `numTokens` tokens for each of its arguments.
moert::Result<Block *> getBody(ModuleOp module, const ReferenceTensors &inputs,
                               int64_t numTokens);

/// The ops of `block` that `values` depend on, in order.
SmallVector<Operation *> getNeededOps(Block &block, ArrayRef<Value> values);

/// Computes chosen values of a function, for one batch of tokens at a time.
/// No op mixes tokens, so how they are batched changes no result.
class Interpreter {
public:
  Interpreter(Block &body, ArrayRef<Value> wanted,
              const moert::TensorSource &source,
              Perturbation perturbation = {});

  /// The most tokens whose values fit in a modest amount of memory, beside the
  /// size of the weights.
  int64_t getMaxBatch() const;

  /// Replaces the previous batch by `count` tokens from token `first` on.
  moert::Status run(const ReferenceTensors &inputs, int64_t first,
                    int64_t count);

  /// Ids are held as doubles too.
  const Matrix &get(Value value) const { return matrices.at(value); }
  const std::vector<int> &getNearTies() const { return nearTies; }

private:
  void addNoise(Matrix &matrix);
  moert::Result<std::vector<double>> measureTerms(Value logits) const;
  moert::Status evaluate(LinearOp op);
  moert::Status evaluate(RouteOp op);
  moert::Status evaluate(DispatchOp op);
  moert::Status evaluate(ExpertGemmOp op);
  moert::Status evaluate(MapOp op);
  moert::Status evaluate(CombineOp op);
  moert::Status evaluate(BroadcastOp op);
  moert::Status evaluate(SpreadOp op);
  moert::Status evaluate(MeanSquareOp op);
  moert::Status evaluate(WeightSumOp op);
  moert::Status evaluate(LookupOp op);

  Block &body;
  const moert::TensorSource &source;
  SmallVector<Operation *> ops;
  DenseMap<Value, Matrix> matrices;
  DenseMap<Value, RowsByExpert> plans;
  std::vector<int> nearTies;
  Perturbation perturbation;
  /// The ops whose results get noise.
  DenseSet<Operation *> noisy;
  std::mt19937_64 random;
};

} // namespace mlir::moe::reference

#endif // MOE_REFERENCE_INTERPRETER_H
