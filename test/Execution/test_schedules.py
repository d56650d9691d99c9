"""Hopper schedules assemble cleanly, and give the right answer."""

import re
import subprocess
from importlib import metadata

import pytest

from harness import GRID, Shape, assemble_ptx
from quantised import CONVERSIONS, SCHEMES

FIELDS = ["tile_rows", "row_step", "tile_columns", "consumers", "tile_k", "stages", "k_splits"]
# Each extreme of each field, both kinds of store, and the limits of registers and shared memory.
SCHEDULES = [
    " ".join(f"{field}={value}" for field, value in zip(FIELDS, values, strict=True))
    for values in [
        (8, 8, 64, 1, 256, 4, 1),
        (16, 8, 128, 1, 128, 4, 2),
        (24, 8, 128, 2, 64, 6, 3),
        (32, 16, 256, 2, 64, 5, 1),
        (64, 8, 128, 2, 64, 3, 1),
        (64, 16, 64, 1, 128, 2, 2),
        (96, 32, 128, 1, 64, 4, 1),
        (128, 32, 256, 2, 64, 4, 1),
        (192, 64, 256, 2, 64, 3, 1),
        (256, 64, 128, 2, 64, 4, 1),
    ]
] + [
    "tile_rows=8 stages=4 evict_first=1 dynamic_scheduler=1 prefetch=1 router.prefetch=1",
    "tile_rows=192 row_step=64 tile_columns=128 ping_pong=1 tile_k=64 dynamic_scheduler=0",
    "tile_rows=32 tile_columns=64 ping_pong=1 k_splits=3 tile_k=64 stages=2 dynamic_scheduler=1",
    (
        "tile_rows=256 row_step=32 tile_columns=256 cluster_size=2 tile_k=64 "
        "evict_first=1 dynamic_scheduler=0"
    ),
    (
        "tile_rows=48 row_step=8 tile_columns=128 cluster_size=2 ping_pong=1 "
        "dynamic_scheduler=1 prefetch=1"
    ),
    (
        "tile_rows=176 row_step=16 tile_columns=256 cluster_size=1 "
        "dynamic_scheduler=1 router.cluster_size=2"
    ),
]


def get_rows(schedule):
    return int(re.match(r"tile_rows=(\d+)", schedule)[1])


@pytest.fixture
def cuda_12_ptxas():
    try:
        package = metadata.distribution("nvidia-cuda-nvcc-cu12")
    except metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvcc-cu12 is not installed")
    return package.locate_file("nvidia/cuda_nvcc/bin/ptxas")


@pytest.fixture
def assemble(moe_run, cuda_tool, tmp_path):
    """Returns the PTX of a shape and the path of its cubin, if ptxas has no complaint.

    With `only`, a pattern, ptxas takes just the kernels that have it in their names.
    """
    installed = cuda_tool("ptxas")

    def assemble(shape, *args, ptxas=installed, only=None, **overrides):
        ptx = tmp_path / "layer.ptx"
        config = shape.write_config(tmp_path, **overrides)
        moe_run(config, "--target", "sm_90a", "--emit", "ptx", "-o", ptx, *args)
        text = ptx.read_text()
        names = re.findall(rf"\.entry (\w*(?:{only})\w*)", text) if only else []
        options = [f"--entry={','.join(names)}"] if only else []
        return text, assemble_ptx(ptxas, ptx, "sm_90a", *options)

    return assemble


@pytest.mark.parametrize(
    ("name", "dtype", "compression"),
    [(name, "bf16", compression) for name in GRID for compression in ("auto", "never")]
    + [(name, dtype, "auto") for name in ("qwen3-30b", "gpt-oss-20b") for dtype in ("f16", "f32")],
)
def test_chosen_schedules_assemble(assemble, name, dtype, compression):
    """Every variant in bf16. f16 gets its plain schedules, so a few of them stand for the rest."""
    variants = [] if dtype == "bf16" else ["--tokens", "1,128,8192"]
    ptx, _ = assemble(GRID[name], "--dtype", dtype, "--compression", compression, *variants)
    operand_types = set(re.findall(r"wgmma\.mma_async\S*\.f32\.(\w+)\.", ptx))
    assert operand_types == (set() if dtype == "f32" else {dtype})


@pytest.mark.parametrize(
    ("name", "shape", "operands"),
    [
        pytest.param("fp8-block", "qwen3-30b", "k32.f32.e4m3.e4m3", marks=pytest.mark.quick),
        ("int8", "qwen3-30b", "k32.s32.s8.s8"),
        ("w4a8", "qwen3-30b", "k32.s32.s8.s8"),
        ("fp4", "gpt-oss-20b", "k16.f32.bf16.bf16"),
        ("awq", "gpt-oss-20b", "k16.f32.bf16.bf16"),
        ("fp8-weights-only", "qwen3-30b", "k16.f32.bf16.bf16"),
    ],
)
def test_quantised_schedules_assemble(assemble, name, shape, operands):
    ptx, _ = assemble(GRID[shape], "--tokens", "1,128,8192", quantization_config=SCHEMES[name])
    kernels = re.split(r"\.entry ", ptx)[1:]
    products = [kernel for kernel in kernels if re.match(r"\w*(gate_up|down)", kernel)]
    # Expanded weights meet a few rows through mma.sync, which also names its layouts.
    assert all(operands in kernel.replace(".row.col", "") for kernel in products)
    assert any(re.search(rf"wgmma\.mma_async\S*{operands}", kernel) for kernel in products)


