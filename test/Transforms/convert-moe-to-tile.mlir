// RUN: moe-opt %s --convert-moe-to-tile | FileCheck %s --implicit-check-not=moe.fused

!tokens = tensor<?x64xf32>
!rows = !moe.rows<64, 64xf32>

moe.weight @experts : tensor<64x64x64xf32>
moe.weight @dense : tensor<64x64xf32>
moe.packed_weight @experts.packed = [@experts] layout <rows = 32, depth = 1, interleave = 32>
moe.packed_weight @dense.packed = [@dense] layout <rows = 32, depth = 1, interleave = 32>

// The product reads tokens through the plan, and the sum writes the output.
// CHECK-LABEL: func @routed
// CHECK-SAME:    (%{{.+}}: i32, %[[IN:.+]]: memref<?x64xf32>, %[[OUT:.+]]: memref<?x64xf32>)
// CHECK-SAME:    moe.max_tokens = 1000
// CHECK:         tile.kernel "route"
// CHECK:           tile.load %[[IN]][
// CHECK:           tile.increment
// CHECK:         %[[WEIGHTS:.+]] = tile.weight @experts.packed
// CHECK:         %[[ROWS:.+]] = tile.buffer : memref<2000x64xf32>
// CHECK:         tile.kernel "experts"
// CHECK:           tile.matmul %[[IN]][{{.*}}] via %{{.+}}, %[[WEIGHTS]][
// CHECK-NEXT:      (%[[ROW:.+]]: i32, %[[PRODUCT:.+]]: vector<32xf32>):
// CHECK:             %[[H:.+]] = math.tanh %[[PRODUCT]] : vector<32xf32>
// CHECK:             tile.store %[[H]], %[[ROWS]][%[[ROW]],
// CHECK:         tile.kernel "combine"
// CHECK:           tile.load %[[ROWS]][
// CHECK:           tile.store %{{.+}}, %[[OUT]][
func.func @routed(%x: !tokens) -> !tokens attributes {moe.max_tokens = 1000} {
  %ids, %w = moe.route softmax %x top_k 2 : !tokens
  %plan = moe.sort %ids groups 64 tile_rows 8 : tensor<?x2xi32>
  %h = moe.fused_gemm %x, [@experts] by %plan
      schedule <unit = fma, rows = 8, step = 4, columns = 32> packed @experts.packed
      : !tokens -> !rows {
  ^bb0(%p: f32):
    %tanh = math.tanh %p : f32
    moe.yield %tanh
  }
  %y = moe.fused_combine %h by %plan weighted(%w : tensor<?x2xf32>) : !rows -> !tokens {
  ^bb0(%sum: f32):
    moe.yield %sum
  }
  return %y : !tokens
}

// The body must see the whole sum, so it moves to the kernel that adds the parts.
// CHECK-LABEL: func @split
// CHECK-SAME:    %[[OUT:[a-z0-9]+]]: memref<?x64xf32>)
// CHECK:         tile.matmul
// CHECK-NOT:       math.tanh
// CHECK:           tile.store %{{.+}}, %[[PARTS:[a-z0-9_]+]][
// CHECK-NOT:       math.tanh
// CHECK:         tile.kernel "dense_sum"
// CHECK:           tile.load %[[PARTS]][
// CHECK:           %[[Y:.+]] = math.tanh
// CHECK:           tile.store %[[Y]], %[[OUT]][
func.func @split(%x: !tokens) -> !tokens attributes {moe.max_tokens = 1000} {
  %y = moe.fused_gemm %x, [@dense]
      schedule <unit = fma, rows = 8, step = 4, columns = 32, splits = 2> packed @dense.packed
      : !tokens -> !tokens {
  ^bb0(%p: f32):
    %tanh = math.tanh %p : f32
    moe.yield %tanh
  }
  return %y : !tokens
}

// CHECK-LABEL: func @elementwise
// CHECK-SAME:    %[[IN:[a-z0-9]+]]: memref<?x64xf32>, %[[OUT:.+]]: memref<?x64xf16>)
// CHECK-NOT:     tile.buffer
// CHECK:         %[[X:.+]] = tile.load %[[IN]][
// CHECK:         %[[Y:.+]] = arith.negf %[[X]]
// CHECK:         tile.store %[[Y]], %[[OUT]][
func.func @elementwise(%x: !tokens) -> tensor<?x64xf16> attributes {moe.max_tokens = 1000} {
  %y = moe.map (%a = %x) : !tokens -> tensor<?x64xf16> {
    %negated = arith.negf %a : f32
    moe.yield %negated
  }
  return %y : tensor<?x64xf16>
}
