// RUN: moe-opt %s | moe-opt | FileCheck %s
// RUN: moe-opt %s --mlir-print-op-generic | moe-opt | FileCheck %s

// CHECK: module @defaults attributes {moe.target = #moe.target<kind = cpu>, moe.version = 1 : i64}
module @defaults attributes {moe.target = #moe.target<kind = cpu, processors = 1, vector_bits = 128, unit = simd>,
                             moe.version = 1} {}
// CHECK: #moe.target<kind = cpu, vector_bits = 512>
module attributes {moe.target = #moe.target<kind = cpu, vector_bits = 512>} {}
// CHECK: #moe.target<kind = cpu, vector_bits = 512, unit = amx>
module attributes {moe.target = #moe.target<kind = cpu, vector_bits = 512, unit = amx>} {}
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

// Each block of a pair may have the most rows.
// CHECK-LABEL: func private @hopper_fields
// CHECK-SAME:    all = #moe.schedule<unit = wgmma, rows = 32, step = 16, columns = 128, depth = 64, stages = 2, consumers = 2, teams = 2, blocks = 2, queue = 1, evict = 1>
// CHECK-SAME:    defaults = #moe.schedule<unit = wgmma, rows = 8, step = 8, columns = 64, depth = 64, stages = 2>
// CHECK-SAME:    tallest = #moe.schedule<unit = wgmma, rows = 512, step = 64, columns = 128, depth = 64, stages = 2, consumers = 2, blocks = 2>
func.func private @hopper_fields() attributes {
  all = #moe.schedule<unit = wgmma, rows = 32, step = 16, columns = 128, depth = 64, stages = 2,
                      consumers = 2, teams = 2, blocks = 2, queue = 1, evict = 1>,
  defaults = #moe.schedule<unit = wgmma, rows = 8, step = 8, columns = 64, depth = 64, stages = 2,
                           teams = 1, blocks = 1, queue = 0, evict = 0>,
  tallest = #moe.schedule<unit = wgmma, rows = 512, step = 64, columns = 128, depth = 64,
                          stages = 2, consumers = 2, blocks = 2>}

// CHECK-LABEL: func private @cpu_units
// CHECK-SAME:    amx = #moe.schedule<unit = amx, rows = 96, step = 32, columns = 64, depth = 512>
// CHECK-SAME:    dot = #moe.schedule<unit = dot, rows = 96, step = 6, columns = 64, depth = 512>
// CHECK-SAME:    simd = #moe.schedule<unit = simd, rows = 96, step = 6, columns = 16, depth = 256>
func.func private @cpu_units() attributes {
  amx = #moe.schedule<unit = amx, rows = 96, step = 32, columns = 64, depth = 512>,
  dot = #moe.schedule<unit = dot, rows = 96, step = 6, columns = 64, depth = 512>,
  simd = #moe.schedule<unit = simd, rows = 96, step = 6, columns = 16, depth = 256>}
