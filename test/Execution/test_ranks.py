"""Ranks as processes: how they find each other, and how they stop when one of them fails.

Every address here is on loopback or a local socket.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from harness import DEADLINE_SECONDS, LIMITS, Shape
from sharded import Checkpoint, case

SHAPE = Shape(hidden=32, width=16, experts=4, top_k=2)
PLAN = ["--parallel", "ep", "--dispatcher", "all-gather", "--max-tokens", 16]
CHECK = [*PLAN, "--tokens", "1,13", "--check", "--json"]
# The report of the empty batch tells that set-up is over.
BUSY = ["--tokens", "0,4", "--check", "--replays", 1000000]

# Where the test waits for --timeout to pass, and where it must not have to.
SHORT_TIMEOUT = 2
LONG_TIMEOUT = 30
# For starting and ending processes on a busy machine.
GRACE_SECONDS = 4


def wait_until(condition, seconds, what):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, f"waited {seconds} s for {what}"
        time.sleep(0.02)


class Process:
    """A command in a process group of its own, by which all that it starts can be found."""

    def __init__(self, command, environment, stem):
        self.files = [stem.with_suffix(".out"), stem.with_suffix(".err")]
        with self.files[0].open("w") as out, self.files[1].open("w") as err:
            self.popen = subprocess.Popen(
                [str(arg) for arg in command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self.files[0].read_text()

    @property
    def stderr(self):
        return self.files[1].read_text()

    def living(self):
        """The ids of this process and of its descendants, as far as they have not ended."""
        found = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, _, leader = path.read_text().rpartition(")")[2].split()[:4]
                if int(leader) == self.pid and state not in "ZX":
                    found.append(int(path.parent.name))
        return found

    def find_rank(self, rank):
        """The id of a rank that moe-run has started."""
        wanted = f"MOE_RANK={rank}".encode()
        (pid,) = (
            pid
            for pid in self.living()
            if wanted in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        )
        return pid

    def wait_until_busy(self):
        def has_reported():
            assert self.popen.poll() is None, self.stderr
            return "0 tokens" in self.stdout

        wait_until(has_reported, DEADLINE_SECONDS, "set-up")
        time.sleep(0.3)

    def finish(self, status, seconds=DEADLINE_SECONDS):
        """Expects this exit status in time, with no process left."""
        assert self.popen.wait(seconds) == status, self.stdout + self.stderr
        assert self.living() == []

    def kill(self):
        for pid in self.living():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.popen.wait()


@pytest.fixture
def start(tmp_path):
    """Starts moe-run without waiting for it, and kills what a failed test leaves."""
    started = []

    def start(run, *args, variables=(), launcher=()):
        environment = {**(run.environment or os.environ), "NCCL_SOCKET_IFNAME": "lo"}
        environment |= {name: str(value) for name, value in dict(variables).items()}
        stem = tmp_path / f"process-{len(started)}"
        started.append(Process([*launcher, *run.command(*args)], environment, stem))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def model(tmp_path):
    return Checkpoint(tmp_path / "model", SHAPE).folder


@pytest.fixture
def port():
    """A free port that a Slurm job's id can stand for."""
    for candidate in range(20001 + os.getpid() * 37 % 8000, 29000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", candidate))
            return candidate
    return pytest.fail("no free port")


def assert_checked(process, ranks):
    """Expects one report, of a layer on `ranks` ranks that has passed its check."""
    report = json.loads(process.stdout)
    assert report["sharding"]["ep"] == ranks
    assert [run["tokens"] for run in report["runs"]] == [1, 13]
    for run in report["runs"]:
        assert run["check"]["passed"]
        assert run["check"]["error"] <= LIMITS[report["dtype"]]
        assert run["traffic"]["bytes"] > 0
    assert report["runs"][-1]["check"]["tokens"] > 6


def torchrun(port):
    options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    return ["torchrun", *options, "--no-python"]


def mpirun(_):
    return ["mpirun", "-n", 2]


OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    # Versions 4 and 5.
    "OMPI_MCA_rmaps_base_oversubscribe": 1,
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_prte_if_include": "lo",
}


@pytest.mark.parametrize("backend", [case("cuda"), case("simulated"), case("cpu")])
@pytest.mark.parametrize("launcher", [torchrun, mpirun])
def test_real_launcher(run, start, model, port, launcher):
    command = launcher(port)
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    process = start(run, model, *CHECK, launcher=command, variables=OPEN_MPI_SETTINGS)
    process.finish(0)
    assert_checked(process, 2)


@pytest.mark.parametrize(
    ("backend", "dispatcher", "victim"),
    [
        case("cuda", "low-latency", 1),
        case("simulated", "low-latency", 1),
        case("simulated", "all-gather", 0),
    ],
)
def test_own_rank_is_killed(run, start, model, dispatcher, victim):
    options = ["--ranks", 2, "--parallel", "ep", "--dispatcher", dispatcher]
    process = start(run, model, *options, *BUSY, "--timeout", LONG_TIMEOUT)
    process.wait_until_busy()
    os.kill(process.find_rank(victim), signal.SIGKILL)
    process.finish(1, LONG_TIMEOUT)
    assert f"rank {victim} has died with signal 9" in process.stderr
