"""What the plug-ins for serving engines share. Importing it loads neither torch nor the library."""

import dataclasses
import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from moe_mlir._compiler import Options
from moe_mlir._config import ExpertsConfig, Format

if TYPE_CHECKING:
    import torch
    from torch import Tensor

SWITCH = "MOE_MLIR_ENABLE"
COMPRESSION = "MOE_MLIR_COMPRESSION"
#: The oldest GPUs whose tensor cores we use. Before them, an engine's own kernels are far faster.
_LEAST_CAPABILITY = (8, 0)
_PACKED_CODECS = ("int4", "e2m1")


class Unsupported(Exception):
    """Why a layer keeps the engine's kernel, or its plain weights, as a clause for the log."""


def is_enabled() -> bool:
    value = os.environ.get(SWITCH, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"expected {SWITCH} to be 0 or 1, found '{value}'")
    return value == "1"


def read_compression() -> Literal["auto", "always", "never"]:
    value = os.environ.get(COMPRESSION) or "auto"
    for rule in "auto", "always", "never":
        if value == rule:
            return rule
    raise ValueError(f"expected {COMPRESSION} to be auto, always or never, found '{value}'")


def refuse_any(conditions: Mapping[str, object]) -> None:
    for reason, holds in conditions.items():
        if holds:
            raise Unsupported(reason)


def choose_storage(config: ExpertsConfig, tensors: Mapping[str, "Tensor"]) -> ExpertsConfig:
    """Weights that are read in place need nothing after the engine has reloaded or moved them."""
    packed = config.format is not None and (
        config.format.codec in _PACKED_CODECS or tensors["down"].itemsize > 1
    )
    return dataclasses.replace(config, packed=packed)


def check_support(
    tensors: Mapping[str, "Tensor"],
    config: ExpertsConfig,
    device: "torch.device",
    options: Options | None = None,
) -> None:
    """Raises `Unsupported`. Reads no values, so the tensors may be empty or on `meta`."""
    import torch

    from moe_mlir._experts import Experts

    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise Unsupported("moe_mlir runs only on CPUs and NVIDIA's GPUs")
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < _LEAST_CAPABILITY:
            raise Unsupported(
                f"moe_mlir does not use the tensor cores of compute capability {major}.{minor}"
            )
    if obstacle := Experts.find_obstacle(tensors, config, device=device, options=options):
        raise Unsupported(obstacle)


def name_tensors(role: str, w13: "Tensor | None", w2: "Tensor | None") -> dict[str, "Tensor"]:
    """An engine's pair under the names that `Experts` has for a `role` such as `_bias`."""
    pair = {f"gate_up{role}": w13, f"down{role}": w2}
    return {name: tensor for name, tensor in pair.items() if tensor is not None}


def view_scales(scales: "Tensor") -> "Tensor":
    """As `[experts, row blocks, column blocks]`. Engines leave out trailing dimensions of 1."""
    return scales[(..., *[None] * (3 - scales.dim()))]


def make_8_bit_format(
    codec: Literal["e4m3", "int8"], scaled: Literal["tensor", "channel"] | Sequence[int]
) -> Format:
    """For weights with a scale for each projection, each row, or each block of that shape.

    Activations take the same type, with a scale for each token and each block of columns.
    """
    if isinstance(scaled, str):
        return Format(codec=codec, block=(int(scaled == "channel"), 0), inputs=codec)
    rows, columns = scaled
    return Format(codec=codec, block=(rows, columns), inputs=codec, input_group=columns)


def _abbreviate(names: Sequence[str]) -> str:
    """Such as `model.layers.{0-2,5}.mlp.experts`."""
    numbers: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    parts = []
    for name in names:
        if match := re.fullmatch(r"(\D*)(\d+)(.*)", name):
            numbers[match[1], match[3]].append(int(match[2]))
        else:
            parts.append(name)
    for (before, after), found in numbers.items():
        firsts = sorted(n for n in set(found) if n - 1 not in found)
        lasts = sorted(n for n in set(found) if n + 1 not in found)
        runs = ",".join(f"{a}-{b}" if a < b else f"{a}" for a, b in zip(firsts, lasts, strict=True))
        parts.append(before + (runs if runs.isdigit() else f"{{{runs}}}") + after)
    return ", ".join(parts)


class Report:
    """Gathers what became of each layer, so that the log has one line for each outcome."""

    def __init__(self, engine: str, logger: logging.Logger) -> None:
        self._engine = engine
        self._logger = logger
        self._outcomes: dict[str, tuple[bool, str]] = {}

    def accept(self, layer: str, how: str) -> None:
        self._outcomes[layer] = True, how

    def refuse(self, layer: str, why: str) -> None:
        self._outcomes[layer] = False, why

    def write(self) -> None:
        """Logs the layers that were noted since the last call."""
        layers: defaultdict[tuple[bool, str], list[str]] = defaultdict(list)
        for layer, outcome in self._outcomes.items():
            layers[outcome].append(layer)
        self._outcomes.clear()
        for (is_ours, detail), names in layers.items():
            if is_ours:
                self._logger.info("moe_mlir runs %s: %s", _abbreviate(names), detail)
            else:
                self._logger.warning(
                    "moe_mlir leaves %s to %s: %s", _abbreviate(names), self._engine, detail
                )
