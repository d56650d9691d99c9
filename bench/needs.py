"""What each peer needs beyond requirements/bench.txt, found without importing any of it."""

import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bench import fetch


class _Package(NamedTuple):
    module: str
    project: str
    version: str
    extras: str = ""


#: These have compilers of their own, not Triton's. A run goes on without them.
OPTIONAL_PEERS = ("deep_gemm", "humming", "flashinfer")

_PACKAGES = {
    "humming": [_Package("humming", "humming-kernels", "0.1.21.post1", "[cu13]")],
    "flashinfer": [
        _Package("cutlass", "nvidia-cutlass-dsl", "4.8.0"),
        _Package("tvm_ffi", "apache-tvm-ffi", "0.1.11"),
    ],
}


def _has_nvcc() -> bool:
    """Looks where DeepGEMM does."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home, "bin/nvcc").is_file()
    return bool(shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"))


def find_missing(peer: str) -> str | None:
    """What the peer lacks, and how to get it."""
    for wheel in fetch.WHEELS:
        if peer in wheel.wanted and not wheel.is_fetched(peer):
            folder = wheel.folder.relative_to(fetch.ROOT.parent)
            return f"{folder} is missing or incomplete; run `python3 -m bench fetch`"
    absent = [one for one in _PACKAGES.get(peer, []) if not importlib.util.find_spec(one.module)]
    if absent:
        pins = " ".join(f"'{one.project}{one.extras}=={one.version}'" for one in absent)
        return f"{absent[0].project} is missing; run `pip install {pins}`"
    if peer == "deep_gemm" and not _has_nvcc():
        return "nvcc is missing; set CUDA_HOME to a CUDA toolkit"
    return None


def list_versions(peers: Iterable[str]) -> dict[str, str]:
    """Of the wheels and the packages of those peers that lack nothing."""
    versions: dict[str, str] = {}
    for peer in peers:
        if find_missing(peer):
            continue
        versions |= {one.project: one.version for one in fetch.WHEELS if peer in one.wanted}
        for package in _PACKAGES.get(peer, []):
            # A folder that was copied by hand may have no metadata.
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package.project] = importlib.metadata.version(package.project)
    return versions
