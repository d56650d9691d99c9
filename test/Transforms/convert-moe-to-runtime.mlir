// RUN: moe-opt %s --convert-moe-to-runtime | sed 's/\\22/"/g' | FileCheck %s \
// RUN:   --implicit-check-not=func.func --implicit-check-not=moe.weight --implicit-check-not=tile.

// The manifest lists the variants in increasing order, and only the weights in use.
// CHECK:      llvm.mlir.global external constant @moe_manifest
// CHECK-SAME:   "input":{"type":"f32","width":4},"output":{"type":"f16","width":2},"target":"cpu"
// CHECK-SAME:   "label":"small"{{[^]]*}}],"max_tokens":2,"workspace_bytes":0
// CHECK-SAME:   "label":"large"{{[^]]*}}],"max_tokens":8,"workspace_bytes":768
// CHECK-SAME:   "weights":[{"shape":[4],"sources":[{"name":"gate.bias","part":0,"parts":1}],"type":"f32"}]

// CHECK:      llvm.func @moe_entry(%[[CALLS:[a-z0-9]+]]: !llvm.ptr, %[[N:[a-z0-9]+]]: i32,
// CHECK-SAME:     %{{.+}}: !llvm.ptr, %{{.+}}: !llvm.ptr, %[[WORKSPACE:.+]]: !llvm.ptr, %{{.+}}: !llvm.ptr)
// CHECK:        arith.cmpi {{.*}}%[[N]]
// CHECK:        scf.if
// CHECK:          %[[SMALL:.+]] = llvm.mlir.addressof @small
// CHECK:          llvm.call %{{.+}}(%[[CALLS]], %[[SMALL]],
// CHECK:        scf.if
// CHECK:          llvm.getelementptr {{.*}}%[[WORKSPACE]][
// CHECK:          %[[LARGE:.+]] = llvm.mlir.addressof @large
// CHECK:          llvm.call %{{.+}}(%[[CALLS]], %[[LARGE]],
module attributes {moe.target = #moe.target<kind = cpu>} {
  moe.weight @bias : tensor<4xf32> from "gate.bias"
  moe.weight @unused : tensor<4xf32>
  llvm.func @small(!llvm.ptr, !llvm.ptr)
  llvm.func @large(!llvm.ptr, !llvm.ptr)

  func.func @layer_8(%n: i32, %x: memref<?x4xf32>, %y: memref<?x2xf16>)
      attributes {moe.max_tokens = 8, moe.workspace_bytes = 768} {
    %bias = tile.weight @bias : memref<4xf32>
    %scratch = tile.buffer at 512 : memref<4xf32>
    tile.launch "large" @large(%bias, %scratch) blocks 8 : memref<4xf32>, memref<4xf32>
    return
  }

  func.func @layer_2(%n: i32, %x: memref<?x4xf32>, %y: memref<?x2xf16>)
      attributes {moe.max_tokens = 2, moe.workspace_bytes = 0} {
    tile.launch "small" @small(%n) blocks 2 : i32
    return
  }
}
