//===- Activations.h - The values of hidden_act -----------------*- C++ -*-===//

#ifndef MOE_IMPORT_ACTIVATIONS_H
#define MOE_IMPORT_ACTIVATIONS_H

#include "MoeDialect/Import/Import.h"
#include "Runtime/Model/Settings.h"
#include "mlir/IR/Builders.h"

namespace mlir::moe::importer {

/// By any name that a configuration may have for it.
moert::Result<moert::model::Activation> findActivation(StringRef name);

/// Emits the function of one f32 value.
Value activate(ImplicitLocOpBuilder &b, moert::model::Activation activation,
               Value x);

/// Refuses an unknown op, and an operand that is no earlier value.
moert::Status checkFunction(const ScalarFunction &function,
                            int64_t numArguments);

/// Emits a function that has been checked.
Value applyFunction(ImplicitLocOpBuilder &b, const ScalarFunction &function,
                    ValueRange arguments);

Value sigmoid(ImplicitLocOpBuilder &b, Value x);
/// `limit * tanh(x / limit)`, and that times the sigmoid of `x`.
Value limitSoftly(ImplicitLocOpBuilder &b, Value x, double limit);
Value buildSitu(ImplicitLocOpBuilder &b, Value x, double limit);

Value constant(ImplicitLocOpBuilder &b, double value);
Value plus(ImplicitLocOpBuilder &b, Value x, double addend);
Value times(ImplicitLocOpBuilder &b, Value x, double factor);

} // namespace mlir::moe::importer

#endif // MOE_IMPORT_ACTIVATIONS_H
