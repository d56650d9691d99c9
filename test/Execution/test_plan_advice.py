"""The busiest rank, the whole model's memory, and the summary of `--explain`."""

import json
import re

import numpy as np
import pytest

from harness import Shape
from sharded import plan

QWEN = Shape(4096, 1536, 128, 8)
EXPERT_BYTES = 3 * QWEN.hidden * QWEN.width * 2
#: An H100's peak, in a microsecond.
MEMORY_BYTES = 3350e3


@pytest.fixture
def qwen(tmp_path):
    return QWEN.write_config(tmp_path, num_hidden_layers=94)


@pytest.fixture
def forecast(moe_run, qwen):
    def run(ep, tokens, *options):
        options = [*plan(8 // ep, ep, "local"), "--tokens", tokens, *options]
        (candidate,) = moe_run.report(qwen, "--explain", *options)["plans"]
        return candidate["forecasts"][0]

    return run


def write_loads(folder, loads):
    (folder / "loads.json").write_text(json.dumps({"version": 1, "loads": loads}))
    return folder / "loads.json"


def count_experts_read(tokens, ep):
    """On the average rank and on the busiest."""
    scores = np.random.default_rng(0).random((2000, tokens, QWEN.experts))
    is_read = (scores >= np.sort(scores)[..., -QWEN.top_k, None]).any(axis=1)
    counts = is_read.reshape(len(scores), ep, -1).sum(axis=-1)
    return counts.mean(), counts.max(axis=1).mean()


@pytest.mark.parametrize(("ep", "tokens"), [(8, 1), (2, 1), (8, 4), (4, 16)])
def test_busiest_rank_reads_more_weights(forecast, ep, tokens):
    mean, most = np.array(count_experts_read(tokens, ep)) * EXPERT_BYTES * ep / 8 / MEMORY_BYTES
    times = forecast(ep, tokens)
    assert times["compute_us"] > most
    assert times["compute_us"] - times["mean_compute_us"] == pytest.approx(most - mean, rel=0.3)


def test_ranks_are_alike_under_tp_and_nearly_so_in_large_batches(forecast):
    times = forecast(1, 16)
    assert times["compute_us"] == times["mean_compute_us"]
    times = forecast(8, 8192)
    assert 1 < times["compute_us"] / times["mean_compute_us"] < 1.03


@pytest.mark.parametrize("layout", ["split", "replicated"])
@pytest.mark.parametrize("ep", [8, 1])
def test_ranks_without_a_token_add_no_experts(moe_run, qwen, ep, layout):
    options = [*plan(8 // ep, ep, "all-gather"), "--token-layout", layout, "--tokens", "1,2,8"]
    (candidate,) = moe_run.report(qwen, "--explain", *options)["plans"]
    one, two, eight = candidate["forecasts"]
    assert [one["fill"], eight["fill"]] == ([1 / 8, 1] if layout == "split" else [1, 1])
    for tokens, times in ((2, two), (8, eight)):
        more = count_experts_read(tokens, ep)[1] - count_experts_read(1, ep)[1]
        expected = more * EXPERT_BYTES * ep / 8 / MEMORY_BYTES
        assert times["compute_us"] - one["compute_us"] == pytest.approx(expected, rel=0.3)


def test_one_token_prefers_tp(moe_run, qwen):
    assert moe_run.report(qwen, "--explain", "--ranks", 8, "--tokens", 1)["sharding"]["ep"] == 1


def test_even_loads_change_little(forecast, tmp_path):
    loads = ["--loads", write_loads(tmp_path, [5] * QWEN.experts)]
    for ep, tokens in [(1, 16), (8, 1), (8, 16), (8, 4096)]:
        usual = forecast(ep, tokens)["compute_us"]
        assert forecast(ep, tokens, *loads)["compute_us"] == pytest.approx(usual, rel=0.05)


def test_loads_and_placement(moe_run, qwen, forecast, tmp_path):
    """The first of 8 ranks gets 64 of every 176 choices, which is 2.9 times its share."""
    path = write_loads(tmp_path, [4] * 16 + [1] * 112)
    even, skewed = forecast(8, 8192), forecast(8, 8192, "--loads", path)
    assert 2 < skewed["compute_us"] / even["compute_us"] < 2.9
    moe_run(qwen, "--ranks", 8, "--balance", path, "-o", tmp_path / "placement.json")
    balanced = forecast(8, 8192, "--loads", path, "--placement", tmp_path / "placement.json")
    assert balanced["compute_us"] == pytest.approx(even["compute_us"], rel=0.1)
    options = [qwen, "--explain", "--ranks", 8, "--tokens", 8192]
    assert moe_run.report(*options)["sharding"]["ep"] == 8
    assert moe_run.report(*options, "--loads", path)["sharding"]["ep"] <= 2


def test_experts_that_are_never_chosen_are_not_read(forecast, tmp_path):
    """A load beyond one choice of every token counts as that."""
    path = write_loads(tmp_path, [1000] + [1] * 7 + [0] * 120)
    read = 8 * EXPERT_BYTES / 8 / MEMORY_BYTES
    assert read < forecast(1, 16, "--loads", path)["compute_us"] < 3 * read


@pytest.mark.parametrize(
    ("loads", "ranks", "cause"),
    [
        ([1] * 4, 8, "has the loads of 4 experts, but the layer has 128"),
        ([0] * 128, 8, "counts no choices"),
        ([1] * 128, 1, "--loads needs --ranks"),
    ],
)
def test_bad_loads(moe_run, qwen, tmp_path, loads, ranks, cause):
    path = write_loads(tmp_path, loads)
    assert cause in moe_run.refuse(qwen, "--explain", "--ranks", ranks, "--loads", path)


def test_memory_that_is_left(moe_run, qwen):
    advice = moe_run.report(qwen, "--explain", "--ranks", 8)["advice"]
    assert advice["resident_layers"] == 94
    assert 0 < 80e9 - 94 * QWEN.experts * EXPERT_BYTES / 8 - advice["left_bytes"] < 2e9
    text = moe_run(qwen, "--explain", "--ranks", 8).stdout
    assert f"leaves {advice['left_bytes'] / 1e9:.1f} GB for the rest of the model" in text


@pytest.mark.parametrize(("machine", "needed"), [("h100", 8), ("h200", 4), ("l40s", 16)])
def test_model_that_does_not_fit(moe_run, qwen, machine, needed):
    """Its experts take 454 GB."""
    options = [qwen, "--explain", "--ranks", 2, "--machine", machine]
    text = moe_run(*options, status=1).stdout
    assert f"The model does not fit: they alone need {needed} GPUs" in text
    assert "chosen" not in text.lower()
    report = json.loads(moe_run(*options, "--json", status=1).stdout)
    assert report["advice"]["needed_ranks"] == needed
    assert "sharding" in moe_run.report(*options, "--resident-layers", 1)


def test_options_that_allow_no_more_ranks(moe_run, qwen):
    options = ["--ranks", 2, "--dispatcher", "all-gather", "--batch-invariant"]
    result = moe_run(qwen, "--explain", *options, status=1)
    assert result.stdout.endswith("The model does not fit.\n")
    assert "GB of memory" in result.stderr


def test_one_layer_of_it_still_compiles(moe_run, qwen):
    assert "moe.mesh" in moe_run(qwen, "--ranks", 2, "--emit", "sharded").stdout


@pytest.mark.parametrize("ranks", [8, 256])
def test_summary_is_one_ranked_screen(moe_run, qwen, ranks):
    options = [qwen, "--explain", "--ranks", ranks, "--tokens", "1,2,4,8,16,32,64,8192"]
    text = moe_run(*options).stdout
    assert len(text.splitlines()) <= 24
    rows = re.findall(r"^ \d (ep=\d+, tp=\d+), .* (\d+\.\d\d)(  .*)?$", text, re.MULTILINE)
    ratios = [float(ratio) for _, ratio, _ in rows]
    assert ratios == sorted(ratios)
    assert rows[0][1:] == ("1.00", "  chosen")
    assert f"Chosen: {rows[0][0]}," in text
    assert all(("tie" in row[2]) == (float(row[1]) <= 1.05) for row in rows[1:])
    assert ("It ties with" if "tie" in rows[1][2] else "It leads") in text


def test_count_at_which_the_answer_changes(moe_run, qwen):
    options = [qwen, "--explain", "--ranks", 8, "--dispatcher", "local"]
    first, *_, last = moe_run.report(*options)["advice"]["leaders"]
    assert (first["ep"], first["from_tokens"]) == (1, 1)
    assert last["ep"] > 1
    chosen = moe_run.report(*options, "--tokens", last["from_tokens"])["sharding"]
    assert chosen["ep"] == last["ep"]
    assert f"from {last['from_tokens']} tokens on, ep={last['ep']}," in moe_run(*options).stdout


@pytest.mark.parametrize(
    ("ep", "dispatcher", "vllm", "sglang"),
    [
        (1, "local", "--tensor-parallel-size 8", "--tp-size 8"),
        (2, "local", "none, as it cannot mix EP and TP", "--tp-size 8 --ep-size 2"),
        (
            8,
            "all-to-all",
            "--data-parallel-size 8 --enable-expert-parallel",
            "--tp-size 8 --attn-dp-size 8 --ep-size 8",
        ),
    ],
)
def test_flags_of_the_engines(moe_run, qwen, ep, dispatcher, vllm, sglang):
    text = moe_run(qwen, "--explain", *plan(8 // ep, ep, dispatcher)).stdout
    assert text.endswith(f"vLLM:   {vllm}\nSGLang: {sglang}\n")
