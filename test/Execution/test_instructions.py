"""Each set of instructions that this CPU has gives the right answer, with the right unit."""

import ctypes
import dataclasses
import functools
import platform
import re
from pathlib import Path

import numpy as np
import pytest

from harness import DTYPES, LIMITS, Shape, assert_close
from quantised import SCHEMES, write_checkpoints

# Each set needs its flag in /proc/cpuinfo, and the flags of those before it.
FLAGS = {"avx2": "avx2", "avx512": "avx512bw", "avx512-bf16": "avx512_bf16", "amx": "amx_bf16"}
BF16_UNITS = {"avx2": "simd", "avx512": "simd", "avx512-bf16": "dot", "amx": "amx"}

# Depths of several cache blocks. In the second, they and the widths end within a pair of bf16; in
# the third, AMX fits all but `down`, and the last block of K is short.
SHAPES = [Shape(1024, 64, 4, 2), Shape(547, 37, 3, 2), Shape(544, 40, 3, 2)]
# From one row to several work items for an expert.
COUNTS = [1, 23, 170]


def amx_is_permitted():
    """A sandbox can list AMX, and yet refuse a process its registers."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


@functools.cache
def available():
    """The sets that this CPU has, oldest first. Asks the kernel, so moe-run cannot skip itself."""
    line = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    present = line[1].split() if line else []
    names = []
    for name, flag in FLAGS.items():
        if flag not in present or (name == "amx" and not amx_is_permitted()):
            break
        names.append(name)
    return names


@pytest.fixture(params=FLAGS)
def instructions(request):
    if request.param not in available():
        pytest.skip(f"this CPU lacks {request.param}")
    return request.param


@pytest.fixture
def limited(cpu, instructions):
    return dataclasses.replace(cpu, options=[*cpu.options, "--instructions", instructions])


def assert_units(report, instructions, shape, dtype):
    def unit(depth):
        best = BF16_UNITS.get(instructions, "simd") if dtype == "bf16" else "simd"
        return "dot" if best == "amx" and depth % 32 else best

    depths = {"router": shape.hidden, "gate_up": shape.hidden, "down": shape.width}
    for batch in report["runs"]:
        units = {kernel["name"]: kernel["unit"] for kernel in batch["kernels"] if kernel["unit"]}
        assert units == {name: unit(depth) for name, depth in depths.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_results_and_units(limited, instructions, tmp_path, shape, dtype):
    report = limited.check(shape.write_config(tmp_path), COUNTS, dtype=dtype)
    assert_units(report, instructions, shape, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_batch_invariant(limited, instructions, tmp_path, shape, dtype):
    config = shape.write_config(tmp_path)
    args = ["--batch-invariant", "--max-tokens", max(COUNTS)]
    assert_units(limited.check(config, COUNTS, *args, dtype=dtype), instructions, shape, dtype)
    tokens = np.random.default_rng(0).standard_normal((max(COUNTS), shape.hidden))
    *parts, whole = (limited.apply(tokens[:n], config, "--dtype", dtype, *args) for n in COUNTS)
    assert whole.std() > 0
    for part in parts:
        assert part.tobytes() == whole[: len(part)].tobytes()


def test_forced_schedule(limited, instructions, tmp_path):
    shape = SHAPES[2]
    schedule = "tile_rows=16 row_step=16 tile_columns=128 tile_k=96 gate_up.k_splits=2"
    report = limited.check(shape.write_config(tmp_path), COUNTS, "--schedule", schedule)
    assert_units(report, instructions, shape, "bf16")


def find_gemvs(batch):
    return {kernel["name"] for kernel in batch["kernels"] if "gemv=1" in (kernel["schedule"] or "")}


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("name", SCHEMES)
def test_quantised_weights_meet_each_number_of_rows(limited, tmp_path, name, dtype):
    """Every expert gets every token. Neither size is a whole number of tiles or groups."""
    config = Shape(416, 168, 2, 2).write_config(tmp_path, quantization_config=SCHEMES[name])
    limit = limited.get_limit(config, dtype=dtype)
    *few, many = limited.check(config, [1, 2, 3, 4, 23], dtype=dtype, limit=limit)["runs"]
    for batch in few:
        assert find_gemvs(batch) == (set() if "order" in name else {"gate_up", "down"})
    assert not find_gemvs(many)


@pytest.mark.parametrize("name", ["int8", "w4a8", "w4a8-zeros"])
def test_integers_meet_in_whole_lines(limited, tmp_path, name):
    """AMX multiplies bytes only where K and its groups are multiples of 64."""
    quantised, floats = write_checkpoints(tmp_path, name, shape=Shape(1088, 192, 2, 2))
    tokens = np.random.default_rng(0).standard_normal((75, 1088))
    expected = limited.reference().apply(tokens, floats)
    assert_close(limited.apply(tokens, quantised), expected, LIMITS["int8"])


@pytest.mark.parametrize("schedule", ["", "gemv=1 tile_columns=192 tile_k=96 k_splits=2"])
@pytest.mark.parametrize("name", ["fp4", "awq", "int8-weights-only"])
def test_rows_of_any_size_become_digits(limited, tmp_path, name, schedule):
    """Zeros, an outlier, tiny values, NaN and infinity, beside an ordinary row."""
    quantised, floats = write_checkpoints(tmp_path, name, shape=Shape(416, 160, 4, 1))
    tokens = np.random.default_rng(0).standard_normal((6, 416))
    tokens[0], tokens[1, 7], tokens[2], tokens[4, 200] = 0, 1e4, 1e-12 * tokens[2], np.nan
    tokens[5, 9] = np.inf
    output = limited.apply(tokens, quantised, f"--schedule={schedule}")
    assert not output[0].any()
    assert not np.isfinite(output[4:]).any()
    for row, wanted in zip(
        output[1:4], limited.reference().apply(tokens[1:4], floats), strict=True
    ):
        assert_close(row[None].astype(float), wanted[None].astype(float), LIMITS["bf16"])


@pytest.mark.parametrize("schedule", ["gemv=1", "gemv=1 tile_columns=192 tile_k=96 k_splits=2"])
@pytest.mark.parametrize("name", ["w4a8-zeros", "int8-weights-only"])
def test_gemv_takes_a_deep_sum_in_parts(limited, tmp_path, name, schedule):
    config = Shape(8352, 160, 2, 1).write_config(tmp_path, quantization_config=SCHEMES[name])
    report = limited.check(config, [1, 15], "--schedule", schedule, dtype="f32")
    assert all(find_gemvs(batch) == {"gate_up", "down"} for batch in report["runs"])


@pytest.mark.parametrize("name", ["fp8-block", "w4a8"])
def test_a_token_does_not_depend_on_the_others_routing(limited, tmp_path, name):
    """Alone with its expert, among a few, or as the whole batch."""
    config = Shape(256, 128, 4, 1).write_config(tmp_path, quantization_config=SCHEMES[name])
    tokens = np.random.default_rng(0).standard_normal((8, 256))
    outputs = []
    for copies in 1, 2, 8:
        batch = tokens.copy()
        batch[:copies] = tokens[0]
        outputs += list(limited.apply(batch, config, "--dtype", "f32")[:copies])
    assert outputs[0].std() > 0
    assert len({row.tobytes() for row in outputs}) == 1


@pytest.mark.parametrize("name", ["int8", "fp4"])
def test_quantised_and_batch_invariant(limited, tmp_path, name):
    config = Shape(512, 128, 2, 2).write_config(tmp_path, quantization_config=SCHEMES[name])
    tokens = np.random.default_rng(0).standard_normal((23, 512))
    one, whole = (limited.apply(tokens[:n], config, "--batch-invariant") for n in (1, 23))
    assert one.std() > 0
    assert one.tobytes() == whole[:1].tobytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sets are those of x86-64")
@pytest.mark.parametrize("instructions", FLAGS)
@pytest.mark.parametrize("name", ["fp8-block", "fp4", "w4a8-zeros", "int8"])
def test_decoders_compile_for_each_set(cpu, tmp_path, name, instructions):
    config = Shape(128, 128, 2, 1).write_config(tmp_path, quantization_config=SCHEMES[name])
    cpu(config, "--instructions", instructions, "--emit", "module", "-o", tmp_path / "layer.moe")
    assert (tmp_path / "layer.moe").stat().st_size > 0


def test_default_is_the_newest(cpu, tmp_path):
    shape = SHAPES[0]
    newest = available()[-1] if available() else None
    assert_units(cpu.check(shape.write_config(tmp_path), COUNTS), newest, shape, "bf16")


def test_sets_do_not_share_compiled_code(cpu, tmp_path):
    if len(available()) < 2:
        pytest.skip("this CPU has fewer than two sets")
    args = [Shape(32, 32, 4, 2).write_config(tmp_path), "--cache-dir", tmp_path / "cache"]
    for name in available():
        assert not cpu.report(*args, "--instructions", name)["cached"], name


@pytest.mark.parametrize("name", FLAGS)
def test_set_that_the_cpu_lacks_is_refused(cpu, tmp_path, name):
    if name in available():
        pytest.skip(f"this CPU has {name}")
    message = cpu.refuse(SHAPES[0].write_config(tmp_path), "--instructions", name)
    assert f"does not offer {name}" in message


def test_unknown_name_is_refused(cpu, tmp_path):
    message = cpu.refuse(SHAPES[0].write_config(tmp_path), "--instructions", "mmx")
    assert "avx2, avx512, avx512-bf16 or amx, got 'mmx'" in message


@pytest.mark.parametrize("target", [[], ["--target", "sm_90a", "--emulate"]], ids=["auto", "gpu"])
def test_other_targets_are_refused(moe_run, tmp_path, target):
    message = moe_run.refuse(SHAPES[0].write_config(tmp_path), "--instructions", "avx2", *target)
    assert "--instructions needs --target cpu" in message
