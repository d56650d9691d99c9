// RUN: moe-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected one width, as in <8, 64xbf16>}}
func.func private @f(!moe.rows<8, 2x64xbf16>)

// -----

// expected-error @below {{expected rows of bf16, f16, f32, f8E4M3FN or i8, got 'f64'}}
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
#target = #moe.target<arch = cpu, vector_bits = 64>

// -----

// expected-error @below {{expected the unit simd, or dot or amx with 512 vector bits}}
#target = #moe.target<arch = cpu, vector_bits = 256, unit = amx>

// -----

// expected-error @+2 {{to be one of: simd, dot, amx}}
// expected-error @below {{failed to parse Moe_TargetAttr parameter 'unit'}}
#target = #moe.target<arch = cpu, vector_bits = 512, unit = wgmma>

// -----

// expected-error @+2 {{expected cpu, sm_90a, sm_120, sm_100, sm_89, sm_86, sm_80 or sm_75}}
// expected-error @below {{failed to parse Moe_TargetAttr parameter 'arch'}}
#target = #moe.target<arch = sm_70>

// -----

// expected-error @below {{expected processors (0) to be between 1 and}}
#target = #moe.target<arch = sm_75, processors = 0>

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

// expected-error @below {{expected a fragment of 2 or 4, in blocks of 64 rows}}
#layout = #moe.layout<rows = 32, depth = 64, interleave = 8, fragment = 2>

// -----

// expected-error @below {{expected scale_rows to divide rows}}
#layout = #moe.layout<rows = 64, depth = 64, interleave = 8, scale_rows = 3>

// -----

// expected-error @below {{the table of targets has no device 'v100'}}
#target = #moe.target<arch = sm_80, device = "v100">

// -----

// expected-error @below {{expected no negative rate}}
#target = #moe.target<arch = sm_80, mhz = -1>
