// RUN: moe-opt %s --moe-select-schedule --split-input-file --verify-diagnostics

// expected-error @below {{cannot stand beside a layer; only weights can}}
%zero = arith.constant 0 : i32

// -----

// expected-error @below {{expected one function, the layer, got 0}}
module {}

// -----

moe.weight @w : tensor<4x4xf32>
func.func @unfused(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  // expected-error @below {{must be fused first; run moe-fuse}}
  %y = moe.linear %x, @w : tensor<?x4xf32> -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

// expected-error @below {{expected the largest token count (1073741825) to be between 1 and 1073741824}}
func.func @too_many_tokens(%x: tensor<?x4xf32>) -> tensor<?x4xf32> attributes {moe.max_tokens = 1073741825} {
  %y = moe.map (%a = %x) : tensor<?x4xf32> -> tensor<?x4xf32> {
    moe.yield %a
  }
  return %y : tensor<?x4xf32>
}
