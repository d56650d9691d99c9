// RUN: moe-opt %s --split-input-file --verify-diagnostics

func.func @plan_from_outside(%x: tensor<?x4xf32>, %plan: !moe.plan) {
  // expected-error @below {{expected the plan to come from moe.dispatch, moe.sort or moe.send}}
  %rows = moe.gather %x, %plan : tensor<?x4xf32> -> !moe.rows<8, 4xf32>
  return
}

// -----

func.func @gather_widens(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %plan = moe.sort %ids groups 8 : tensor<?x2xi32>
  // expected-error @below {{expected the result's width (5) to be the input's (4)}}
  %rows = moe.gather %x, %plan : tensor<?x4xf32> -> !moe.rows<8, 5xf32>
  return
}

// -----

moe.weight @w : tensor<4x4xf32>
func.func @three_projections(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected 1 or 2 weights, got 3}}
  %y = moe.fused_gemm %x, [@w, @w, @w] : tensor<?x4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32, %b: f32, %c: f32):
    moe.yield %a
  }
  return
}

// -----

moe.weight @w : tensor<8x4x4xf32>
func.func @rows_without_a_plan(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected a plan for rows or routing weights}}
  %y = moe.fused_gemm %x, [@w] : tensor<?x4xf32> -> !moe.rows<8, 4xf32> {
  ^bb0(%a: f32):
    moe.yield %a
  }
  return
}

// -----

moe.weight @w : tensor<8x4x4xf32>
func.func @tokens_by_a_plan(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %plan = moe.sort %ids groups 8 : tensor<?x2xi32>
  // expected-error @below {{expected rows as the result of a grouped GEMM}}
  %y = moe.fused_gemm %x, [@w] by %plan : tensor<?x4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32):
    moe.yield %a
  }
  return
}

// -----

moe.weight @w : tensor<4x4xf32>
func.func @spare_argument(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected a body with 1 f32 arguments}}
  %y = moe.fused_gemm %x, [@w] : tensor<?x4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32, %b: f32):
    moe.yield %a
  }
  return
}

// -----

moe.weight @w : tensor<4x4xf32>
func.func @missing_weight(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected @v to name a moe.weight}}
  %y = moe.fused_gemm %x, [@w, @v] : tensor<?x4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32, %b: f32):
    moe.yield %a
  }
  return
}

// -----

moe.weight @w : tensor<4x4xf32>
moe.weight @v : tensor<4x4xf16>
func.func @mixed_weights(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected weights of one type, got 'tensor<4x4xf32>' and 'tensor<4x4xf16>'}}
  %y = moe.fused_gemm %x, [@w, @v] : tensor<?x4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32, %b: f32):
    moe.yield %a
  }
  return
}

// -----

moe.weight @w : tensor<4x4xf32>
func.func @not_packed(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected @w to be a moe.packed_weight of [@w]}}
  %y = moe.fused_gemm %x, [@w] packed @w : tensor<?x4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32):
    moe.yield %a
  }
  return
}

// -----

func.func @sum_by_another_plan(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %plan = moe.sort %ids groups 8 : tensor<?x2xi32>
  %other = moe.sort %ids groups 8 : tensor<?x2xi32>
  %rows = moe.gather %x, %plan : tensor<?x4xf32> -> !moe.rows<8, 4xf32>
  // expected-error @below {{expected rows that were grouped by this plan}}
  %y = moe.fused_combine %rows by %other : !moe.rows<8, 4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32):
    moe.yield %a
  }
  return
}

// -----

func.func @extra_without_an_argument(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %plan = moe.sort %ids groups 8 : tensor<?x2xi32>
  %rows = moe.gather %x, %plan : tensor<?x4xf32> -> !moe.rows<8, 4xf32>
  // expected-error @below {{expected a body with 2 f32 arguments}}
  %y = moe.fused_combine %rows by %plan extras(%x : tensor<?x4xf32>) : !moe.rows<8, 4xf32> -> tensor<?x4xf32> {
  ^bb0(%a: f32):
    moe.yield %a
  }
  return
}

// -----

// expected-error @below {{expected at least one weight}}
moe.packed_weight @p = [] layout <rows = 8, depth = 1, interleave = 8>

// -----

moe.weight @w : tensor<4xf32>
// expected-error @below {{expected matrices}}
moe.packed_weight @p = [@w] layout <rows = 8, depth = 1, interleave = 8>

// -----

moe.weight @w : tensor<4x4xf32>
// expected-error @below {{expected the rows of a block (8) to be a multiple of one run of every projection (16)}}
moe.packed_weight @p = [@w, @w] layout <rows = 8, depth = 1, interleave = 8>

// -----

func.func @no_room_apart(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  // expected-error @below {{expected the terms of a moe.dispatch to fill a result of width 8}}
  %y = moe.fused_combine apart %rows by %plan : !moe.rows<4, 4xf32> -> tensor<?x4xf32> {
  ^bb0(%term: f32):
    moe.yield %term
  }
  return
}

// -----

moe.weight @w : tensor<4x4xi32>
// expected-error @below {{expected matrices}}
moe.packed_weight @packed = [@w] layout <rows = 4, depth = 4, interleave = 1>

// -----

moe.weight @a : tensor<4x4x4xf32> placed 2
moe.weight @b : tensor<4x4x4xf32>
// expected-error @below {{expected weights that are sharded alike}}
moe.packed_weight @packed = [@a, @b] layout <rows = 4, depth = 4, interleave = 1>

// -----

moe.weight @w : tensor<64x64xf16>
// expected-error @below {{expected compression only of bf16 that is not read in place}}
moe.packed_weight @p = [@w] layout <rows = 64, depth = 64, interleave = 8, compressed = true>

// -----

moe.weight @w : tensor<64x64xbf16>
// expected-error @below {{expected compressed blocks to be 64 by 64}}
moe.packed_weight @p = [@w] layout <rows = 64, depth = 32, interleave = 8, compressed = true>
