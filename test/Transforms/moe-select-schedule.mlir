// DEFINE: %{layer} = %{examples}/layer.mlir --moe-fuse

// A CPU has one variant for packed floats, which replaces the layer.
// RUN: moe-opt %{layer} --moe-select-schedule="vector-bits=512 max-tokens=100" \
// RUN:   | FileCheck %s --check-prefix=CPU --implicit-check-not=func.func
// CPU:         moe.target = #moe.target<arch = cpu, vector_bits = 512>
// CPU:         func.func @layer_100({{.*}} {moe.max_tokens = 100 : i64}
// CPU-COUNT-3:   moe.fused_gemm {{.*}} schedule(#gemm.cpu<simd,

// bf16 takes the CPU's best unit, but AMX only for a depth that is a multiple
// of 32. Other types take f32 vectors.
// DEFINE: %{amx} = --moe-select-schedule="vector-bits=512 unit=amx"
// RUN: moe-opt %{layer} %{amx} | FileCheck %s --check-prefix=UNIT -DBEST=amx -DFIRST=amx -DDOWN=amx
// RUN: moe-opt %{layer} --moe-select-schedule="vector-bits=512 unit=dot" \
// RUN:   | FileCheck %s --check-prefix=UNIT -DBEST=dot -DFIRST=dot -DDOWN=dot
// RUN: sed s/512/496/g %{examples}/layer.mlir | moe-opt --moe-fuse %{amx} \
// RUN:   | FileCheck %s --check-prefix=UNIT -DBEST=amx -DFIRST=amx -DDOWN=dot
// RUN: sed s/bf16/f16/g %{examples}/layer.mlir | moe-opt --moe-fuse %{amx} \
// RUN:   | FileCheck %s --check-prefix=UNIT -DBEST=amx -DFIRST=simd -DDOWN=simd
// UNIT: moe.target = #moe.target<arch = cpu, vector_bits = 512, unit = [[BEST]]>
// UNIT: [@router] schedule(#gemm.cpu<[[FIRST]],
// UNIT: [@gate, @up] {{.*}} schedule(#gemm.cpu<[[FIRST]],
// UNIT: [@down] {{.*}} schedule(#gemm.cpu<[[DOWN]],

// Weights in place get GEMV kernels while an expert has at most 4 rows on average.
// DEFINE: %{in-place} = %S/Inputs/parameters.mlir --moe-fuse --moe-quantize-inputs
// RUN: moe-opt %{in-place} --moe-select-schedule="vector-bits=256 max-tokens=100" \
// RUN:   | FileCheck %s --check-prefix=GEMV --implicit-check-not=func.func --implicit-check-not=gemv
// GEMV: func.func @layer_8(
// GEMV:   schedule(#gemm.cpu<simd, tile_rows = 4, {{.*}} gemv = 1>
// GEMV: func.func @layer_100(

// They add in another order.
// RUN: moe-opt %{in-place} --moe-select-schedule="batch-invariant max-tokens=100" \
// RUN:   | FileCheck %s --check-prefix=NO-GEMV --implicit-check-not=func.func --implicit-check-not=gemv
// NO-GEMV: func.func @layer_100(
// RUN: not moe-opt %{in-place} --moe-select-schedule="batch-invariant force=gemv=1" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=VARIANT-GEMV
// VARIANT-GEMV: error: cannot force gemv in a batch-invariant layer

// RUN: not moe-opt %{layer} --moe-select-schedule=force=gemv=1 2>&1 | FileCheck %s --check-prefix=FLOAT-GEMV
// FLOAT-GEMV: error: no schedule has the forced fields for gate_up: expected gemv only for weights that have such a kernel

// A GPU's variants increase up to the bound.
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a processors=100 max-tokens=3" \
// RUN:   | FileCheck %s --check-prefix=SM90
// SM90:     moe.target = #moe.target<arch = sm_90a, processors = 100>
// SM90:     moe.max_tokens = 1 :
// SM90:     moe.max_tokens = 3 :
// SM90:       [@router] schedule(#gemm.sm90<wgmma,
// SM90:       %[[PLAN:.+]] = moe.sort {{.*}}:
// SM90:       [@gate, @up] by %[[PLAN]] compressed schedule(#gemm.sm90<mma,
// SM90:       [@down] by %[[PLAN]] {{(compressed )?}}schedule(#gemm.sm90<
// SM90-NOT: func.func

// Every variant of a GEMM is compressed, or none.
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a max-tokens=4 compression=always" \
// RUN:   | FileCheck %s --check-prefix=ALWAYS
// ALWAYS-COUNT-9: moe.fused_gemm {{.*}} compressed schedule
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a max-tokens=4 compression=never" \
// RUN:   | FileCheck %s --check-prefix=NEVER --implicit-check-not=compressed
// NEVER-COUNT-9: moe.fused_gemm {{.*}} schedule(#gemm.sm90<wgmma,

// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a token-counts=1 max-tokens=500" \
// RUN:   | FileCheck %s --check-prefix=COUNTS --implicit-check-not=func.func
// COUNTS: func.func @layer_1(
// COUNTS: func.func @layer_500(

// Other GPUs, f32, and a depth that is no multiple of 8 do without wgmma.
// RUN: moe-opt %{layer} --moe-select-schedule="target=gpu max-tokens=1" \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=wgmma
// RUN: sed s/bf16/f32/g %{examples}/layer.mlir \
// RUN:   | moe-opt --moe-fuse --moe-select-schedule="target=sm_90a max-tokens=1" \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=wgmma
// RUN: sed -e s/1024/1020/g -e s/512/508/g %{examples}/layer.mlir \
// RUN:   | moe-opt --moe-fuse --moe-select-schedule="target=sm_90a max-tokens=1" \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=wgmma
// PLAIN-COUNT-3: schedule(#gemm.simt<fma,

// `gpu` is another name for sm_75.
// RUN: moe-opt %{layer} --moe-select-schedule="target=gpu max-tokens=64" -o %t.gpu
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_75 max-tokens=64" | diff %t.gpu -
// RUN: FileCheck %s --check-prefix=SM75 < %t.gpu
// SM75: moe.target = #moe.target<arch = sm_75,

// A bare field reaches the grouped GEMMs alone, and a later one wins.
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a max-tokens=1 \
// RUN:   force='router.tile_rows=24 tile_rows=32 row_step=16 tile_columns=128 k_splits=2 tile_k=64 stages=5 consumers=2 down.stages=3'" \
// RUN:   | FileCheck %s --check-prefix=FORCED
// FORCED: [@router] schedule(#gemm.sm90<wgmma, tile_rows = 24,
// FORCED: [@gate, @up] {{.*}} tile_rows = 32, row_step = 16, tile_columns = 128, k_splits = 2, tile_k = 64, stages = 5, consumers = 2
// FORCED: [@down] {{.*}} tile_rows = 32, row_step = 16, tile_columns = 128, k_splits = 2, tile_k = 64, stages = 3, consumers = 2

// The last word of a field's name stands for it.
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a max-tokens=1 \
// RUN:   force='router.rows=24 rows=32 step=16 columns=128 splits=2 k=64 stages=5 consumers=2 down.stages=3'" \
// RUN:   | FileCheck %s --check-prefix=FORCED

// A back end ignores a field that it lacks, if the value asks for nothing.
// RUN: moe-opt %{layer} --moe-select-schedule -o %t.cpu
// RUN: moe-opt %{layer} --moe-select-schedule="force='evict_first=0 cluster_size=1'" | diff %t.cpu -

// Two consumers take the producers' registers only for a large tile.
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a max-tokens=1 \
// RUN:   force='consumers=2 ping_pong=0 cluster_size=1 tile_columns=256 tile_rows=128 down.tile_rows=96'" \
// RUN:   | FileCheck %s --check-prefix=REGISTERS --implicit-check-not=consumer_registers
// REGISTERS: [@gate, @up] {{.*}} consumer_registers = 208>

// Dequantised weights meet few rows through mma.sync.
// RUN: sed -E '/moe.weight @(gate|up|down)/s/$/ quantized <codes = int4, scales = f16, group = 128>/' \
// RUN:   %{examples}/layer.mlir | moe-opt --moe-fuse --moe-select-schedule="target=sm_90a max-tokens=1 \
// RUN:   force='cluster_size=1 tile_rows=48 down.tile_rows=64'" | FileCheck %s --check-prefix=MMA
// MMA: [@gate, @up] {{.*}} schedule(#gemm.sm90<mma, tile_rows = 48,
// MMA: [@down] {{.*}} schedule(#gemm.sm90<wgmma, tile_rows = 64,

// The GEMMs of one plan may differ in rows.
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a max-tokens=1 \
// RUN:   force='tile_rows=32 ping_pong=1 cluster_size=2 dynamic_scheduler=1 evict_first=1 down.tile_rows=16 down.dynamic_scheduler=0 down.evict_first=0'" \
// RUN:   | FileCheck %s --check-prefix=PAIRS
// PAIRS: [@gate, @up] {{.*}} tile_rows = 32, {{.*}} consumers = 2, ping_pong = 1, cluster_size = 2, dynamic_scheduler = 1, evict_first = 1>
// PAIRS: [@down] {{.*}} tile_rows = 16, {{.*}} consumers = 2, ping_pong = 1, cluster_size = 2>

