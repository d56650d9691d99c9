// RUN: moe-opt %s --split-input-file --verify-diagnostics

moe.weight @w : tensor<4x4xf32>
func.func @unpacked() {
  // expected-error @below {{expected a matrix to be packed first}}
  %w = tile.weight @w : memref<4x4xf32>
  return
}

// -----

func.func @missing_weight() {
  // expected-error @below {{expected @w to name a weight}}
  %w = tile.weight @w : memref<4xf32>
  return
}

// -----

moe.weight @w : tensor<4xf32>
func.func @converted_weight() {
  // expected-error @below {{expected type 'memref<4xf32>', got 'memref<4xf16>'}}
  %w = tile.weight @w : memref<4xf16>
  return
}

// -----

func.func @missing_kernel() {
  // expected-error @below {{expected @absent to name a function}}
  tile.launch "k" @absent() blocks 1
  return
}

// -----

func.func @no_phase() {
  // expected-error @below {{expected at least one tile.for_each}}
  tile.kernel "k" {
    %zero = arith.constant 0 : i32
  }
  return
}

// -----

func.func @gemm_in_a_phase(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x64x32xf16>) {
  // expected-error @below {{expected a GEMM only in a phase that spreads over the device}}
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 32, depth = 1, interleave = 32>
          schedule(#gemm.simt<fma, tile_rows = 8, row_step = 4, tile_columns = 32>)
          : memref<?x64xf16>, memref<1x1x64x32xf16> {
      ^bb0(%row: i32, %p: vector<32xf32>):
      }
    }
    tile.for_each %i < %n max 1 {
    }
  }
  return
}

// -----

