// RUN: moe-opt %s --moe-fuse --split-input-file --verify-diagnostics

// expected-error @below {{expected a layer to take one ?xN tensor of bf16, f16 or f32 and to return one}}
func.func @no_result(%x: tensor<?x4xf32>) {
  return
}

// -----

// expected-error @below {{expected a layer to have a body of one block}}
func.func private @declared(tensor<?x4xf32>) -> tensor<?x4xf32>

// -----

func.func @foreign_op(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  // expected-error @below {{cannot stand in a layer, which holds moe ops}}
  %y = arith.negf %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

// expected-error @below {{expected a layer to compute its result, not to return its input}}
func.func @identity(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  return %x : tensor<?x4xf32>
}
