"""The plain kernels: they assemble, and are what a Turing GPU is given."""

import pytest

from harness import DTYPES, FIXTURES, GRID, Case, Shape, assemble_ptx
from quantised import SCHEMES
from sharded import EXCHANGES, plan

SMALL = Shape(32, 16, 4, 2)


@pytest.fixture
def assemble(moe_run, cuda_tool, tmp_path):
    """Assembles for Turing, and for a later GPU as its driver would. Returns the PTX."""
    ptxas, ptx = cuda_tool("ptxas"), tmp_path / "layer.ptx"

    def assemble(*args):
        moe_run(*args, "--target", "sm_75", "--emit", "ptx", "-o", ptx)
        for arch in ("sm_75", "sm_89"):
            assemble_ptx(ptxas, ptx, arch)
        return ptx.read_text()

    return assemble


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
def test_float_layer_assembles(assemble, tmp_path, dtype):
    config = GRID["qwen3-30b"].write_config(tmp_path)
    assert ".target sm_75\n" in assemble(config, "--dtype", dtype, "--tokens", "1,16,8192")


@pytest.mark.parametrize("name", SCHEMES)
def test_format_assembles(assemble, moe_run, tmp_path, name):
    config = GRID["qwen3-30b"].write_config(tmp_path, quantization_config=SCHEMES[name])
    assert "quantized" in moe_run(config, "--emit", "moe").stdout
    assemble(config, "--tokens", 128)


# Grouped, hashed and sparse-mixer routers, a norm, and activations other than SiLU.
@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v4-hash", "gemma4", "gpt_oss", "phimoe"])
def test_family_assembles(assemble, name):
    stored = Case(FIXTURES / name)
    assemble(stored.model, "--layer", stored.layer, "--tokens", 16)


@pytest.mark.parametrize("dispatcher", EXCHANGES)
def test_dispatcher_assembles(assemble, tmp_path, dispatcher):
    ptx = assemble(SMALL.write_config(tmp_path), *plan(1, 2, dispatcher), "--tokens", 16)
    assert ("ld.acquire.sys" in ptx) == (dispatcher == "low-latency")


@pytest.mark.quick
@pytest.mark.parametrize("backend", ["simulated-plain", "cuda-plain"])
@pytest.mark.parametrize(
    "schedule",
    [
        "tile_rows=1 row_step=1 tile_columns=64 k_splits=1",
        "tile_rows=12 row_step=4 tile_columns=128 k_splits=3 router.k_splits=2",
    ],
)
def test_forced_schedule_is_correct(run, tmp_path, schedule):
    """The simulator has so few multiprocessors that split-K would hardly be chosen for it."""
    config = Shape(200, 104, 3, 2).write_config(tmp_path)
    report = run.check(config, [1, 23], "--schedule", schedule)
    for batch in report["runs"]:
        assert {kernel["unit"] for kernel in batch["kernels"]} == {"fma", None}


@pytest.mark.parametrize("backend", ["simulated-plain"])
@pytest.mark.parametrize("target", ["auto", "cuda"])
def test_turing_gets_the_plain_kernels(run, tmp_path, target):
    run.options = ["--target", target]
    assert run.check(SMALL.write_config(tmp_path), [5])["target"] == "gpu"


@pytest.mark.parametrize("backend", ["simulated-plain"])
def test_turing_is_refused_hopper_kernels(run, tmp_path):
    run.options = ["--target", "sm_90a"]
    message = run.refuse(SMALL.write_config(tmp_path), "--check")
    assert "sm_90a" in message
    assert "cannot run" in message
