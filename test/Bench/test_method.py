"""Timing rules, floors, the Zipf target and the planning of jobs."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from bench import method, zipf
from bench.formats import BF16, FP8, INT8, MXFP4, W4A16
from bench.suites import SHAPES, SUITES, Job, plan_jobs


@pytest.mark.parametrize(
    ("device", "tokens", "forwards"),
    [("cuda", 1, 16), ("cuda", 256, 16), ("cuda", 257, 4), ("cpu", 3, 5), ("cpu", 512, 1)],
)
def test_forwards_are_those_of_moe_run(device, tokens, forwards):
    assert method.count_forwards(device, tokens) == forwards


@pytest.mark.parametrize(("us", "replays"), [(10, 31), (10_000, 10), (1e6, 5)])
def test_replays_fit_the_budget(us, replays):
    replay = Mock(return_value=us)
    assert method.time_replays(replay) == us
    assert replay.call_count == 1 + replays


def test_median_ignores_warm_up_and_outliers():
    assert method.time_replays(Mock(side_effect=[1, 5e4, 9e6, 3e4, 4e4, 2e4])) == 4e4


def test_sweep_drops_the_hopeless_and_looks_again_at_the_close():
    lucky = Mock(side_effect=[10, 12, 12, 13, 12])
    cold = Mock(side_effect=[90, 11, 11, 11, 11])
    slow = Mock(return_value=5e4)
    times = method.sweep({"lucky": lucky, "cold": cold, "slow": slow})
    assert times == {"lucky": 12, "cold": 11, "slow": 5e4}
    assert slow.call_count == 1


@pytest.mark.parametrize(
    ("format", "memory_us", "arithmetic_us"),
    [(BF16, 228, 7307), (FP8, 114, 3653), (INT8, 114, 3653), (MXFP4, 61, 7307), (W4A16, 59, 7307)],
)
def test_floor_is_memory_or_arithmetic(format, memory_us, arithmetic_us):
    job = Job(SHAPES["mixtral-8x7b"], "uniform", (1, 8192), "cuda", format)
    assert round(method.find_floor_us(job, 1, 2, 3090, 790)) == memory_us
    assert round(method.find_floor_us(job, 8192, 8, 3090, 790)) == arithmetic_us


@pytest.mark.parametrize(
    ("device", "format", "tokens", "turns"),
    [
        ("cuda", BF16, 512, 1),
        ("cuda", BF16, 8192, 3),
        ("cuda", MXFP4, 512, 3),
        ("cpu", BF16, 8192, 1),
    ],
)
def test_only_arithmetic_on_a_gpu_takes_turns(device, format, tokens, turns):
    job = Job(SHAPES["mixtral-8x7b"], "uniform", (tokens,), device, format)
    assert method.count_turns(job, tokens, 8, 3090, 790) == turns


@pytest.mark.parametrize(("format", "scale_bytes"), [(FP8, 4 * 3 * 16 * 6), (INT8, 2 * 3584)])
def test_scales_count_as_bytes(format, scale_bytes):
    assert method.count_expert_bytes(SHAPES["qwen3-30b"], format) == 3 * 2048 * 768 + scale_bytes


@pytest.mark.parametrize(("width", "depth"), [(768, 128), (2880, 64), (96, 32), (48, None)])
def test_groups_are_the_largest_that_fit(width, depth):
    assert W4A16.find_block_depth(2048, width) == depth


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (16, 1), (128, 8), (4, 4), (1, 1), (9, 7)])
def test_zipf_shares_are_capped_and_complete(experts, top_k):
    shares = zipf.find_shares(experts, top_k)
    assert sum(shares) == pytest.approx(1)
    assert max(shares) <= 1 / top_k + 1e-12
    free = [share * rank for rank, share in enumerate(shares, 1) if share < 1 / top_k - 1e-12]
    assert free == pytest.approx(free[:1] * len(free))


def test_jobs_cover_each_cell_once_with_shapes_together():
    grid = SUITES["grid"]
    jobs = plan_jobs([grid, SUITES["skew"], replace(grid, tokens=(3, 16))])
    assert [job.shape for job in jobs] == [shape for shape in grid.shapes for _ in range(2)]
    assert (jobs[0].routing, jobs[0].tokens) == ("uniform", (1, 3, 16, 128, 1024, 8192))
    assert (jobs[1].routing, jobs[1].tokens) == ("zipf", grid.tokens)


def test_formats_share_no_job():
    jobs = plan_jobs([SUITES["mxfp4"], SUITES["w4a16"]])
    assert [job.format for job in jobs] == [MXFP4, W4A16]
