"""The order of a run: missing peers, and the turns of cells at the power cap."""

import dataclasses
import os

import pytest

from bench import options, scores
from bench.suites import SUITES
from samples import ok

WRONG = {"status": "wrong", "us": 1, "error": 0.5, "reason": "relative error 5.0e-01"}


def run(runner, folder, script):
    """Gives each contender its outcomes in turn. Returns who ran in order, and the two cells."""
    log = folder / "log"
    log.touch()

    # Each turn has a process of its own, so only a file can count them.
    def take(name):
        turn = log.read_text().split().count(name)
        log.write_text(f"{log.read_text()} {name}")
        return script[name][turn]

    runner.survey.cells[1]["turns"] = 3
    runner.ours.measure = lambda _, jobs: [dict.fromkeys(jobs[0].tokens, take("ours"))]
    runner.tuning.measure = lambda name, cells: [take(name)] * len(cells)
    arguments = ["--suite=smoke", f"--contenders={','.join(script)}", f"--json={folder}/a"]
    cells = runner.measure(options.parse(arguments))["cells"]
    return log.read_text().split(), *(cell["contenders"] for cell in cells)


def test_capped_cells_take_the_median_of_alternating_turns(runner, tmp_path):
    script = {"ours": [ok(9), ok(5), ok(7)], "deep_gemm": [ok(20), ok(30), ok(90)]}
    order, small, capped = run(runner, tmp_path, script)
    assert order == ["ours", "deep_gemm"] * 3
    assert small == {"ours": ok(9), "deep_gemm": ok(20)}
    assert capped["ours"] == {**ok(7), "turns_us": [9, 5, 7]}
    assert capped["deep_gemm"] == {**ok(30), "turns_us": [20, 30, 90]}


def test_a_wrong_turn_counts_and_is_the_last(runner, tmp_path):
    script = {"ours": [ok(1)] * 3, "vllm": [ok(2), WRONG], "grouped_mm": [ok(3)] * 3}
    order, small, capped = run(runner, tmp_path, script)
    assert order == [*script, *script, "ours", "grouped_mm"]
    assert (small["vllm"], capped["vllm"]) == (ok(2), WRONG)


def test_a_missing_peer_is_listed_and_is_no_rival(runner, tmp_path):
    order, *cells = run(runner, tmp_path, {"ours": [ok(1)], "flashinfer": [], "vllm": [WRONG]})
    assert order == ["ours", "vllm"]
    missing = {"status": "unavailable", "reason": "no DSL"}
    assert cells == [{"ours": ok(1), "vllm": WRONG, "flashinfer": missing}] * 2


def run_deep_gemm(runner, folder):
    arguments = ["--suite=smoke", "--contenders=deep_gemm", f"--json={folder}/a"]
    cells = runner.measure(options.parse(arguments))["cells"]
    return [cell["contenders"]["deep_gemm"] for cell in cells]


def test_an_optional_peer_is_timed_where_it_compiled(runner, tmp_path):
    compiled = []
    runner.tuning.rehearse = lambda name, jobs: compiled.extend(jobs)
    runner.tuning.measure = lambda name, cells: [ok(len(compiled))] * len(cells)
    assert run_deep_gemm(runner, tmp_path) == [ok(1), ok(1)]


@pytest.mark.parametrize("dies_compiling", [False, True])
def test_a_lost_worker_costs_only_its_cell(runner, tmp_path, dies_compiling):
    runner.tuning.rehearse = lambda name, jobs: dies_compiling and os._exit(3)
    runner.tuning.measure = lambda name, cells: (ok(n) if n > 1 else os._exit(3) for _, n in cells)
    lost = {"status": "failed", "reason": "its process ended with status 3"}
    assert run_deep_gemm(runner, tmp_path) == [lost, ok(2048)]


def test_plain_weights_are_timed_on_the_grid_alone_and_are_no_peer(runner, tmp_path):
    small, _ = runner.survey.cells
    on_grid = {**small, "shape": "qwen3-30b", "contenders": {}}
    runner.survey.cells[1:] = [on_grid]
    runner.ours.measure = lambda program, jobs: [{1: ok(1 + len(program.arguments))}] * len(jobs)
    runner.tuning.measure = lambda name, cells: [ok(6)] * len(cells)
    run = options.parse(["--shape=qwen3-30b", "--tokens=1", f"--json={tmp_path}/a"])
    smoke = dataclasses.replace(SUITES["smoke"], tokens=(1,))
    run = dataclasses.replace(
        run, suites=[*run.suites, smoke], contenders=["ours", "ours-plain", "vllm"]
    )
    small, on_grid = runner.measure(run)["cells"]
    assert list(small["contenders"]) == ["ours", "vllm"]
    assert (scores.find_ratio(on_grid), scores.find_ratio(on_grid, "ours-plain")) == (6, 3)
