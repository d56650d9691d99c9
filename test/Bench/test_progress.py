"""The status line: on a terminal, and nowhere else."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios
import zipfile

import pytest

from bench import fetch, options, plans, sweep
from bench.progress import Progress
from samples import make_run, name_wanted, write_moe_run


def watch_terminal(work, columns=200):
    """What `work` writes to stderr, which must fit the terminal's buffer."""
    screen, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    with open(device, "w") as terminal, contextlib.redirect_stderr(terminal):
        work()
    written = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while piece := file.read(4096):
            written += piece
    return written.decode()


def check_steps(work, total, capsys):
    steps = re.findall(r"\[(\d+/\d+)\]", watch_terminal(work))
    assert steps == [f"{step + 1}/{total}" for step in range(total)]
    work()
    assert capsys.readouterr().err == ""


def test_line_fits_the_terminal_and_is_erased_even_by_an_error():
    def work():
        with pytest.raises(KeyError), Progress(2).step("a long name"):
            raise KeyError

    assert watch_terminal(work, columns=10) == "[1/2] a l\r         \r"


def test_following_a_generator_lets_it_end():
    events = []

    def produce():
        yield 1
        events.append("ended")

    assert list(Progress(1).follow(["a"], produce())) == [1]
    assert events == ["ended"]


def test_sweep(tmp_path, capsys):
    suite = options.parse(["sweep", "--tokens", "1"]).suite
    runs = [make_run(1, 9, forced) for forced in (None, "gate_up.rows=8", "down.rows=8")]
    program = write_moe_run(tmp_path, f"echo '{json.dumps({'runs': runs})}'")
    check_steps(lambda: sweep.measure(program, suite, tmp_path / "run.json"), 5, capsys)


def test_plans(tmp_path, capsys):
    report = {"sharding": {"ep": 8, "tp": 1}, "runs": []}
    program = write_moe_run(tmp_path, f"echo '{json.dumps(report)}'")
    check_steps(lambda: plans.measure(program, tmp_path / "run.json", ["local"]), 12, capsys)


def test_fetch(tmp_path, capsys, monkeypatch):
    def download(command, check):
        folder = command[command.index("--dest") + 1]
        [wheel] = (one for one in fetch.WHEELS if f"{one.project}=={one.version}" in command)
        with zipfile.ZipFile(os.path.join(folder, "a.whl"), "w") as file:
            for patterns in wheel.wanted.values():
                for prefix, name in name_wanted(patterns):
                    file.writestr(prefix + name, "")
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", download)
    monkeypatch.setattr(fetch, "ROOT", tmp_path / "peers")
    check_steps(fetch.fetch, 4, capsys)


@pytest.mark.parametrize(
    ("contenders", "total"),
    [("ours", 2), ("vllm", 5), ("ours,vllm", 6), ("deep_gemm", 4), ("flashinfer", 1)],
)
def test_run(runner, tmp_path, capsys, contenders, total):
    run = options.parse(["--suite=smoke", f"--contenders={contenders}", f"--json={tmp_path}/a"])
    check_steps(lambda: runner.measure(run), total, capsys)
    for cell in json.loads(run.json.read_text())["cells"]:
        assert list(cell["contenders"]) == contenders.split(",")
