// RUN: moe-opt %s --moe-pack-weights --split-input-file --verify-diagnostics

moe.weight @w : tensor<4x4xf32>
func.func @unscheduled(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  // expected-error @below {{has no schedule; run moe-select-schedule}}
  %y = moe.fused_gemm %x, [@w] : tensor<?x4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32):
    moe.yield %a
  }
  return %y : tensor<?x4xf32>
}
