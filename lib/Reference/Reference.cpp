//===- Reference.cpp - A layer evaluated by its formulas ------------------===//

#include "MoeDialect/Reference/Reference.h"

#include "Interpreter.h"

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::reference;

moert::Result<ReferenceResult>
moe::runReference(ModuleOp module, const moert::TensorSource &weights,
                  ArrayRef<float> input, int64_t numTokens) {
  MOE_ASSIGN(Signature signature, getSignature(module, input, numTokens));
  Interpreter interpreter(signature.input, signature.output, weights);
  ReferenceResult result;
  result.output.reserve(numTokens * getWidth(signature.output.getType()));
  int64_t batch = interpreter.getMaxBatch();
  for (int64_t first = 0; first < numTokens; first += batch) {
    MOE_TRY(interpreter.run(input, first, std::min(batch, numTokens - first)));
    llvm::append_range(result.output, interpreter.get(signature.output).values);
    llvm::append_range(result.nearTie, interpreter.getNearTies());
  }
  return result;
}
