"""The C library in a program's own CUDA contexts, and with its own kind of NCCL."""

import sys
from pathlib import Path

import pytest

from bf16_weights import draw_gaussian, draw_with_outliers, write_model
from harness import FIXTURES, Shape
from programs import run, run_ranks
from test_c_programs import target  # noqa: F401

# ruff: noqa: F811

CLUSTERS = (
    "--schedule=tile_rows=256 row_step=32 tile_columns=256 cluster_size=2 "
    "tile_k=64 dynamic_scheduler=1"
)


@pytest.fixture
def run_in_context(request, target, emit, tmp_path):
    """On a GPU, the larger kernels have more blocks than a green context can hold at once."""
    environment, options = target
    fixture, counts = "qwen3_moe", "2"
    if request.node.get_closest_marker("gpu"):
        fixture, counts = "deepseek_v3", "43,1,4096"
    # With fewer connections, one stream may have to wait for another.
    environment = environment | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}

    def run_in_context(check, *more):
        module = emit(FIXTURES / fixture / "model", *options, f"--tokens={counts}", *more)
        run_ranks("contexts.py", 1, tmp_path, module, fixture, counts, check, env=environment)

    return run_in_context


@pytest.mark.parametrize("check", ["green_stream", "green_default_stream", "other_context"])
def test_forward_stays_in_the_streams_context(run_in_context, check):
    run_in_context(check)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_clusters_take_turns_in_a_green_context(run_in_context):
    run_in_context("green_stream", CLUSTERS)


@pytest.fixture
def run_two_ranks(target, emit, tmp_path):
    def run_two_ranks(link, dispatcher, *checks, **variables):
        options = [*target[1], "--ranks=2", "--tokens=64", f"--dispatcher={dispatcher}"]
        arguments = emit(FIXTURES / "qwen3_moe/model", *options), "qwen3_moe", link, *checks
        run_ranks("gpu_rank.py", 2, tmp_path, *arguments, env=target[0] | variables)

    return run_two_ranks


@pytest.mark.parametrize(
    ("dispatcher", "checks"),
    [("all-to-all", "green_context"), ("low-latency", "two_streams green_context")],
)
def test_ranks_on_other_streams(run_two_ranks, dispatcher, checks):
    run_two_ranks("all_gather", dispatcher, *checks.split())


def test_callers_communicator_need_not_block(run_two_ranks):
    """Both direct and captured forwards are checked."""
    run_two_ranks("nonblocking_nccl", "all-gather")


def test_own_communicator_need_not_block(run_two_ranks):
    """The library must also put back the variable that it changes for a shared GPU."""
    run_two_ranks("all_gather", "all-to-all", NCCL_COMM_BLOCKING="0", NCCL_HOSTID="the-callers")


@pytest.mark.parametrize("target", ["simulated"], indirect=True)
@pytest.mark.parametrize("check", ["refused_peer_memory", "python_without_peer_access"])
def test_without_peer_access(run_two_ranks, check):
    """The driver refuses only one of the ranks."""
    run_two_ranks("all_gather", "low-latency", check, MOE_SIMULATOR_PEER_ACCESS="some")


@pytest.mark.parametrize(
    "target", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_compressed_weights_need_only_the_bytes_that_they_use(target, emit, tmp_path):
    draws = [draw_with_outliers, draw_gaussian] * 4
    model = write_model(tmp_path / "model", draws, Shape(256, 64, 8, 2))
    module = emit(model, *target[1], "--tokens=5", "--compression=always")
    script = Path(__file__).parent / "Inputs/compressed.py"
    run(sys.executable, script, module, model, env=target[0])
