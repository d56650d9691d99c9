//===- moe-opt.cpp - Runs passes on the moe and tile dialects -------------===//

#include "MoeDialect/Transforms/Passes.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  mlir::moe::registerDialects(registry);
  mlir::moe::registerPassesAndPipelines();
  return mlir::asMainReturnCode(mlir::MlirOptMain(
      argc, argv, "Runs passes on Mixture-of-Experts layers\n", registry));
}
