"""What the planner chooses and rejects, and that it foresees the traffic that ranks count."""

import json

import numpy as np
import pytest

from harness import GRID, Shape
from sharded import Checkpoint, case, plan, write_deepseek_config, write_input

DEEPSEEK_V3 = Shape(7168, 2048, 256, 8)


@pytest.fixture
def deepseek(tmp_path):
    """A config.json with no weights beside it."""
    return write_deepseek_config(tmp_path, DEEPSEEK_V3, groups=8, kept=4)


@pytest.fixture
def explain(moe_run, deepseek):
    return lambda *options: moe_run.report(deepseek, "--explain", *options)


@pytest.fixture
def machine(tmp_path):
    """Writes a machine that differs from an H100 node in these figures."""

    def write(**figures):
        path = tmp_path / "machine.json"
        path.write_text(json.dumps(figures))
        return ["--machine", path]

    return write


def key(candidate):
    return candidate["tp"], candidate["ep"], candidate["dispatcher"]


def get_chosen(report):
    (chosen,) = (candidate for candidate in report["plans"] if candidate["verdict"] == "chosen")
    assert key(chosen) == key(report["sharding"])
    return chosen


def figures(candidate, name):
    return np.array([forecast[name] for forecast in candidate["forecasts"]])


def gigabytes(candidate, layers=1):
    return (layers * candidate["weight_bytes"] + candidate["workspace_bytes"]) / 1e9


def test_explain_needs_no_gpu_and_no_weights(moe_run, deepseek):
    options = [deepseek.parent / "config.json", "--explain", "--ranks", 8]
    summary, text = moe_run(*options).stdout, moe_run(*options, "--details").stdout
    assert text.startswith(summary)
    assert "link and total times are modelled" in summary
    assert text.count("\n  chosen\n") == 1
    for part in ("compute us", "traffic KiB", "MiB of weights", "not chosen: "):
        assert part in text
        assert part not in summary


@pytest.mark.quick
@pytest.mark.parametrize("layout", ["replicated", "split"])
def test_candidates_and_verdicts(explain, layout):
    report = explain("--ranks", 8, "--token-layout", layout, "--tokens", "8,4096")
    dispatchers = ["all-gather", "all-to-all", "low-latency"] + ["local"] * (layout != "split")
    assert {key(c) for c in report["plans"] if ", then " not in c["dispatcher"]} == {
        (8 // ep, ep, dispatcher) for ep in (1, 2, 4, 8) for dispatcher in dispatchers
    }
    chosen = get_chosen(report)
    share = 3 * DEEPSEEK_V3.hidden * DEEPSEEK_V3.width * DEEPSEEK_V3.experts * 2 / 8
    for candidate in report["plans"]:
        assert list(figures(candidate, "tokens")) == ([1, 512] if layout == "split" else [8, 4096])
        assert share < candidate["weight_bytes"] < 1.05 * share
        for name in ("compute_us", "modelled_link_us", "bytes"):
            assert (figures(candidate, name) > 0).all()
        assert (figures(candidate, "modelled_total_us") >= figures(candidate, "compute_us")).all()
        if candidate["verdict"].endswith("times the time"):
            ratios = figures(candidate, "modelled_total_us") / figures(chosen, "modelled_total_us")
            assert np.sqrt(ratios.prod()) >= 1
            assert f"{np.sqrt(ratios.prod()):.2f}" in candidate["verdict"]


def test_options_narrow_the_candidates(explain):
    def dispatchers(*options):
        return " ".join(c["dispatcher"] for c in explain("--ranks", 8, *options)["plans"])

    forced = explain(*plan(2, 4, "all-to-all"))["plans"]
    assert [key(candidate) for candidate in forced] == [(2, 4, "all-to-all")]
    assert "all-to-all" not in dispatchers("--capturable")
    assert set(dispatchers("--no-reduce").split()) == {"local"}
    invariant = dispatchers("--batch-invariant")
    assert "local" in invariant
    assert "all-gather" not in invariant


def test_plans_that_do_not_fit_are_rejected(explain, machine):
    options = ["--ranks", 8, "--token-layout", "split"]
    roomy = explain(*options)
    limit = gigabytes(get_chosen(roomy)) - 0.001
    tight = explain(*options, *machine(memory_gb=limit))
    assert gigabytes(get_chosen(tight)) <= limit
    for candidate in tight["plans"]:
        is_rejected = candidate["verdict"].startswith("rejected: a rank needs")
        assert is_rejected == (gigabytes(candidate) > limit)


def test_resident_layers(moe_run, deepseek, explain):
    """40 layers take about 115 GB on each of 8 ranks."""
    options = ["--ranks", 8, "--resident-layers", 40]
    result = moe_run(deepseek, "--explain", "--json", *options, status=1)
    assert "no sharding is possible" in result.stderr
    assert "GB of memory" in result.stderr
    assert {c["verdict"].split(":")[0] for c in json.loads(result.stdout)["plans"]} == {"rejected"}
    assert 80 < gigabytes(get_chosen(explain(*options, "--machine", "h200")), 40) <= 141


def test_a_plan_that_does_not_fit_is_not_run(cpu, tmp_path, machine):
    config = Shape(32, 16, 4, 2).write_config(tmp_path)
    assert "GB of memory" in cpu.refuse(config, "--ranks", 2, *machine(memory_gb=1e-6))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "unexpected end of input"),
        ("[80]", "expected one object of numbers"),
        ('{"gpu": {"memory_gb": 80}}', "expected one object of numbers"),
        ('{"memory_gb": 80', "line 1, column 17: unexpected end of input"),
        ('{"memory": 80}', "unknown key 'memory'"),
        ('{"memory_gb": "80"}', "'memory_gb' to be a positive number"),
        ('{"link_gbps": 0}', "'link_gbps' to be a positive number"),
        ('{"tflops": 1e999}', "number overflow parsing '1e999'"),
        ('{"tflops": Infinity}', "'tflops' to be a positive number"),
        ('{"ranks_per_node": 2.5}', "'ranks_per_node' to be a positive integer"),
        ('{"version": 2}', "expected version 1"),
        (None, "expected the machine h100, h200, a100, "),
    ],
)
def test_bad_machine_file(moe_run, deepseek, tmp_path, text, cause):
    path = tmp_path / "machine.json"
    if text is not None:
        path.write_text(text)
    message = moe_run.refuse(deepseek, "--explain", "--ranks", 8, "--machine", path)
    assert cause in message
    assert str(path) in message


