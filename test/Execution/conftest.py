"""Tests of the moe-run binary as a user drives it. Nothing here needs LLVM or a build tree."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import shutil
import socket
import sysconfig
from pathlib import Path

import pytest

# numpy's threads would spin on the cores that moe-run needs. This must precede its import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
pytest.register_assert_rewrite("harness", "processes", "sharded")

from harness import (  # noqa: E402
    BACKENDS,
    CAPABILITIES,
    REFERENCE,
    ROOT,
    USUAL_BACKENDS,
    MoeRun,
    needs_gpu,
)
from processes import LONG_TIMEOUT, SECRET, Process  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--moe-run", type=Path, default=ROOT / "build/bin/moe-run", help="the binary")
    parser.addoption(
        "--cases", type=Path, help="a folder of more cases, laid out like test/Fixtures"
    )
    parser.addoption("--configs", type=Path, help="a folder of folders, each with a config.json")
    parser.addoption("--random-layers", type=int, default=24, help="how many layers to draw")
    parser.addoption(
        "--gpu-target",
        choices=CAPABILITIES,
        help="for `cuda`, `simulated` and `emulated`, in place of the GPU's best and of sm_90a",
    )
    parser.addoption(
        "--require-gpu", action="store_true", help="fail GPU tests that would be skipped"
    )


# Before `-m` selects by the marks.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if hasattr(item, "callspec") and needs_gpu(item.callspec.params.get("backend", "")):
            item.add_marker(pytest.mark.gpu)
    if "grid" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("grid")])
        items[:] = [i for i in items if not i.get_closest_marker("grid")]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for all workers of this run."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_CACHE_DIR", str(folder / "cache"))
        yield folder / "cache"


@pytest.fixture(scope="session")
def idle_ptxas(tmp_path_factory):
    """A folder for PATH, for runs that load no cubin. The simulator reads only PTX."""
    folder = tmp_path_factory.mktemp("ptxas")
    (folder / "ptxas").symlink_to(shutil.which("true"))
    return folder


@functools.cache
def compute_capability():
    """The first GPU's, or None. Asks the driver, so moe-run cannot skip itself."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    major, minor, major_attribute = ctypes.c_int(), ctypes.c_int(), 75
    failed = driver.cuInit(0) or any(
        driver.cuDeviceGetAttribute(ctypes.byref(part), major_attribute + index, 0)
        for index, part in enumerate((major, minor))
    )
    return None if failed else 10 * major.value + minor.value


def choose_target(config, is_on_gpu):
    """As reports name it."""
    if given := config.getoption("--gpu-target"):
        return given
    capability = compute_capability() if is_on_gpu else 90
    if capability == 90:
        return "sm_90a"
    others = [name for name, own in CAPABILITIES.items() if own <= capability and own != 90]
    return max(others, key=CAPABILITIES.get, default="gpu")