// Any rows that end in a sum can be discarded, or left alone.
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a token-counts=1 max-tokens=1024 \
// RUN:   force='gate_up.discard=1 down.discard=0'" | FileCheck %s --check-prefix=DISCARD --implicit-check-not=discard
// DISCARD-COUNT-2: [@gate, @up] {{.*}} discard = 1{{[,>]}}

// The smallest and the largest batch cut the router's sum at the same places.
// RUN: moe-opt %{layer} --moe-select-schedule="target=sm_90a batch-invariant token-counts=1 max-tokens=8192" \
// RUN:   | FileCheck %s --check-prefix=INVARIANT
// INVARIANT: [@router] {{.*}} tile_columns = {{[0-9]+}}, [[CUTS:(k_splits = [0-9]+, tile_k = [0-9]+|tile_k)]]
// INVARIANT: [@router] {{.*}} tile_columns = {{[0-9]+}}, [[CUTS]]

// RUN: not moe-opt %{layer} --moe-select-schedule=target=tpu 2>&1 | FileCheck %s --check-prefix=TARGET
// TARGET: error: expected the target to be cpu, sm_90a, sm_120, sm_100, sm_89, sm_86, sm_80 or sm_75, got 'tpu'

// RUN: not moe-opt %{layer} --moe-select-schedule=force=height=8 2>&1 | FileCheck %s --check-prefix=FIELD
// RUN: not moe-opt %{layer} --moe-select-schedule=force=tile_rows=-8 2>&1 | FileCheck %s --check-prefix=FIELD
// FIELD:      error: cannot force '{{height=8|tile_rows=-8}}': expected a field, '=' and a number;
// FIELD-SAME: the fields are tile_rows, row_step, tile_columns, k_splits, tile_k, stages, consumers, ping_pong, cluster_size, rows_as_a, lookahead, dynamic_scheduler, evict_first, prefetch, discard, consumer_registers

// RUN: not moe-opt %{layer} --moe-select-schedule=force=up.tile_rows=8 2>&1 | FileCheck %s --check-prefix=NO-GEMM
// NO-GEMM: error: cannot force 'up.tile_rows=8': no such GEMM; the layer has router, gate_up, down

// RUN: not moe-opt %{layer} --moe-select-schedule=unit=sve 2>&1 | FileCheck %s --check-prefix=NO-UNIT
// NO-UNIT: error: expected the unit to be simd, dot or amx, got 'sve'

// RUN: not moe-opt %{layer} --moe-select-schedule=unit=dot 2>&1 | FileCheck %s --check-prefix=NARROW
// NARROW: error: expected the unit simd, or dot or amx with 512 vector bits

// RUN: not moe-opt %{layer} --moe-select-schedule="target=sm_90a force=router.dynamic_scheduler=1" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=DYNAMIC
// DYNAMIC: error: no schedule has the forced fields for router: expected a dynamic tile scheduler only for routed experts

// RUN: not moe-opt %{layer} --moe-select-schedule="target=sm_90a force=router.discard=1" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NO-SUM
// NO-SUM: error: no schedule has the forced fields for router: expected a discard only of rows that go through GEMMs alone to a sum on their rank

// RUN: not moe-opt %{layer} --moe-select-schedule="target=sm_90a force=ping_pong=2" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=RANGE
// RANGE: error: no schedule has the forced fields for gate_up: expected ping_pong (2) to be between 0 and 1

// RUN: not moe-opt %{layer} --moe-select-schedule=force=evict_first=1 2>&1 | FileCheck %s --check-prefix=EVICT
// EVICT: error: no schedule has the forced fields for gate_up: the cpu back end has no field evict_first

// RUN: not moe-opt %{layer} --moe-select-schedule=force=down.k_splits=600 2>&1 \
// RUN:   | FileCheck %s --check-prefix=SPLITS
// SPLITS: error: no schedule has the forced fields for down: expected each split-K part to get some of the depth 512

// RUN: not moe-opt %{layer} --moe-select-schedule=force=tile_columns=3 2>&1 | FileCheck %s --check-prefix=COLUMNS
// COLUMNS: error: no schedule has the forced fields for gate_up: expected tile_columns to be a multiple of 16

// RUN: not moe-opt %{layer} --moe-select-schedule="target=gpu force=tile_columns=32" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=LANES
// LANES: error: no schedule has the forced fields for gate_up: expected tile_columns to be a multiple of 64

// RUN: not moe-opt %{layer} --moe-select-schedule="target=sm_75 force=stages=3" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=FOREIGN
// FOREIGN: error: no schedule has the forced fields for gate_up: the simt back end has no field stages

// RUN: not moe-opt %{layer} --moe-select-schedule="target=sm_90a force='stages=32 tile_k=256'" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=STAGES
// STAGES: error: no schedule has the forced fields for gate_up: the schedule needs {{[0-9]+}} bytes of shared memory, and 232448 fit
