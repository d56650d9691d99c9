// RUN: moe-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected 1 to 3 dimensions, each between 1 and 1048576}}
moe.weight @w : tensor<2x2x2x2xf32>

// -----

// expected-error @below {{only in the source of a matrix for each expert}}
moe.weight @w : tensor<4x4xf32> from "experts.{e}.w"

// -----

// expected-error @below {{and n at most 64}}
moe.weight @w : tensor<4x4xf32> part 0 of 65 interleaved

// -----

// expected-error @below {{expected part p of n with p below n, and n at most 32768}}
moe.weight @w : tensor<4x4xf32> part 2 of 2

// -----

moe.weight @w : tensor<4x4xf32>
func.func @static_token_count(%x: tensor<3x4xf32>) {
  // expected-error @below {{must be a ?xN tensor of bf16, f16 or f32}}
  %y = moe.linear %x, @w : tensor<3x4xf32> -> tensor<?x4xf32>
  return
}

// -----

func.func @missing_weight(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected @w to name a moe.weight}}
  %y = moe.linear %x, @w : tensor<?x4xf32> -> tensor<?x4xf32>
  return
}

// -----

moe.weight @w : tensor<4x8xf32>
func.func @transposed_weight(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected @w to be a 'tensor<8x4xf32>', got 'tensor<4x8xf32>'}}
  %y = moe.linear %x, @w : tensor<?x4xf32> -> tensor<?x8xf32>
  return
}

// -----

func.func @no_choices(%logits: tensor<?x8xf32>) {
  // expected-error @below {{expected top_k (0) to be at least 1}}
  %ids, %weights = moe.route softmax %logits top_k 0 : tensor<?x8xf32>
  return
}

// -----

func.func @more_choices_than_experts(%logits: tensor<?x8xf32>) {
  // expected-error @below {{expected top_k (9) to be at most the number of experts (8)}}
  %ids, %weights = moe.route softmax %logits top_k 9 : tensor<?x8xf32>
  return
}

// -----

func.func @too_many_experts(%logits: tensor<?x16385xf32>) {
  // expected-error @below {{expected at most 16384 experts, got 16385}}
  %ids, %weights = moe.route softmax %logits top_k 1 : tensor<?x16385xf32>
  return
}

// -----

func.func @uneven_groups(%logits: tensor<?x8xf32>) {
  // expected-error @below {{expected the number of groups (3) to divide the number of experts (8)}}
  %ids, %weights = moe.route softmax %logits top_k 1 groups <count = 3, keep = 1, score = max> : tensor<?x8xf32>
  return
}

// -----

func.func @keeps_too_many(%logits: tensor<?x8xf32>) {
  // expected-error @below {{expected the groups to keep (3) to be between 1 and their count (2)}}
  %ids, %weights = moe.route softmax %logits top_k 1 groups <count = 2, keep = 3, score = max> : tensor<?x8xf32>
  return
}

// -----

func.func @groups_of_one(%logits: tensor<?x8xf32>) {
  // expected-error @below {{expected at least 2 experts in a group for top2_sum}}
  %ids, %weights = moe.route softmax %logits top_k 1 groups <count = 8, keep = 1, score = top2_sum> : tensor<?x8xf32>
  return
}

// -----

func.func @keeps_too_few(%logits: tensor<?x8xf32>) {
  // expected-error @below {{expected top_k (3) to be at most the experts in the kept groups (2)}}
  %ids, %weights = moe.route softmax %logits top_k 3 groups <count = 4, keep = 1, score = max> : tensor<?x8xf32>
  return
}

// -----

moe.weight @b : tensor<4xf32>
func.func @short_bias(%logits: tensor<?x8xf32>) {
  // expected-error @below {{expected @b to be a 'tensor<8xf32>', got 'tensor<4xf32>'}}
  %ids, %weights = moe.route softmax %logits top_k 1 bias @b : tensor<?x8xf32>
  return
}

// -----

func.func @dispatch_converts(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  // expected-error @below {{expected rows of the tokens' element type}}
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf16>
  return
}

// -----