func.func @repeated_gemm(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x64x32xf16>) {
  // expected-error @below {{expected a GEMM only in a phase that spreads over the device}}
  tile.kernel "k" repeating {
    tile.for_each %i < %n max 1 {
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 32, depth = 1, interleave = 32>
          schedule(#gemm.simt<fma, tile_rows = 8, row_step = 4, tile_columns = 32>)
          : memref<?x64xf16>, memref<1x1x64x32xf16> {
      ^bb0(%row: i32, %p: vector<32xf32>):
      }
    }
    tile.for_each %i < %n max 1 {
    }
  }
  return
}

// -----

func.func @local_buffer_of_many_blocks(%n: i32) {
  // expected-error @below {{expected local buffers only with several phases}}
  tile.kernel "k" {
    %b = tile.buffer : memref<4xi32>
    tile.for_each %i < %n max 1 {
    }
  }
  return
}

// -----

func.func @write_beside_the_items(%n: i32, %b: memref<4xi32>) {
  tile.kernel "k" {
    // expected-error @below {{expected writes to be inside a tile.for_each}}
    tile.store %n, %b[%n] : i32, memref<4xi32>[i32]
    tile.for_each %i < %n max 1 {
    }
  }
  return
}

// -----

func.func @wide_index(%n: i32) {
  tile.kernel "k" {
    // expected-error @below {{expected a body with one i32 argument}}
    "tile.for_each"(%n) <{max_count = 1}> ({
    ^bb0(%i: i64):
    }) : (i32) -> ()
  }
  return
}

// -----

func.func @counter_of_floats(%n: i32, %counter: memref<1xf32>) {
  tile.kernel "k" {
    // expected-error @below {{operand #1 must be 1D memref of 32-bit signless integer values}}
    tile.for_each %i < %n max 1 counter %counter : memref<1xf32> {
    }
  }
  return
}

// -----

func.func @too_many_items(%n: i32) {
  tile.kernel "k" {
    // expected-error @below {{expected at most 1073741824 work items, got 1073741825}}
    // expected-note @below {{compile for fewer tokens}}
    tile.for_each %i < %n max 1073741825 {
    }
  }
  return
}

// -----

func.func @dynamic_width(%b: memref<4x?xf32>, %i: i32) {
  // expected-error @below {{expected a static buffer with strides, or a dense one that is dynamic in at most its first dimension}}
  %v = tile.load %b[%i, %i] : f32, memref<4x?xf32>[i32, i32]
  return
}

// -----

func.func @missing_index(%b: memref<4x4xf32>, %i: i32) {
  // expected-error @below {{expected 2 indices, got 1}}
  %v = tile.load %b[%i] : f32, memref<4x4xf32>[i32]
  return
}

// -----

func.func @integer_from_floats(%b: memref<4xf32>, %i: i32) {
  // expected-error @below {{expected f32 values for a float buffer and i32 values for an i32 one}}
  %v = tile.load %b[%i] : i32, memref<4xf32>[i32]
  return
}

// -----

func.func @short_index(%b: memref<4xf32>, %i: vector<4xi32>) {
  // expected-error @below {{expected vector indices and masks as long as the value}}
  %v = tile.load %b[%i] : vector<8xf32>, memref<4xf32>[vector<4xi32>]
  return
}

// -----

func.func @run_of_tokens(%b: memref<?xf32>, %i: i32) {
  // expected-error @below {{expected a run to lie in a row of static width}}
  %v = tile.load %b[%i] : vector<8xf32>, memref<?xf32>[i32]
  return
}

// -----

func.func @store_of_integer_to_floats(%b: memref<4xf32>, %i: i32) {
  // expected-error @below {{expected f32 values for a float buffer}}
  tile.store %i, %b[%i] : i32, memref<4xf32>[i32]
  return
}

// -----

func.func @increment_of_a_run(%b: memref<4xi32>, %i: i32) {
  // expected-error @below {{expected a vector index}}
  %v = tile.increment %b[%i] : vector<4xi32>, memref<4xi32>[i32]
  return
}

// -----

func.func @discard_of_an_argument(%b: memref<4x64xf16>, %rows: vector<32xi32>, %i: i32) {
  // expected-error @below {{expected a dense tile.buffer of two dimensions}}
  tile.discard %b[%rows, %i] length 64 : vector<32xi32>, memref<4x64xf16>
  return
}

// -----

func.func @discard_of_too_much(%rows: vector<32xi32>, %i: i32) {
  %b = tile.buffer : memref<4x64xf16>
  // expected-error @below {{expected a length of at most 2097152}}
  tile.discard %b[%rows, %i] length 4000000 : vector<32xi32>, memref<4x64xf16>
  return
}

// -----

func.func @op_after_gemm(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x64x32xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected to be the last op of its tile.for_each}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 32, depth = 1, interleave = 32>
          schedule(#gemm.simt<fma, tile_rows = 8, row_step = 4, tile_columns = 32>)
          : memref<?x64xf16>, memref<1x1x64x32xf16> {
      ^bb0(%row: i32, %p: vector<32xf32>):
      }
      %zero = arith.constant 0 : i32
    }
  }
  return
}

// -----

func.func @no_projection(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x64x32xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected a body that takes a row and 1 or 2 projections}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 32, depth = 1, interleave = 32>
          schedule(#gemm.simt<fma, tile_rows = 8, row_step = 4, tile_columns = 32>)
          : memref<?x64xf16>, memref<1x1x64x32xf16> {
      ^bb0(%row: i32):
      }
    }
  }
  return
}

// -----

func.func @short_accumulators(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x64x32xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected accumulators of type 'vector<32xf32>', got 'vector<16xf32>'}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 32, depth = 1, interleave = 32>
          schedule(#gemm.simt<fma, tile_rows = 8, row_step = 4, tile_columns = 32>)
          : memref<?x64xf16>, memref<1x1x64x32xf16> {
      ^bb0(%row: i32, %p: vector<16xf32>):
      }
    }
  }
  return
}

// -----

func.func @shallow_weights(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x8x32xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected packed weights as deep as the input}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 32, depth = 1, interleave = 32>
          schedule(#gemm.simt<fma, tile_rows = 8, row_step = 4, tile_columns = 32>)
          : memref<?x64xf16>, memref<1x1x8x32xf16> {
      ^bb0(%row: i32, %p: vector<32xf32>):
      }
    }
  }
  return
}

// -----

