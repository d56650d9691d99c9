"""Unpacks the peers' files from their wheels. None of them belongs in the repository."""

import importlib
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from bench.errors import BenchError
from bench.progress import Progress

ROOT = Path(__file__).resolve().parents[1] / ".peers"


@dataclass(frozen=True)
class Wheel:
    project: str
    version: str
    #: By contender: a prefix to strip from the wheel's names, and a pattern for the rest.
    wanted: dict[str, list[tuple[str, str]]]

    @property
    def folder(self) -> Path:
        return ROOT / f"{self.project}-{self.version}"

    def is_fetched(self, peer: str) -> bool:
        return all(any(self.folder.glob(pattern)) for _, pattern in self.wanted[peer])

    def load(self, module: str) -> Any:
        if str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))
        return importlib.import_module(module)


_FUSED_MOE = "vllm/model_executor/layers/fused_moe/"
_THIRD_PARTY = "vllm/third_party/"
_CUTE_MOE = "flashinfer/fused_moe/cute_dsl/"

#: The newest release for the torch of requirements/bench.txt.
VLLM = Wheel(
    "vllm",
    "0.26.0",
    {
        "vllm": [
            (_FUSED_MOE, "fused_moe.py"),
            (_FUSED_MOE, "utils.py"),
            (_FUSED_MOE, "configs/*device_name=NVIDIA_H[12]00*.json"),
        ],
        "triton_kernels": [(_THIRD_PARTY, "triton_kernels/*.py")],
        "deep_gemm": [
            (_THIRD_PARTY, "deep_gemm/*.py"),
            (_THIRD_PARTY, "deep_gemm/_C.*.so"),
            (_THIRD_PARTY, "deep_gemm/include/*"),
        ],
    },
)
FLASHINFER = Wheel(
    "flashinfer-python",
    "0.7.8",
    {
        "flashinfer": [
            ("", "flashinfer/tllm_enums.py"),
            ("", "flashinfer/cute_dsl/availability.py"),
            ("", "flashinfer/cute_dsl/utils.py"),
            ("", _CUTE_MOE + "common/*.py"),
            ("", _CUTE_MOE + "hopper/*.py"),
            ("", _CUTE_MOE + "moe_utils.py"),
            ("", _CUTE_MOE + "sm90_contiguous_*.py"),
        ]
    },
)
WHEELS = (VLLM, FLASHINFER)


def unpack(wheel: Wheel, file: Path, folder: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        files = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        for prefix, pattern in (pair for pairs in wheel.wanted.values() for pair in pairs):
            names = [name for name in files if fnmatch(name, prefix + pattern)]
            if not names:
                raise BenchError(f"{file.name} holds no {prefix}{pattern}")
            for name in names:
                if ".." in name:
                    continue
                path = folder / name.removeprefix(prefix)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.read(name))


def _fetch_wheel(wheel: Wheel, progress: Progress) -> None:
    with tempfile.TemporaryDirectory(dir=ROOT) as name:
        scratch = Path(name)
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--disable-pip-version-check", "--only-binary=:all:", "--dest", name]
        # FlashInfer as a whole needs a newer Python than the files that we take.
        command += ["--ignore-requires-python", f"{wheel.project}=={wheel.version}"]
        with progress.step(f"downloading {wheel.project} {wheel.version}"):
            pip = subprocess.run(command, check=False)
        if pip.returncode != 0:
            raise BenchError(f"pip could not download {wheel.project} {wheel.version}")
        with progress.step(f"unpacking {', '.join(wheel.wanted)}"):
            unpack(wheel, next(scratch.glob("*.whl")), scratch / "unpacked")
        shutil.rmtree(wheel.folder, ignore_errors=True)
        (scratch / "unpacked").rename(wheel.folder)


def fetch() -> None:
    ROOT.mkdir(exist_ok=True)
    progress = Progress(2 * len(WHEELS))
    for wheel in WHEELS:
        _fetch_wheel(wheel, progress)
