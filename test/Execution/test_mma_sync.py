"""The Sm80 back end: its schedules give the right answer, and assemble for each target."""

import re

import numpy as np
import pytest

from bf16_weights import draw_gaussian, draw_scattered, draw_with_outliers, write_model
from harness import GRID, LIMITS, MMA_TARGETS, WITHOUT_FP8, Shape, assemble_ptx, assert_close
from mma_schedules import MMA_SCHEDULES, NARROW, SQUARE, TALL, WIDE
from quantised import SCHEMES, write_checkpoints
from sharded import EXCHANGES, case, plan

# Neither width is a whole number of stages or of tiles.
SHAPE = Shape(328, 200, 3, 2)
ALWAYS, NEVER = ["--compression", "always"], ["--compression", "never"]


def spread(values, *targets):
    """Gives each value to one of the simulated targets in turn, and to the GPU."""
    own = [(f"simulated-{targets[i % len(targets)]}", value) for i, value in enumerate(values)]
    return [*own, *(("cuda-mma", value) for value in values)]


def list_units(batch):
    return {kernel["unit"] for kernel in batch["kernels"]} - {None}


@pytest.mark.parametrize(("backend", "schedule"), spread([*MMA_SCHEDULES, SQUARE], *MMA_TARGETS))
def test_forced_schedule_is_correct(run, tmp_path, schedule):
    # An expert gets two thirds of the tokens, which is more than a tile has.
    most = 2 * int(re.match(r"tile_rows=(\d+)", schedule)[1]) + 3
    report = run.check(SHAPE.write_config(tmp_path), [1, most], "--schedule", schedule, *NEVER)
    assert [list_units(batch) for batch in report["runs"]] == 2 * [{"mma"}]


@pytest.mark.parametrize("backend", ["simulated-sm_80", "cuda-mma"])
@pytest.mark.parametrize("schedule", [MMA_SCHEDULES[6], SQUARE], ids=["tall", "square"])
def test_every_width_of_a_tile(run, tmp_path, schedule):
    """The one expert gets every token."""
    counts = [9, 17, *range(56, 129, 16)]
    options = ["--schedule", schedule.replace("down.k_splits=2", ""), "--max-tokens", 128, *NEVER]
    run.check(Shape(72, 136, 1, 1).write_config(tmp_path), counts, *options)


@pytest.mark.parametrize(("backend", "schedule"), spread(MMA_SCHEDULES[:7:2], "sm_86", "sm_120"))
def test_compression_changes_no_bit(run, tmp_path, schedule):
    draws = [draw_gaussian, draw_with_outliers, draw_scattered]
    args = [write_model(tmp_path / "model", draws, SHAPE), "--tokens", 40, "--schedule", schedule]
    assert "compressed weights" in run(*args[:2], 1, *args[3:], *ALWAYS).stdout
    compressed, plain = (run.output(*args, *rule) for rule in (ALWAYS, NEVER))
    assert plain.any()
    np.testing.assert_array_equal(compressed.view(np.uint16), plain.view(np.uint16))


BYTE_INPUTS = [name for name in SCHEMES if re.search("fp8|a8|int8", name) and "only" not in name]


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *spread(BYTE_INPUTS, "sm_89", "sm_120"),
        *spread([name for name in SCHEMES if name not in BYTE_INPUTS], *WITHOUT_FP8),
    ],
)
def test_each_format(run, tmp_path, name):
    config = Shape(288, 160, 2, 1).write_config(tmp_path, quantization_config=SCHEMES[name])
    schedules = [NARROW, TALL] if "order" in name else [NARROW, TALL, WIDE]
    report = run.report(config, "--tokens", 45, "--check", *(f"--schedule={s}" for s in schedules))
    for batch in report["runs"]:
        assert batch["check"]["error"] <= run.get_limit(config, dtype="bf16")
        assert list_units(batch) == {"mma"}


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        pytest.param("simulated-sm_80", "fp8-block", marks=pytest.mark.quick),
        ("simulated-sm_86", "fp8-tensor"),
        ("simulated-sm_100", "fp4-fp8"),
        ("simulated-sm_80", "w4-fp8-zeros"),
    ],
)
def test_activations_keep_16_bits_where_tensor_cores_lack_fp8(run, tmp_path, name):
    quantised, floats = write_checkpoints(tmp_path, name, shape=Shape(288, 160, 2, 1))
    tokens = np.random.default_rng(0).standard_normal((20, 288))
    expected = run.reference().apply(tokens, floats)
    assert_close(run.apply(tokens, quantised), expected, LIMITS["bf16"])
    result = run(quantised, "--tokens", 1, "--explain")
    assert "the activations keep their 16 bits" in result.stderr
    assert not re.search("quantize|fma", result.stdout)


