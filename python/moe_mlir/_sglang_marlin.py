"""The layers that SGLang would rearrange for Marlin. They are packed from the form of their
checkpoint instead, and their parameters become mirrors of that form."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from moe_mlir._engine import Unsupported
from moe_mlir._engine_weights import (
    COMPRESSED_MXFP4,
    COMPRESSED_NVFP4,
    GLOBAL_SCALES,
    PACKED_SUFFIXES,
    Weights,
    invert_global_scales,
    make_integer_format,
    make_modelopt_nvfp4,
)
from moe_mlir._experts import Experts
from moe_mlir._mirrors import Mirrors
from moe_mlir._packed import PackedTensors


class _WithReciprocals(PackedTensors):
    """Keeps a copy of the global scales, which inverting twice would change."""

    def pack(self, tensors: Mapping[str, Tensor]) -> None:
        self._divisors = {n: t.clone() for n, t in tensors.items() if n.endswith(GLOBAL_SCALES)}
        super().pack(invert_global_scales(tensors))

    def unpack(self, *, out: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        tensors = super().unpack(out=out)
        for name, divisors in self._divisors.items():
            tensors[name].copy_(divisors)
        return tensors


def pack(layer: Any, weights: Weights, experts: Experts) -> Mirrors:
    kind = _WithReciprocals if weights.has_reciprocals else PackedTensors
    packed, keys = kind(experts, weights.read(layer)), weights.name_parameters()
    names = {name: keys[name] for name in experts.packed_names}
    for key in names.values():
        # A mirror cannot inherit the property in which SGLang's own classes have the loader.
        stock = getattr(layer, key)
        plain = torch.nn.Parameter(stock.data, requires_grad=False)
        vars(plain).update(vars(stock), weight_loader=stock.weight_loader)
        layer.register_parameter(key, plain)
    return Mirrors(layer, names, packed)


def _find_modelopt_nvfp4(method: Any) -> Weights:
    if not method.quant_config.is_checkpoint_nvfp4_serialized:
        raise Unsupported("SGLang quantises it while loading")
    return make_modelopt_nvfp4(method.quant_config.group_size)


def _find_compressed_wna16(scheme: Any) -> Weights:
    if not scheme.sym or scheme.actorder not in (None, "static", "weight"):
        raise Unsupported("its integers have zero points or an activation order")
    format = make_integer_format(scheme.num_bits, scheme.group_size)
    return Weights(f"W{scheme.num_bits}A16", format, PACKED_SUFFIXES, is_transposed=True)


def _find_gptq(scheme: Any) -> Weights:
    """SGLang gives Marlin only symmetric GPTQ, also from AutoRound."""
    config = scheme.quant_config
    if config.desc_act:
        raise Unsupported("its integers have an activation order")
    format = make_integer_format(config.weight_bits, config.group_size)
    return Weights("GPTQ", format, {"": "qweight", "_scales": "scales"}, is_transposed=True)


#: By the exact class of a layer's scheme or method, as a subclass may compute something else.
FINDERS: dict[str, Callable[[Any], Weights]] = {
    "ModelOptNvFp4FusedMoEMethod": _find_modelopt_nvfp4,
    "CompressedTensorsW4A16Nvfp4MoE": lambda _: COMPRESSED_NVFP4,
    "CompressedTensorsW4A16Mxfp4MoE": lambda _: COMPRESSED_MXFP4,
    "CompressedTensorsWNA16MoE": _find_compressed_wna16,
    "GPTQMarlinMoEScheme": _find_gptq,
}
