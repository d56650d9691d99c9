"""The files in a folder of recorded layers, as moe-run reads them."""

import json
import os
import re
from pathlib import Path

from moe_mlir._library import MoeError

_VERSION = 1
_LOADS_NAME = re.compile(r"loads-(0|[1-9][0-9]*)\.json")


def locate_inputs(folder: Path, layer: int) -> Path:
    return folder / f"inputs-{layer}.safetensors"


def locate_loads(folder: Path, layer: int) -> Path:
    return folder / f"loads-{layer}.json"


def write_loads(path: Path, loads: list[int]) -> None:
    path.write_text(json.dumps({"version": _VERSION, "loads": loads}) + "\n")


def read_loads(path: Path) -> list[int]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise MoeError(f"'{path}' is no JSON: {error}") from error
    match content:
        case {"version": version} if version != _VERSION:
            raise MoeError(f"'{path}' has version {version!r}, and only {_VERSION} can be read")
        case {"version": _, "loads": [*loads]} if loads:
            if all(type(load) is int and load >= 0 for load in loads):
                return loads
    raise MoeError(
        f"expected '{path}' to have a 'version', and 'loads' with a count for each expert"
    )


def list_layers(folder: Path) -> list[int]:
    """Those with a loads file, in order."""
    if not folder.is_dir():
        raise MoeError(f"there is no folder '{folder}'")
    matches = map(_LOADS_NAME.fullmatch, os.listdir(folder))
    if layers := sorted(int(match[1]) for match in matches if match):
        return layers
    raise MoeError(f"'{folder}' has no file named loads-<layer>.json")
