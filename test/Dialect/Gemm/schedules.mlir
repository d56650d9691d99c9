// RUN: moe-opt %s | moe-opt | FileCheck %s
// RUN: moe-opt %s --mlir-print-op-generic | moe-opt | FileCheck %s

// Fields come in any order, and are printed in one, without their defaults.
// CHECK-LABEL: func private @gpu_units
// CHECK-SAME:    fma = #gemm.simt<fma, tile_rows = 96, row_step = 6, tile_columns = 64>
// CHECK-SAME:    mma = #gemm.sm90<mma, tile_rows = 48, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>
// CHECK-SAME:    wgmma = #gemm.sm90<wgmma, tile_rows = 32, row_step = 16, tile_columns = 128, k_splits = 3, tile_k = 64, stages = 4, consumers = 2, consumer_registers = 208>
func.func private @gpu_units() attributes {
  fma = #gemm.simt<fma, tile_rows = 96, row_step = 6, tile_columns = 64, k_splits = 1>,
  mma = #gemm.sm90<mma, stages = 2, tile_k = 64, tile_columns = 64, row_step = 8, tile_rows = 48>,
  wgmma = #gemm.sm90<wgmma, tile_rows = 32, row_step = 16, tile_columns = 128, k_splits = 3,
                     tile_k = 64, stages = 4, consumers = 2, consumer_registers = 208>}

// Each block of a cluster may have the most rows.
// CHECK-LABEL: func private @sm90_fields
// CHECK-SAME:    all = #gemm.sm90<wgmma, tile_rows = 32, row_step = 16, tile_columns = 128, tile_k = 64, stages = 2, consumers = 2, ping_pong = 1, cluster_size = 2, dynamic_scheduler = 1, evict_first = 1>
// CHECK-SAME:    defaults = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>
// CHECK-SAME:    swapped = #gemm.sm90<wgmma, tile_rows = 128, row_step = 64, tile_columns = 128, tile_k = 128, stages = 2, rows_as_a = 1, lookahead = 1>
// CHECK-SAME:    tallest = #gemm.sm90<wgmma, tile_rows = 512, row_step = 64, tile_columns = 128, tile_k = 64, stages = 2, consumers = 2, cluster_size = 2>
func.func private @sm90_fields() attributes {
  all = #gemm.sm90<wgmma, tile_rows = 32, row_step = 16, tile_columns = 128, tile_k = 64, stages = 2,
                   consumers = 2, ping_pong = 1, cluster_size = 2, dynamic_scheduler = 1, evict_first = 1>,
  defaults = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2,
                        ping_pong = 0, cluster_size = 1, dynamic_scheduler = 0, evict_first = 0>,
  swapped = #gemm.sm90<wgmma, tile_rows = 128, row_step = 64, tile_columns = 128, tile_k = 128,
                       stages = 2, lookahead = 1, rows_as_a = 1>,
  tallest = #gemm.sm90<wgmma, tile_rows = 512, row_step = 64, tile_columns = 128, tile_k = 64,
                       stages = 2, consumers = 2, cluster_size = 2>}

// CHECK-LABEL: func private @cpu_units
// CHECK-SAME:    amx = #gemm.cpu<amx, tile_rows = 96, row_step = 32, tile_columns = 64, tile_k = 512>
// CHECK-SAME:    dot = #gemm.cpu<dot, tile_rows = 96, row_step = 6, tile_columns = 64, tile_k = 512>
// CHECK-SAME:    simd = #gemm.cpu<simd, tile_rows = 96, row_step = 6, tile_columns = 16, tile_k = 256>
func.func private @cpu_units() attributes {
  amx = #gemm.cpu<amx, tile_rows = 96, row_step = 32, tile_columns = 64, tile_k = 512>,
  dot = #gemm.cpu<dot, tile_rows = 96, row_step = 6, tile_columns = 64, tile_k = 512>,
  simd = #gemm.cpu<simd, tile_rows = 96, row_step = 6, tile_columns = 16, tile_k = 256>}

// CHECK-LABEL: func private @sm80_fields
// CHECK-SAME:    all = #gemm.sm80<mma, tile_rows = 128, row_step = 8, tile_columns = 256, tile_k = 64, stages = 3, warps = 8, warps_m = 2, occupancy = 2, dynamic_scheduler = 1>
// CHECK-SAME:    defaults = #gemm.sm80<mma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>
func.func private @sm80_fields() attributes {
  all = #gemm.sm80<mma, tile_rows = 128, row_step = 8, tile_columns = 256, tile_k = 64, stages = 3,
                   warps = 8, warps_m = 2, occupancy = 2, dynamic_scheduler = 1>,
  defaults = #gemm.sm80<mma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2,
                        warps = 4, warps_m = 1, occupancy = 1>}
