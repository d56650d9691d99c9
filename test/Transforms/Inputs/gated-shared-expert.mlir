// Eight routed experts, and a gated shared one that is twice as wide.

moe.weight @router : tensor<8x64xbf16>
moe.weight @up : tensor<8x128x64xbf16>
moe.weight @down : tensor<8x64x128xbf16>
moe.weight @shared_up : tensor<256x64xbf16>
moe.weight @shared_down : tensor<64x256xbf16>
moe.weight @switch : tensor<1x64xbf16>

!tokens = tensor<?x64xbf16>
!wide = tensor<?x256xbf16>
!rows = !moe.rows<8, 64xbf16>
!hidden = !moe.rows<8, 128xbf16>

func.func @layer(%x: !tokens) -> !tokens {
  %logits = moe.linear %x, @router : !tokens -> tensor<?x8xf32>
  %ids, %weights = moe.route softmax %logits top_k 2 : tensor<?x8xf32>
  %rows, %plan = moe.dispatch %x by %ids : !tokens, tensor<?x2xi32> -> !rows
  %up = moe.expert_gemm %rows, @up, %plan : !rows -> !hidden
  %hidden = moe.map (%u = %up) : !hidden -> !hidden {
    %tanh = math.tanh %u : f32
    moe.yield %tanh
  }
  %down = moe.expert_gemm %hidden, @down, %plan : !hidden -> !rows
  %routed = moe.combine %down, %weights, %plan : !rows, tensor<?x2xf32> -> !tokens
  %wide = moe.linear %x, @shared_up : !tokens -> !wide
  %active = moe.map (%u = %wide) : !wide -> !wide {
    %t = math.tanh %u : f32
    moe.yield %t
  }
  %shared = moe.linear %active, @shared_down : !wide -> !tokens
  %gate = moe.linear %x, @switch : !tokens -> tensor<?x1xf32>
  %y = moe.map (%r = %routed, %s = %shared, %g = %gate)
      : !tokens, !tokens, tensor<?x1xf32> -> !tokens {
    %factor = math.exp %g : f32
    %gated = arith.mulf %s, %factor : f32
    %sum = arith.addf %r, %gated : f32
    moe.yield %sum
  }
  return %y : !tokens
}
