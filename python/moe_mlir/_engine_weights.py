"""Where an engine's layer has its experts' tensors. vLLM and SGLang name them alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_mlir._config import Format
from moe_mlir._engine import Unsupported, view_scales

GLOBAL_SCALES = "_global_scales"
#: What compressed-tensors calls values of fewer bits than their type, and their scales.
PACKED_SUFFIXES = {"": "weight_packed", "_scales": "weight_scale"}


@dataclass(frozen=True)
class Weights:
    #: For the log.
    label: str
    format: Format | None
    #: For each role such as `_scales`, what follows `w13_` and `w2_` in the parameters' names.
    suffixes: Mapping[str, str]
    is_transposed: bool = False
    #: Whether the global scales divide.
    has_reciprocals: bool = False
    #: Whether the matrices are the bytes of words of int32.
    has_split_words: bool = False

    def name_parameters(self) -> dict[str, str]:
        """By the names that `Experts` has for them. A layer need not have the biases."""
        return {
            ours + role: f"{theirs}_{suffix}"
            for role, suffix in {**self.suffixes, "_bias": "bias"}.items()
            for ours, theirs in (("gate_up", "w13"), ("down", "w2"))
        }

    def read(self, layer: Any) -> dict[str, Tensor]:
        """Views of the parameters that the layer has now."""
        tensors: dict[str, Tensor] = {}
        for name, key in self.name_parameters().items():
            if (tensor := layer._parameters.get(key)) is None:
                continue
            if name in ("gate_up_scales", "down_scales") and tensor.dim() < 3:
                tensor = view_scales(tensor)
            if name in ("gate_up", "down") and self.has_split_words:
                tensor = tensor.view(torch.int32)
            tensors[name] = tensor.mT if self.is_transposed and tensor.dim() == 3 else tensor
        return tensors

    def clear(self, layer: Any) -> None:
        """Before loading. No loader writes a layer's padding, where stray bytes could be NaN."""
        if self.format is not None:
            tensors = self.read(layer)
            for name in "gate_up", "down", "gate_up_scales", "down_scales":
                tensors[name].data.zero_()


MXFP4 = Format(codec="e2m1", block=(1, 32))
COMPRESSED_MXFP4 = Weights("MXFP4", MXFP4, PACKED_SUFFIXES)
COMPRESSED_NVFP4 = Weights(
    "NVFP4",
    Format(codec="e2m1", block=(1, 16)),
    PACKED_SUFFIXES | {GLOBAL_SCALES: "weight_global_scale"},
    has_reciprocals=True,
)


def make_modelopt_nvfp4(group_size: int) -> Weights:
    suffixes = {"": "weight", "_scales": "weight_scale", GLOBAL_SCALES: "weight_scale_2"}
    return Weights("NVFP4", Format(codec="e2m1", block=(1, group_size)), suffixes)


def make_integer_format(bits: int, group_size: int | None, **settings: Any) -> Format:
    if bits not in (4, 8):
        raise Unsupported(f"its weights are packed integers of {bits} bits")
    block = 1, max(group_size or 0, 0)
    return Format(codec="int4" if bits == 4 else "int8", block=block, **settings)


def invert_global_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """compressed-tensors divides by them, and `Experts` multiplies."""
    return {
        name: tensor.reciprocal() if name.endswith(GLOBAL_SCALES) else tensor
        for name, tensor in tensors.items()
    }
