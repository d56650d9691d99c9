// A layer as users store it, with every op and clause of version 1.
// Do not edit: a change that breaks this file breaks theirs.

!tokens = tensor<?x16xf32>
!rows = !moe.rows<8, 16xf32>
!hidden = !moe.rows<8, 8xf32>

module attributes {moe.version = 1 : i64} {
  moe.weight @router : tensor<8x16xf32>
  moe.weight @correction : tensor<8xf32> from "gate.bias"
  moe.weight @gate : tensor<8x8x16xbf16> from "experts.gate_up" part 0 of 2
  moe.weight @up : tensor<8x8x16xbf16> from "experts.gate_up" part 1 of 2
  moe.weight @down : tensor<8x16x8xf16> from "experts.{e}.down"

  func.func @layer(%x: !tokens) -> !tokens attributes {moe.max_tokens = 64 : i64} {
    %logits = moe.linear %x, @router : !tokens -> tensor<?x8xf32>
    %ids, %weights = moe.route sigmoid %logits top_k 3 bias @correction
        groups <count = 4, keep = 2, score = top2_sum> normalize scale 2.5 : tensor<?x8xf32>
    %best, %confidence = moe.route softmax %logits top_k 1
        groups <count = 2, keep = 1, score = max> : tensor<?x8xf32>
    %rows, %plan = moe.dispatch %x by %ids : !tokens, tensor<?x3xi32> -> !rows
    %gate = moe.expert_gemm %rows, @gate, %plan : !rows -> !hidden
    %up = moe.expert_gemm %rows, @up, %plan : !rows -> !hidden
    %hidden = moe.map (%g = %gate, %u = %up) : !hidden, !hidden -> !hidden {
      %tanh = math.tanh %g : f32
      %product = arith.mulf %tanh, %u : f32
      moe.yield %product
    }
    %down = moe.expert_gemm %hidden, @down, %plan : !hidden -> !rows
    %sum = moe.combine %down, %weights, %plan : !rows, tensor<?x3xf32> -> !tokens
    %y = moe.map (%s = %sum, %c = %confidence) : !tokens, tensor<?x1xf32> -> !tokens {
      %product = arith.mulf %s, %c : f32
      moe.yield %product
    }
    return %y : !tokens
  }
}
