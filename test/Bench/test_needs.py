"""What a peer lacks, and what the user is told."""

import importlib.util
import sys

import pytest

from bench import __main__, fetch, needs
from samples import name_wanted


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The modules that are found. Nothing is fetched, and there is no nvcc."""
    modules = set()
    monkeypatch.setattr(fetch, "ROOT", tmp_path / ".peers")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in modules or None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    return modules


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def pretend_to_fetch(wheel, peer):
    for _, name in name_wanted(wheel.wanted[peer]):
        touch(wheel.folder / name)


def test_deep_gemm_needs_its_files_and_nvcc(installed, tmp_path):
    pretend_to_fetch(fetch.VLLM, "vllm")
    assert needs.find_missing("vllm") is None
    assert needs.find_missing("deep_gemm") == (
        ".peers/vllm-0.26.0 is missing or incomplete; run `python3 -m bench fetch`"
    )
    pretend_to_fetch(fetch.VLLM, "deep_gemm")
    assert needs.find_missing("deep_gemm") == "nvcc is missing; set CUDA_HOME to a CUDA toolkit"
    touch(tmp_path / "bin/nvcc")
    assert needs.find_missing("deep_gemm") is None


def test_humming_needs_its_package(installed):
    assert needs.find_missing("humming") == (
        "humming-kernels is missing; run `pip install 'humming-kernels[cu13]==0.1.21.post1'`"
    )
    installed.add("humming")
    assert needs.find_missing("humming") is None


def test_flashinfer_needs_its_files_and_two_packages(installed):
    assert "python3 -m bench fetch" in needs.find_missing("flashinfer")
    pretend_to_fetch(fetch.FLASHINFER, "flashinfer")
    assert "'nvidia-cutlass-dsl==4.8.0' 'apache-tvm-ffi==" in needs.find_missing("flashinfer")
    assert needs.list_versions(["ours", "flashinfer"]) == {}
    installed.add("cutlass")
    assert needs.find_missing("flashinfer").startswith("apache-tvm-ffi is missing")
    installed.add("tvm_ffi")
    assert needs.list_versions(["ours", "flashinfer"])["flashinfer-python"] == "0.7.8"


@pytest.mark.parametrize(
    ("contenders", "message"),
    [("vllm", "vllm-0.26.0 is missing"), ("deep_gemm,flashinfer", "error: torch is missing")],
)
def test_only_an_optional_peer_gets_past_the_check(installed, monkeypatch, contenders, message):
    monkeypatch.setattr(sys, "argv", ["bench", "--contenders", contenders])
    with pytest.raises(SystemExit, match=message):
        __main__.main()
