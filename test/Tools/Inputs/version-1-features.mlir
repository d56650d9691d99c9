// A layer as users store it, with the ops and clauses of version 1 that
// version-1.mlir lacks. Do not edit: a change that breaks this file breaks theirs.

!tokens = tensor<?x16xf32>
!logits = tensor<?x8xf32>
!ids = tensor<?x2xi32>
!weights = tensor<?x2xf32>
!rows = !moe.rows<8, 16xf32>
!hidden = !moe.rows<8, 8xf32>
!terms = tensor<?x32xf32>

module attributes {moe.version = 1 : i64} {
  moe.weight @norm : tensor<16xf32>
  moe.weight @router : tensor<8x16xf32> transposed
  moe.weight @scales : tensor<8xf32>
  moe.weight @table : tensor<50x2xi32>
  moe.weight @gate : tensor<8x8x16xf32> from "experts.gate_up" part 0 of 2 interleaved transposed
  moe.weight @up : tensor<8x8x16xf32> from "experts.gate_up" part 1 of 2 interleaved transposed
  moe.weight @up_bias : tensor<8x8x1xf32> from "experts.gate_up_bias" part 1 of 2 interleaved
  moe.weight @down : tensor<8x16x8xf32> from "experts.{e}.down"

  func.func @layer(%x: !tokens {moe.name = "tokens"}, %keys: tensor<?x1xi32> {moe.name = "input_ids"})
      -> (!terms {moe.name = "terms"}, !ids {moe.name = "grouped_ids"}) {
    %mean = moe.mean_square %x : !tokens -> tensor<?x1xf32>
    %norm = moe.broadcast @norm for %x : !tokens -> !tokens
    %normal = moe.map (%a = %x, %m = %mean, %n = %norm) : !tokens, tensor<?x1xf32>, !tokens -> !tokens {
      %inverse = math.rsqrt %m : f32
      %unit = arith.mulf %a, %inverse : f32
      %scaled = arith.mulf %unit, %n : f32
      moe.yield %scaled
    }
    %logits = moe.linear %normal, @router : !tokens -> !logits
    %hashed = moe.lookup %keys, @table : tensor<?x1xi32> -> !ids
    %ids, %weights = moe.route sqrt_softplus %logits top_k 2 normalize floor 1.5
        expert_scale @scales given %hashed : !logits, !ids
    %mixed, %shares = moe.route sparse_mixer %logits top_k 2 margin 0.5 : !logits
    %grouped, %scores = moe.route softmax %logits top_k 2
        groups <count = 2, keep = 2, score = one_each> : !logits
    %factors = moe.map (%a = %shares, %b = %scores) : !weights, !weights -> !weights {
      %sum = arith.addf %a, %b : f32
      moe.yield %sum
    }

    %rows, %plan = moe.dispatch %x by %ids : !tokens, !ids -> !rows
    %gate = moe.expert_gemm %rows, @gate, %plan : !rows -> !hidden
    %up = moe.expert_gemm %rows, @up, %plan : !rows -> !hidden
    %bias = moe.broadcast @up_bias for %plan : !moe.plan -> !hidden
    %factor = moe.spread %factors, %plan : !weights -> !moe.rows<8, 1xf32>
    %hidden = moe.map (%g = %gate, %u = %up, %b = %bias, %f = %factor)
        : !hidden, !hidden, !hidden, !moe.rows<8, 1xf32> -> !hidden {
      %tanh = math.tanh %g : f32
      %shifted = math.fma %u, %f, %b : f32
      %product = arith.mulf %tanh, %shifted : f32
      moe.yield %product
    }
    %down = moe.expert_gemm %hidden, @down, %plan : !hidden -> !rows
    %terms = moe.combine apart %down, %weights, %plan : !rows, !weights -> !terms
    return %terms, %grouped : !terms, !ids
  }
}