func.func @experts_without_groups(%x: tensor<?x4xf32>, %logits: tensor<?x16xf32>) {
  %ids, %w = moe.route softmax %logits top_k 2 : tensor<?x16xf32>
  // expected-error @below {{expected a group for each of the router's 16 experts, got 8}}
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf32>
  return
}

// -----

func.func @dispatch_widens(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  // expected-error @below {{expected the result's width (5) to be the input's (4)}}
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 5xf32>
  return
}

// -----

moe.weight @w : tensor<8x4x4xf32>
func.func @gemm_by_another_plan(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf32>
  %other = moe.sort %ids groups 8 : tensor<?x2xi32>
  // expected-error @below {{expected rows that were grouped by this plan}}
  %y = moe.expert_gemm %rows, @w, %other : !moe.rows<8, 4xf32> -> !moe.rows<8, 4xf32>
  return
}

// -----

moe.weight @w : tensor<8x4x4xf32>
func.func @gemm_changes_the_groups(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf32>
  // expected-error @below {{expected rows in the plan's 8 groups}}
  %y = moe.expert_gemm %rows, @w, %plan : !moe.rows<8, 4xf32> -> !moe.rows<2, 4xf32>
  return
}

// -----

moe.weight @w : tensor<4x4xf32>
func.func @one_matrix_for_all_experts(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf32>
  // expected-error @below {{expected @w to be a 'tensor<8x4x4xf32>', got 'tensor<4x4xf32>'}}
  %y = moe.expert_gemm %rows, @w, %plan : !moe.rows<8, 4xf32> -> !moe.rows<8, 4xf32>
  return
}

// -----

func.func @combine_by_another_plan(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf32>
  %other = moe.sort %ids groups 8 : tensor<?x2xi32>
  // expected-error @below {{expected rows that were grouped by this plan}}
  %y = moe.combine %rows, %w, %other : !moe.rows<8, 4xf32>, tensor<?x2xf32> -> tensor<?x4xf32>
  return
}

// -----

func.func @weights_for_other_choices(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf32>
  // expected-error @below {{expected a weight for each of the 2 choices, got 4}}
  %y = moe.combine %rows, %x, %plan : !moe.rows<8, 4xf32>, tensor<?x4xf32> -> tensor<?x4xf32>
  return
}

// -----

func.func @combine_widens(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf32>
  // expected-error @below {{expected the result's width (5) to be the input's (4)}}
  %y = moe.combine %rows, %w, %plan : !moe.rows<8, 4xf32>, tensor<?x2xf32> -> tensor<?x5xf32>
  return
}

// -----

func.func @map_of_nothing() {
  // expected-error @below {{expected at least one input}}
  %y = "moe.map"() ({
    %a = arith.constant 0.0 : f32
    moe.yield %a
  }) : () -> tensor<?x4xf32>
  return
}

// -----

func.func @map_of_ungrouped_rows(%rows: !moe.rows<8, 4xf32>) {
  // expected-error @below {{expected rows that were grouped by a plan}}
  %y = moe.map (%a = %rows) : !moe.rows<8, 4xf32> -> !moe.rows<8, 4xf32> {
    moe.yield %a
  }
  return
}

// -----

func.func @map_of_tokens_and_rows(%x: tensor<?x4xf32>, %rows: !moe.rows<8, 4xf32>) {
  // expected-error @below {{expected only tokens or only rows}}
  %y = moe.map (%a = %x, %b = %rows) : tensor<?x4xf32>, !moe.rows<8, 4xf32> -> tensor<?x4xf32> {
    moe.yield %a
  }
  return
}

// -----

func.func @map_widens(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected the result's width (8) to be the input's (4)}}
  %y = moe.map (%a = %x) : tensor<?x4xf32> -> tensor<?x8xf32> {
    moe.yield %a
  }
  return
}

// -----

func.func @map_of_two_plans(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf32>
  %others, %other = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<8, 4xf32>
  // expected-error @below {{expected rows that were grouped by this plan}}
  %y = moe.map (%a = %rows, %b = %others) : !moe.rows<8, 4xf32>, !moe.rows<8, 4xf32> -> !moe.rows<8, 4xf32> {
    moe.yield %a
  }
  return
}

// -----

