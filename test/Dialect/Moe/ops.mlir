// RUN: moe-opt %s | moe-opt | FileCheck %s
// RUN: moe-opt %s --mlir-print-op-generic | moe-opt | FileCheck %s

// CHECK: moe.weight @router : tensor<8x64xbf16>{{$}}
moe.weight @router : tensor<8x64xbf16>
// CHECK: moe.weight @correction : tensor<8xf32> from "gate.bias"
moe.weight @correction : tensor<8xf32> from "gate.bias"
// CHECK: moe.weight @up : tensor<8x32x64xf16> from "experts.{e}.gate_up" part 1 of 2
moe.weight @up : tensor<8x32x64xf16> from "experts.{e}.gate_up" part 1 of 2

// CHECK-LABEL: func private @types(!moe.rows<1, 1xf32>, !moe.rows<8, 64xbf16>, !moe.rows<16384, 1048576xf16>, !moe.plan)
func.func private @types(!moe.rows<1, 1xf32>, !moe.rows<8, 64xbf16>,
                         !moe.rows<16384, 1048576xf16>, !moe.plan)

// CHECK-LABEL: func @linear
// CHECK-SAME:    (%[[X:.+]]: tensor
// CHECK:         moe.linear %[[X]], @router : tensor<?x64xbf16> -> tensor<?x8xf32>
func.func @linear(%x: tensor<?x64xbf16>) {
  %logits = moe.linear %x, @router : tensor<?x64xbf16> -> tensor<?x8xf32>
  return
}

// CHECK-LABEL: func @route
// CHECK-SAME:    (%[[L:.+]]: tensor
// CHECK:         moe.route softmax %[[L]] top_k 8 : tensor<?x8xf32>
// CHECK:         moe.route softmax %[[L]] top_k 1 groups <count = 8, keep = 1, score = max> : tensor
// CHECK:         moe.route sigmoid %[[L]] top_k 3 bias @correction
// CHECK-SAME:      groups <count = 4, keep = 2, score = top2_sum> normalize scale 2.500000e+00 : tensor
func.func @route(%logits: tensor<?x8xf32>) -> (tensor<?x3xi32>, tensor<?x3xf32>) {
  %0:2 = moe.route softmax %logits top_k 8 : tensor<?x8xf32>
  %1:2 = moe.route softmax %logits top_k 1 groups <count = 8, keep = 1, score = max>
      : tensor<?x8xf32>
  %2:2 = moe.route sigmoid %logits top_k 3 bias @correction
      groups <count = 4, keep = 2, score = top2_sum> normalize scale 2.5 : tensor<?x8xf32>
  return %2#0, %2#1 : tensor<?x3xi32>, tensor<?x3xf32>
}

// CHECK-LABEL: func @route_clauses_in_any_order
// CHECK:         top_k 1 bias @correction normalize scale 2.000000e+00 :
func.func @route_clauses_in_any_order(%logits: tensor<?x8xf32>) {
  %0:2 = moe.route sigmoid %logits top_k 1 scale 2.0 normalize bias @correction : tensor<?x8xf32>
  return
}

// A scale that six digits cannot hold keeps its bits.
// CHECK-LABEL: func @exact_scale
// CHECK:         scale 1.00000012 :
func.func @exact_scale(%logits: tensor<?x8xf32>) {
  %0:2 = moe.route softmax %logits top_k 1 scale 0x3F800001 : tensor<?x8xf32>
  return
}

