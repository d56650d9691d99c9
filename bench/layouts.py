"""The tensors and the `quantization_config` with which each format is published."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import torch

from bench.formats import BF16, FP8, INT8, MXFP4, MXFP4_FP8, W4A16
from bench.weights import Weights
from bench.workload import Workload

Tensors = dict[str, torch.Tensor]


class _Layout(NamedTuple):
    #: From the values and the scales to tensors, by what follows a projection's name.
    name_tensors: Callable[[torch.Tensor, torch.Tensor], Tensors]
    #: From the depth of a block to the `quantization_config`.
    describe: Callable[[int | None], dict[str, object] | None]
    #: Whether one tensor holds all experts, and both gate and up.
    is_stacked: bool = False


def _describe_integers(bits: int, strategy: str, **more: object) -> dict[str, object]:
    return {"type": "int", "num_bits": bits, "symmetric": True, "strategy": strategy, **more}


def _describe_compressed(storage: str, weights: object, inputs: object) -> dict[str, object]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [r"re:.*mlp\.gate$"],
    }


_LAYOUTS = {
    BF16: _Layout(lambda values, _: {".weight": values}, lambda _: None),
    FP8: _Layout(
        lambda values, scales: {".weight": values, ".weight_scale_inv": scales},
        lambda depth: {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8.block_rows, depth],
        },
    ),
    INT8: _Layout(
        lambda values, scales: {".weight": values, ".weight_scale": scales},
        lambda _: _describe_compressed(
            "int-quantized",
            _describe_integers(8, "channel", dynamic=False),
            _describe_integers(8, "token", dynamic=True),
        ),
    ),
    MXFP4: _Layout(
        lambda values, scales: {"_blocks": values.view(*scales.shape, -1), "_scales": scales},
        lambda _: {"quant_method": "mxfp4"},
        is_stacked=True,
    ),
    W4A16: _Layout(
        lambda values, scales: {
            ".weight_packed": values.view(torch.int32),
            ".weight_scale": scales,
            ".weight_shape": torch.tensor([len(values), 2 * values.shape[1]]),
        },
        lambda depth: _describe_compressed(
            "pack-quantized", _describe_integers(4, "group", group_size=depth, dynamic=False), None
        ),
    ),
}
_LAYOUTS[MXFP4_FP8] = _LAYOUTS[MXFP4]


def _name(stem: str, weights: Weights) -> Tensors:
    parts = _LAYOUTS[weights.format].name_tensors(weights.values, weights.scales)
    return {f"experts.{stem}{ending}": tensor for ending, tensor in parts.items()}


def name_experts(workload: Workload) -> Tensors:
    """The names are relative to the layer's block."""
    gate_up, down = workload.gate_up, workload.down
    if _LAYOUTS[workload.format].is_stacked:
        return _name("gate_up_proj", gate_up) | _name("down_proj", down)
    gate = gate_up.apply(lambda tensor: tensor.chunk(2, dim=1)[0])
    up = gate_up.apply(lambda tensor: tensor.chunk(2, dim=1)[1])
    tensors: Tensors = {}
    for name, weights in (("gate", gate), ("up", up), ("down", down)):
        for expert in range(workload.shape.experts):
            tensors |= _name(f"{expert}.{name}_proj", weights.apply(itemgetter(expert)))
    return tensors


def make_config(workload: Workload) -> dict[str, object]:
    quantisation = _LAYOUTS[workload.format].describe(workload.block_depth)
    return workload.shape.config() | ({"quantization_config": quantisation} if quantisation else {})