func.func @empty_split(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected each of the 2 split-K parts to get some of the depth 64}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, k_splits = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @wgmma_of_f32(%n: i32, %x: memref<?x64xf32>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{cannot use wgmma: expected operands of one type, got f32 and f16}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xf32>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @wgmma_of_another_layout(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected the layout <rows = 64, depth = 64, interleave = 8, fragment = 0, scale_rows = 1>}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 16>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @missing_counter(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected the tile.for_each to have a counter, for the dynamic tile scheduler}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2, dynamic_scheduler = 1>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @panel_of_another_unit(%n: i32, %x: memref<?x64xbf16>, %w: memref<1x1x32x16x2xbf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected weights in the layout of its unit; run moe-pack-weights}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 16, depth = 2, interleave = 16>
          schedule(#gemm.cpu<dot, tile_rows = 96, row_step = 6, tile_columns = 64, tile_k = 32>)
          : memref<?x64xbf16>, memref<1x1x32x16x2xbf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @part_of_a_panel(%n: i32, %x: memref<?x64xf32>, %w: memref<1x1x64x16xf32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected weights in the layout of its unit; run moe-pack-weights}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 16, depth = 1, interleave = 16>
          schedule(#gemm.cpu<simd, tile_rows = 96, row_step = 6, tile_columns = 24, tile_k = 32>)
          : memref<?x64xf32>, memref<1x1x64x16xf32> {
      ^bb0(%row: i32, %p: vector<24xf32>):
      }
    }
  }
  return
}

// -----

func.func @short_runs(%n: i32, %x: memref<?x64xf32>, %w: memref<1x1x64x16xf32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected weights in the layout of its unit; run moe-pack-weights}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 16, depth = 1, interleave = 8>
          schedule(#gemm.cpu<simd, tile_rows = 96, row_step = 6, tile_columns = 16, tile_k = 32>)
          : memref<?x64xf32>, memref<1x1x64x16xf32> {
      ^bb0(%row: i32, %p: vector<16xf32>):
      }
    }
  }
  return
}

// -----

func.func @unpaired_bf16(%n: i32, %x: memref<?x64xbf16>, %w: memref<1x1x64x16xbf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected weights in the layout of its unit; run moe-pack-weights}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 16, depth = 1, interleave = 16>
          schedule(#gemm.cpu<simd, tile_rows = 96, row_step = 6, tile_columns = 16, tile_k = 32>)
          : memref<?x64xbf16>, memref<1x1x64x16xbf16> {
      ^bb0(%row: i32, %p: vector<16xf32>):
      }
    }
  }
  return
}

// -----

func.func @dot_of_f16(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{cannot use dot: expected bf16 operands}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 1, interleave = 64>
          schedule(#gemm.cpu<dot, tile_rows = 96, row_step = 6, tile_columns = 64, tile_k = 32>)
          : memref<?x64xf16>, memref<1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @amx_of_f32_rows(%n: i32, %x: memref<?x64xf32>, %w: memref<1x1x32x32x2xbf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{cannot use amx: expected bf16 operands}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 32, depth = 2, interleave = 32>
          schedule(#gemm.cpu<amx, tile_rows = 96, row_step = 32, tile_columns = 32, tile_k = 32>)
          : memref<?x64xf32>, memref<1x1x32x32x2xbf16> {
      ^bb0(%row: i32, %p: vector<32xf32>):
      }
    }
  }
  return
}

// -----

func.func @amx_with_a_tail(%n: i32, %x: memref<?x48xbf16>, %w: memref<1x1x24x32x2xbf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{cannot use amx: expected a depth that is a multiple of 32}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 32, depth = 2, interleave = 32>
          schedule(#gemm.cpu<amx, tile_rows = 96, row_step = 32, tile_columns = 32, tile_k = 32>)
          : memref<?x48xbf16>, memref<1x1x24x32x2xbf16> {
      ^bb0(%row: i32, %p: vector<32xf32>):
      }
    }
  }
  return
}

// -----

