//===- Activations.cpp - The activations as scalar ops --------------------===//
//
// Each op has a statement of its own, since C++ leaves the order of arguments
// open and the IR should not depend on the compiler.
//
//===----------------------------------------------------------------------===//

#include "Activations.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::importer;
using moert::model::Activation;

Value importer::constant(ImplicitLocOpBuilder &b, double value) {
  return arith::ConstantOp::create(b, b.getF32FloatAttr(float(value)));
}

Value importer::plus(ImplicitLocOpBuilder &b, Value x, double addend) {
  return arith::AddFOp::create(b, x, constant(b, addend));
}

Value importer::times(ImplicitLocOpBuilder &b, Value x, double factor) {
  return arith::MulFOp::create(b, x, constant(b, factor));
}

/// `x / (1 + exp(-x))`
static Value buildSilu(ImplicitLocOpBuilder &b, Value x) {
  Value negated = arith::NegFOp::create(b, x);
  Value power = math::ExpOp::create(b, negated);
  return arith::DivFOp::create(b, x, plus(b, power, 1));
}

/// `x / 2 * (1 + curve)`
static Value finishGelu(ImplicitLocOpBuilder &b, Value x, Value curve) {
  Value half = times(b, x, 0.5);
  return arith::MulFOp::create(b, half, plus(b, curve, 1));
}

static Value buildGelu(ImplicitLocOpBuilder &b, Value x) {
  return finishGelu(b, x, math::ErfOp::create(b, times(b, x, std::sqrt(0.5))));
}

/// The curve is `tanh(sqrt(2 / pi) * x * (1 + 0.044715 * x^2))`.
static Value buildTanhGelu(ImplicitLocOpBuilder &b, Value x) {
  Value square = arith::MulFOp::create(b, x, x);
  Value factor = plus(b, times(b, square, 0.044715), 1);
  Value cubic = arith::MulFOp::create(b, x, factor);
  Value argument = times(b, cubic, std::sqrt(2 / llvm::numbers::pi));
  return finishGelu(b, x, math::TanhOp::create(b, argument));
}

static Value buildRelu(ImplicitLocOpBuilder &b, Value x) {
  return arith::MaximumFOp::create(b, x, constant(b, 0));
}

static Value buildSquaredRelu(ImplicitLocOpBuilder &b, Value x) {
  Value positive = buildRelu(b, x);
  return arith::MulFOp::create(b, positive, positive);
}

static Value buildQuickGelu(ImplicitLocOpBuilder &b, Value x) {
  Value power = math::ExpOp::create(b, times(b, x, -1.702));
  return arith::DivFOp::create(b, x, plus(b, power, 1));
}

Value importer::sigmoid(ImplicitLocOpBuilder &b, Value x) {
  Value power = math::ExpOp::create(b, arith::NegFOp::create(b, x));
  Value divisor = plus(b, power, 1);
  return arith::DivFOp::create(b, constant(b, 1), divisor);
}

Value importer::limitSoftly(ImplicitLocOpBuilder &b, Value x, double limit) {
  return times(b, math::TanhOp::create(b, times(b, x, 1 / limit)), limit);
}

Value importer::buildSitu(ImplicitLocOpBuilder &b, Value x, double limit) {
  Value limited = limitSoftly(b, x, limit);
  return arith::MulFOp::create(b, limited, sigmoid(b, x));
}

moert::Result<Activation> importer::findActivation(StringRef name) {
  moert::model::Names known;
  for (auto [spelling, activation] : moert::model::listActivations())
    if (known.emplace_back(spelling) == name)
      return activation;
  return moert::fail("expected an activation of ", moert::model::join(known),
                     ", found ", name.str());
}

Value importer::activate(ImplicitLocOpBuilder &b, Activation activation,
                         Value x) {
  switch (activation) {
  case Activation::Gelu:
    return buildGelu(b, x);
  case Activation::TanhGelu:
    return buildTanhGelu(b, x);
  case Activation::QuickGelu:
    return buildQuickGelu(b, x);
  case Activation::Relu:
    return buildRelu(b, x);
  case Activation::SquaredRelu:
    return buildSquaredRelu(b, x);
  case Activation::Situ:
    return buildSitu(b, x, 1);
  case Activation::Silu:
    return buildSilu(b, x);
  }
  llvm_unreachable("unknown activation");
}