@pytest.mark.parametrize("conversion", ["int8", "w4a8"])
def test_largest_tiles_that_quantise_their_output_assemble(assemble, conversion):
    """Their consumers dequantise weights too, which leaves the fewest registers to spare."""
    options = ["--quantize", conversion, "--tokens", 8192]
    options += ["--schedule", "gate_up.tile_rows=160 gate_up.tile_columns=256"]
    ptx, _ = assemble(GRID["mixtral-8x7b"], *options, only="gate_up")
    assert "m64n160k16" in ptx


@pytest.mark.parametrize("name", [None, "fp8-block", "int8", "fp4"])
def test_cuda_12_keeps_products_asynchronous(assemble, cuda_12_ptxas, name):
    scheme = {"quantization_config": SCHEMES[name]} if name else {}
    ptx, _ = assemble(GRID["qwen3-30b"], "--tokens", "1,8192", ptxas=cuda_12_ptxas, **scheme)
    assert "wgmma.mma_async" in ptx


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_forced_schedule_assembles(assemble, schedule):
    """The schedule hardly touches the other kernels, which the chosen schedules' test has."""
    forced = "gate_up|down|router" if "router." in schedule else "gate_up|down"
    options = ["--schedule", schedule, "--tokens", "1,16,1024", "--compression", "never"]
    ptx, _ = assemble(GRID["gpt-oss-20b"], *options, only=forced)
    rows = get_rows(schedule) // (2 if " cluster_size=2" in schedule else 1)
    assert str(rows) in re.findall(r"wgmma\.mma_async\S*\.m64n(\d+)k16", ptx)


def test_machine_code_uses_tensor_cores(assemble, cuda_tool):
    nvdisasm = cuda_tool("nvdisasm")
    _, cubin = assemble(GRID["qwen3-30b"], "--max-tokens", 16)
    assert "HGMMA" in subprocess.check_output([nvdisasm, cubin], text=True)


@pytest.mark.parametrize(
    ("backend", "schedule"),
    [
        *((backend, schedule) for backend in ("simulated", "cuda") for schedule in SCHEDULES),
        # The emulator has no pipeline. These have the extremes of tiles, split-K and clusters.
        *(("emulated", SCHEDULES[index]) for index in (0, 2, 9, 14)),
    ],
)
@pytest.mark.hopper
def test_forced_schedule_is_correct(run, backend, tmp_path, schedule):
    # Neither width is a whole number of stages or of tiles, and the ring wraps within a tile.
    config = Shape(584, 328, 3, 2).write_config(tmp_path)
    # An expert gets two thirds of the tokens: over two tiles of rows, or over one of the largest.
    most = 420 if backend == "cuda" else min(max(70, 4 * get_rows(schedule)), 420)
    report = run.check(config, [1, 41, most], "--schedule", schedule, "--compression", "never")
    for batch in report["runs"]:
        assert [kernel["unit"] for kernel in batch["kernels"]].count("wgmma") >= 2


@pytest.mark.parametrize("backend", ["simulated", "cuda"], indirect=True)
@pytest.mark.parametrize(("hidden", "width"), [(320, 64), (64, 320), (328, 64)])
def test_spent_rows_are_discarded(moe_run, run, tmp_path, hidden, width):
    """The simulator fills what is discarded with NaN. Rows of 328 are no whole lines."""
    config = Shape(hidden, width, 4, 4).write_config(tmp_path)
    ptx = moe_run(config, "--target", "sm_90a", "--emit", "ptx", "--tokens", 512).stdout
    assert ("discard.global.L2" in ptx) == (hidden != 328)
    # The buffers are sized for 512 tokens.
    run.check(config, [257], "--max-tokens", 512)


@pytest.mark.parametrize(
    ("tokens", "schedule", "count"),
    [(8, "", 0), (8, "discard=1", 2), (1024, "", 2), (1024, "discard=0", 0)],
)
@pytest.mark.parametrize("scheme", [[], ["--quantize", "fp8"]])
def test_discards_can_be_forced(moe_run, tmp_path, scheme, tokens, schedule, count):
    config = Shape(512, 512, 4, 4).write_config(tmp_path)
    options = ["--target", "sm_90a", "--tokens", tokens, f"--schedule={schedule}", *scheme]
    assert moe_run(config, *options, "--emit", "tile").stdout.count("tile.discard") == count


@pytest.mark.quick
@pytest.mark.parametrize("backend", ["simulated", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("scheme", "limit"), [([], None), (["--quantize", "fp8"], CONVERSIONS["fp8"])]
)
def test_forced_discards_lose_nothing(run, tmp_path, scheme, limit):
    """Small batches have kernels that repeat their routing, and a single token is not sorted."""
    config = Shape(256, 128, 8, 3).write_config(tmp_path)
    run.check(config, [1, 2, 41], "--schedule", "discard=1", *scheme, limit=limit)


def test_rows_far_beyond_the_cache_are_not_discarded(moe_run, tmp_path):
    config = GRID["deepseek-v3-tp8"].write_config(tmp_path)
    options = ["--target", "sm_90a", "--tokens", "1024,8192", "--emit", "tile"]
    variants = moe_run(config, *options).stdout.split("func.func")[1:3]
    assert [text.count("tile.discard") for text in variants] == [2, 0]


def test_only_likely_experts_are_prefetched(moe_run, tmp_path):
    config = GRID["qwen3-30b"].write_config(tmp_path)
    ir = moe_run(config, "--target", "sm_90a", "--tokens", "1,2,128", "--emit", "tile").stdout
    variants = ir.split("func.func")[1:4]
    assert [text.count("prefetch = 1") for text in variants] == [0, 0, 1]
