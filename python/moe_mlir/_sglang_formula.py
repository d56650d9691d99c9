"""What SGLang's kernels compute from a `MoeRunnerConfig` and their weights."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moe_mlir._config import Activation, ClampedSwiglu, ExpertsConfig, Format
from moe_mlir._engine import Unsupported, make_8_bit_format, name_tensors, refuse_any, view_scales
from moe_mlir._engine_weights import Weights

#: Any other field must have its default.
_CONFIG_FIELDS = {
    # These follow from the tensors, or concern only the router and the dispatcher.
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "routing_method_type"),
    *("hidden_size", "intermediate_size_per_partition", "layer", "layer_id", "runner_backend"),
    # It only permits overwriting the tokens.
    "inplace",
    *("top_k", "params_dtype", "apply_router_weight_on_input", "routed_scaling_factor"),
    *("no_combine", "no_combine_keep_router_weight"),
    *("activation", "is_gated", "gate_up_interleaved"),
    *("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"),
}
_WEIGHT_FIELDS = {
    *("w13_weight", "w2_weight", "b13", "b2", "fuse_swiglu_interleaved"),
    *("use_fp8_w8a8", "per_channel_quant", "block_shape", "w2_block_shape"),
    *("w13_scale", "w2_scale", "a13_scale", "a2_scale"),
}
_PLAIN_ACTIVATIONS = {
    "silu": "silu",
    "silu_rounded": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_pytorch_tanh",
    "relu2": "relu2",
}
_SITU_GATE_LIMIT = 4.0


def _check_other_fields(settings: Any, known: Collection[str]) -> None:
    for field in dataclasses.fields(settings):
        if field.name not in known and getattr(settings, field.name) is not field.default:
            raise Unsupported(f"moe_mlir does not take {field.name}")


def _squash(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else (x / limit).tanh() * limit


def _describe_activation(settings: Any) -> Activation:
    name, alpha, limit = settings.activation, settings.gemm1_alpha, settings.gemm1_clamp_limit
    # The Triton runner adds 1 whatever this says, and SGLang's other runners obey it.
    if settings.gemm1_beta not in (None, 1.0):
        raise Unsupported(f"SGLang's runners disagree on a gemm1_beta of {settings.gemm1_beta}")
    if name == "silu" and settings.is_gated:
        if alpha is not None and limit is not None:
            return ClampedSwiglu(limit, alpha=alpha, beta=1.0)
        if alpha is None and limit is not None:
            return lambda gate, up: functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
        if alpha is None and settings.swiglu_limit is not None:
            return ClampedSwiglu(settings.swiglu_limit)
    if name == "situ" and settings.is_gated and settings.swiglu_limit is None:
        gate_limit = _SITU_GATE_LIMIT if alpha is None else alpha
        return lambda gate, up: _squash(gate, gate_limit) * gate.sigmoid() * _squash(up, limit)
    if name == "relu2" and not settings.is_gated and alpha is None and limit is not None:
        return lambda up: _squash(up, limit).relu().square()
    for field in ("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit"):
        if getattr(settings, field) is not None:
            raise Unsupported(f"moe_mlir does not take the activation {name} with this {field}")
    if name not in _PLAIN_ACTIVATIONS:
        raise Unsupported(f"moe_mlir does not take the activation {name}")
    return _PLAIN_ACTIVATIONS[name]


def _is_interleaved(settings: Any, weights: Any) -> bool:
    """`gate_up_interleaved` is true by default, and means something only in gpt-oss's formula."""
    has_alpha = settings.activation == "silu" and settings.gemm1_alpha is not None
    return bool(weights.fuse_swiglu_interleaved or (has_alpha and settings.gate_up_interleaved))


def _describe_format(settings: Any, weights: Any) -> Format | None:
    if not weights.use_fp8_w8a8:
        return None
    block = weights.block_shape
    if block is None:
        return make_8_bit_format("e4m3", "channel" if weights.per_channel_quant else "tensor")
    if weights.w2_block_shape not in (None, block):
        raise Unsupported(
            f"its two matrices have different blocks of scales, {block} and "
            f"{weights.w2_block_shape}; sharding by expert avoids that"
        )
    if settings.is_gated and weights.w2_weight.shape[2] % block[0]:
        raise Unsupported("a block of its scales spans the gate and the up projection")
    return make_8_bit_format("e4m3", block)