// CHECK-LABEL: func @experts
// CHECK-SAME:    (%[[X:.+]]: tensor<?x64xf16>, %[[IDS:.+]]: tensor<?x2xi32>, %[[W:.+]]: tensor<?x2xf32>)
// CHECK:         %[[ROWS:.+]], %[[PLAN:.+]] = moe.dispatch %[[X]] by %[[IDS]]
// CHECK-SAME:      : tensor<?x64xf16>, tensor<?x2xi32> -> !moe.rows<8, 64xf16>
// CHECK:         %[[UP:.+]] = moe.expert_gemm %[[ROWS]], @up, %[[PLAN]]
// CHECK-SAME:      : !moe.rows<8, 64xf16> -> !moe.rows<8, 32xf16>
// CHECK:         %[[H:.+]] = moe.map (%[[A:.+]] = %[[UP]]) : !moe.rows<8, 32xf16> -> !moe.rows<8, 32xf32> {
// CHECK-NEXT:      moe.yield %[[A]]
// CHECK:         moe.combine %[[H]], %[[W]], %[[PLAN]]
// CHECK-SAME:      : !moe.rows<8, 32xf32>, tensor<?x2xf32> -> tensor<?x32xf16>
func.func @experts(%x: tensor<?x64xf16>, %ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x64xf16>, tensor<?x2xi32> -> !moe.rows<8, 64xf16>
  %up = moe.expert_gemm %rows, @up, %plan : !moe.rows<8, 64xf16> -> !moe.rows<8, 32xf16>
  %h = moe.map (%a = %up) : !moe.rows<8, 32xf16> -> !moe.rows<8, 32xf32> {
    moe.yield %a
  }
  %y = moe.combine %h, %w, %plan : !moe.rows<8, 32xf32>, tensor<?x2xf32> -> tensor<?x32xf16>
  return
}

// CHECK-LABEL: func @map_repeats_a_column
// CHECK-SAME:    (%[[X:.+]]: tensor<?x64xbf16>, %[[S:.+]]: tensor<?x1xf32>)
// CHECK:         moe.map (%[[A:.+]] = %[[X]], %[[B:.+]] = %[[S]])
// CHECK-SAME:      : tensor<?x64xbf16>, tensor<?x1xf32> -> tensor<?x64xbf16> {
// CHECK-NEXT:      %[[P:.+]] = arith.mulf %[[A]], %[[B]]
// CHECK-NEXT:      moe.yield %[[P]]
func.func @map_repeats_a_column(%x: tensor<?x64xbf16>, %s: tensor<?x1xf32>) {
  %y = moe.map (%a = %x, %b = %s) : tensor<?x64xbf16>, tensor<?x1xf32> -> tensor<?x64xbf16> {
    %p = arith.mulf %a, %b : f32
    moe.yield %p
  }
  return
}

// CHECK: moe.weight @odd_rows : tensor<8x32x64xf16> from "gate_up" part 1 of 2 interleaved transposed{{$}}
moe.weight @odd_rows : tensor<8x32x64xf16> from "gate_up" part 1 of 2 interleaved transposed
// CHECK: moe.weight @bias : tensor<8x64x1xf32>{{$}}
moe.weight @bias : tensor<8x64x1xf32>
// CHECK: moe.weight @table : tensor<100x2xi32>{{$}}
moe.weight @table : tensor<100x2xi32>

// CHECK-LABEL: func @routing_rules
// CHECK-SAME:    (%[[L:.+]]: tensor<?x8xf32>, %[[IDS:.+]]: tensor<?x2xi32>)
// CHECK:         moe.route sqrt_softplus %[[L]] top_k 2 normalize floor 5.000000e-01 expert_scale @correction :
// CHECK:         moe.route sparse_mixer %[[L]] top_k 2 margin 2.500000e-01 :
// CHECK:         moe.route softmax %[[L]] top_k 4 groups <count = 4, keep = 4, score = one_each> :
// CHECK:         moe.route sigmoid %[[L]] top_k 2 normalize given %[[IDS]] : tensor<?x8xf32>, tensor<?x2xi32>
func.func @routing_rules(%logits: tensor<?x8xf32>, %ids: tensor<?x2xi32>) {
  %0:2 = moe.route sqrt_softplus %logits top_k 2 expert_scale @correction floor 0.5 normalize
      : tensor<?x8xf32>
  %1:2 = moe.route sparse_mixer %logits top_k 2 margin 0.25 : tensor<?x8xf32>
  %2:2 = moe.route softmax %logits top_k 4 groups <count = 4, keep = 4, score = one_each>
      : tensor<?x8xf32>
  %3:2 = moe.route sigmoid %logits top_k 2 normalize given %ids : tensor<?x8xf32>, tensor<?x2xi32>
  return
}

