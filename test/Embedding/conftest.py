"""Tests of the library, the installed tree and the Python package, as other programs use them."""

import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import ROOT, MoeRun  # noqa: E402

OPT_IN = ("git_install", "trained")


def pytest_addoption(parser):
    parser.addoption("--build-dir", type=Path, default=ROOT / "build", help="the build tree")
    parser.addoption(
        "--require-cuda", action="store_true", help="fail GPU tests that would be skipped"
    )


def pytest_configure(config):
    sys.path.insert(0, str(config.getoption("--build-dir").resolve() / "python"))


def pytest_collection_modifyitems(config, items):
    unwanted = [name for name in OPT_IN if name not in config.option.markexpr]
    left_out = [item for item in items if any(map(item.get_closest_marker, unwanted))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            give_up = pytest.fail if item.config.getoption("--require-cuda") else pytest.skip
            give_up("torch finds no GPU")


@pytest.fixture(scope="session")
def build_dir(pytestconfig):
    return pytestconfig.getoption("--build-dir").resolve()


@pytest.fixture(scope="session", autouse=True)
def environment(build_dir, tmp_path_factory):
    folders = [build_dir / "python", ROOT, ROOT / "test/Execution", os.environ.get("PYTHONPATH")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(str(folder) for folder in folders if folder))
        patch.setenv("MOE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture
def moe_run(build_dir, tmp_path):
    return MoeRun(build_dir / "bin/moe-run", tmp_path)


@pytest.fixture
def emit(moe_run, tmp_path):
    """Writes a module, and returns its path."""

    def write(*args, name="layer.moe"):
        moe_run(*args, "--emit", "module", "-o", tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
