// RUN: moe-opt %s --convert-tile-to-nvvm --split-input-file \
// RUN:   | FileCheck %s --implicit-check-not=tile.kernel --implicit-check-not=tile.matmul

// A warp shares each vector. A kernel waits for its predecessor before it lets
// its successor start, and before it reads.
// CHECK-LABEL: module @warps
// CHECK:         tile.launch "sum" @kernels::@[[KERNEL:[a-z_0-9]+]](
// CHECK:         gpu.module @kernels
// CHECK:           llvm.func @[[KERNEL]]({{.*}}nvvm.kernel
// CHECK-NOT:         llvm.load
// CHECK:             griddepcontrol{{.}}wait
// CHECK:             griddepcontrol{{.}}launch_dependents
// CHECK:             arith.negf %{{.+}} : vector<4xf32>
// CHECK:             nvvm.shfl.sync
module @warps attributes {moe.target = #moe.target<arch = sm_90a, processors = 4>} {
  func.func @host(%n: i32, %x: memref<?x128xf32>, %y: memref<?xf32>) {
    %c0 = arith.constant 0 : i32
    tile.kernel "sum" {
      tile.for_each %i < %n max 1000 {
        %v = tile.load %x[%i, %c0] : vector<128xf32>, memref<?x128xf32>[i32, i32]
        %negated = arith.negf %v : vector<128xf32>
        %sum = vector.reduction <add>, %negated : vector<128xf32> into f32
        tile.store %sum, %y[%i] : f32, memref<?xf32>[i32]
      }
    }
    return
  }
}

// -----

// Phases share one block and its memory. This target has no PDL.
// CHECK-LABEL: module @phases
// CHECK:         tile.launch "two" {{.*}} blocks 1 threads {{[0-9]+}} shared_bytes 64
// CHECK-NOT:     griddepcontrol
// CHECK:         scf.for
// CHECK:         nvvm.barrier
// CHECK:         scf.for
module @phases attributes {moe.target = #moe.target<arch = sm_75, processors = 4>} {
  func.func @host(%n: i32, %y: memref<16xi32>) {
    tile.kernel "two" {
      %local = tile.buffer : memref<16xi32>
      tile.for_each %i < %n max 16 {
        tile.store %i, %local[%i] : i32, memref<16xi32>[i32]
      }
      tile.for_each %i < %n max 16 {
        %v = tile.load %local[%i] : i32, memref<16xi32>[i32]
        tile.store %v, %y[%i] : i32, memref<16xi32>[i32]
      }
    }
    return
  }
}

// -----

// A GEMM is persistent: one block for each processor, whatever its tiles.
// TMA brings the weights and cp.async the gathered rows, which need a proxy
// fence before wgmma reads them. Each width has its own instruction.
// CHECK-LABEL: module @gathered
// CHECK:         func @host({{.*}}%[[W:[a-z0-9]+]]: memref<1x1x2x64x64xbf16>
// CHECK:           %[[MAP:.+]] = tile.tensor_map %[[W]]
// CHECK:           tile.launch "gemm" {{.*}}%[[MAP]]{{.*}} blocks 4 threads 256
// CHECK:         gpu.module
// CHECK-DAG:       cp.async.bulk.tensor
// CHECK-DAG:       cp.async.{{c[ag]}}.shared.global
// CHECK:           nvvm.fence.proxy {kind = #nvvm.proxy_kind<async.shared>
// CHECK-DAG:       wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16
// CHECK-DAG:       wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16
// CHECK:           nvvm.wgmma.wait.group
// CHECK:           math.tanh
module @gathered attributes {moe.target = #moe.target<arch = sm_90a, processors = 4>} {
  func.func @host(%n: i32, %x: memref<?x128xbf16>, %sources: memref<16xi32>,
                  %w: memref<1x1x2x64x64xbf16>, %y: memref<16x64xbf16>) {
    %c0 = arith.constant 0 : i32
    tile.kernel "gemm" {
      tile.for_each %i < %n max 1000 {
        tile.matmul %x[%i for %n] via %sources : memref<16xi32>, %w[%c0, %c0] split %c0 layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 64, row_step = 32, tile_columns = 64, tile_k = 64, stages = 2>)
            : memref<?x128xbf16>, memref<1x1x2x64x64xbf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
          %tanh = math.tanh %p : vector<64xf32>
          tile.store %tanh, %y[%row, %c0] : vector<64xf32>, memref<16x64xbf16>[i32, i32]
        }
      }
    }
    return
  }
}

