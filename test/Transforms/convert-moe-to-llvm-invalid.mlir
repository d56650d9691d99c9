// RUN: moe-opt %s --convert-moe-to-llvm --split-input-file --verify-diagnostics

// expected-error @below {{failed to legalize operation 'moe.weight'}}
moe.weight @w : tensor<4x4xf32>
