"""Exact compression of bf16 weights: the bits that it gives, its size, and when it is chosen."""

import json

import ml_dtypes
import numpy as np
import pytest

from bf16_weights import draw_gaussian, draw_scattered, draw_with_outliers, write_model
from harness import GRID, Shape, write_layer
from sharded import plan

TENSOR_CORES = ["emulated", "simulated", "cuda"]
ALWAYS, NEVER = ["--compression", "always"], ["--compression", "never"]
#: No size is a multiple of a block's.
SHAPE = Shape(200, 88, 4, 2)
SCHEDULES = [
    "tile_rows=8 tile_columns=64 tile_k=256",
    "tile_rows=48 tile_columns=256 tile_k=128",
    "tile_rows=32 tile_columns=128 tile_k=64 ping_pong=1 k_splits=2",
    "tile_rows=64 tile_columns=128 tile_k=128 consumers=1",
    "tile_rows=128 tile_columns=256 tile_k=64 cluster_size=2",
    "tile_rows=160 tile_columns=256 tile_k=64",
    "tile_rows=256 tile_columns=128 tile_k=64",
]


def is_compressed(moe_run, *args):
    """By GEMM."""
    text = moe_run(*args, "--target", "sm_90a", "--emit", "tile").stdout
    lines = [line for line in text.splitlines() if "moe.packed_weight" in line]
    return {line.split("@")[1].split(".")[0]: "compressed = true" in line for line in lines}


@pytest.mark.hopper
@pytest.mark.parametrize("backend", TENSOR_CORES)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_output_has_the_bits_of_plain_weights(run, tmp_path, schedule):
    draws = [draw_gaussian, draw_with_outliers, draw_scattered, draw_with_outliers]
    args = [write_model(tmp_path / "model", draws, SHAPE), "--tokens", 75, "--schedule", schedule]
    compressed, plain = (run.output(*args, *rule) for rule in (ALWAYS, NEVER))
    assert np.abs(plain.astype(np.float32)).min(axis=1).max() > 0
    np.testing.assert_array_equal(compressed.view(np.uint16), plain.view(np.uint16))


@pytest.mark.quick
@pytest.mark.parametrize("backend", TENSOR_CORES)
@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_every_finite_value_comes_back(run, tmp_path, order):
    """One-hot tokens read the weights out. Sorted values fit the tables; shuffled ones escape."""
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits[bits & 0x7F80 == 0x7F80] = 0
    if order == "shuffled":
        np.random.default_rng(0).shuffle(bits)
    weights = bits.view(ml_dtypes.bfloat16).astype(np.float32).reshape(512, 128)
    # The layer's result is as wide as its tokens.
    tokens = np.eye(128, 512)
    weights = np.pad(weights, ((0, 0), (0, 384)))
    types = {"tokens": "tensor<?x512xbf16>"}
    body = "%y = moe.linear %x, @w : !tokens -> !tokens"
    layer = write_layer(tmp_path, body, {"w": weights}, types=types, dtype="bf16")
    np.testing.assert_array_equal(run.apply(tokens, *layer, *ALWAYS), weights.T[:128])


@pytest.mark.parametrize("backend", TENSOR_CORES)
def test_infinities_and_nan_reach_only_their_own_rows(run, tmp_path):
    weights = draw_gaussian(np.random.default_rng(0), (64, 64))
    weights[[3, 20, 41], [5, 63, 0]] = np.inf, -np.inf, np.nan
    types = {"tokens": "tensor<?x64xbf16>"}
    body = "%y = moe.linear %x, @w : !tokens -> !tokens"
    layer = write_layer(tmp_path, body, {"w": weights}, types=types, dtype="bf16")
    (output,) = run.apply(np.ones((1, 64)), *layer, *ALWAYS)
    np.testing.assert_array_equal(output[[3, 20, 41]], [np.inf, -np.inf, np.nan])
    assert np.isfinite(output).sum() == 61


@pytest.mark.parametrize("backend", ["emulated"])
@pytest.mark.parametrize(
    ("draw", "least", "most"), [(draw_gaussian, 0.765, 0.768), (draw_scattered, 1.0, 1.016)]
)
def test_report_gives_the_size(run, tmp_path, draw, least, most):
    model = write_model(tmp_path / "model", draw, Shape(256, 128, 8, 2))
    plain, report = (run.report(model, "--tokens", 1, *rule) for rule in (NEVER, ALWAYS))
    assert plain["used_weight_bytes"] == plain["weight_bytes"]
    assert least < report["used_weight_bytes"] / plain["weight_bytes"] < most
    assert report["used_weight_bytes"] <= report["weight_bytes"] < 1.017 * plain["weight_bytes"]
    assert "MiB of compressed weights" in run(model, "--tokens", 1, *ALWAYS).stdout


@pytest.mark.parametrize("backend", ["emulated", "cuda"])
@pytest.mark.parametrize("sharding", [(2, 1, "local"), (1, 3, "all-to-all"), (2, 2, "low-latency")])
def test_sharded_layers_have_the_bits_of_plain_weights(run, tmp_path, sharding):
    model = write_model(tmp_path / "model", draw_with_outliers, Shape(200, 176, 4, 2))
    args = [model, "--tokens", 9, *plan(*sharding), "--batch-invariant"]
    compressed, plain = (run.output(*args, *rule) for rule in (ALWAYS, NEVER))
    np.testing.assert_array_equal(compressed.view(np.uint16), plain.view(np.uint16))


@pytest.mark.parametrize("backend", TENSOR_CORES)
def test_experts_move_whatever_room_their_escapes_take(run, tmp_path):
    """Changing one slot adds records. Some changes later there is no room, and all start anew."""
    model = write_model(tmp_path / "model", [draw_scattered] + 3 * [draw_with_outliers], SHAPE)
    options = []
    for index, last in enumerate([1, 0, 2, 0, 3, 0, -1, 0, 1, 0]):
        path = tmp_path / f"{index}.json"
        path.write_text(json.dumps({"version": 1, "experts": 4, "slots": [3, 2, 1, 0, last]}))
        options += ["--placement", path]
    assert len(run.report(model, "--tokens", 9, "--check", *ALWAYS, *options)["runs"]) == 10


def test_large_experts_are_compressed_by_default(moe_run, tmp_path):
    config = GRID["qwen3-30b"].write_config(tmp_path)
    chosen = {"router": False, "gate_up": True, "down": True}
    assert is_compressed(moe_run, config, "--tokens", 16) == chosen
    for options in NEVER, ["--dtype", "f16", *ALWAYS], ["--quantize", "fp8"]:
        assert not any(is_compressed(moe_run, config, "--tokens", 16, *options).values())


def test_small_experts_stay_plain(moe_run, tmp_path):
    assert not any(is_compressed(moe_run, SHAPE.write_config(tmp_path), "--tokens", 16).values())


def test_a_schedule_that_needs_plain_weights_gets_them(moe_run, tmp_path):
    args = [GRID["qwen3-30b"].write_config(tmp_path), "--tokens", 16]
    found = is_compressed(moe_run, *args, "--schedule", "down.rows=192 down.columns=256 size=1")
    assert (found["gate_up"], found["down"]) == (True, False)


def test_another_rule_is_refused(cpu, tmp_path):
    message = cpu.refuse(SHAPE.write_config(tmp_path), "--compression", "on")
    assert "expected the compression to be auto, always or never, got 'on'" in message
