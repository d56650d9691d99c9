"""Weights of f32, as some models' routers have, meet tokens of bf16 on tensor cores."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import GRID, Shape, assemble_ptx, rounded
from sharded import write_input

#: Neither the depth nor the experts fill their last tile.
SHAPE = Shape(328, 16, 72, 2)
ROUTER = "model.layers.0.mlp.gate.weight"
SCHEDULES = [
    "",
    "tile_rows=8 tile_columns=64 tile_k=128 k_splits=3",
    pytest.param("tile_rows=32 tile_columns=128 ping_pong=1 tile_k=64", marks=pytest.mark.hopper),
    pytest.param(
        "tile_rows=96 tile_columns=256 cluster_size=2 tile_k=64", marks=pytest.mark.hopper
    ),
]


def write_model(folder, shape, router):
    """The experts are in bf16, and all zeros."""
    sizes = shape.tensor_shapes()
    tensors = {name: np.zeros(size, ml_dtypes.bfloat16) for name, size in sizes.items()}
    folder.mkdir()
    save_file(tensors | {ROUTER: router.astype(np.float32)}, folder / "model.safetensors")
    shape.write_config(folder)
    return folder


def compute_logits(run, folder, router, tokens, schedule=""):
    args = [write_model(folder / "model", SHAPE, router), *write_input(folder, tokens)]
    args += ["--schedule", " ".join(f"router.{field}" for field in schedule.split())]
    report = run.report(*args, "--outputs", "router_logits", "--output", folder / "all.safetensors")
    assert all(kernel["unit"] != "fma" for kernel in report["runs"][0]["kernels"])
    return load_file(folder / "all.safetensors")["router_logits"]


@pytest.mark.parametrize("backend", ["emulated", "simulated", "cuda"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_logits_have_the_accuracy_of_f32(run, tmp_path, schedule):
    """Two terms of bf16 would be wrong by 1e-5, and one by 2e-3."""
    random = np.random.default_rng(0)
    router = random.standard_normal((SHAPE.experts, SHAPE.hidden), np.float32)
    tokens = rounded(random.standard_normal((53, SHAPE.hidden)), "bf16")
    expected = tokens.astype(np.float64) @ router.T
    logits = compute_logits(run, tmp_path, router, tokens, schedule)
    assert np.linalg.norm(logits - expected) < 1e-6 * np.linalg.norm(expected)


@pytest.mark.quick
@pytest.mark.parametrize("backend", ["simulated", "simulated-sm_80"])
def test_the_terms_add_up_to_every_bit(run, tmp_path):
    """One-hot tokens read the weights out, over 60 orders of magnitude."""
    random = np.random.default_rng(0)
    size = SHAPE.experts, SHAPE.hidden
    router = (random.standard_normal(size) * 10.0 ** random.integers(-25, 35, size)).astype("f")
    logits = compute_logits(run, tmp_path, router, np.eye(40, SHAPE.hidden, 288))
    np.testing.assert_array_equal(logits, router.T[288:])


@pytest.mark.parametrize("name", ["qwen3-30b", "deepseek-v3-tp8"])
def test_chosen_schedules_assemble(moe_run, cuda_tool, tmp_path, name):
    shape, layer, ptx = GRID[name], tmp_path / "layer.mlir", tmp_path / "layer.ptx"
    text = moe_run(shape.write_config(tmp_path), "--emit", "moe").stdout
    matrix = f"tensor<{shape.experts}x{shape.hidden}x"
    assert text.count(f"{matrix}bf16>") == 1
    layer.write_text(text.replace(f"{matrix}bf16>", f"{matrix}f32>"))
    moe_run(layer, "--target", "sm_90a", "--emit", "ptx", "-o", ptx)
    kernels = [part.split("(")[0] for part in ptx.read_text().split(".entry ") if "wgmma" in part]
    routers = [kernel for kernel in kernels if kernel.rstrip("_0123456789").endswith("router")]
    assert len(routers) > 3
    assemble_ptx(cuda_tool("ptxas"), ptx, "sm_90a", f"--entry={','.join(routers)}")
