//===- Model.h - The layer that the command line names ----------*- C++ -*-===//

#ifndef MOE_RUN_MODEL_H
#define MOE_RUN_MODEL_H

#include "MoeRuntime/Manifest.h"
#include "Options.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/SourceMgr.h"

namespace moerun {

struct Model {
  mlir::OwningOpRef<mlir::ModuleOp> module;
  std::unique_ptr<moert::TensorSource> weights;
  bool hasRandomWeights = false;
  moert::Manifest::Tokens input{};
  moert::Manifest::Tokens output{};
  /// The layer's own `moe.max_tokens`, or 0.
  int64_t maxTokens = 0;
};

/// `sources` keeps the text of a .mlir model, for diagnostics.
Result<Model> loadModel(mlir::MLIRContext &context, llvm::SourceMgr &sources,
                        const Options &options);

} // namespace moerun

#endif // MOE_RUN_MODEL_H
