"""`--measure-plans`, and the machine that plans are for."""

import json
import statistics

import pytest

from harness import EXAMPLE, LIMITS, Shape, assert_close
from sharded import Checkpoint, case

SHAPE = Shape(hidden=32, width=32, experts=4, top_k=2)


def list_measured(report):
    return [own for own in report["plans"] if "measured_us" in own["forecasts"][0]]


def get_score(candidate):
    return statistics.geometric_mean(own["measured_us"] for own in candidate["forecasts"])


@pytest.mark.parametrize(
    ("backend", "ranks"), [case("cpu", 4), case("simulated", 2), case("cuda", 2)]
)
def test_fastest_of_the_leading_plans_runs(run, tmp_path, ranks):
    model = Checkpoint(tmp_path / "model", SHAPE)
    options = ["--ranks", ranks, "--token-layout", "split", "--measure-plans"]
    options += ["--dispatcher", "all-gather"] if ranks == 2 else []
    report = run.check(model.folder, [1, 0, 9], *options)
    measured = list_measured(report)
    assert {own["ep"] for own in measured} == {ranks, 2, 1}
    (fastest,) = (own for own in measured if own["verdict"] == "chosen")
    assert get_score(fastest) == min(map(get_score, measured))
    assert all(fastest[key] == value for key, value in report["sharding"].items())
    assert [result["forecast"] for result in report["runs"][::2]] == fastest["forecasts"]


def test_plans_that_lead_by_forecast_are_measured(cpu, tmp_path):
    options = [SHAPE.write_config(tmp_path), "--ranks", 4, "--tokens", "2,40"]
    modelled, measured = (cpu.report(*options, flag) for flag in ("--explain", "--measure-plans"))
    assert not list_measured(modelled)
    assert len(list_measured(measured)) == 4
    (leader,) = (own for own in modelled["plans"] if own["verdict"] == "chosen")
    assert measured["plans"][modelled["plans"].index(leader)] in list_measured(measured)


def test_output_is_that_of_the_layer(cpu, tmp_path):
    model = Checkpoint(tmp_path / "model", SHAPE)
    tokens = model.tokens(21)
    output = cpu.apply(tokens, model.folder, "--ranks", 2, "--measure-plans")
    assert_close(output, model.expected(tokens), LIMITS["bf16"])


@pytest.mark.parametrize("backend", ["simulated"])
def test_ranks_that_share_a_gpu_are_warned(run, tmp_path):
    options = ["--ranks", 2, "--dispatcher", "local", "--tokens", 1, "--measure-plans"]
    result = run(SHAPE.write_config(tmp_path), *options)
    assert "times mean nothing" in result.stderr
    assert "as measured on these ranks" in result.stdout


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ([], {"link_gbps", "link_latency_us"}),
        (["--ranks-per-node", 1], {"network_gbps", "network_latency_us"}),
    ],
)
def test_machine_file_has_the_links_that_were_found(cpu, tmp_path, options, found):
    path = tmp_path / "machine.json"
    config = SHAPE.write_config(tmp_path)
    measuring = ["--tokens", 3, "--measure-plans", "--write-machine", path, *options]
    cpu(config, "--ranks", 2, "--machine", "a100", *measuring)
    machine = json.loads(path.read_text())
    assert (machine["device"], machine["memory_gbps"]) == ("a100", 2039)
    usual = {"link_gbps": 300, "link_latency_us": 8, "network_gbps": 50, "network_latency_us": 20}
    assert {key for key, value in usual.items() if machine[key] != value} == found
    assert str(path) in cpu(config, "--ranks", 2, "--machine", path, "--explain").stdout


def test_file_takes_its_defaults_from_its_device(moe_run, tmp_path):
    path = tmp_path / "machine.json"
    path.write_text('{"device": "l40s"}')
    options = [EXAMPLE, "--ranks", 16, "--explain", "--machine"]
    assert moe_run.report(*options, path)["plans"] == moe_run.report(*options, "l40s")["plans"]
    path.write_text('{"device": "abacus"}')
    assert "expected 'device' to be one of h100" in moe_run.refuse(*options, path)


@pytest.mark.parametrize(
    ("backend", "machine"),
    [("cpu", "h100"), ("simulated-sm_80", "a100"), ("simulated-sm_120", "rtx-pro-6000")],
)
def test_machine_is_the_gpu_that_is_present(run, machine):
    run.target = None
    assert f"machine {machine}," in run(EXAMPLE, "--ranks", 2, "--explain").stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--measure-plans", "needs several ranks"),
        ("--ranks 2 --measure-plans --batch-invariant", "takes no --batch-invariant"),
        ("--ranks 2 --measure-plans --tokens 0", "needs a batch that has tokens"),
        ("--ranks 2 --measure-plans --emit sharded", "takes no --"),
        ("--ranks 2 --check --write-machine found.json", "needs --measure-plans"),
    ],
)
def test_refused_options(cpu, options, cause):
    assert cause in cpu.refuse(EXAMPLE, *options.split())


def test_machine_file_replaces_no_input(cpu, tmp_path):
    path = tmp_path / "machine.json"
    path.write_text("{}")
    options = ["--ranks", 2, "--measure-plans", "--machine", path, "--write-machine", path]
    assert "which --machine reads" in cpu.refuse(EXAMPLE, *options)
    assert path.read_text() == "{}"
