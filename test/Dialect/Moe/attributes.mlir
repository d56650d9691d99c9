// RUN: moe-opt %s | moe-opt | FileCheck %s
// RUN: moe-opt %s --mlir-print-op-generic | moe-opt | FileCheck %s

// CHECK: module @defaults attributes {moe.target = #moe.target<kind = cpu>, moe.version = 1 : i64}
module @defaults attributes {moe.target = #moe.target<kind = cpu, processors = 1, vector_bits = 128>,
                             moe.version = 1} {}
// CHECK: #moe.target<kind = cpu, vector_bits = 512>
module attributes {moe.target = #moe.target<kind = cpu, vector_bits = 512>} {}
// CHECK: #moe.target<kind = gpu, processors = 40>
module attributes {moe.target = #moe.target<kind = gpu, processors = 40>} {}
// CHECK: #moe.target<kind = sm_90a, processors = 132>
module attributes {moe.target = #moe.target<processors = 132, kind = sm_90a>} {}

// CHECK: func private @sizes() attributes {moe.max_tokens = 16 : i64, moe.workspace_bytes = 0 : i64}
func.func private @sizes() attributes {moe.max_tokens = 16, moe.workspace_bytes = 0}

// CHECK-LABEL: func private @on_their_own
// CHECK-SAME:    fma = #moe.schedule<unit = fma, rows = 96, step = 6, columns = 64>
// CHECK-SAME:    groups = #moe.groups<count = 8, keep = 4, score = top2_sum>
// CHECK-SAME:    layout = #moe.layout<rows = 64, depth = 32, interleave = 8>
// CHECK-SAME:    wgmma = #moe.schedule<unit = wgmma, rows = 32, step = 16, columns = 128, splits = 3, depth = 64, stages = 4, consumers = 2>
func.func private @on_their_own() attributes {
  fma = #moe.schedule<unit = fma, rows = 96, step = 6, columns = 64, splits = 1>,
  groups = #moe.groups<count = 8, keep = 4, score = top2_sum>,
  layout = #moe.layout<rows = 64, depth = 32, interleave = 8>,
  wgmma = #moe.schedule<unit = wgmma, rows = 32, step = 16, columns = 128, splits = 3,
                        depth = 64, stages = 4, consumers = 2>}
