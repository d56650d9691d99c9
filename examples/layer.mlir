// A SwiGLU layer of 16 experts, of which each token uses 2.
// Try: moe-run examples/layer.mlir --tokens 1,16,256 --check --bench

moe.weight @router : tensor<16x1024xbf16>
moe.weight @gate : tensor<16x512x1024xbf16>
moe.weight @up : tensor<16x512x1024xbf16>
moe.weight @down : tensor<16x1024x512xbf16>

!tokens = tensor<?x1024xbf16>
!rows = !moe.rows<16, 1024xbf16>
!hidden = !moe.rows<16, 512xbf16>

func.func @layer(%x: !tokens) -> !tokens {
  %logits = moe.linear %x, @router : !tokens -> tensor<?x16xf32>
  %ids, %weights = moe.route softmax %logits top_k 2 normalize : tensor<?x16xf32>
  %rows, %plan = moe.dispatch %x by %ids : !tokens, tensor<?x2xi32> -> !rows
  %gate = moe.expert_gemm %rows, @gate, %plan : !rows -> !hidden
  %up = moe.expert_gemm %rows, @up, %plan : !rows -> !hidden
  %hidden = moe.map (%g = %gate, %u = %up) : !hidden, !hidden -> !hidden {
    %one = arith.constant 1.0 : f32
    %negated = arith.negf %g : f32
    %exp = math.exp %negated : f32
    %divisor = arith.addf %exp, %one : f32
    %silu = arith.divf %g, %divisor : f32
    %product = arith.mulf %silu, %u : f32
    moe.yield %product
  }
  %down = moe.expert_gemm %hidden, @down, %plan : !hidden -> !rows
  %y = moe.combine %down, %weights, %plan : !rows, tensor<?x2xf32> -> !tokens
  return %y : !tokens
}
