//===- ScalarProgram.cpp - The body of a moe.map --------------------------===//

#include "ScalarProgram.h"

#include "MoeRuntime/ThreadPool.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/ADT/StringMap.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe::reference;
using moert::Result;

/// IEEE 754's maximum: NaN spreads, and +0 is above -0.
static double maximum(double a, double b) {
  if (std::isnan(a) || std::isnan(b))
    return a + b;
  return a > b || (a == b && std::signbit(b)) ? a : b;
}

static bool compare(double a, double b, arith::CmpFPredicate predicate) {
  return arith::applyCmpPredicate(predicate, APFloat(a), APFloat(b));
}

/// Every function takes three operands and ignores those it has no use for.
static ScalarProgram::Function findFunction(StringRef name) {
#define MOE_FORMULA(expression)                                                \
  [](double a, double b, double c) -> double { return (expression); }
  static const llvm::StringMap<ScalarProgram::Function> functions = {
      {"arith.addf", MOE_FORMULA(a + b)},
      {"arith.subf", MOE_FORMULA(a - b)},
      {"arith.mulf", MOE_FORMULA((a * b))},
      {"arith.divf", MOE_FORMULA(a / b)},
      {"arith.negf", MOE_FORMULA(-a)},
      {"arith.maximumf", MOE_FORMULA(maximum(a, b))},
      {"arith.minimumf", MOE_FORMULA(-maximum(-a, -b))},
      {"arith.maxnumf", MOE_FORMULA(std::fmax(a, b))},
      {"arith.minnumf", MOE_FORMULA(std::fmin(a, b))},
      {"arith.cmpf", MOE_FORMULA(compare(a, b, arith::CmpFPredicate(int(c))))},
      {"arith.select", MOE_FORMULA(a != 0 ? b : c)},
      {"arith.andi", MOE_FORMULA(a != 0 && b != 0)},
      {"arith.ori", MOE_FORMULA(a != 0 || b != 0)},
      {"arith.xori", MOE_FORMULA(a != b)},
      {"math.absf", MOE_FORMULA(std::fabs(a))},
      {"math.ceil", MOE_FORMULA(std::ceil(a))},
      {"math.copysign", MOE_FORMULA(std::copysign(a, b))},
      {"math.erf", MOE_FORMULA(std::erf(a))},
      {"math.exp", MOE_FORMULA(std::exp(a))},
      {"math.expm1", MOE_FORMULA(std::expm1(a))},
      {"math.floor", MOE_FORMULA(std::floor(a))},
      {"math.fma", MOE_FORMULA(std::fma(a, b, c))},
      {"math.log", MOE_FORMULA(std::log(a))},
      {"math.log1p", MOE_FORMULA(std::log1p(a))},
      {"math.rsqrt", MOE_FORMULA(1 / std::sqrt(a))},
      {"math.sqrt", MOE_FORMULA(std::sqrt(a))},
      {"math.tanh", MOE_FORMULA(std::tanh(a))}};
#undef MOE_FORMULA
  return functions.lookup(name);
}

static std::optional<double> getConstant(Operation &op) {
  auto constant = dyn_cast<arith::ConstantOp>(op);
  if (!constant)
    return std::nullopt;
  if (auto number = dyn_cast<FloatAttr>(constant.getValue()))
    return number.getValueAsDouble();
  if (auto flag = dyn_cast<BoolAttr>(constant.getValue()))
    return flag.getValue();
  return std::nullopt;
}

size_t ScalarProgram::addRegister(double value) {
  initialRegisters.push_back(value);
  return initialRegisters.size() - 1;
}

Result<ScalarProgram> ScalarProgram::compile(Block &body) {
  ScalarProgram program;
  DenseMap<Value, size_t> registerOf;
  for (Value argument : body.getArguments())
    registerOf[argument] = program.addRegister(0);
  for (Operation &op : body.without_terminator()) {
    if (std::optional<double> constant = getConstant(op)) {
      registerOf[op.getResult(0)] = program.addRegister(*constant);
      continue;
    }
    StringRef name = op.getName().getStringRef();
    Instruction instruction{findFunction(name), {}, program.addRegister(0)};
    if (!instruction.function)
      return moert::fail("the reference cannot evaluate '", name.str(), "'");
    for (auto [index, operand] : llvm::enumerate(op.getOperands()))
      instruction.operands[index] = registerOf.at(operand);
    if (auto comparison = dyn_cast<arith::CmpFOp>(op))
      instruction.operands[2] =
          program.addRegister(int(comparison.getPredicate()));
    registerOf[op.getResult(0)] = instruction.result;
    program.instructions.push_back(instruction);
  }
  program.resultRegister = registerOf.at(body.getTerminator()->getOperand(0));
  return program;
}

Matrix ScalarProgram::apply(ArrayRef<const Matrix *> inputs,
                            int64_t width) const {
  Matrix result(inputs.front()->numRows, width);
  // No row can fail.
  (void)moert::parallelFor(result.numRows, [&](int64_t row) {
    std::vector<double> registers = initialRegisters;
    for (int64_t n = 0; n < width; ++n) {
      for (size_t i = 0; i < inputs.size(); ++i)
        registers[i] = (*inputs[i])[row][inputs[i]->width == 1 ? 0 : n];
      for (const Instruction &step : instructions) {
        auto [a, b, c] = step.operands;
        registers[step.result] =
            step.function(registers[a], registers[b], registers[c]);
      }
      result[row][n] = registers[resultRegister];
    }
    return moert::Status();
  });
  return result;
}
