// RUN: moe-opt %s --moe-shard="ranks=2 parallel=tp dispatcher=local reduce=false" \
// RUN:   --split-input-file --verify-diagnostics

// DEFINE: %{layer} = %S/Inputs/shared-expert.mlir
// DEFINE: %{says} = 2>&1 | FileCheck %s --check-prefix

// RUN: not moe-opt %{layer} --moe-shard="ranks=1025" %{says}=RANKS
// RUN: not moe-opt %{layer} --moe-shard="ranks=0" %{says}=RANKS
// RANKS: expected between 1 and 1024 ranks

// RUN: not moe-opt %{layer} --moe-shard="ranks=2 chunk-tokens=-1" %{says}=NUMBERS
// RUN: not moe-opt %{layer} --moe-shard="ranks=2 resident-layers=0" %{says}=NUMBERS
// NUMBERS: expected positive numbers of tokens, ranks per node and resident layers

// RUN: not moe-opt %{layer} --moe-shard="ranks=2 parallel=dp" %{says}=PARALLEL
// RUN: not moe-opt %{layer} --moe-shard="ranks=2 parallel=tp=2,tp=1" %{says}=PARALLEL
// RUN: not moe-opt %{layer} --moe-shard="ranks=2 parallel=tp=0,ep=2" %{says}=PARALLEL
// PARALLEL: expected the sharding auto, tp, ep or tp=A,ep=B, got '

// RUN: not moe-opt %{layer} --moe-shard="ranks=4 parallel=tp=3,ep=2" %{says}=PRODUCT
// PRODUCT: the sharding 'tp=3,ep=2' takes 6 ranks, not 4

// RUN: not moe-opt %{layer} --moe-shard="ranks=2 dispatcher=ring" %{says}=DISPATCHER
// DISPATCHER: expected the dispatcher auto, local, all-gather, all-to-all or low-latency, got 'ring'

// RUN: not moe-opt %{layer} --moe-shard="ranks=2 token-layout=mixed" %{says}=LAYOUT
// LAYOUT: expected the token layout replicated or split, got 'mixed'

// RUN: not moe-opt %{layer} --moe-shard="ranks=2 dispatcher=local token-layout=split" %{says}=LOCAL
// LOCAL: the local dispatcher needs replicated tokens

// RUN: not moe-opt %{layer} --moe-shard="ranks=2 reduce=false dispatcher=all-gather" %{says}=REDUCE
// RUN: not moe-opt %{layer} --moe-shard="ranks=2 reduce=false token-layout=split" %{says}=REDUCE
// REDUCE: only the local dispatcher, with replicated tokens, can leave the final reduction

// RUN: not moe-opt %{layer} --moe-shard="ranks=2 dispatcher=all-to-all capturable" %{says}=CAPTURE
// CAPTURE: all-to-all reads counts on the host, so it cannot be captured

// RUN: not moe-opt %{layer} --moe-shard="ranks=3 dispatcher=all-gather batch-invariant" %{says}=INVARIANT
// INVARIANT: a batch-invariant layer needs the dispatcher local, all-to-all or low-latency

// RUN: not moe-opt %{layer} --moe-shard="ranks=2 resident-layers=100000000" %{says}=MEMORY
// MEMORY: no sharding is possible: {{.*}} a rank needs {{.*}} GB of memory, and has 80.00

// RUN: not moe-opt %{layer} --moe-shard="ranks=2 machine=%t.missing" %{says}=MACHINE
// MACHINE: expected the machine h100, h200, a100, {{.*}} or a JSON file; cannot read

// RUN: echo '{"version": 2}' > %t.json
// RUN: not moe-opt %{layer} --moe-shard="ranks=2 machine=%t.json" %{says}=VERSION
// VERSION: expected version 1

// RUN: echo '{"memory": 80}' > %t.json
// RUN: not moe-opt %{layer} --moe-shard="ranks=2 machine=%t.json" %{says}=KEY
// KEY: unknown key 'memory'; expected device, memory_gb,