// -----

// Consecutive rows come by TMA too. Consumers can take the producers' registers.
// CHECK-LABEL: module @direct
// CHECK:         func @host({{.*}}%[[X:[a-z0-9]+]]: memref<?x128xf16>
// CHECK:           %[[MAP:.+]] = tile.tensor_map %[[X]]
// CHECK:           tile.launch "gemm" {{.*}}%[[MAP]]{{.*}} threads 384
// CHECK:         nvvm.setmaxregister decrease 88
// CHECK-NOT:     cp.async.{{c[ag]}}
// CHECK:         nvvm.setmaxregister increase 208
// CHECK:         wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16
module @direct attributes {moe.target = #moe.target<arch = sm_90a, processors = 4>} {
  func.func @host(%n: i32, %x: memref<?x128xf16>, %w: memref<1x4x2x64x64xf16>, %y: memref<?x256xf16>) {
    %c0 = arith.constant 0 : i32
    tile.kernel "gemm" {
      tile.for_each %i < %n max 1000 {
        tile.matmul %x[%i for %n], %w[%c0, %c0] split %c0 layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 128, row_step = 128, tile_columns = 256, tile_k = 64, stages = 2,
                      consumers = 2, consumer_registers = 208>)
            : memref<?x128xf16>, memref<1x4x2x64x64xf16> {
        ^bb0(%row: i32, %p: vector<256xf32>):
          tile.store %p, %y[%row, %c0] : vector<256xf32>, memref<?x256xf16>[i32, i32]
        }
      }
    }
    return
  }
}

// -----

// A cluster loads its weights once, which leave the cache first. Tiles come
// from the counter, and under ping-pong the consumers pass their turn on.
// CHECK-LABEL: module @pairs
// CHECK:         tile.launch "gemm" {{.*}} blocks 4 threads 384
// CHECK:         llvm.func {{.*}}nvvm.cluster_dim = array<i32: 2, 1, 1>
// CHECK:           nvvm.cluster.arrive
// CHECK:           %[[POLICY:.+]] = llvm.inline_asm {{.*}}L2::evict_first
// CHECK:           nvvm.cp.async.bulk.tensor{{.*}} multicast_mask = %{{.+}} l2_cache_hint = %[[POLICY]]
// CHECK:           atom.global.inc
// CHECK:           wgmma.mma_async.sync.aligned.m64n16k16
// CHECK:           barrier.cta.arrive
module @pairs attributes {moe.target = #moe.target<arch = sm_90a, processors = 5>} {
  func.func @host(%n: i32, %x: memref<?x128xf16>, %w: memref<1x2x2x64x64xf16>,
                  %y: memref<?x128xf16>, %counter: memref<1xi32>) {
    %c0 = arith.constant 0 : i32
    tile.kernel "gemm" {
      tile.for_each %i < %n max 1000 counter %counter : memref<1xi32> {
        tile.matmul %x[%i for %n], %w[%c0, %c0] split %c0 layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 32, row_step = 16, tile_columns = 128, tile_k = 64, stages = 2,
                      consumers = 2, ping_pong = 1, cluster_size = 2, dynamic_scheduler = 1, evict_first = 1>)
            : memref<?x128xf16>, memref<1x2x2x64x64xf16> {
        ^bb0(%row: i32, %p: vector<128xf32>):
          tile.store %p, %y[%row, %c0] : vector<128xf32>, memref<?x128xf16>[i32, i32]
        }
      }
    }
    return
  }
}

// -----

// Every block runs the first phase whole, and its share of the last.
// CHECK-LABEL: module @repeating
// CHECK:         tile.launch "two" {{.*}} blocks 16 threads 128 shared_bytes 64
// CHECK-NOT:     ctaid
// CHECK:         scf.for
// CHECK:         nvvm.barrier
// CHECK:         ctaid
// CHECK:         scf.for
module @repeating attributes {moe.target = #moe.target<arch = sm_75, processors = 4>} {
  func.func @host(%n: i32, %y: memref<64xi32>) {
    tile.kernel "two" repeating {
      %local = tile.buffer : memref<16xi32>
      tile.for_each %i < %n max 1 {
        tile.store %i, %local[%i] : i32, memref<16xi32>[i32]
      }
      tile.for_each %i < %n max 64 {
        %v = tile.load %local[%n] : i32, memref<16xi32>[i32]
        tile.store %v, %y[%i] : i32, memref<64xi32>[i32]
      }
    }
    return
  }
}

