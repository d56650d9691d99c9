// RUN: moe-opt %s --convert-tile-to-nvvm --split-input-file --verify-diagnostics

// expected-error @below {{expected a GPU as the moe.target}}
module attributes {moe.target = #moe.target<arch = cpu>} {}

// -----

module attributes {moe.target = #moe.target<arch = sm_90a>} {
  func.func @unexpanded(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x64x32xf16>) {
    tile.kernel "k" {
      tile.for_each %i < %n max 1 {
        // expected-error @below {{must be expanded first; run moe-expand-matmul}}
        tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 32, depth = 1, interleave = 32>
            schedule(#gemm.simt<fma, tile_rows = 8, row_step = 4, tile_columns = 32>)
            : memref<?x64xf16>, memref<1x1x64x32xf16> {
        ^bb0(%row: i32, %p: vector<32xf32>):
        }
      }
    }
    return
  }
}

// -----

module attributes {moe.target = #moe.target<arch = sm_75>} {
  func.func @without_wgmma(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
    tile.kernel "k" {
      tile.for_each %i < %n max 1 {
        // expected-error @below {{cannot use wgmma on sm_75}}
        tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
            : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
        }
      }
    }
    return
  }
}

// -----

module attributes {moe.target = #moe.target<arch = sm_75>} {
  func.func @float_from_host(%n: i32, %f: f32) {
    // expected-error @below {{expected to take only buffers and i32 values from the host, got 'f32'}}
    tile.kernel "k" {
      tile.for_each %i < %n max 1 {
        %g = arith.negf %f : f32
      }
    }
    return
  }
}

// -----

module attributes {moe.target = #moe.target<arch = sm_75>} {
  func.func @short_vector(%n: i32) {
    tile.kernel "k" {
      tile.for_each %i < %n max 1 {
        // expected-error @below {{expected a vector of a multiple of 32 elements on a GPU, got 'vector<8xi32>'}}
        %v = tile.iota : vector<8xi32>
      }
    }
    return
  }
}

// -----

module attributes {moe.target = #moe.target<arch = sm_75>} {
  func.func @one_element(%n: i32) {
    tile.kernel "k" {
      tile.for_each %i < %n max 1 {
        %v = tile.iota : vector<32xi32>
        // expected-error @below {{cannot be spread over the lanes of a warp}}
        %e = vector.extract %v[3] : i32 from vector<32xi32>
      }
    }
    return
  }
}

// -----

module attributes {moe.target = #moe.target<arch = sm_90a>} {
  func.func @vector_before_gemm(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
    tile.kernel "k" {
      tile.for_each %i < %n max 1 {
        // expected-error @below {{expected only scalar ops before a GEMM on tensor cores}}
        %v = tile.iota : vector<32xi32>
        tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
            : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
        }
      }
    }
    return
  }
}

// -----

module attributes {moe.target = #moe.target<arch = sm_90a>} {
  func.func @reduction_in_epilogue(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
    tile.kernel "k" {
      tile.for_each %i < %n max 1 {
        tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
            : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
          // expected-error @below {{is not supported in the epilogue of a GEMM on tensor cores}}
          %sum = vector.reduction <add>, %p : vector<64xf32> into f32
        }
      }
    }
    return
  }
}

// -----

module attributes {moe.target = #moe.target<arch = sm_90a>} {
  func.func @gemm_released_early(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
    // expected-error @below {{expected early_release only without a GEMM on tensor cores}}
    tile.kernel "k" early_release {
      tile.for_each %i < %n max 1 {
        tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
            : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
        }
      }
    }
    return
  }
}

// -----

module attributes {moe.target = #moe.target<arch = sm_90a, processors = 8>} {
  func.func @gemm_needs_the_spare_phase(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>, %v: f32) {
    // expected-error @below {{expected spare_blocks only where moe-plan-overlap finds independent phases}}
    tile.kernel "k" repeating spare_blocks 1 {
      tile.for_each %i < %n max 1 {
        tile.store %v, %x[%i, %i] : f32, memref<?x64xf16>[i32, i32]
      }
      tile.for_each %i < %n max 1 {
        tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
            : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
        }
      }
    }
    return
  }
}

// -----

module attributes {moe.target = #moe.target<arch = sm_86>} {
  func.func @too_many_stages(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x64xf16>) {
    tile.kernel "k" {
      tile.for_each %i < %n max 1 {
        // expected-error @below {{needs 110592 bytes of shared memory, and 101376 fit}}
        tile.matmul %x[%i for %n], %w[%n, %n] split %n layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm80<mma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 12>)
            : memref<?x64xf16>, memref<1x1x1x64x64xf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
        }
      }
    }
    return
  }
}