def describe_tensors(weights: Any) -> dict[str, Tensor]:
    """Views of the layer's own parameters."""
    tensors = name_tensors("", weights.w13_weight, weights.w2_weight)
    tensors |= name_tensors("_bias", weights.b13, weights.b2)
    for name, scales in name_tensors("_scales", weights.w13_scale, weights.w2_scale).items():
        tensors[name] = view_scales(scales)
    for name, scale in name_tensors("_input_scales", weights.a13_scale, weights.a2_scale).items():
        tensors[name] = scale.expand(len(weights.w2_weight))
    return tensors


def ignores_routing_weights(settings: Any) -> bool:
    keeps = settings.no_combine_keep_router_weight or settings.apply_router_weight_on_input
    return bool(settings.no_combine and not keeps)


def _describe_settings(settings: Any, device: torch.device) -> ExpertsConfig:
    _check_other_fields(settings, _CONFIG_FIELDS)
    if settings.top_k is None:
        raise Unsupported("it does not state its top_k")
    # On a GPU the runner scales as it sums. On a CPU the model's own code does, afterwards.
    scales = device.type == "cuda" and not settings.no_combine
    factor = settings.routed_scaling_factor
    return ExpertsConfig(
        top_k=settings.top_k,
        activation=_describe_activation(settings),
        weight_on_input=settings.apply_router_weight_on_input,
        scale=factor if scales and factor is not None else 1.0,
        combine=not settings.no_combine,
        dtype=settings.params_dtype,
    )


def describe_config(settings: Any, weights: Any, device: torch.device) -> ExpertsConfig:
    """Of the Triton runner, with its `TritonMoeQuantInfo`. Raises `Unsupported`."""
    _check_other_fields(weights, _WEIGHT_FIELDS)
    if settings.apply_router_weight_on_input and weights.b13 is not None:
        raise Unsupported("SGLang multiplies its first bias by the routing weight")
    return dataclasses.replace(
        _describe_settings(settings, device),
        interleaved=_is_interleaved(settings, weights),
        format=_describe_format(settings, weights),
    )


def _check_cutlass(config: ExpertsConfig, settings: Any) -> None:
    """That kernel is told of no setting but the scale, and ignores the others."""
    is_swiglu = config.activation == "silu" and settings.is_gated
    if not is_swiglu or config.weight_on_input or not config.combine:
        raise Unsupported("SGLang's kernel for its format computes only a plain, combined SwiGLU")


def describe_packed_config(layer: Any, weights: Weights, device: torch.device) -> ExpertsConfig:
    """Raises `Unsupported`."""
    settings = layer.moe_runner_config
    has_alpha = settings.gemm1_alpha is not None
    is_scaled = layer.should_fuse_routed_scaling_factor_in_topk
    # Only the method of gpt-oss's checkpoints has biases, and reorders the gate's rows for Marlin.
    is_as_gpt_oss = "_bias" in weights.suffixes
    is_interleaved = has_alpha and settings.gate_up_interleaved
    is_swiglu = settings.activation == "silu"
    refuse_any(
        {
            "it has biases": layer.with_bias and not is_as_gpt_oss,
            "SGLang multiplies its first bias by the routing weight": (
                is_as_gpt_oss and settings.apply_router_weight_on_input
            ),
            "SGLang's runners disagree on whether its gate is interleaved": (
                is_interleaved and is_swiglu != is_as_gpt_oss
            ),
            "its gate is interleaved": getattr(layer, "inference_moe_w13_interleaved", False),
            "SGLang's runners disagree on a gemm1_clamp_limit without gemm1_alpha": (
                settings.gemm1_clamp_limit is not None and not has_alpha
            ),
            "on a CPU, SGLang would apply its routed_scaling_factor twice": (
                is_scaled
                and device.type == "cpu"
                and settings.routed_scaling_factor not in (None, 1)
            ),
        }
    )
    config = _describe_settings(settings, device)
    if layer.runner_backend is None:
        _check_cutlass(config, settings)
    return dataclasses.replace(
        config,
        interleaved=is_interleaved and is_swiglu,
        format=weights.format,
        packed=True,
        scale=1.0 if is_scaled else config.scale,
    )