def lack(config, reason):
    if config.getoption("--require-gpu"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def pytest_runtest_setup(item):
    is_on_gpu = bool(item.get_closest_marker("gpu"))
    if is_on_gpu and compute_capability() is None:
        lack(item.config, "no NVIDIA GPU")
    if item.get_closest_marker("hopper") and choose_target(item.config, is_on_gpu) != "sm_90a":
        pytest.skip("only for the schedules of sm_90a")


@pytest.fixture
def cuda_tool():
    def find(name):
        others = f"/usr/local/cuda/bin:{sysconfig.get_path('platlib')}/nvidia/cu13/bin"
        path = shutil.which(name) or shutil.which(name, path=others)
        return path or pytest.skip(f"{name} is not installed")

    return find


@pytest.fixture
def moe_run(pytestconfig, tmp_path):
    """moe-run with no target chosen."""
    binary = pytestconfig.getoption("--moe-run").resolve()
    if not binary.is_file():
        pytest.fail(f"{binary} is missing: build it, or pass --moe-run=PATH", pytrace=False)
    return MoeRun(binary, tmp_path)


@pytest.fixture(params=USUAL_BACKENDS)
def backend(request):
    return request.param


def on_gpu(moe_run, config):
    options = ["--target", config.getoption("--gpu-target") or "cuda"]
    return dataclasses.replace(moe_run, options=options, target=choose_target(config, True))


@pytest.fixture
def run(moe_run, backend, idle_ptxas, pytestconfig):
    """moe-run on each back end in turn. `simulated-sm_80` and the like name their target."""
    kind, _, variety = backend.partition("-")
    if kind not in ("cuda", "simulated", "emulated") or backend == "emulated-plain":
        return dataclasses.replace(moe_run, options=(BACKENDS | REFERENCE)[backend])
    target = choose_target(pytestconfig, kind == "cuda")
    if kind == "emulated":
        return dataclasses.replace(moe_run, options=["--target", target, "--emulate"])
    if backend == "cuda":
        return on_gpu(moe_run, pytestconfig)
    if kind == "cuda" and target == "gpu":
        pytest.skip("`cuda` runs the plain kernels on this GPU")
    if variety == "mma":
        target = "sm_89" if target == "sm_90a" else target
    elif variety:
        target = "gpu" if variety == "plain" else variety
    # The simulator's own capability makes it choose the target.
    option = "sm_75" if target == "gpu" else target if kind == "cuda" else "cuda"
    run = dataclasses.replace(moe_run, options=["--target", option], target=target)
    if kind == "cuda":
        return run
    folder = run.binary.parents[1] / "simulator"
    if not folder.is_dir():
        pytest.skip("the simulator is not built")
    run.environment = os.environ | {
        "LD_LIBRARY_PATH": str(folder),
        "PATH": f"{idle_ptxas}:{os.environ['PATH']}",
        "MOE_SIMULATOR_CAPABILITY": str(CAPABILITIES.get(run.target, 75)),
    }
    return run


@pytest.fixture
def cpu(moe_run):
    return dataclasses.replace(moe_run, options=BACKENDS["cpu"])


@pytest.fixture
def cuda(moe_run, pytestconfig):
    return on_gpu(moe_run, pytestconfig)


@pytest.fixture
def refuse(cpu, tmp_path):
    """Returns the message of a failed run, having checked that it left the output alone."""

    def refuse(*args):
        folder = tmp_path / "results"
        folder.mkdir()
        old = folder / "old.safetensors"
        old.write_bytes(b"precious")
        message = cpu.refuse(*args, "--output", folder / "new.safetensors")
        cpu.refuse(*args, "--output", old)
        assert list(folder.iterdir()) == [old]
        assert old.read_bytes() == b"precious"
        # The folder is named after the test, so it would satisfy many expectations.
        return message.replace(str(tmp_path), "")

    return refuse


@pytest.fixture
def start(tmp_path):
    """Starts moe-run without waiting for it, and kills what a failed test leaves."""
    started = []

    def start(run, *args, variables=(), launcher=()):
        environment = {**(run.environment or os.environ), "NCCL_SOCKET_IFNAME": "lo"}
        # The secret keeps ranks out of the real home. None removes a variable.
        environment |= {"MOE_RENDEZVOUS_SECRET": SECRET, **dict(variables)}
        environment = {name: str(value) for name, value in environment.items() if value is not None}
        stem = tmp_path / f"process-{len(started)}"
        started.append(Process([*launcher, *run.command(*args)], environment, stem))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def port():
    """A free port that a Slurm job's id can stand for."""
    for candidate in range(20001 + os.getpid() * 37 % 8000, 29000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", candidate))
            return candidate
    return pytest.fail("no free port")


@pytest.fixture
def launch(cpu, start, port):
    """Starts one rank, as a launcher that leaves the address to the user would."""

    def launch(rank, *args, size=3, timeout=LONG_TIMEOUT, launcher=(), run=cpu, variables=()):
        options = ["--rendezvous", f"127.0.0.1:{port}", "--timeout", timeout]
        variables = {"RANK": rank, "WORLD_SIZE": size, **dict(variables)}
        return start(run, *args, *options, variables=variables, launcher=launcher)

    return launch
