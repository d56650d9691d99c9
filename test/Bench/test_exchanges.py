"""The commands that look at exchanges between ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench import overlap

ROOT = Path(__file__).parents[2]


def test_kernels_are_listed_beside_the_exchange_that_they_overlap():
    def event(name, start, duration, kind="kernel"):
        return {"cat": kind, "name": name, "ts": start, "dur": duration}

    events = [
        event("down", 135, 10),
        event("ncclAllGather(Arguments)", 110, 30),
        event("send", 100, 10),
        event("gate_up", 112, 20),
        event("cuLaunchKernel", 115, 1, kind="cuda_driver"),
        event("ncclReduceScatter(Arguments)", 150, 5),
    ]
    rows = overlap.render(overlap.read_kernels({"traceEvents": events})).splitlines()[2:]
    assert rows == [
        "| ncclAllGather | 10 | 40 | gate_up, down |",
        "| ncclReduceScatter | 50 | 55 |  |",
    ]


def test_latency_runs_ranks_that_wait_for_each_other(tmp_path):
    """The simulator has no clock, so only the rows are checked."""
    build = ROOT / "build"
    if not (build / "simulator").is_dir():
        pytest.skip("the simulator is not built")
    variables = {"LD_LIBRARY_PATH": build / "simulator", "PYTHONPATH": build / "python"}
    environment = os.environ | variables | {"MOE_CACHE_DIR": tmp_path}
    options = ["--ranks", "2", "4", "--hidden=64", "--forwards=1"]
    command = [sys.executable, "-m", "bench.latency", *options]
    result = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    assert [row.split()[1] for row in result.stdout.splitlines()[2:]] == ["2", "4"]
