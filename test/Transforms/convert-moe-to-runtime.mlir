// RUN: moe-opt %s --convert-moe-to-runtime --split-input-file | sed 's/\\22/"/g' | FileCheck %s \
// RUN:   --implicit-check-not=func.func --implicit-check-not=moe.weight --implicit-check-not=tile.

// The manifest lists the variants in increasing order, and only the weights in use.
// CHECK:      llvm.mlir.global external constant @moe_manifest
// CHECK-SAME:   "collectives":false
// CHECK-SAME:   "inputs":[{"name":"hidden_states","type":"f32","width":4}]
// CHECK-SAME:   "mesh":{"ep":1,"tokens":"replicated","tp":1}
// CHECK-SAME:   "outputs":[{"name":"output","type":"f16","width":2}],"parameters":[],"pipelined_above":0,"target":"cpu","tasks":[]
// CHECK-SAME:   "capturable":true,"dispatcher":"local"
// CHECK-SAME:   "label":"small"{{[^]]*}}],"max_tokens":2,{{[^]]*}}"workspace_bytes":0
// CHECK-SAME:   "label":"large"{{[^]]*}}],"max_tokens":8,{{[^]]*}}"workspace_bytes":768
// CHECK-SAME:   "weights":[{"placed":0,"shape":[4],
// CHECK-SAME:   "sources":[{"interleaved":false,"name":"gate.bias","part":0,"parts":1,"transposed":false}],
// CHECK-SAME:   "state":false,"type":"f32"}]

// The token count and the workspace come from the frame.
// CHECK:      llvm.func @moe_entry(%[[CALLS:[a-z0-9]+]]: !llvm.ptr, %[[FRAME:[a-z0-9]+]]: !llvm.ptr)
// CHECK:        %[[FIELD:.+]] = llvm.getelementptr {{.*}}%[[FRAME]][
// CHECK-NEXT:   %[[N:.+]] = llvm.load %[[FIELD]] : !llvm.ptr -> i32
// CHECK:        arith.cmpi {{.*}}%[[N]]
// CHECK:        scf.if
// CHECK:          %[[SMALL:.+]] = llvm.mlir.addressof @small
// CHECK:          llvm.call %{{.+}}(%[[CALLS]], %[[SMALL]],
// CHECK:        scf.if
// CHECK:          %[[OFFSET:.+]] = arith.constant 512 : i64
// CHECK:          llvm.getelementptr {{.*}}[%[[OFFSET]]]
// CHECK:          %[[LARGE:.+]] = llvm.mlir.addressof @large
// CHECK:          llvm.call %{{.+}}(%[[CALLS]], %[[LARGE]],
module attributes {moe.target = #moe.target<arch = cpu>} {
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

// -----

// Reading counts rules out capture. The symmetric memory ends with its last part.
// CHECK:      llvm.mlir.global external constant @moe_manifest
// CHECK-SAME:   "mesh":{"ep":2,"tokens":"split","tp":1}
// CHECK-SAME:   "capturable":false,"dispatcher":"all_to_all"
// CHECK-SAME:   "window":{"bytes":768,"id_bytes":8,"row_bytes":16}
// CHECK-SAME:   "shape":[4],"shard":[{"axis":"ep","whole":7}]

// CHECK:      llvm.func @moe_entry(%[[CALLS:[a-z0-9]+]]: !llvm.ptr,
// CHECK:        %[[TOTAL:.+]] = llvm.call %{{.+}}(%[[CALLS]], {{.*}} -> i32
// CHECK:        llvm.call %{{.+}}(%[[CALLS]], %{{[a-z0-9_]+}}, %[[TOTAL]],
// CHECK:        llvm.call %{{.+}}(%[[CALLS]]) :
module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>,
                   moe.target = #moe.target<arch = cpu>} {
  moe.weight @bias : tensor<4xf32> shard <[ep] of [7]>

  func.func @layer_8(%n: i32, %x: memref<?x4xf32>, %y: memref<?x4xf32>)
      attributes {moe.dispatcher = "all_to_all", moe.max_tokens = 8, moe.workspace_bytes = 512} {
    %bias = tile.weight @bias : memref<4xf32>
    %ids = tile.symmetric_buffer 1 at 256 : memref<16x2xi32>
    %tokens = tile.symmetric_buffer 2 at 512 : memref<16x4xf32>
    %outgoing = tile.buffer at 0 : memref<2xi32>
    %incoming = tile.buffer at 256 : memref<2xi32>
    %total = tile.read_counts %outgoing, %incoming : memref<2xi32>, memref<2xi32>
    %pending = tile.send_rows(%x) to (%y) rows %total : memref<?x4xf32> to memref<?x4xf32>
    tile.await %pending
    return
  }
}
