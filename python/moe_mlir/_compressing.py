"""Whether a plug-in compresses a layer's weights."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from moe_mlir._compiler import Options
from moe_mlir._config import ExpertsConfig
from moe_mlir._engine import Unsupported
from moe_mlir._experts import ESCAPES, PACKED, Experts
from moe_mlir._mirrors import Mirrors
from moe_mlir._packed import PackedTensors

#: Both engines call the parameters so.
_NAMES = {"gate_up": "w13_weight", "down": "w2_weight"}
#: With more bytes than this to each packed one, waiting for escapes costs what compression gains.
_MOST_BYTES = 1.01


def is_candidate(config: ExpertsConfig, device: torch.device, options: Options) -> bool:
    is_bf16 = config.format is None and config.dtype is torch.bfloat16
    return is_bf16 and device.type == "cuda" and options.compression != "never"


def outline(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What to compile for, once the parameters are no longer plain tensors."""
    return {
        name: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        for name, tensor in tensors.items()
    }


def _check_gain(packed: PackedTensors, options: Options) -> None:
    if ESCAPES not in packed.tensors:
        raise Unsupported("compression would not be faster")
    if (
        options.compression == "auto"
        and packed.nbytes > _MOST_BYTES * packed.tensors[PACKED].nbytes
    ):
        raise Unsupported("its weights have too many outliers to gain by compression")


def compress(
    module: torch.nn.Module,
    tensors: Mapping[str, Tensor],
    config: ExpertsConfig,
    options: Options,
    *,
    moves_experts: bool = False,
) -> tuple[ExpertsConfig, Mirrors]:
    """Gives the config that reads the result. `Unsupported` leaves the module as it was."""
    config = dataclasses.replace(config, packed=True, compact=True)
    packed = PackedTensors(Experts(tensors, config, options=options), tensors)
    _check_gain(packed, options)
    if moves_experts:
        config = dataclasses.replace(config, compact=False)
        packed = PackedTensors(Experts(tensors, config, options=options), tensors)
    try:
        mirrors = Mirrors(module, _NAMES, packed)
    except RuntimeError as error:
        raise Unsupported("something else refers to the memory of its weights") from error
    # The plain matrices' blocks fit nothing that follows.
    torch.cuda.empty_cache()
    return config, mirrors
