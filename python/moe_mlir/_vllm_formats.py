"""How each of vLLM's quantisation methods holds the experts once a checkpoint is loaded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm import envs

from moe_mlir._config import Format
from moe_mlir._engine import Unsupported, make_8_bit_format
from moe_mlir._engine_weights import (
    COMPRESSED_MXFP4,
    COMPRESSED_NVFP4,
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

_INPUT_SCALES = "_input_scales"
_MXFP8 = Format(codec="e4m3", block=(1, 32), inputs="e4m3", input_group=32, power_of_two=True)


def _find_floats(method: Any, layer: Any) -> Weights:
    return Weights(str(layer.params_dtype).removeprefix("torch."), None, {"": "weight"})


def _make_fp8(layer: Any, scaled: Any, scale_suffix: str) -> Weights:
    suffixes = {"": "weight", "_scales": scale_suffix}
    if layer.w13_input_scale is not None:
        if layer.moe_config.moe_parallel_config.enable_eplb:
            raise Unsupported("EPLB would move experts without their static activation scales")
        suffixes[_INPUT_SCALES] = "input_scale"
    unit = scaled if isinstance(scaled, str) else "block"
    return Weights(f"fp8 by {unit}", make_8_bit_format("e4m3", scaled), suffixes)


def _find_fp8(method: Any, layer: Any) -> Weights:
    # vLLM 0.36 divides the blocks that tensor parallelism would cut.
    block = getattr(method, "scale_block_size", method.weight_block_size)
    return _make_fp8(layer, block or "tensor", method.weight_scale_name)


def _find_compressed_fp8(method: Any, layer: Any) -> Weights:
    is_by_channel = method.weight_quant.strategy == "channel"
    scaled = method.weight_block_size or ("channel" if is_by_channel else "tensor")
    return _make_fp8(layer, scaled, "weight_scale")


def _find_modelopt_fp8(method: Any, layer: Any) -> Weights:
    return _make_fp8(layer, "tensor", "weight_scale")


def _find_mxfp8(method: Any, layer: Any) -> Weights:
    return Weights("MXFP8", _MXFP8, {"": "weight", "_scales": "weight_scale"})


def _find_compressed_int8(method: Any, layer: Any) -> Weights:
    if not (method.weight_quant.symmetric and method.input_quant.symmetric):
        raise Unsupported("its int8 quantisation is asymmetric")
    suffixes = {"": "weight", "_scales": "weight_scale"}
    return Weights("int8", make_8_bit_format("int8", "channel"), suffixes)


def _check_16_bit_inputs(asks_for_fp4: bool = False) -> None:
    """No kernel of ours rounds activations to 4 bits. vLLM's own do so only on some GPUs."""
    if getattr(envs, "VLLM_MARLIN_INPUT_DTYPE", None):
        raise Unsupported("VLLM_MARLIN_INPUT_DTYPE asks for quantised activations")
    if asks_for_fp4 and getattr(envs, "VLLM_STRICT_QUANT_SCHEME", False):
        raise Unsupported("VLLM_STRICT_QUANT_SCHEME asks for activations of 4 bits")


def _find_modelopt_nvfp4(method: Any, layer: Any) -> Weights:
    _check_16_bit_inputs(asks_for_fp4=not method.use_a16)
    return make_modelopt_nvfp4(method.quant_config.group_size)


def _find_compressed_nvfp4(method: Any, layer: Any) -> Weights:
    _check_16_bit_inputs(asks_for_fp4=not getattr(method, "use_a16", False))
    return COMPRESSED_NVFP4


def _find_compressed_mxfp4(method: Any, layer: Any) -> Weights:
    """vLLM 0.26 keeps nothing of the checkpoint's rule for activations."""
    if getattr(layer.moe_config, "qat_activation_key", None) is not None:
        raise Unsupported("qat_activation_key asks for quantised activations with MXFP4 weights")
    inputs = getattr(method, "activation_key", None)
    if inputs is None or inputs.dtype is not torch.float8_e4m3fn:
        _check_16_bit_inputs(asks_for_fp4=inputs is not None)
        return COMPRESSED_MXFP4
    format = replace(
        MXFP4,
        inputs="e4m3",
        input_group=max(inputs.scale.group_shape.col, 0),
        power_of_two=inputs.scale.dtype is torch.uint8,
    )
    return Weights("MXFP4 with fp8 activations", format, PACKED_SUFFIXES)