// -----

// Only the last block of a GEMM fences what all wrote before it. Where there
// is room, that block has no tile.
// CHECK-LABEL: module @fence
// CHECK:         tile.launch "few" {{.*}} blocks 3 threads
// CHECK:         tile.launch "many" {{.*}} blocks 4 threads
// CHECK:         llvm.func @kernel_few(
// CHECK-NOT:       {{llvm.fence|launch_dependents}}
// CHECK:           %[[LAST:.+]] = arith.subi
// CHECK-NEXT:      %[[IS_LAST:.+]] = arith.cmpi eq, %{{.+}}, %[[LAST]]
// CHECK-NEXT:      scf.if %[[IS_LAST]]
// CHECK-NEXT:        llvm.fence syncscope("device") acq_rel
// CHECK-NEXT:      }
// CHECK-NEXT:      nvvm.griddepcontrol launch_dependents
module @fence attributes {moe.target = #moe.target<arch = sm_90a, processors = 4>} {
  func.func @host(%n: i32, %x: memref<?x128xf16>, %w: memref<1x1x2x64x64xf16>,
                  %y: memref<?x64xf16>, %list: memref<1xi32>) {
    %c0 = arith.constant 0 : i32
    tile.kernel "few" repeating {
      %slot = tile.buffer : memref<1xi32>
      tile.for_each %i < %n max 1 {
        tile.store %i, %slot[%c0] : i32, memref<1xi32>[i32]
        tile.store %i, %list[%c0] : i32, memref<1xi32>[i32]
      }
      tile.for_each %i < %n max 2 {
        %s = tile.load %slot[%c0] : i32, memref<1xi32>[i32]
        tile.matmul %x[%i for %n], %w[%s, %c0] split %c0 layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
            : memref<?x128xf16>, memref<1x1x2x64x64xf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
          tile.store %p, %y[%row, %c0] : vector<64xf32>, memref<?x64xf16>[i32, i32]
        }
      }
    }
    tile.kernel "many" repeating {
      %slot = tile.buffer : memref<1xi32>
      tile.for_each %i < %n max 1 {
        tile.store %i, %slot[%c0] : i32, memref<1xi32>[i32]
        tile.store %i, %list[%c0] : i32, memref<1xi32>[i32]
      }
      tile.for_each %i < %n max 4 {
        %s = tile.load %slot[%c0] : i32, memref<1xi32>[i32]
        tile.matmul %x[%i for %n], %w[%s, %c0] split %c0 layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
            : memref<?x128xf16>, memref<1x1x2x64x64xf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
          tile.store %p, %y[%row, %c0] : vector<64xf32>, memref<?x64xf16>[i32, i32]
        }
      }
    }
    return
  }
}

// -----

// A flag is written with release and polled with acquire. Neither has a scope,
// so they order memory for the whole system. A wait also ends if the runtime
// abandons it.
// CHECK-LABEL: module @flags
// CHECK:         llvm.func @{{.*}}push
// CHECK:           %[[DISTANCE:.+]] = llvm.load {{.*}} -> i64
// CHECK:           llvm.getelementptr {{.*}}[%[[DISTANCE]]]
// CHECK:         llvm.func @{{.*}}signal
// CHECK:           scf.for
// CHECK:             llvm.store %{{[a-z0-9_]+}}, %{{[a-z0-9_]+}} atomic release
// CHECK:         llvm.func @{{.*}}wait
// CHECK:           llvm.load %{{[a-z0-9_]+}} atomic acquire
// CHECK:           scf.while
// CHECK:             llvm.load %{{[a-z0-9_]+}} atomic monotonic
// CHECK:             llvm.load %{{[a-z0-9_]+}} atomic acquire
module @flags attributes {moe.target = #moe.target<arch = sm_90a, processors = 4>} {
  func.func @host(%n: i32, %header: memref<24xi32>, %inbox: memref<2xi32>) {
    tile.kernel "push" {
      tile.for_each %i < %n max 2 {
        %remote = tile.peer %inbox on %i, %header : memref<2xi32>, memref<24xi32>
        tile.store %n, %remote[%i] : i32, memref<2xi32>[i32]
      }
    }
    tile.kernel "signal" {
      tile.for_each %i < %n max 1 {
        tile.signal %header from %n to 2 : memref<24xi32>
      }
    }
    tile.kernel "wait" {
      tile.for_each %i < %n max 1 {
        tile.wait %header for 2 : memref<24xi32>
      }
    }
    return
  }
}

