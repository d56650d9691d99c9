// RUN: moe-opt %s --convert-moe-to-tile --split-input-file --verify-diagnostics

// expected-error @below {{expected moe.max_tokens; run moe-select-schedule}}
func.func @unbounded(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = moe.map (%a = %x) : tensor<?x4xf32> -> tensor<?x4xf32> {
    moe.yield %a
  }
  return %y : tensor<?x4xf32>
}

// -----

moe.weight @w : tensor<4x4xf32>
func.func @unfused(%x: tensor<?x4xf32>) -> tensor<?x4xf32> attributes {moe.max_tokens = 8} {
  // expected-error @below {{must be fused first; run moe-fuse}}
  %y = moe.linear %x, @w : tensor<?x4xf32> -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

moe.weight @w : tensor<4x4xf32>
func.func @unscheduled(%x: tensor<?x4xf32>) -> tensor<?x4xf32> attributes {moe.max_tokens = 8} {
  // expected-error @below {{needs a schedule and packed weights}}
  %y = moe.fused_gemm %x, [@w] : tensor<?x4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32):
    moe.yield %a
  }
  return %y : tensor<?x4xf32>
}

// -----

moe.weight @w : tensor<4x4xf32>
moe.packed_weight @p = [@w, @w] layout <rows = 4, depth = 1, interleave = 2>
func.func @odd_columns(%x: tensor<?x4xf32>) -> tensor<?x4xf32> attributes {moe.max_tokens = 8} {
  // expected-error @below {{expected its projections to share the columns evenly}}
  %y = moe.fused_gemm %x, [@w, @w] schedule <unit = fma, rows = 8, step = 4, columns = 3>
      packed @p : tensor<?x4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32, %b: f32):
    moe.yield %a
  }
  return %y : tensor<?x4xf32>
}
