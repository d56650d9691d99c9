"""Pipelined chunks, and the reductions that add in the order of the ranks."""

import numpy as np
import pytest

from harness import LIMITS, Shape, assert_close
from sharded import Checkpoint, case, listed, plan, write_input

SHAPE = Shape(hidden=32, width=64, experts=8, top_k=2)
ALWAYS, NEVER = ["--pipelining", "always"], ["--pipelining", "never"]


@pytest.fixture
def model(tmp_path):
    return Checkpoint(tmp_path / "model", SHAPE)


@pytest.mark.parametrize("dispatcher", ["all-gather", "all-to-all"])
@pytest.mark.parametrize(
    ("backend", "tp", "ep", "batches"),
    [
        case("cpu", 1, 3, [[9, 1, 0], [0, 0, 2], [37, 16, 17], [1, 1, 1]]),
        case("cpu", 2, 2, [[5, 33, 0, 8]]),
        case("simulated", 1, 2, [[19, 3]]),
        case("cuda", 1, 2, [[37, 3]]),
    ],
    ids=str,
)
def test_halves_of_split_tokens(run, model, tp, ep, dispatcher, batches):
    """A CPU moves rows only when they are awaited, so halves that shared a buffer would differ."""
    options = [model.folder, *plan(tp, ep, dispatcher), *ALWAYS, "--check"]
    options += ["--chunk-tokens", 16, "--max-tokens", 40]
    for shares in batches:
        tokens = model.tokens(sum(shares))
        output = run.apply(tokens, *options, "--rank-tokens", listed(shares))
        assert_close(output, model.expected(tokens), LIMITS["bf16"])


@pytest.mark.quick
@pytest.mark.parametrize("layout", ["split", "replicated"])
def test_halves_change_no_bit(cpu, model, layout):
    options = [model.folder, *plan(1, 3, "all-to-all"), "--token-layout", layout, "--check"]
    options += ["--batch-invariant", "--chunk-tokens", 23]
    tokens = model.tokens(83)
    halved, whole = (cpu.apply(tokens, *options, *rule) for rule in (ALWAYS, NEVER))
    assert_close(halved, model.expected(tokens), LIMITS["bf16"])
    np.testing.assert_array_equal(halved, whole)


@pytest.mark.parametrize("backend", [case("cpu"), case("simulated"), case("cuda")])
def test_halves_are_replayed(run, model):
    options = [*plan(1, 2, "all-gather"), *ALWAYS, "--capturable", "--replays", 4]
    report = run.check(model.folder, [13], *options, *write_input(run.folder, model.tokens(40)))
    assert report["sharding"]["pipelined_above"] == 1


@pytest.mark.parametrize("dispatcher", ["all-gather", "all-to-all"])
def test_halves_send_what_is_forecast(cpu, model, dispatcher):
    options = [*plan(1, 4, dispatcher), *ALWAYS, "--chunk-tokens", 16, "--tokens", "3,44,148"]
    for result in cpu.report(model.folder, *options)["runs"]:
        traffic, forecast = result["traffic"], result["forecast"]
        assert traffic["bytes"] == forecast["fixed_bytes"] + traffic["rows"] * forecast["row_bytes"]


@pytest.mark.parametrize("dispatcher", ["all-gather", "all-to-all"])
def test_halves_of_a_rank_that_runs_alone(cpu, model, dispatcher):
    options = [*plan(1, 4, dispatcher), *ALWAYS, "--tokens", 44, "--solo", "--bench", "--quick"]
    (result,) = cpu.report(model.folder, *options)["runs"]
    traffic, forecast = result["traffic"], result["forecast"]
    assert traffic["bytes"] == forecast["fixed_bytes"] + traffic["rows"] * forecast["row_bytes"]


@pytest.mark.parametrize("chunk", [4096, 3000])
def test_planner_pipelines_large_chunks_and_knows_their_workspace(moe_run, tmp_path, chunk):
    config = Shape(7168, 2048, 256, 8).write_config(tmp_path)
    options = [config, *plan(1, 8, "all-to-all"), "--machine", "h100", "--explain"]
    options += ["--chunk-tokens", chunk, "--tokens", f"64,{8 * chunk}"]
    (halved,), (whole,) = (moe_run.report(*options, *rule)["plans"] for rule in ([], NEVER))
    assert whole["pipelined_above"] is None
    assert 8 <= halved["pipelined_above"] < chunk
    assert halved["forecasts"][0] == whole["forecasts"][0]
    fast, slow = halved["forecasts"][1], whole["forecasts"][1]
    assert fast["compute_us"] < fast["modelled_total_us"] < slow["modelled_total_us"] / 1.05
    assert 0.95 < halved["workspace_bytes"] / whole["workspace_bytes"] < 4096 / chunk + 0.05


@pytest.mark.parametrize(
    ("backend", "ranks", "options"),
    [
        case("cpu", 5, []),
        case("cpu", 3, ["--no-peer-memory"]),
        case("simulated", 3, []),
        case("cuda", 3, []),
    ],
    ids=str,
)
def test_tp_is_batch_invariant(run, model, ranks, options):
    """A few tokens go through peer memory, and many through an all-to-all."""
    options = [model.folder, *plan(ranks, 1, "local"), "--batch-invariant", "--check", *options]
    tokens = model.tokens(71)
    whole = run.apply(tokens, *options)
    assert_close(whole, model.expected(tokens), LIMITS["bf16"])
    for part in (slice(70, 71), slice(7, 11)):
        np.testing.assert_array_equal(run.apply(tokens[part], *options), whole[part])


@pytest.mark.parametrize("backend", [case("cpu"), case("simulated"), case("cuda")])
def test_reductions_of_both_kinds_follow_each_other(run, model):
    """A long chunk takes NCCL, and its remainder peer memory, in every replay."""
    options = [*plan(2, 1, "local"), "--chunk-tokens", 70, "--replays", 3]
    options += write_input(run.folder, model.tokens(100))
    report = run.check(model.folder, [1, 73, 4], *options)
    assert report["sharding"]["peer_memory"]
    for result in report["runs"]:
        names = [kernel["name"] for kernel in result["kernels"]]
        assert any("reduce" in name for name in names) == (result["tokens"] < 70)
        assert result["traffic"]["bytes"] == result["forecast"]["bytes"]


def test_peer_memory_stays_within_a_node(moe_run, tmp_path):
    options = [SHAPE.write_config(tmp_path), *plan(4, 1, "local"), "--explain", "--ranks-per-node"]
    uses = [moe_run.report(*options, size)["sharding"]["peer_memory"] for size in (4, 2)]
    assert uses == [True, False]
