// RUN: moe-opt %s --moe-plan-workspace | FileCheck %s

// The first buffer is dead before the third is written. The second meets both,
// and starts at the next multiple of 256.
// CHECK-LABEL: func @chain
// CHECK-SAME:    moe.workspace_bytes = 768
// CHECK:         tile.buffer at 0 : memref<100xi32>
// CHECK:         tile.buffer at 512 : memref<1xi32>
// CHECK:         tile.buffer at 0 : memref<90xi32>
func.func @chain(%n: i32) {
  %a = tile.buffer : memref<100xi32>
  %b = tile.buffer : memref<1xi32>
  %c = tile.buffer : memref<90xi32>
  tile.launch "first" @kernel(%a, %b) blocks 1 : memref<100xi32>, memref<1xi32>
  tile.kernel "second" {
    tile.for_each %i < %n max 1 {
      %v = tile.load %b[%i] : i32, memref<1xi32>[i32]
      tile.store %v, %c[%i] : i32, memref<90xi32>[i32]
    }
  }
  return
}

// CHECK-LABEL: func @descriptor_keeps_its_buffer_live
// CHECK:         tile.buffer at 0 : memref<8x64xf16>
// CHECK:         tile.buffer at 1024 : memref<1xi32>
func.func @descriptor_keeps_its_buffer_live() {
  %a = tile.buffer : memref<8x64xf16>
  %map = tile.tensor_map %a shape [1, 8, 64] box [1, 8, 64] : memref<8x64xf16>
  %b = tile.buffer : memref<1xi32>
  tile.launch "reads" @kernel(%map, %b) blocks 1 : !tile.tensor_map, memref<1xi32>
  return
}

// CHECK-LABEL: func @local_buffer_takes_no_workspace
// CHECK-SAME:    moe.workspace_bytes = 0
// CHECK:         tile.buffer : memref<1xi32>
func.func @local_buffer_takes_no_workspace(%n: i32) {
  tile.kernel "phases" {
    %local = tile.buffer : memref<1xi32>
    tile.for_each %i < %n max 1 {
      tile.store %n, %local[%i] : i32, memref<1xi32>[i32]
    }
    tile.for_each %i < %n max 1 {
    }
  }
  return
}

llvm.func @kernel()
