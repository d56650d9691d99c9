"""A contender that fails must be reported, and must not stop the rest."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench.errors import BenchError
from bench.isolation import map_isolated
from bench.moe_run import MoeRun
from bench.suites import SHAPES, Job
from samples import make_run, write_moe_run


def act(items):
    for item in items:
        if item == "raise":
            raise BenchError("no luck")
        if item == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if item == "interrupt":
            raise KeyboardInterrupt
        if item == "hang":
            time.sleep(60)
        yield item.upper()


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ("raise", "no luck"),
        ("die", "its process ended with status -9"),
        ("hang", "no result in 2 s"),
    ],
)
def test_a_lost_process_costs_one_item(item, reason):
    values = [str(value) for _, value in map_isolated(act, ["a", item, "b"], 2)]
    assert values == ["A", reason, "B"]


def test_an_interrupted_child_is_quiet(capfd):
    values = [str(value) for _, value in map_isolated(act, ["interrupt"], 2)]
    assert values == ["its process ended with status 0"]
    assert capfd.readouterr().err == ""


def test_an_interrupted_command_is_quiet(tmp_path):
    program = tmp_path / "moe-run"
    program.write_text("#!/bin/sh\nkill -INT $PPID\nexec sleep 5\n")
    program.chmod(0o755)
    result = subprocess.run(
        [sys.executable, "-m", "bench", "sweep", "--moe-run", program, "--json", tmp_path / "a"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    assert (result.returncode, result.stderr) == (130, "")


def test_repeated_losses_end_the_attempts():
    values = [str(value) for _, value in map_isolated(act, ["raise"] * 3 + ["a"], None)]
    assert values == ["no luck"] * 3 + ["not tried, after 3 lost processes"]


def measure(folder, script):
    program = write_moe_run(folder, script)
    job = Job(SHAPES["qwen3-30b"], "uniform", (1, 16), "cuda")
    return MoeRun(program, []).measure(job, folder, folder / "pool.safetensors")


def test_first_schedule_gives_the_time_and_any_can_fail_the_check(tmp_path):
    runs = [make_run(1, 9, "a"), make_run(16, 20, "a")]
    runs += [make_run(1, 5, "b"), make_run(16, 10, "b", passed=False)]
    outcomes = measure(tmp_path, f"echo '{json.dumps({'runs': runs})}'; exit 1")
    assert (outcomes[1]["status"], outcomes[1]["us"], len(outcomes[1]["runs"])) == ("ok", 9, 2)
    assert outcomes[16]["status"] == "wrong"


@pytest.mark.parametrize(
    ("script", "reason"), [("echo no GPU >&2; exit 1", "no GPU"), ("exit 3", "status 3")]
)
def test_no_report_fails_every_cell(tmp_path, script, reason):
    failure = {"status": "failed", "reason": reason}
    assert measure(tmp_path, script) == {1: failure, 16: failure}
