"""Where an engine's layer has its experts' tensors. vLLM and SGLang name them alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from moe_mlir._config import Format
from moe_mlir._engine import Unsupported, view_scales

GLOBAL_SCALES = "_global_scales"
INT4_WITH_FP8 = "int4 with fp8 activations"
#: What compressed-tensors calls values of fewer bits than their type, and their scales.
PACKED_SUFFIXES = {"": "weight_packed", "_scales": "weight_scale"}


def _get_role(name: str) -> str:
    return name.removeprefix("gate_up").removeprefix("down")


def _trim_mxfp4(name: str, tensor: Tensor, hidden: int) -> Tensor:
    if name.startswith("down"):
        return tensor[:, :hidden]
    values_per_byte = {"gate_up": 2, "gate_up_scales": 32}
    return tensor[..., : hidden // values_per_byte[name]] if name in values_per_byte else tensor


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
    #: For some roles, the type as which `Experts` takes the parameters' bytes.
    containers: Mapping[str, torch.dtype] = field(default_factory=dict)
    #: For some roles, the sign bits of integers that are signed on only one of the two sides.
    inverted_bits: Mapping[str, int] = field(default_factory=dict)
    #: The tokens' size, if the parameters of MXFP4 may have been padded beyond it.
    unpadded_hidden: int | None = None

    def name_parameters(self) -> dict[str, str]:
        """By the names that `Experts` has for them. A layer need not have the biases."""
        return {
            ours + role: f"{theirs}_{suffix}"
            for role, suffix in {"_bias": "bias", **self.suffixes}.items()
            for ours, theirs in (("gate_up", "w13"), ("down", "w2"))
        }

    def read(self, layer: Any) -> dict[str, Tensor]:
        """Views of the parameters that the layer has now."""
        return self.view(layer._parameters)

    def view(self, parameters: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, key in self.name_parameters().items():
            if (tensor := parameters.get(key)) is None:
                continue
            role = _get_role(name)
            if role == "_scales" and tensor.dim() < 3:
                tensor = view_scales(tensor)
            if role in self.containers:
                tensor = tensor.view(self.containers[role])
            if self.unpadded_hidden is not None:
                tensor = _trim_mxfp4(name, tensor, self.unpadded_hidden)
            tensors[name] = tensor.mT if self.is_transposed and tensor.dim() == 3 else tensor
        return tensors

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the engine's encoding to that of `Experts`, or back."""
        converted = dict(tensors)
        for name, tensor in tensors.items():
            role = _get_role(name)
            if role == GLOBAL_SCALES and self.has_reciprocals:
                converted[name] = tensor.reciprocal()
            elif role in self.inverted_bits:
                converted[name] = tensor ^ self.inverted_bits[role]
        return converted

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


def make_gptq(config: Any, bits: int) -> Weights:
    """For a symmetric config."""
    suffixes = {"": "qweight", "_scales": "scales"}
    if config.desc_act and config.group_size != -1:
        suffixes["_groups"] = "g_idx"
    format = make_integer_format(bits, config.group_size)
    return Weights("GPTQ", format, suffixes, is_transposed=True)


def make_awq(config: Any) -> Weights:
    if not config.zero_point:
        raise Unsupported("its AWQ quantisation has no zero points")
    format = make_integer_format(config.weight_bits, config.group_size, packing="awq")
    suffixes = {"": "qweight", "_scales": "scales", "_zeros": "qzeros"}
    return Weights("AWQ", format, suffixes, is_transposed=True)


def find_wna16(method: Any, layer: Any) -> Weights:
    """GPTQ and AWQ that Marlin refuses. The engine's loader has converted them to bytes."""
    config = method.quant_config
    if config.full_config.get("desc_act"):
        raise Unsupported("the engine does not load its activation order")
    suffixes = {"": "qweight", "_scales": "scales"}
    if config.has_zp:
        suffixes["_zeros"] = "qzeros"
    label = config.linear_quant_method.upper()
    format = make_integer_format(config.weight_bits, layer.group_size)
    if config.weight_bits == 4:
        return Weights(label, format, suffixes)
    containers = {"": torch.int32, "_zeros": torch.int8}
    return Weights(label, format, suffixes, containers=containers, inverted_bits={"_zeros": -128})
