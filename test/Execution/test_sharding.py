"""A layer on several ranks gives what it gives on one."""

import itertools

import numpy as np
import pytest

from harness import Shape
from sharded import DISPATCHERS, Checkpoint, assert_plan, case, plan, write_input

SHAPE = Shape(hidden=32, width=64, experts=16, top_k=2)


@pytest.fixture
def model(tmp_path):
    return Checkpoint(tmp_path / "model", SHAPE)


GPU_MATRIX = [
    *itertools.product([1], [2], DISPATCHERS, ["bf16"]),
    *itertools.product([2], [1], DISPATCHERS, ["f32"]),
    *itertools.product([1], [4], DISPATCHERS, ["f32"]),
    *itertools.product([2], [2], [*DISPATCHERS, "auto"], ["bf16"]),
    (4, 1, "local", "bf16"),
]


@pytest.mark.parametrize(
    ("backend", "tp", "ep", "dispatcher", "dtype"),
    [
        *(case("cuda", *values) for values in GPU_MATRIX),
        case("simulated", 2, 1, "local", "f32"),
        case("simulated", 1, 2, "all-gather", "bf16"),
        case("simulated", 2, 2, "all-to-all", "bf16"),
        case("simulated", 1, 4, "low-latency", "bf16"),
        case("simulated", 1, 2, "low-latency-nccl", "bf16"),
        case("emulated", 3, 1, "local", "bf16"),
        case("emulated", 1, 3, "all-to-all", "bf16"),
        case("emulated", 2, 2, "low-latency", "bf16"),
    ],
)
def test_gpu_schedules(run, model, tp, ep, dispatcher, dtype):
    """Idle ranks; every token on the last experts; then any experts, in several rounds."""
    tokens = np.concatenate([model.crowded_tokens(32), model.tokens(37)])
    options = [*plan(tp, ep, dispatcher), "--chunk-tokens", 16, *write_input(run.folder, tokens)]
    report = run.check(model.folder, [1, 32, 0, 69], *options, dtype=dtype)
    assert_plan(report, tp, ep, dispatcher)


@pytest.mark.parametrize("backend", [case("cuda"), case("emulated")])
def test_gpu_schedules_split_replicated_tokens(run, model):
    options = [*plan(1, 2, "all-to-all"), "--token-layout", "replicated"]
    report = run.check(model.folder, [1, 301], *options)
    assert report["sharding"]["token_layout"] == "replicated"


@pytest.mark.parametrize(
    ("backend", "replays"), [case("cuda", 200), case("simulated", 6), case("cpu", 200)]
)
@pytest.mark.parametrize("dispatcher", [name for name in DISPATCHERS if name != "all-to-all"])
def test_replays(run, model, dispatcher, replays):
    """The inputs take turns, and two of them leave a rank with nothing to receive."""
    tokens = np.concatenate([model.tokens(21), model.crowded_tokens(14)])
    options = [*plan(1, 2, dispatcher), "--capturable", *write_input(run.folder, tokens)]
    report = run.check(model.folder, [7], *options, "--replays", replays)
    assert_plan(report, 1, 2, dispatcher)
