//===- ScalarProgram.h - The body of a moe.map ------------------*- C++ -*-===//

#ifndef MOE_REFERENCE_SCALARPROGRAM_H
#define MOE_REFERENCE_SCALARPROGRAM_H

#include "Matrix.h"
#include "MoeRuntime/Result.h"
#include "mlir/IR/Block.h"

#include <array>

namespace mlir::moe::reference {

/// A scalar body as instructions on registers. An i1 is held as 0 or 1.
class ScalarProgram {
public:
  using Function = double (*)(double, double, double);

  static moert::Result<ScalarProgram> compile(Block &body);

  /// Runs on every element. An input of width 1 is repeated along the row.
  Matrix apply(ArrayRef<const Matrix *> inputs, int64_t width) const;

private:
  struct Instruction {
    Function function;
    std::array<size_t, 3> operands;
    size_t result;
  };

  size_t addRegister(double value);

  /// The arguments come first; constants are filled in.
  std::vector<double> initialRegisters;
  std::vector<Instruction> instructions;
  size_t resultRegister = 0;
};

} // namespace mlir::moe::reference

#endif // MOE_REFERENCE_SCALARPROGRAM_H