// CHECK-LABEL: func @read_in_place
// CHECK-SAME:    (%[[X:.+]]: tensor<?x64xf16>, %[[IDS:.+]]: tensor<?x2xi32>, %[[W:.+]]: tensor<?x2xf32>)
// CHECK:         %{{.+}}, %[[PLAN:.+]] = moe.dispatch
// CHECK:         moe.broadcast @correction for %[[IDS]] : tensor<?x2xi32> -> tensor<?x8xf32>
// CHECK:         moe.broadcast @bias for %[[PLAN]] : !moe.plan -> !moe.rows<8, 64xf32>
// CHECK:         moe.spread %[[W]], %[[PLAN]] : tensor<?x2xf32> -> !moe.rows<8, 1xf32>
func.func @read_in_place(%x: tensor<?x64xf16>, %ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x64xf16>, tensor<?x2xi32> -> !moe.rows<8, 64xf16>
  %0 = moe.broadcast @correction for %ids : tensor<?x2xi32> -> tensor<?x8xf32>
  %1 = moe.broadcast @bias for %plan : !moe.plan -> !moe.rows<8, 64xf32>
  %2 = moe.spread %w, %plan : tensor<?x2xf32> -> !moe.rows<8, 1xf32>
  return
}

// CHECK-LABEL: func @apart
// CHECK:         moe.combine apart %{{[^,]+}}, %{{[^,]+}} : !moe.rows<8, 64xf16> -> tensor<?x128xf16>
// CHECK:         moe.combine apart %{{.+}} : !moe.rows<8, 64xf16>, tensor<?x2xf32> -> tensor<?x128xf32>
func.func @apart(%x: tensor<?x64xf16>, %ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x64xf16>, tensor<?x2xi32> -> !moe.rows<8, 64xf16>
  %0 = moe.combine apart %rows, %plan : !moe.rows<8, 64xf16> -> tensor<?x128xf16>
  %1 = moe.combine apart %rows, %w, %plan : !moe.rows<8, 64xf16>, tensor<?x2xf32> -> tensor<?x128xf32>
  return
}

// CHECK-LABEL: func @named_ports
// CHECK-SAME:    (%[[X:.+]]: tensor<?x64xf16>, %[[KEYS:.+]]: tensor<?x1xi32> {moe.name = "input_ids"})
// CHECK-SAME:    -> (tensor<?x1xf32>, tensor<?x2xi32> {moe.name = "experts"})
// CHECK:         moe.mean_square %[[X]] : tensor<?x64xf16> -> tensor<?x1xf32>
// CHECK:         moe.lookup %[[KEYS]], @table : tensor<?x1xi32> -> tensor<?x2xi32>
func.func @named_ports(%x: tensor<?x64xf16>, %keys: tensor<?x1xi32> {moe.name = "input_ids"})
    -> (tensor<?x1xf32>, tensor<?x2xi32> {moe.name = "experts"}) {
  %mean = moe.mean_square %x : tensor<?x64xf16> -> tensor<?x1xf32>
  %ids = moe.lookup %keys, @table : tensor<?x1xi32> -> tensor<?x2xi32>
  return %mean, %ids : tensor<?x1xf32>, tensor<?x2xi32>
}

// CHECK: moe.weight @rows : tensor<8x64xbf16> from "gate" part 0 of 10 span 8
moe.weight @rows : tensor<8x64xbf16> from "gate" part 0 of 10 span 8
// CHECK: moe.weight @stack : tensor<8x32x64xbf16> spare 2 quantized <codes = e2m1, scales = f8E4M3FN, group = 16>
moe.weight @stack : tensor<8x32x64xbf16> spare 2 quantized <codes = e2m1, scales = f8E4M3FN, group = 16>

// CHECK-LABEL: func @identity_experts
// CHECK:         moe.dispatch %{{.+}} by %[[IDS:.+]] below 8
// CHECK:         moe.weight_sum %{{.+}} by %[[IDS]] from 8 : tensor<?x2xf32>, tensor<?x2xi32> -> tensor<?x1xf32>
func.func @identity_experts(%x: tensor<?x64xf16>, %logits: tensor<?x10xf32>) {
  %ids, %w = moe.route softmax %logits top_k 2 : tensor<?x10xf32>
  %rows, %plan = moe.dispatch %x by %ids below 8 : tensor<?x64xf16>, tensor<?x2xi32> -> !moe.rows<8, 64xf16>
  %sum = moe.weight_sum %w by %ids from 8 : tensor<?x2xf32>, tensor<?x2xi32> -> tensor<?x1xf32>
  return
}
