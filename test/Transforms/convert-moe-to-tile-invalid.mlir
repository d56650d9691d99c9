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

func.func @untiled(%x: tensor<?x4xf32>) -> tensor<?x4xf32> attributes {moe.max_tokens = 8} {
  %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
  // expected-error @below {{has no tile_rows; run moe-select-schedule}}
  %plan = moe.sort %ids groups 8 : tensor<?x2xi32>
  %y = moe.map (%a = %x) : tensor<?x4xf32> -> tensor<?x4xf32> {
    moe.yield %a
  }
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

// -----

moe.weight @w : tensor<8x4x4xf32>
moe.packed_weight @p = [@w] layout <rows = 8, depth = 1, interleave = 8>
func.func @other_rows(%x: tensor<?x4xf32>) -> tensor<?x4xf32> attributes {moe.max_tokens = 8} {
  %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
  %plan = moe.sort %ids groups 8 tile_rows 16 : tensor<?x2xi32>
  // expected-error @below {{expected the schedule's rows (8) to be the plan's tile_rows (16)}}
  %h = moe.fused_gemm %x, [@w] by %plan schedule <unit = fma, rows = 8, step = 4, columns = 8>
      packed @p : tensor<?x4xf32> -> !moe.rows<8, 4xf32> {
  ^bb0(%a: f32):
    moe.yield %a
  }
  %y = moe.map (%a = %x) : tensor<?x4xf32> -> tensor<?x4xf32> {
    moe.yield %a
  }
  return %y : tensor<?x4xf32>
}