func.func @shallow_stage(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected tile_k (32) to be a multiple of 64}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 32, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @too_many_accumulators(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{the schedule needs 256 accumulators in a thread}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 256, row_step = 8, tile_columns = 128, tile_k = 64, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<128xf32>):
      }
    }
  }
  return
}

// -----

func.func @too_much_shared_memory(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{bytes of shared memory, and 232448 fit}}
      tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 32>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @missing_scales(%n: i32, %x: memref<?x128xbf16>, %w: memref<1x1x2x64x8xi32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected the planes that moe-pack-weights gives its format}}
      tile.matmul %x[%i for %n], %w[%n, %n]
          quantized <codes = int4, scales = f16, group = 32> split %n layout <rows = 64, depth = 64, interleave = 8, fragment = 2>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 128, stages = 2>)
          : memref<?x128xbf16>, memref<1x1x2x64x8xi32> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @operands_of_two_kinds(%n: i32, %x: memref<?x128xi8>, %w: memref<1x1x1x64x32xi32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected rows of 8 bits to meet weights whose values their type has, without act-order}}
      tile.matmul %x[%i for %n], %w[%n, %n]
          quantized <codes = e4m3, scales = f32> split %n layout <rows = 64, depth = 128, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 128, stages = 2>)
          : memref<?x128xi8>, memref<1x1x1x64x32xi32> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @endless_vector(%n: i32) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected a vector of at most 32768 elements}}
      %positions = tile.iota : vector<1048576xi32>
    }
  }
  return
}

// -----

func.func @early_fetch_without_a_gemm(%n: i32) {
  // expected-error @below {{expected a GEMM alone for early_fetch, and one after other phases for spare_blocks}}
  tile.kernel "k" early_fetch {
    tile.for_each %i < %n max 1 {
    }
  }
  return
}

// -----

