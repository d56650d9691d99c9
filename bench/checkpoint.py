"""Writes a workload as files for moe-run: a qwen3_moe checkpoint, and the pool of tokens."""

import json
import shutil
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench.workload import DTYPE, Workload

_BLOCK = "model.layers.0.mlp."
#: A file takes one writer at a time, so shards are what lets threads help.
_SHARDS = 8
_STAGING_ELEMENTS = 4 << 20
_MEMORY_FOLDER = Path("/dev/shm")


def make_folder(workload: Workload) -> "tempfile.TemporaryDirectory[str]":
    """In memory, if there is ample room."""
    needed = 2 * (workload.gate_up.nbytes + workload.down.nbytes + workload.pool.nbytes)
    fits = _MEMORY_FOLDER.is_dir() and shutil.disk_usage(_MEMORY_FOLDER).free > needed
    return tempfile.TemporaryDirectory(prefix="moe-bench-", dir=_MEMORY_FOLDER if fits else None)


def _write_safetensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Streams through one small buffer; the safetensors package would copy all to the host."""
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset + tensor.nbytes]
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": span}
        offset += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    staging = torch.empty(_STAGING_ELEMENTS, dtype=DTYPE)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for tensor in tensors.values():
            for piece in tensor.flatten().split(_STAGING_ELEMENTS):
                file.write(staging[: len(piece)].copy_(piece).view(torch.uint8).numpy())


def write_model(workload: Workload, folder: Path) -> None:
    tensors = {f"{_BLOCK}gate.weight": workload.router}
    for expert in range(workload.shape.experts):
        gate, up = workload.gate_up[expert].chunk(2)
        for name, tensor in (("gate", gate), ("up", up), ("down", workload.down[expert])):
            tensors[f"{_BLOCK}experts.{expert}.{name}_proj.weight"] = tensor
    files = {name: f"model-{index % _SHARDS}.safetensors" for index, name in enumerate(tensors)}

    def write_shard(file: str) -> None:
        own = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        _write_safetensors(folder / file, own)

    with ThreadPoolExecutor(_SHARDS) as threads:
        list(threads.map(write_shard, set(files.values())))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(workload.shape.config()))


def write_pool(workload: Workload, path: Path) -> None:
    _write_safetensors(path, {"hidden_states": workload.pool})
