"""`--time-ranks`, with which each rank repeats the forwards alone."""

import re

import pytest

from harness import EXAMPLE, LIMITS, Shape, assert_close
from sharded import Checkpoint, case, plan

SHAPE = Shape(hidden=32, width=64, experts=8, top_k=2)


@pytest.mark.parametrize("dispatcher", ["local", "all-gather", "all-to-all", "low-latency"])
@pytest.mark.parametrize(("backend", "tp", "ep"), [case("cpu", 2, 2), case("cuda", 1, 2)])
def test_slowest_rank_is_taken_for_each_batch(run, tmp_path, tp, ep, dispatcher):
    model = Checkpoint(tmp_path / "model", SHAPE)
    options = [*plan(tp, ep, dispatcher), "--chunk-tokens", 8, "--time-ranks", "--quick"]
    # Each check but the first follows the timing of another batch.
    report = run.check(model.folder, [1, 0, 45, 3], *options)
    assert not report["sharding"]["peer_memory"]
    assert report["runs"][1]["rank_times"] == {"means_us": [0] * tp * ep, "slowest_us": 0}
    for result in report["runs"]:
        means, slowest = result["rank_times"]["means_us"], result["rank_times"]["slowest_us"]
        assert len(means) == tp * ep
        assert 0 <= max(means) <= slowest <= sum(means) * (1 + 1e-9)
        assert "bench" not in result


@pytest.mark.parametrize("backend", [case("cpu"), case("cuda")])
def test_output_is_that_of_the_layer(run, tmp_path):
    model = Checkpoint(tmp_path / "model", SHAPE)
    tokens = model.tokens(21)
    options = [*plan(1, 2, "all-to-all"), "--pipelining", "always", "--time-ranks", "--quick"]
    assert_close(run.apply(tokens, model.folder, *options), model.expected(tokens), LIMITS["bf16"])


def test_text_has_each_rank(cpu, tmp_path):
    result = cpu(SHAPE.write_config(tmp_path), "--ranks", 2, "--tokens", 4, "--time-ranks")
    assert re.search(r"alone: [\d.]+ [\d.]+ us; a batch's slowest [\d.]+ us", result.stdout)


def test_explain_runs_the_layer_too(cpu, tmp_path):
    options = ["--ranks", 2, "--tokens", 4, "--time-ranks", "--quick", "--explain"]
    (result,) = cpu.report(SHAPE.write_config(tmp_path), *options)["runs"]
    assert len(result["rank_times"]["means_us"]) == 2


@pytest.mark.parametrize("options", [[], ["--ranks", 2, "--solo", "--bench"]])
def test_it_needs_the_other_ranks(cpu, options):
    assert "--time-ranks needs several ranks" in cpu.refuse(EXAMPLE, "--time-ranks", *options)