@pytest.mark.parametrize("target", MMA_TARGETS)
def test_fp8_activations_on_request_need_such_tensor_cores(moe_run, tmp_path, target):
    config = Shape(128, 128, 2, 1).write_config(tmp_path, quantization_config=SCHEMES["fp4"])
    args = [config, "--target", target, "--fp8-activations", "--tokens", 1, "--emit", "ptx"]
    if target in WITHOUT_FP8:
        assert f"which {target} lacks" in moe_run.refuse(*args)
    else:
        assert "m16n8k32.row.col.f32.e4m3" in moe_run(*args).stdout


@pytest.mark.parametrize(
    ("backend", "dispatcher"),
    [
        case(backend, name)
        for name, target in zip(EXCHANGES, MMA_TARGETS, strict=False)
        for backend in (f"simulated-{target}", "cuda-mma")
    ],
)
def test_each_dispatcher(run, tmp_path, dispatcher):
    config = Shape(128, 256, 4, 2).write_config(tmp_path, quantization_config=SCHEMES["fp8-block"])
    run.check(config, [1, 9], *plan(1, 2, dispatcher), limit=LIMITS["e4m3"])


@pytest.mark.parametrize("backend", ["simulated-sm_89", "cuda-mma"])
@pytest.mark.parametrize("options", [[], ["--quantize", "fp8"]], ids=["bf16", "fp8"])
def test_batch_invariant(run, tmp_path, options):
    args = [Shape(256, 128, 2, 2).write_config(tmp_path), *options, "--batch-invariant"]
    tokens = np.random.default_rng(0).standard_normal((70, 256))
    assert run.apply(tokens[:1], *args).tobytes() == run.apply(tokens, *args)[:1].tobytes()


@pytest.mark.parametrize(
    ("target", "schedule", "cause"),
    [
        ("sm_89", "rows=64 columns=256 tile_k=64 stages=3", "shared memory, and 101376 fit"),
        ("sm_80", "rows=256 columns=256 warps=8", "registers for a thread's sums"),
        ("sm_80", "ping_pong=1", "the sm80 back end has no field ping_pong"),
        ("sm_80", "warps=6", "expected warps (6) to be 4 or 8"),
        ("sm_90a", "occupancy=2", "the sm90 back end has no field occupancy"),
    ],
)
def test_schedules_that_cannot_run_are_refused(moe_run, tmp_path, target, schedule, cause):
    args = ["--target", target, "--schedule", schedule, "--emit", "tile", *NEVER]
    assert cause in moe_run.refuse(SHAPE.write_config(tmp_path), *args)


def list_layers_to_assemble():
    """Every variant of one layer for each target, and the extremes of other layers."""
    for index, (target, name) in enumerate(zip(MMA_TARGETS, GRID, strict=True)):
        yield target, name, None, ALWAYS if index % 2 else NEVER
    for target, scheme in [
        ("sm_80", None),
        ("sm_80", "fp8-block"),
        ("sm_80", "w4a8-zeros"),
        ("sm_86", "awq"),
        ("sm_89", "fp8-block"),
        ("sm_100", "fp4"),
        ("sm_120", "fp4-fp8"),
        ("sm_120", "int8"),
    ]:
        yield target, "qwen3-30b", scheme, ["--tokens", "1,8192"]


@pytest.mark.parametrize(("target", "name", "scheme", "options"), list(list_layers_to_assemble()))
def test_chosen_schedules_assemble(moe_run, cuda_tool, tmp_path, target, name, scheme, options):
    config = GRID[name].write_config(tmp_path, quantization_config=SCHEMES.get(scheme))
    path = tmp_path / "layer.ptx"
    moe_run(config, "--target", target, "--emit", "ptx", "-o", path, *options)
    ptx = path.read_text()
    kernels = ptx.split(".entry ")[1:]
    gemms = [text for text in kernels if re.match(r"\w*(gate_up|down)", text)]
    assert all("mma.sync" in text and "cp.async.wait_group" in text for text in gemms)
    assert any(re.match(r"\w*route_list\w*gate_up", text) for text in gemms) or scheme
    assert ("griddepcontrol" in ptx) == (target in ("sm_100", "sm_120"))
    names = [text.split("(")[0] for text in kernels if "mma.sync" in text]
    assemble_ptx(cuda_tool("ptxas"), path, target, f"--entry={','.join(names)}")
