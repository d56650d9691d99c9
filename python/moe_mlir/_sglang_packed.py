"""The layers whose weights no kernel of ours reads in place. They are packed from the form that
SGLang's loader gives them, and their parameters become mirrors of that form."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mlir._config import Format
from moe_mlir._engine import Unsupported
from moe_mlir._engine_weights import (
    COMPRESSED_MXFP4,
    COMPRESSED_NVFP4,
    GLOBAL_SCALES,
    INT4_WITH_FP8,
    MXFP4,
    PACKED_SUFFIXES,
    Weights,
    find_wna16,
    make_awq,
    make_gptq,
    make_integer_format,
    make_modelopt_nvfp4,
)
from moe_mlir._experts import Experts
from moe_mlir._mirrors import Mirrors
from moe_mlir._packed import PackedTensors


class _PackedParameters(PackedTensors):
    """Packs and unpacks views of a layer's parameters, with SGLang's encoding and padding."""

    def __init__(self, experts: Experts, weights: Weights, layer: Any) -> None:
        self._weights = weights
        keys = weights.name_parameters()
        self._outlines = {
            keys[name]: torch.empty_like(layer._parameters[keys[name]], device="meta")
            for name in experts.packed_names
        }
        super().__init__(experts, weights.read(layer))

    def pack(self, tensors: Mapping[str, Tensor]) -> None:
        # Inverting them twice could change their last bits.
        self._global_scales = {
            name: tensor.clone() for name, tensor in tensors.items() if name.endswith(GLOBAL_SCALES)
        }
        super().pack(self._weights.convert(tensors))

    def unpack(self, *, out: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        device = self._experts.device
        out = out or self._weights.view(
            {key: torch.zeros_like(like, device=device) for key, like in self._outlines.items()}
        )
        tensors = super().unpack(out=out)
        for name, values in (self._weights.convert(tensors) | self._global_scales).items():
            tensors[name].copy_(values)
        return tensors


def pack(layer: Any, weights: Weights, experts: Experts) -> Mirrors:
    packed, keys = _PackedParameters(experts, weights, layer), weights.name_parameters()
    names = {name: keys[name] for name in experts.packed_names}
    for key in names.values():
        # A mirror cannot inherit the property in which SGLang's own classes have the loader.
        stock = getattr(layer, key)
        plain = torch.nn.Parameter(stock.data, requires_grad=False)
        vars(plain).update(vars(stock), weight_loader=stock.weight_loader)
        layer.register_parameter(key, plain)
    return Mirrors(layer, names, packed)


def _find_modelopt_nvfp4(method: Any, layer: Any) -> Weights:
    if not method.quant_config.is_checkpoint_nvfp4_serialized:
        raise Unsupported("SGLang quantises it while loading")
    return make_modelopt_nvfp4(method.quant_config.group_size)


def _find_mxfp4(method: Any, layer: Any) -> Weights:
    """The biases are zeros if the model has none."""
    suffixes = {"": "weight", "_scales": "weight_scale", "_bias": "weight_bias"}
    return Weights("MXFP4", MXFP4, suffixes, unpadded_hidden=layer.hidden_size)


def _find_compressed_wna16(scheme: Any, layer: Any) -> Weights:
    if not scheme.sym:
        raise Unsupported("SGLang wants its zero points in another form than compressed-tensors'")
    suffixes = dict(PACKED_SUFFIXES)
    if scheme.actorder == "group":
        suffixes["_groups"] = "weight_g_idx"
    format = make_integer_format(scheme.num_bits, scheme.group_size)
    return Weights(f"W{scheme.num_bits}A16", format, suffixes, is_transposed=True)


def _find_gptq(scheme: Any, layer: Any) -> Weights:
    """SGLang gives Marlin only symmetric GPTQ, also from AutoRound."""
    return make_gptq(scheme.quant_config, scheme.quant_config.weight_bits)


def _find_awq(scheme: Any, layer: Any) -> Weights:
    return make_awq(scheme.quant_config)


def _find_compressed_int4_with_fp8(scheme: Any, layer: Any) -> Weights:
    if scheme.input_quant.type != "float":
        raise Unsupported("its activations are int8, which SGLang rounds to fp8")
    if scheme.weight_quant.actorder not in (None, "static", "weight"):
        raise Unsupported("SGLang does not load its activation order")
    format = Format(codec="int4", block=(1, scheme.group_size), inputs="e4m3")
    return Weights(INT4_WITH_FP8, format, PACKED_SUFFIXES)


def _find_w4afp8(method: Any, layer: Any) -> Weights:
    """Its values are in two's complement. Dynamic scales take the place of its static ones."""
    return Weights(
        INT4_WITH_FP8,
        Format(codec="int4", block=(1, method.quant_config.group_size), inputs="e4m3"),
        {"": "weight", "_scales": "weight_scale_inv"},
        containers={"": torch.uint8},
        inverted_bits={"": 0x88},
    )


class Method(NamedTuple):
    find_weights: Callable[[Any, Any], Weights]
    #: The runners whose place we take. A method without one calls a CUTLASS kernel itself.
    runners: tuple[str, ...] = ("marlin",)


#: By the exact class of a layer's scheme or method, as a subclass may compute something else.
METHODS = {
    "ModelOptNvFp4FusedMoEMethod": Method(_find_modelopt_nvfp4),
    "CompressedTensorsW4A16Nvfp4MoE": Method(lambda *_: COMPRESSED_NVFP4),
    "CompressedTensorsW4A16Mxfp4MoE": Method(lambda *_: COMPRESSED_MXFP4),
    "Mxfp4MoEMethod": Method(_find_mxfp4, ("marlin", "triton")),
    "CompressedTensorsWNA16MoE": Method(_find_compressed_wna16),
    "GPTQMarlinMoEScheme": Method(_find_gptq),
    "AWQMoEScheme": Method(_find_awq),
    "MoeWNA16Method": Method(find_wna16, ("triton",)),
    "CompressedTensorsW4AFP8MoE": Method(_find_compressed_int4_with_fp8, ()),
    "W4AFp8MoEMethod": Method(_find_w4afp8, ()),
}
