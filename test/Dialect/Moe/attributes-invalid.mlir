// RUN: moe-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected one width, as in <8, 64xbf16>}}
func.func private @f(!moe.rows<8, 2x64xbf16>)

// -----

// expected-error @below {{expected rows of bf16, f16 or f32, got 'f64'}}
func.func private @f(!moe.rows<8, 64xf64>)

// -----

// expected-error @below {{expected the number of groups (0) to be between 1 and 16384}}
func.func private @f(!moe.rows<0, 64xf32>)

// -----

// expected-error @below {{expected the width (1048577) to be between 1 and 1048576}}
func.func private @f(!moe.rows<8, 1048577xf32>)

// -----

// expected-error @below {{expected moe.target to be a #moe.target}}
module attributes {moe.target = "cpu"} {}

// -----

// expected-error @below {{unknown attribute moe.colour}}
module attributes {moe.colour = 1} {}

// -----

// expected-error @below {{expected moe.version to be an i64 of at least 1}}
module attributes {moe.version = 1 : i32} {}

// -----

// expected-error @below {{expected moe.max_tokens to be an i64 of at least 1}}
module attributes {moe.max_tokens = 0} {}

// -----

// expected-error @below {{expected moe.workspace_bytes to be an i64 of at least 0}}
module attributes {moe.workspace_bytes = -1} {}

// -----

// expected-error @below {{this IR has version 1000, and this build reads up to}}
module attributes {moe.version = 1000} {}

// -----

// expected-error @below {{expected vector_bits (64) to be 128, 256 or 512}}
#target = #moe.target<kind = cpu, vector_bits = 64>

// -----

// expected-error @below {{expected processors (0) to be between 1 and}}
#target = #moe.target<kind = gpu, processors = 0>

// -----

// expected-error @below {{expected rows (0) to be between 1 and}}
#layout = #moe.layout<rows = 0, depth = 1, interleave = 1>

// -----

// expected-error @below {{expected depth (0) to be between 1 and}}
#layout = #moe.layout<rows = 1, depth = 0, interleave = 1>

// -----

// expected-error @below {{expected interleave (16) to be between 1 and 8}}
#layout = #moe.layout<rows = 8, depth = 1, interleave = 16>

// -----

// expected-error @below {{expected schedule fields between 1 and 1024, got 0}}
#schedule = #moe.schedule<unit = fma, rows = 0, step = 1, columns = 1>

// -----

// expected-error @below {{expected step (17) to be at most 16}}
#schedule = #moe.schedule<unit = fma, rows = 32, step = 17, columns = 1>

// -----

// expected-error @below {{expected depth, stages and consumers only with wgmma}}
#schedule = #moe.schedule<unit = fma, rows = 1, step = 1, columns = 1, stages = 2>

// -----

// expected-error @below {{expected step (4) to be a multiple of 8, and rows (8) a multiple of step up to 256}}
#schedule = #moe.schedule<unit = wgmma, rows = 8, step = 4, columns = 64, depth = 64, stages = 2>

// -----

// expected-error @below {{expected consumers (5) to be}}
#schedule = #moe.schedule<unit = wgmma, rows = 8, step = 8, columns = 64, depth = 64, stages = 2, consumers = 5>

// -----

// expected-error @below {{expected columns (96) to be}}
#schedule = #moe.schedule<unit = wgmma, rows = 8, step = 8, columns = 96, depth = 64, stages = 2>

// -----

// expected-error @below {{expected depth (32) to be a multiple of 64}}
#schedule = #moe.schedule<unit = wgmma, rows = 8, step = 8, columns = 64, depth = 32, stages = 2>

// -----

// expected-error @below {{expected at least 2 stages}}
#schedule = #moe.schedule<unit = wgmma, rows = 8, step = 8, columns = 64, depth = 64, stages = 1>

// -----

// expected-error @below {{the schedule needs 256 accumulators in a thread}}
#schedule = #moe.schedule<unit = wgmma, rows = 256, step = 8, columns = 128, depth = 64, stages = 2>

// -----

// expected-error @below {{bytes of shared memory, and 232448 fit}}
#schedule = #moe.schedule<unit = wgmma, rows = 8, step = 8, columns = 64, depth = 64, stages = 64>