// -----

// With `early_release` a kernel lets the next one start before it waits. A GEMM
// prefetches before its wait. Only rows that are whole lines are discarded.
// CHECK-LABEL: module @cache
// CHECK:         llvm.func @kernel_list(
// CHECK:           nvvm.griddepcontrol launch_dependents
// CHECK-NEXT:      nvvm.griddepcontrol wait
// CHECK:         llvm.func @kernel_gemm(
// CHECK-NOT:       nvvm.griddepcontrol
// CHECK:           nvvm.cp.async.bulk.prefetch
// CHECK:         llvm.func @kernel_sum(
// CHECK:           nvvm.griddepcontrol wait
// CHECK-NEXT:      nvvm.griddepcontrol launch_dependents
// CHECK:           nvvm.bar.warp.sync
// CHECK-COUNT-2:   discard.global.L2
// CHECK-NOT:       discard.global.L2
module @cache attributes {moe.target = #moe.target<arch = sm_90a, processors = 5>} {
  func.func @host(%n: i32, %x: memref<?x128xf16>, %w: memref<1x1x2x64x64xf16>) {
    %c0 = arith.constant 0 : i32
    %count = tile.buffer : memref<1xi32>
    %whole = tile.buffer : memref<32x128xf16>
    %ragged = tile.buffer : memref<32x72xf16>
    tile.kernel "list" early_release {
      tile.for_each %i < %n max 1 {
        tile.store %n, %count[%c0] : i32, memref<1xi32>[i32]
      }
    }
    tile.kernel "gemm" {
      %items = tile.load %count[%c0] : i32, memref<1xi32>[i32]
      tile.for_each %i < %items max 8 {
        tile.matmul %x[%i for %n], %w[%c0, %c0] split %c0 layout <rows = 64, depth = 64, interleave = 8>
            schedule(#gemm.sm90<wgmma, tile_rows = 32, row_step = 16, tile_columns = 64, tile_k = 64, stages = 2,
                      prefetch = 1>)
            : memref<?x128xf16>, memref<1x1x2x64x64xf16> {
        ^bb0(%row: i32, %p: vector<64xf32>):
          tile.store %p, %whole[%row, %c0] : vector<64xf32>, memref<32x128xf16>[i32, i32]
          tile.store %p, %ragged[%row, %c0] : vector<64xf32>, memref<32x72xf16>[i32, i32]
        }
      }
    }
    tile.kernel "sum" {
      tile.for_each %i < %n max 1 {
        %rows = tile.iota : vector<32xi32>
        tile.discard %whole[%rows, %c0] length 128 : vector<32xi32>, memref<32x128xf16>
        tile.discard %ragged[%rows, %c0] length 128 : vector<32xi32>, memref<32x72xf16>
      }
    }
    return
  }
}

// -----

!rows = memref<?x64xf16>
!weights = memref<1x1x1x64x64xf16>
!list = memref<1xi32>
#layout = #moe.layout<rows = 64, depth = 64, interleave = 8>
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>

// With `early_fetch` the weights' producer finds its tiles, past the cache, and
// starts its copies without waiting. The other roles still wait.
// CHECK-LABEL: module @early_fetch
// CHECK:         llvm.func @kernel_early(
// CHECK-NOT:       nvvm.griddepcontrol
// CHECK:           llvm.load volatile
// CHECK-NOT:       nvvm.griddepcontrol
// CHECK:           cp.async.bulk.tensor
// CHECK:           nvvm.griddepcontrol wait
// CHECK:           cp.async.bulk.tensor
// CHECK:           nvvm.griddepcontrol wait
// CHECK:           wgmma.mma_async
// CHECK:         llvm.func @kernel_late(
// CHECK-NOT:       {{llvm.load|cp.async.bulk.tensor|nvvm.setmaxregister}}
// CHECK:           nvvm.griddepcontrol wait
// CHECK-NOT:       {{llvm.load volatile|nvvm.setmaxregister}}
module @early_fetch attributes {moe.target = #moe.target<arch = sm_90a, processors = 4>} {
  func.func @host(%n: i32, %x: !rows, %w: !weights, %y: !rows, %a: !list, %b: !list) {
    %c0 = arith.constant 0 : i32
    tile.kernel "early" early_fetch {
      tile.for_each %i < %n max 2 {
        %slot = tile.load %a[%c0] : i32, !list[i32]
        tile.matmul %x[%i for %n], %w[%slot, %c0] split %c0 layout #layout schedule(#schedule) : !rows, !weights {
        ^bb0(%row: i32, %sums: vector<64xf32>):
          tile.store %sums, %y[%row, %c0] : vector<64xf32>, !rows[i32, i32]
        }
      }
    }
    tile.kernel "late" {
      tile.for_each %i < %n max 2 {
        %slot = tile.load %a[%c0] : i32, !list[i32]
        tile.matmul %x[%i for %n], %w[%slot, %c0] split %c0 layout #layout schedule(#schedule) : !rows, !weights {
        ^bb0(%row: i32, %sums: vector<64xf32>):
          tile.store %sums, %y[%row, %c0] : vector<64xf32>, !rows[i32, i32]
        }
      }
    }
    return
  }
}

