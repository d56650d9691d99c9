// RUN: moe-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{the sm90 back end has no unit fma}}
#schedule = #gemm.sm90<fma>

// -----

// expected-error @below {{the simt back end has no unit wgmma}}
#schedule = #gemm.simt<wgmma>

// -----

// expected-error @below {{the cpu back end has no unit mma}}
#schedule = #gemm.cpu<mma>

// -----

// expected-error @below {{expected tile_rows only once}}
#schedule = #gemm.simt<fma, tile_rows = 8, tile_rows = 8>

// -----

// expected-error @below {{expected tile_rows (0) to be between 1 and 1024}}
#schedule = #gemm.simt<fma, tile_rows = 0, row_step = 1, tile_columns = 1>

// -----

// expected-error @below {{expected row_step (17) to be at most 16}}
#schedule = #gemm.simt<fma, tile_rows = 32, row_step = 17, tile_columns = 1>

// -----

// expected-error @below {{the simt back end has no field stages}}
#schedule = #gemm.simt<fma, tile_rows = 1, row_step = 1, tile_columns = 1, stages = 2>

// -----

// expected-error @below {{expected row_step (4) to be a multiple of 8, and tile_rows (8) a multiple of it, up to 256}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 4, tile_columns = 64, tile_k = 64, stages = 2>

// -----

// expected-error @below {{expected consumers (5) to be between 1 and 2}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, consumers = 5>

// -----

// expected-error @below {{expected tile_columns (96) to be}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 96, tile_k = 64, stages = 2>

// -----

// expected-error @below {{expected at least 2 stages}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 1>

// -----

// expected-error @below {{expected stages (33) to be between 1 and 32}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 33>

// -----

// expected-error @below {{expected ping_pong (2) to be between 0 and 1}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, ping_pong = 2>

// -----

// expected-error @below {{expected cluster_size (0) to be between 1 and 2}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, cluster_size = 0>

// -----

// expected-error @below {{expected dynamic_scheduler (2) to be between 0 and 1}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, dynamic_scheduler = 2>

// -----

// expected-error @below {{expected evict_first (-1) to be between 0 and 1}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, evict_first = -1>

// -----

// expected-error @below {{expected a row_step of 64 for rows_as_a}}
#schedule = #gemm.sm90<wgmma, tile_rows = 64, row_step = 16, tile_columns = 64, tile_k = 128, stages = 2, rows_as_a = 1>

// -----

// expected-error @below {{expected 2 consumers for ping_pong}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, ping_pong = 1>

// -----

// expected-error @below {{expected tile_columns (256) to be 64 or 128 for each of the 1 consumers that share them}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 256, tile_k = 64, stages = 2, consumers = 2, ping_pong = 1>

// -----

// expected-error @below {{tile_rows (24) a multiple of it, up to 256 for each block}}
#schedule = #gemm.sm90<wgmma, tile_rows = 24, row_step = 8, tile_columns = 128, tile_k = 64, stages = 2, cluster_size = 2>

// -----

// expected-error @below {{tile_rows (528) a multiple of it, up to 256 for each block}}
#schedule = #gemm.sm90<wgmma, tile_rows = 528, row_step = 8, tile_columns = 128, tile_k = 64, stages = 2, cluster_size = 2>

// -----

// expected-error @below {{expected at least 64 columns for each block to load}}
#schedule = #gemm.sm90<wgmma, tile_rows = 16, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, cluster_size = 2>

// -----

// expected-error @below {{the simt back end has no field tile_k}}
#schedule = #gemm.simt<fma, tile_rows = 8, row_step = 4, tile_columns = 32, tile_k = 32>

// -----

// expected-error @below {{the cpu back end has no field dynamic_scheduler}}
#schedule = #gemm.cpu<simd, tile_rows = 96, row_step = 6, tile_columns = 64, tile_k = 32, dynamic_scheduler = 1>

// -----

// expected-error @below {{expected tile_k (48) to be a multiple of 32}}
#schedule = #gemm.cpu<simd, tile_rows = 96, row_step = 6, tile_columns = 64, tile_k = 48>

// -----

// expected-error @below {{expected tile_rows times the sum of tile_k and tile_columns to be at most 262144}}
#schedule = #gemm.cpu<simd, tile_rows = 512, row_step = 6, tile_columns = 64, tile_k = 512>

// -----

// expected-error @below {{expected tile_rows (5) to be at most 4 for gemv}}
#schedule = #gemm.cpu<amx, tile_rows = 5, tile_columns = 64, tile_k = 32, gemv = 1>

// -----

// expected-error @below {{expected row_step (32) to be at most 16}}
#schedule = #gemm.cpu<dot, tile_rows = 96, row_step = 32, tile_columns = 64, tile_k = 32>

// -----

// expected-error @below {{expected row_step (8) to be 16 or 32, and tile_rows (96) a multiple of it}}
#schedule = #gemm.cpu<amx, tile_rows = 96, row_step = 8, tile_columns = 64, tile_k = 32>

// -----

// expected-error @below {{expected row_step (32) to be 16 or 32, and tile_rows (48) a multiple of it}}
#schedule = #gemm.cpu<amx, tile_rows = 48, row_step = 32, tile_columns = 64, tile_k = 32>

// -----

// expected-error @below {{expected at most 48 rows for each block with mma}}
#schedule = #gemm.sm90<mma, tile_rows = 56, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>

// -----

// expected-error @below {{expected consumer_registers (208) only for 2 consumers, and to be a multiple of 8 above 168}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, consumer_registers = 208>

// -----

// expected-error @below {{expected consumer_registers (204) only for 2 consumers, and to be a multiple of 8 above 168}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, consumers = 2, ping_pong = 1, consumer_registers = 204>

// -----

// expected-error @below {{expected consumer_registers (168) only for 2 consumers, and to be a multiple of 8 above 168}}
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, consumers = 2, ping_pong = 1, consumer_registers = 168>

// -----

// expected-error @below {{expected warps (4) to be 4 or 8, and 8 for a warps_m of 2}}
#schedule = #gemm.sm80<mma, tile_rows = 16, row_step = 8, tile_columns = 64, stages = 2, warps_m = 2>

// -----

// expected-error @below {{and tile_rows (24) a multiple of it for each of warps_m}}
#schedule = #gemm.sm80<mma, tile_rows = 24, row_step = 8, tile_columns = 128, stages = 2, warps = 8, warps_m = 2>

// -----

// expected-error @below {{expected tile_columns (64) to be 16, 32 or 64 for each of the 8 warps}}
#schedule = #gemm.sm80<mma, tile_rows = 8, row_step = 8, tile_columns = 64, stages = 2, warps = 8>