func.func @unsupported_function(%x: tensor<?x4xf32>) {
  %y = moe.map (%a = %x) : tensor<?x4xf32> -> tensor<?x4xf32> {
    // expected-error @below {{'math.sin' op is not supported in a scalar body}}
    // expected-note @below {{write the function, or an approximation of it, with arith's}}
    %sine = math.sin %a : f32
    moe.yield %sine
  }
  return
}

// -----

// expected-error @below {{expected only a matrix to be transposed, and only a part to be interleaved}}
moe.weight @w : tensor<4xf32> transposed

// -----

// expected-error @below {{expected only a matrix to be transposed, and only a part to be interleaved}}
moe.weight @w : tensor<4x4xf32> interleaved

// -----

// expected-error @below {{expected a matrix for each slot, placed from at least one expert}}
moe.weight @w : tensor<4x4xf32> placed 4

// -----

// expected-error @below {{expected a matrix for each slot, placed from at least one expert}}
moe.weight @w : tensor<4x4x4xf32> placed 0

// -----

moe.weight @w : tensor<4x4xi32>
func.func @gemm_with_a_table(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected @w to hold floats}}
  %y = moe.linear %x, @w : tensor<?x4xf32> -> tensor<?x4xf32>
  return
}

// -----

func.func @mixer_without_a_margin(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected a margin just for sparse_mixer, which takes no bias or groups}}
  %0:2 = moe.route sparse_mixer %x top_k 2 : tensor<?x4xf32>
  return
}

// -----

func.func @margin_without_the_mixer(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected a margin just for sparse_mixer, which takes no bias or groups}}
  %0:2 = moe.route softmax %x top_k 2 margin 0.02 : tensor<?x4xf32>
  return
}

// -----

moe.weight @w : tensor<4xf32>
func.func @mixer_with_a_bias(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected a margin just for sparse_mixer, which takes no bias or groups}}
  %0:2 = moe.route sparse_mixer %x top_k 2 bias @w margin 0.02 : tensor<?x4xf32>
  return
}

// -----

func.func @mixer_with_groups(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected a margin just for sparse_mixer, which takes no bias or groups}}
  %0:2 = moe.route sparse_mixer %x top_k 2 groups <count = 2, keep = 1, score = max> margin 0.02
      : tensor<?x4xf32>
  return
}

// -----

func.func @floor_of_no_sum(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected a floor only with normalize}}
  %0:2 = moe.route softmax %x top_k 2 floor 0.5 : tensor<?x4xf32>
  return
}

// -----

func.func @too_few_given_ids(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  // expected-error @below {{expected 3 given ids for each token}}
  %0:2 = moe.route softmax %x top_k 3 given %ids : tensor<?x4xf32>, tensor<?x2xi32>
  return
}

// -----

moe.weight @w : tensor<8xf32>
func.func @scales_of_other_experts(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected @w to be a 'tensor<4xf32>'}}
  %0:2 = moe.route softmax %x top_k 2 expert_scale @w : tensor<?x4xf32>
  return
}

// -----

func.func @two_from_one_group(%x: tensor<?x4xf32>) {
  // expected-error @below {{to be at most the experts in the kept groups (2)}}
  %0:2 = moe.route softmax %x top_k 3 groups <count = 2, keep = 2, score = one_each> : tensor<?x4xf32>
  return
}

// -----

moe.weight @w : tensor<9x2xi32>
func.func @three_keys(%keys: tensor<?x3xi32>) {
  // expected-error @below {{expected one key for each token, or for each result}}
  %ids = moe.lookup %keys, @w : tensor<?x3xi32> -> tensor<?x2xi32>
  return
}

// -----

moe.weight @w : tensor<9x2xf32>
func.func @table_of_floats(%keys: tensor<?x1xi32>) {
  // expected-error @below {{expected @w to hold i32}}
  %ids = moe.lookup %keys, @w : tensor<?x1xi32> -> tensor<?x2xi32>
  return
}

// -----

moe.weight @w : tensor<9x3xi32>
func.func @table_of_another_width(%keys: tensor<?x1xi32>) {
  // expected-error @below {{expected @w to be a 'tensor<?x2xi32>'}}
  %ids = moe.lookup %keys, @w : tensor<?x1xi32> -> tensor<?x2xi32>
  return
}

