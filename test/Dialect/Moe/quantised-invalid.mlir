// RUN: moe-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected scales of one of bf16, f16, f32, f8E8M0FNU, f8E4M3FN, got 'f64'}}
#a = #moe.quant<codes = int4, scales = f64>

// -----

// expected-error @below {{expected zeros only for integers}}
#a = #moe.quant<codes = e4m3, scales = f32, zeros = true>

// -----

// expected-error @below {{expected scales of e4m3 only for e2m1}}
#a = #moe.quant<codes = int4, scales = f8E4M3FN, group = 16>

// -----

// expected-error @below {{expected a group for act-order (indexed), and for rows}}
#a = #moe.quant<codes = int4, scales = f32, indexed = true>

// -----

// expected-error @below {{expected activations of e4m3 or int8}}
#a = #moe.scaling<codes = int4>

// -----

// expected-error @below {{expected the group (48) to be a multiple of 32}}
#a = #moe.scaling<codes = int8, group = 48>

// -----

// expected-error @below {{expected no group with a static scale}}
#a = #moe.scaling<codes = e4m3, group = 32, scale = static>

// -----

// expected-error @below {{expected inputs only with quantized}}
moe.weight @w : tensor<8x64xbf16> inputs <codes = int8>

// -----

// expected-error @below {{expected only a matrix of floats to be quantized}}
moe.weight @w : tensor<64xbf16> quantized <codes = int8, scales = f32>

// -----

module attributes {moe.mesh = #moe.mesh<ep = 1, tp = 2, tokens = replicated>} {
  // expected-error @below {{expected each part to hold whole groups of 128}}
  moe.weight @w : tensor<8x192xbf16> quantized <codes = int4, scales = f16, group = 128>
      shard <[none, tp] of [8, 384]>
}

// -----

moe.weight @shared : tensor<8x64xbf16>
// expected-error @below {{expected to append a matrix of the same format}}
moe.weight @w : tensor<3x8x64xbf16> quantized <codes = int8, scales = f32> appending @shared

// -----

moe.weight @w : tensor<8x64xbf16>
    quantized <codes = e4m3, scales = f32> inputs <codes = e4m3, group = 32>
func.func @f(%x: tensor<?x64xbf16>) {
  // expected-error @below {{expected quantised values and scales of the types}}
  %q:2 = moe.quantize %x for [@w] : tensor<?x64xbf16> -> tensor<?x64xi8>, tensor<?x2xf32>
  return
}

// -----

moe.weight @w : tensor<8x64xbf16>
    quantized <codes = e4m3, scales = f32> inputs <codes = e4m3, group = 32>
func.func @f(%x: tensor<?x64xf8E4M3FN>) {
  // expected-error @below {{expected scales just for quantised values}}
  %y = moe.fused_gemm %x, [@w] : tensor<?x64xf8E4M3FN> -> tensor<?x8xf32> {
  ^bb0(%a: f32):
    moe.yield %a
  }
  return
}

// -----

// expected-error @+2 {{expected one of e4m3, int8, int4, e2m1}}
// expected-error @below {{failed to parse Moe_QuantAttr parameter 'codes'}}
#a = #moe.quant<codes = int3, scales = f32>

// -----

// expected-error @+2 {{expected one of peak, power_of_two, static}}
// expected-error @below {{failed to parse Moe_ScalingAttr parameter 'scale'}}
#a = #moe.scaling<codes = e4m3, scale = mean>

// -----

// expected-error @+2 {{expected one of values, scales, zeros, groups, row_scales,}}
// expected-error @below {{failed to parse Moe_PlaneAttr parameter 'value'}}
#a = #moe.plane<biases>
