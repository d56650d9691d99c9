// RUN: moe-opt %s --moe-merge-kernels | FileCheck %s --implicit-check-not=tile.kernel

// Only a buffer that is small, and that no other kernel uses, becomes local.
// CHECK-LABEL: func @neighbours
// CHECK:         %[[ESCAPES:.+]] = tile.buffer : memref<2xi32>
// CHECK:         %[[HUGE:.+]] = tile.buffer : memref<1000000xi32>
// CHECK:         tile.kernel "a_b"
// CHECK:           %[[LOCAL:.+]] = tile.buffer : memref<1xi32>
// CHECK:           tile.for_each
// CHECK:             tile.store %{{.+}}, %[[LOCAL]][
// CHECK:             tile.store %{{.+}}, %[[HUGE]][
// CHECK:           tile.for_each
// CHECK:             tile.load %[[LOCAL]][
// CHECK:             tile.store %{{.+}}, %[[ESCAPES]][
// CHECK:         tile.kernel "many_items"
// CHECK:         tile.kernel "c"
// CHECK:         tile.kernel "product"
func.func @neighbours(%n: i32) {
  %local = tile.buffer : memref<1xi32>
  %escapes = tile.buffer : memref<2xi32>
  %huge = tile.buffer : memref<1000000xi32>
  tile.kernel "a" {
    tile.for_each %i < %n max 1 {
      tile.store %n, %local[%i] : i32, memref<1xi32>[i32]
      tile.store %n, %huge[%i] : i32, memref<1000000xi32>[i32]
    }
  }
  tile.kernel "b" {
    tile.for_each %i < %n max 1 {
      %v = tile.load %local[%i] : i32, memref<1xi32>[i32]
      tile.store %v, %escapes[%i] : i32, memref<2xi32>[i32]
    }
  }
  tile.kernel "many_items" {
    tile.for_each %i < %n max 100000 {
      %v = tile.load %escapes[%n] : i32, memref<2xi32>[i32]
    }
  }
  tile.kernel "c" {
    tile.for_each %i < %n max 1 {
    }
  }
  tile.kernel "product" expanded <unit = fma, rows = 8, step = 4, columns = 32> {
    tile.for_each %i < %n max 1 {
    }
  }
  return
}