// -----

func.func @more_weights_than_ids(%w: tensor<?x3xf32>, %ids: tensor<?x2xi32>) {
  // expected-error @below {{expected a weight for each id}}
  %sum = moe.weight_sum %w by %ids from 0 : tensor<?x3xf32>, tensor<?x2xi32> -> tensor<?x1xf32>
  return
}

// -----

// expected-error @below {{expected a span of parts that exist}}
moe.weight @beyond : tensor<8x64xbf16> part 3 of 10 span 8

// -----

// expected-error @below {{spare matrices, and only in a stack}}
moe.weight @no_stack : tensor<8x64xbf16> spare 2

// -----

func.func @wide_mean(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected a result of width 1}}
  %mean = moe.mean_square %x : tensor<?x4xf32> -> tensor<?x4xf32>
  return
}

// -----

moe.weight @w : tensor<4x4x1xf32>
func.func @broadcast_rows_for_tokens(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected rows for a plan, and tokens for tokens}}
  %b = moe.broadcast @w for %x : tensor<?x4xf32> -> !moe.rows<4, 4xf32>
  return
}

// -----

moe.weight @w : tensor<4xf32>
func.func @broadcast_tokens_for_a_plan(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  // expected-error @below {{expected rows for a plan, and tokens for tokens}}
  %b = moe.broadcast @w for %plan : !moe.plan -> tensor<?x4xf32>
  return
}

// -----

moe.weight @w : tensor<8x4x1xf32>
func.func @broadcast_to_other_groups(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  // expected-error @below {{expected rows in the plan's 4 groups}}
  %b = moe.broadcast @w for %plan : !moe.plan -> !moe.rows<8, 4xf32>
  return
}

// -----

moe.weight @w : tensor<8xf32>
func.func @broadcast_of_another_width(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected @w to be a 'tensor<4xf32>'}}
  %b = moe.broadcast @w for %x : tensor<?x4xf32> -> tensor<?x4xf32>
  return
}

// -----

moe.weight @w : tensor<4x4xf32>
func.func @broadcast_of_no_column(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  // expected-error @below {{expected @w to be a 'tensor<4x4x1xf32>'}}
  %b = moe.broadcast @w for %plan : !moe.plan -> !moe.rows<4, 4xf32>
  return
}

// -----

moe.weight @w : tensor<4xf32>
func.func @broadcast_into_no_map(%x: tensor<?x4xf32>) {
  // expected-error @below {{expected only moe.map to use the result}}
  %b = moe.broadcast @w for %x : tensor<?x4xf32> -> tensor<?x4xf32>
  %mean = moe.mean_square %b : tensor<?x4xf32> -> tensor<?x1xf32>
  return
}

// -----

func.func @wide_spread(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  // expected-error @below {{expected rows of width 1}}
  %each = moe.spread %w, %plan : tensor<?x2xf32> -> !moe.rows<4, 4xf32>
  return
}

// -----

func.func @spread_to_other_groups(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  // expected-error @below {{expected rows in the plan's 4 groups}}
  %each = moe.spread %w, %plan : tensor<?x2xf32> -> !moe.rows<8, 1xf32>
  return
}

// -----

func.func @spread_of_other_choices(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  // expected-error @below {{expected a weight for each of the 2 choices, got 4}}
  %each = moe.spread %x, %plan : tensor<?x4xf32> -> !moe.rows<4, 1xf32>
  return
}

// -----

func.func @spread_into_no_map(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  // expected-error @below {{expected only moe.map to use the result}}
  %each = moe.spread %w, %plan : tensor<?x2xf32> -> !moe.rows<4, 1xf32>
  %y = moe.combine %each, %plan : !moe.rows<4, 1xf32> -> tensor<?x1xf32>
  return
}

// -----

func.func @no_room_apart(%x: tensor<?x4xf32>, %ids: tensor<?x2xi32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  // expected-error @below {{expected the terms of a moe.dispatch to fill a result of width 8}}
  %y = moe.combine apart %rows, %plan : !moe.rows<4, 4xf32> -> tensor<?x4xf32>
  return
}
