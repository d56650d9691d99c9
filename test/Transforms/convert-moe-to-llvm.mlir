// RUN: moe-opt %s --convert-moe-to-llvm | FileCheck %s --implicit-check-not=math. \
// RUN:   --implicit-check-not=arith. --implicit-check-not=scf. --implicit-check-not=llvm.call \
// RUN:   --implicit-check-not='llvm.intr.{{exp|log|tanh}}'

// These intrinsics would become calls to a math library.
// CHECK-LABEL: llvm.func @functions
// CHECK:         llvm.intr.fma
llvm.func @functions(%x: vector<4xf32>) -> vector<4xf32> {
  %0 = math.exp %x : vector<4xf32>
  %1 = math.expm1 %0 : vector<4xf32>
  %2 = math.log %1 : vector<4xf32>
  %3 = math.log1p %2 : vector<4xf32>
  %4 = math.tanh %3 : vector<4xf32>
  %5 = math.erf %4 : vector<4xf32>
  llvm.return %5 : vector<4xf32>
}

// CHECK-LABEL: llvm.func @loop
// CHECK:         llvm.cond_br
// CHECK:         llvm.intr.vector.reduce.add
llvm.func @loop(%n: i32, %v: vector<4xi32>) -> i32 {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %total = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %c0) -> i32 : i32 {
    %next = vector.reduction <add>, %v, %sum : vector<4xi32> into i32
    scf.yield %next : i32
  }
  llvm.return %total : i32
}
