// RUN: moe-opt %s --convert-tile-to-vector | FileCheck %s --implicit-check-not=tile.kernel \
// RUN:   --implicit-check-not=tile.load --implicit-check-not=tile.store

// Constants move into the kernel, and equal kernels share a function.
// CHECK-LABEL: func @host
// CHECK-SAME:    (%[[N:.+]]: i32, %[[X:.+]]: memref<?x32xf32>, %[[Y:.+]]: memref<?x32xf32>)
// CHECK:         tile.launch "negate" @[[KERNEL:.+]](%[[X]], %[[Y]], %[[N]]) blocks
// CHECK:         tile.launch "negate" @[[KERNEL]](%[[Y]], %[[X]], %[[N]]) blocks
func.func @host(%n: i32, %x: memref<?x32xf32>, %y: memref<?x32xf32>) {
  %c0 = arith.constant 0 : i32
  tile.kernel "negate" {
    tile.for_each %i < %n max 1000 {
      %v = tile.load %x[%i, %c0] : vector<32xf32>, memref<?x32xf32>[i32, i32]
      %negated = arith.negf %v : vector<32xf32>
      tile.store %negated, %y[%i, %c0] : vector<32xf32>, memref<?x32xf32>[i32, i32]
    }
  }
  tile.kernel "negate" {
    tile.for_each %i < %n max 1000 {
      %v = tile.load %y[%i, %c0] : vector<32xf32>, memref<?x32xf32>[i32, i32]
      %negated = arith.negf %v : vector<32xf32>
      tile.store %negated, %x[%i, %c0] : vector<32xf32>, memref<?x32xf32>[i32, i32]
    }
  }
  return
}

// Workers draw items from the counter, and vectors keep their length.
// CHECK:     llvm.func {{.*}}@[[KERNEL]](%{{.+}}: !llvm.ptr, %[[NEXT:.+]]: !llvm.ptr)
// CHECK:       llvm.atomicrmw add %[[NEXT]],
// CHECK:       %[[V:.+]] = llvm.load {{.*}} -> vector<32xf32>
// CHECK:       %[[NEGATED:.+]] = arith.negf %[[V]] : vector<32xf32>
// CHECK:       llvm.store %[[NEGATED]],
// CHECK-NOT: llvm.func