func.func @early_fetch_after_a_phase(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  // expected-error @below {{expected a GEMM alone for early_fetch, and one after other phases for spare_blocks}}
  tile.kernel "k" repeating early_fetch {
    tile.for_each %i < %n max 1 {
    }
    tile.for_each %i < %n max 1 {
      tile.matmul %x[%i for %n], %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @spare_blocks_without_a_gemm(%n: i32) {
  // expected-error @below {{expected a GEMM alone for early_fetch, and one after other phases for spare_blocks}}
  tile.kernel "k" repeating spare_blocks 1 {
    tile.for_each %i < %n max 1 {
    }
    tile.for_each %i < %n max 1 {
    }
  }
  return
}

// -----

func.func @spare_blocks_without_phases(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  // expected-error @below {{expected a GEMM alone for early_fetch, and one after other phases for spare_blocks}}
  tile.kernel "k" spare_blocks 1 {
    tile.for_each %i < %n max 1 {
      tile.matmul %x[%i for %n], %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @fragments_of_floats(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected fragments only of quantised weights, with 8 words in a row}}
      tile.matmul %x[%i for %n], %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8, fragment = 2>
          schedule(#gemm.simt<fma, tile_rows = 8, row_step = 8, tile_columns = 64>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @blocks_of_another_layout(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x32x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected weights in the blocks of their layout}}
      tile.matmul %x[%i for %n], %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x32x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @words_without_a_format(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xi32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected weights of floats, or words of i32 if they are quantized}}
      tile.matmul %x[%i for %n], %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xi32> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @too_few_input_scales(%n: i32, %x: memref<?x128xi8>, %w: memref<1x1x1x64x32xi32>,
    %s: memref<?x2xf32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected a scale for each group of the input, a multiple of 32}}
      tile.matmul %x[%i for %n] scaled %s group 32 : memref<?x2xf32>, %w[%n, %n] quantized <codes = int8, scales = f32>
          split %n layout <rows = 64, depth = 128, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 128, stages = 2>)
          : memref<?x128xi8>, memref<1x1x1x64x32xi32> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @scaled_floats(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>,
    %s: memref<?x2xf32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{cannot use wgmma: expected scales only for rows of 8 bits}}
      tile.matmul %x[%i for %n] scaled %s group 32 : memref<?x2xf32>, %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @unaligned_rows(%n: i32, %x: memref<?x60xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{cannot use wgmma: expected rows of 8 or 16 bits that fill a multiple of 16 bytes}}
      tile.matmul %x[%i for %n], %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x60xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @odd_group(%n: i32, %x: memref<?x768xf16>, %w: memref<1x1x12x64x8xi32>,
    %s: memref<1x1x8x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{cannot use wgmma: expected scales for a power of two of values, from 16 on}}
      tile.matmul %x[%i for %n], %w[%n, %n] quantized <codes = int4, scales = f16, group = 96>
          scales %s : memref<1x1x8x64xf16>
          split %n layout <rows = 64, depth = 64, interleave = 8, fragment = 2>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x768xf16>, memref<1x1x12x64x8xi32> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @integer_overflow(%n: i32, %x: memref<?x131200xi8>, %w: memref<1x1x1025x64x32xi32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{cannot use wgmma: expected a sum of integers that fits in 32 bits}}
      tile.matmul %x[%i for %n], %w[%n, %n] quantized <codes = int8, scales = f32>
          split %n layout <rows = 64, depth = 128, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 128, stages = 2>)
          : memref<?x131200xi8>, memref<1x1x1025x64x32xi32> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @stage_across_groups(%n: i32, %x: memref<?x768xf16>, %w: memref<1x1x12x64x8xi32>,
    %s: memref<1x1x6x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected tile_k (192) to divide the group of a scale (128), or to be a multiple of it}}
      tile.matmul %x[%i for %n], %w[%n, %n] quantized <codes = int4, scales = f16, group = 128>
          scales %s : memref<1x1x6x64xf16>
          split %n layout <rows = 64, depth = 64, interleave = 8, fragment = 2>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 192, stages = 2>)
          : memref<?x768xf16>, memref<1x1x12x64x8xi32> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @mma_of_floats(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{cannot use mma: expected weights that are dequantised to 16 bits}}
      tile.matmul %x[%i for %n], %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<mma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @small_step_of_integers(%n: i32, %x: memref<?x128xi8>, %w: memref<1x1x1x64x32xi32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected a row_step that is a multiple of 16 for over 32 rows of i8}}
      tile.matmul %x[%i for %n], %w[%n, %n] quantized <codes = int8, scales = f32>
          split %n layout <rows = 64, depth = 128, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 40, row_step = 8, tile_columns = 64, tile_k = 128, stages = 2>)
          : memref<?x128xi8>, memref<1x1x1x64x32xi32> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @too_few_rows_to_quantise(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected a multiple of 16 rows, from 32 on, to quantise the output}}
      tile.matmul %x[%i for %n], %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8>
          schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
        %rounded = tile.round %p to f16 : vector<64xf32>
      }
    }
  }
  return
}

// -----

func.func @missing_escapes(%n: i32, %x: memref<?x64xbf16>, %w: memref<1x1x1x49x32xi32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected escapes just for a compressed layout}}
      tile.matmul %x[%i for %n], %w[%n, %n]
          split %n layout <rows = 64, depth = 64, interleave = 8, compressed = true>
          schedule(#gemm.sm90<mma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xbf16>, memref<1x1x1x49x32xi32> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}

// -----

func.func @plain_blocks(%n: i32, %x: memref<?x64xbf16>, %w: memref<1x1x1x64x64xbf16>, %e: memref<1x17x32xi32>) {
  tile.kernel "k" {
    tile.for_each %i < %n max 1 {
      // expected-error @below {{expected the planes that moe-pack-weights gives a compressed layout}}
      tile.matmul %x[%i for %n], %w[%n, %n] escapes %e : memref<1x17x32xi32>
          split %n layout <rows = 64, depth = 64, interleave = 8, compressed = true>
          schedule(#gemm.sm90<mma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
          : memref<?x64xbf16>, memref<1x1x1x64x64xbf16> {
      ^bb0(%row: i32, %p: vector<64xf32>):
      }
    }
  }
  return
}