// RUN: echo '{"link_gbps": 0}' > %t.json
// RUN: not moe-opt %{layer} --moe-shard="ranks=2 machine=%t.json" %{says}=RATE
// RATE: expected 'link_gbps' to be a positive number

// RUN: echo '{"ranks_per_node": 1.5}' > %t.json
// RUN: not moe-opt %{layer} --moe-shard="ranks=2 machine=%t.json" %{says}=INTEGER
// INTEGER: expected 'ranks_per_node' to be a positive integer

// RUN: echo '{"link_gbps": [1]}' > %t.json
// RUN: not moe-opt %{layer} --moe-shard="ranks=2 machine=%t.json" %{says}=NESTED
// NESTED: expected one object of numbers

// RUN: not moe-opt %{layer} --moe-fuse --moe-shard=ranks=2 %{says}=FUSED
// FUSED: a layer must be sharded before it is fused

// RUN: not moe-opt %{layer} --moe-shard=ranks=2 --moe-shard=ranks=2 %{says}=TWICE
// TWICE: the layer is sharded already

// RUN: not moe-opt %s --moe-shard="ranks=2 parallel=ep dispatcher=all-to-all" --split-input-file \
// RUN:   %{says}=DENSE
// DENSE: sending tokens needs a layer with one moe.dispatch and one moe.combine

moe.weight @w : tensor<4x4x4xf32>
// expected-error @below {{TP needs experts that end in two GEMMs, with only maps between them}}
func.func @one_gemm(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  %out = moe.expert_gemm %rows, @w, %plan : !moe.rows<4, 4xf32> -> !moe.rows<4, 4xf32>
  %y = moe.combine %out, %weights, %plan : !moe.rows<4, 4xf32>, tensor<?x2xf32> -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

moe.weight @w : tensor<4x4x4xf32>
// expected-error @below {{TP needs experts that are linear after their second GEMM}}
func.func @activation_last(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  %up = moe.expert_gemm %rows, @w, %plan : !moe.rows<4, 4xf32> -> !moe.rows<4, 4xf32>
  %down = moe.expert_gemm %up, @w, %plan : !moe.rows<4, 4xf32> -> !moe.rows<4, 4xf32>
  %out = moe.map (%a = %down) : !moe.rows<4, 4xf32> -> !moe.rows<4, 4xf32> {
    %tanh = math.tanh %a : f32
    moe.yield %tanh
  }
  %y = moe.combine %out, %weights, %plan : !moe.rows<4, 4xf32>, tensor<?x2xf32> -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

moe.weight @w : tensor<4x4x4xf32>
// expected-error @below {{the layer does not end in a sum over ranks that could be left to the caller}}
func.func @activation_after_the_sum(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %ids, %weights = moe.route softmax %x top_k 2 : tensor<?x4xf32>
  %rows, %plan = moe.dispatch %x by %ids : tensor<?x4xf32>, tensor<?x2xi32> -> !moe.rows<4, 4xf32>
  %up = moe.expert_gemm %rows, @w, %plan : !moe.rows<4, 4xf32> -> !moe.rows<4, 4xf32>
  %down = moe.expert_gemm %up, @w, %plan : !moe.rows<4, 4xf32> -> !moe.rows<4, 4xf32>
  %y = moe.combine %down, %weights, %plan : !moe.rows<4, 4xf32>, tensor<?x2xf32> -> tensor<?x4xf32>
  %z = moe.map (%a = %y) : tensor<?x4xf32> -> tensor<?x4xf32> {
    %tanh = math.tanh %a : f32
    moe.yield %tanh
  }
  return %z : tensor<?x4xf32>
}

// -----

// expected-error @below {{the layer does not end in a sum over ranks that could be left to the caller}}
func.func @no_experts(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = moe.map (%a = %x) : tensor<?x4xf32> -> tensor<?x4xf32> {
    %tanh = math.tanh %a : f32
    moe.yield %tanh
  }
  return %y : tensor<?x4xf32>
}