def _find_mxfp4(method: Any, layer: Any) -> Weights:
    for owner, name in (method, "activation_key"), (layer.moe_config, "qat_activation_key"):
        if getattr(owner, name, None) is not None:
            raise Unsupported(f"{name} asks for quantised activations with MXFP4 weights")
    suffixes = {"": "weight", "_scales": "weight_scale"}
    return Weights("MXFP4", MXFP4, suffixes)


def _find_gpt_oss_mxfp4(method: Any, layer: Any) -> Weights:
    if layer.activation.value != "swigluoai":
        raise Unsupported(f"it has gpt-oss's format with the activation {layer.activation.value}")
    return _find_mxfp4(method, layer)


def _find_gptq(method: Any, layer: Any) -> Weights:
    config = method.quant_config
    if not config.is_sym:
        raise Unsupported("its GPTQ quantisation is asymmetric")
    _check_16_bit_inputs()
    return make_gptq(config, config.quant_type.size_bits)


def _find_awq(method: Any, layer: Any) -> Weights:
    _check_16_bit_inputs()
    return make_awq(method.quant_config)


def _find_wna16(method: Any, layer: Any) -> Weights:
    _check_16_bit_inputs()
    return find_wna16(method, layer)


def _find_compressed_wna16(method: Any, layer: Any) -> Weights:
    scheme = method.weight_quant
    if scheme.type != "int" or method.input_quant is not None:
        raise Unsupported("its compressed-tensors scheme is neither W4A16 nor W8A16")
    suffixes = dict(PACKED_SUFFIXES)
    if not scheme.symmetric:
        suffixes["_zeros"] = "weight_zero_point"
    if scheme.actorder in ("group", "dynamic"):
        suffixes["_groups"] = "weight_g_idx"
    _check_16_bit_inputs()
    format = make_integer_format(scheme.num_bits, method.group_size)
    label = f"W{scheme.num_bits}A16"
    return Weights(label, format, suffixes, layer.w13_weight_packed.is_transposed)


def _find_int4_with_fp8(method: Any, layer: Any) -> Weights:
    """vLLM 0.36 converts a checkpoint of `w4afp8` to this form as it loads it."""
    if method.weight_quant.type != "int" or method.input_quant.type != "float":
        raise Unsupported("its compressed-tensors scheme is not int4 with fp8 activations")
    format = Format(codec="int4", block=(1, method.group_size), inputs="e4m3")
    return Weights(INT4_WITH_FP8, format, PACKED_SUFFIXES)


#: By the exact class, as a subclass may hold its weights in another way.
_FINDERS: dict[str, Callable[[Any, Any], Weights]] = {
    "UnquantizedFusedMoEMethod": _find_floats,
    "Fp8MoEMethod": _find_fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _find_compressed_fp8,
    "CompressedTensorsW8A8Int8MoEMethod": _find_compressed_int8,
    "GptOssMxfp4MoEMethod": _find_gpt_oss_mxfp4,
    "Mxfp4MoEMethod": _find_mxfp4,
    "AutoGPTQMoEMethod": _find_gptq,
    "AutoAWQMoEMethod": _find_awq,
    "MoeWNA16Method": _find_wna16,
    "CompressedTensorsWNA16MoEMethod": _find_compressed_wna16,
    "CompressedTensorsWNA16MarlinMoEMethod": _find_compressed_wna16,
    "CompressedTensorsW4A8Fp8MoEMethod": _find_int4_with_fp8,
    "ModelOptFp8MoEMethod": _find_modelopt_fp8,
    "ModelOptMxFp8FusedMoE": _find_mxfp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": _find_mxfp8,
    "ModelOptNvFp4FusedMoE": _find_modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _find_compressed_nvfp4,
    "PackedMxfp4MoEMethod": _find_compressed_mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _find_compressed_mxfp4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _find_compressed_mxfp4,
}


def find_weights(layer: Any) -> Weights:
    """Of vLLM's `RoutedExperts`."""
    method = layer.quant_method
    name = type(method).__name__
    if name not in _FINDERS:
        raise Unsupported(f"moe_mlir does not read the weights of {name}")
    return _FINDERS[name](method, layer)