def test_h200_is_faster_where_weights_are_the_limit(moe_run, tmp_path):
    config = GRID["mixtral-8x7b"].write_config(tmp_path)
    options = [config, "--explain", *plan(8, 1, "local"), "--tokens", "1,16,8192", "--machine"]
    h100, h200 = (
        figures(get_chosen(moe_run.report(*options, name)), "compute_us")
        for name in ("h100", "h200")
    )
    assert (h200[:2] < h100[:2]).all()
    assert h200[2] <= h100[2]


def test_links_matter(explain, machine):
    options = [*plan(1, 8, "low-latency"), "--tokens", 512]
    usual = get_chosen(explain(*options))
    slow = get_chosen(explain(*options, *machine(link_gbps=10)))
    apart = get_chosen(explain(*options, "--ranks-per-node", 4))
    assert usual["peer_memory"]
    assert not apart["peer_memory"]
    for other in (slow, apart):
        assert figures(other, "modelled_link_us") > figures(usual, "modelled_link_us")


def test_256_ranks(explain):
    report = explain("--ranks", 256, "--token-layout", "split")
    assert {candidate["ep"] for candidate in report["plans"]} == {2**n for n in range(9)}
    assert not any(candidate["peer_memory"] for candidate in report["plans"])
    chosen = get_chosen(report)
    assert chosen["tp"] * chosen["ep"] == 256


def count_rows(model, tokens, tp, ep):
    """How many tokens a rank sends to other ranks on average: one for each destination."""
    slots = -(-model.shape.experts // ep)
    chosen = model.route(tokens)
    rows = 0
    for rank, own in enumerate(np.array_split(chosen, tp * ep)):
        for other in set(range(tp * ep)) - {rank}:
            first = other // tp * slots
            rows += own[:, first : first + slots].any(axis=1).sum()
    return rows / (tp * ep)


def assert_bytes_foreseen(run):
    traffic, forecast = run["traffic"], run["forecast"]
    assert traffic["bytes"] == forecast["fixed_bytes"] + traffic["rows"] * forecast["row_bytes"] > 0


# As in the tests of results, whose compiled layers these share.
SHAPE = Shape(hidden=32, width=64, experts=16, top_k=2)
CHUNKED = ["--chunk-tokens", 16, "--max-tokens", 200]


@pytest.mark.parametrize(
    ("backend", "tp", "ep", "dispatcher", "layout"),
    [
        case("cpu", 2, 2, "local", "replicated"),
        case("cpu", 1, 3, "local", "replicated"),
        case("cpu", 1, 4, "all-gather", "split"),
        case("cpu", 1, 3, "all-gather", "replicated"),
        case("cpu", 1, 8, "all-to-all", "split"),
        case("cpu", 2, 2, "all-to-all", "split"),
        case("cpu", 2, 2, "all-to-all", "replicated"),
        case("cpu", 1, 4, "low-latency", "split"),
        case("cpu", 2, 4, "low-latency", "split"),
        case("cpu", 1, 4, "low-latency-nccl", "split"),
        case("simulated", 1, 2, "low-latency", "split"),
    ],
)
def test_traffic_equals_the_forecast(run, tmp_path, tp, ep, dispatcher, layout):
    """Less than a chunk, and several chunks with a remainder."""
    model = Checkpoint(tmp_path / "model", SHAPE)
    tokens = model.tokens(137)
    options = [*CHUNKED, *plan(tp, ep, dispatcher), "--token-layout", layout, "--dtype", "f32"]
    options += [*write_input(tmp_path, tokens), "--tokens", "1,11,137"]
    runs = run.report(model.folder, *options)["runs"]
    assert len(runs) == 3
    for result in runs:
        assert_bytes_foreseen(result)
        if dispatcher not in ("all-to-all", "low-latency"):
            assert result["traffic"]["rows"] == result["forecast"]["rows"] == 0
        elif layout == "split":
            assert result["traffic"]["rows"] == count_rows(
                model, tokens[: result["tokens"]], tp, ep
            )


@pytest.mark.parametrize(
    ("groups", "kept", "tp", "ep"), [(1, 1, 1, 8), (8, 3, 1, 8), (8, 3, 2, 2), (4, 2, 1, 8)]
)
def test_expected_rows(cpu, tmp_path, groups, kept, tp, ep):
    """The forecast takes all experts to be equally likely, as they are here."""
    model = Checkpoint(tmp_path / "model", Shape(256, 8, 64, 8), groups, kept)
    tokens = model.tokens(4096)
    options = [*plan(tp, ep, "all-to-all"), "--dtype", "f32", *write_input(tmp_path, tokens)]
    (result,) = cpu.report(model.folder, *options)["runs"]
    assert_bytes_foreseen(result)
    assert result["traffic"]["rows"] == count_rows(model, tokens, tp, ep)
    assert result["forecast"]["rows"] == pytest.approx(result["traffic"]["rows"], rel=0.03)