// -----

!rows = memref<?x64xf16>
!weights = memref<1x1x1x64x64xf16>
!list = memref<1xi32>
#layout = #moe.layout<rows = 64, depth = 64, interleave = 8>
#schedule = #gemm.sm90<wgmma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>

// Spare blocks come on top of those with tiles. They alone run the first phase,
// and fence it before any of their warps can release the next kernel.
// CHECK-LABEL: module @spare_blocks
// CHECK:         tile.launch "gemm" {{.*}} blocks 5 threads 256
// CHECK:         llvm.func @kernel_gemm(
// CHECK-NOT:       nvvm.griddepcontrol
// CHECK:           %[[IS_SPARE:.+]] = arith.cmpi slt, %{{.+}}, %c3_i32
// CHECK-NEXT:      scf.if %[[IS_SPARE]]
// CHECK-NEXT:        nvvm.griddepcontrol wait
// CHECK-NOT:         launch_dependents
// CHECK:             llvm.fence
// CHECK-NEXT:        nvvm.barrier
// CHECK-NOT:       llvm.fence
// CHECK:           nvvm.griddepcontrol launch_dependents
module @spare_blocks attributes {moe.target = #moe.target<arch = sm_90a, processors = 8>} {
  func.func @host(%n: i32, %x: !rows, %w: !weights, %y: !rows, %a: !list, %b: !list) {
    %c0 = arith.constant 0 : i32
    tile.kernel "gemm" repeating spare_blocks 3 {
      tile.for_each %i < %n max 24 {
        tile.store %n, %a[%c0] : i32, !list[i32]
      }
      tile.for_each %i < %n max 2 {
        tile.matmul %x[%i for %n], %w[%c0, %c0] split %c0 layout #layout schedule(#schedule) : !rows, !weights {
        ^bb0(%row: i32, %sums: vector<64xf32>):
          tile.store %sums, %y[%row, %c0] : vector<64xf32>, !rows[i32, i32]
        }
      }
    }
    return
  }
}

// -----

// With the unit `mma`, each warp multiplies its dequantised weights by itself.
// CHECK-LABEL: module @mma
// CHECK-NOT:     wgmma.mma_async
// CHECK:         ldmatrix
// CHECK:         mma.sync.aligned.m16n8k16
// CHECK-NOT:     wgmma.mma_async
module @mma attributes {moe.target = #moe.target<arch = sm_90a, processors = 4>} {
  func.func @host(%n: i32, %x: memref<?x64xf16>, %w: memref<1x1x1x64x8xi32>, %y: memref<?x64xf16>) {
    %c0 = arith.constant 0 : i32
    tile.kernel "gemm" {
      tile.for_each %i < %n max 2 {
        tile.matmul %x[%i for %n], %w[%c0, %c0] quantized <codes = int4, scales = f32>
            split %c0 layout <rows = 64, depth = 64, interleave = 8, fragment = 2>
            schedule(#gemm.sm90<mma, tile_rows = 8, row_step = 8, tile_columns = 64, tile_k = 64, stages = 2>)
            : memref<?x64xf16>, memref<1x1x1x64x8xi32> {
        ^bb0(%row: i32, %p: vector<64xf32>):
          tile.store %p, %y[%row, %c0] : vector<64xf32>, memref<?x64xf16>[i32, i32]
        }
      }
    }
    return
  }
}
