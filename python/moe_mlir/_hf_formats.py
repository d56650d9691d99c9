"""The two forms in which transformers has experts of 4 bits: gpt-oss's, and DeepSeek V4's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import Mxfp4Config
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts, mlp_forward
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from moe_mlir._compiler import Options
from moe_mlir._config import ClampedSwiglu, ExpertsConfig, Format
from moe_mlir._hf_experts import check_support, describe_fp8, list_sources, trace_activation
from moe_mlir._hf_packed import PackedExperts, PackedState, view_as_bytes
from moe_mlir._hf_patches import find_forward, set_class
from moe_mlir._hf_watch import STATE
from moe_mlir._layer import Device
from moe_mlir._library import MoeError

#: The values that share an exponent, and the bytes that hold them.
_BLOCK, _BLOCK_BYTES = 32, 16
_FORMAT = Format(codec="e2m1", block=(1, _BLOCK))
_MXFP4_NAMES = {
    f"{matrix}{ours}": f"{matrix}_proj{theirs}"
    for matrix in ("gate_up", "down")
    for ours, theirs in (("", "_blocks"), ("_scales", "_scales"), ("_bias", "_bias"))
}


class Mxfp4Experts(PackedExperts):
    def describe(self) -> ExpertsConfig:
        return ExpertsConfig(
            top_k=1,
            activation=ClampedSwiglu(self.limit, alpha=self.alpha, beta=1.0),
            interleaved=True,
            packed=True,
            format=_FORMAT,
        )


class DeepseekFp4Experts(PackedExperts):
    _apply_gate = FP8Experts._apply_gate

    def describe(self) -> ExpertsConfig:
        format = dataclasses.replace(describe_fp8(self), codec=_FORMAT.codec, block=_FORMAT.block)
        return ExpertsConfig(top_k=1, activation=trace_activation(self), packed=True, format=format)


def has_4_bits(module: Any) -> bool:
    return isinstance(module, (PackedExperts, Mxfp4GptOssExperts)) or (
        isinstance(module, FP8Experts) and module.down_proj.dtype is torch.int8
    )


def _make_mxfp4(experts: Any, find: Callable[[str, torch.Size], Tensor]) -> None:
    """`find` gives the tensor that a checkpoint has under a name, with a shape."""
    for matrix, shape in _list_mxfp4_scales(experts).items():
        for name, size in (("blocks", (*shape, _BLOCK_BYTES)), ("scales", shape)):
            tensor = find(f"{matrix}_{name}", torch.Size(size))
            setattr(experts, f"{matrix}_{name}", nn.Parameter(tensor, requires_grad=False))
        delattr(experts, matrix)
        vars(experts).pop(f"{matrix}_precision_config", None)
        getattr(experts, f"{matrix}_bias").requires_grad_(False)
    set_class(experts, Mxfp4Experts)
    setattr(experts, STATE, PackedState(_MXFP4_NAMES, None))


def _list_mxfp4_scales(experts: Any) -> dict[str, tuple[int, int, int]]:
    count, hidden, width = experts.num_experts, experts.hidden_size, experts.intermediate_size
    return {
        "gate_up_proj": (count, 2 * width, hidden // _BLOCK),
        "down_proj": (count, hidden, width // _BLOCK),
    }


def _unswizzle(experts: Any, name: str, shape: torch.Size) -> Tensor:
    """Out of the layout of Triton's kernels, by the call that `save_pretrained` makes."""
    matrix, _, kind = name.rpartition("_")
    scales = getattr(experts, f"{matrix}_precision_config").weight_scale
    storage = (scales if kind == "scales" else getattr(experts, matrix)).storage
    rows = storage.layout.unswizzle_data(storage.data).mT
    # Some layouts pad the rows and the columns.
    return rows[:, : shape[1], : shape[2:].numel()].reshape(shape).contiguous()


def check_4_bits(experts: Any, device: "Device | None", options: Options | None) -> None:
    """Raises if `take_4_bits` would give experts that cannot run. Changes nothing."""
    if isinstance(experts, PackedExperts):
        return
    if any(isinstance(parameter, DTensor) for parameter in experts.parameters()):
        raise MoeError("experts of 4 bits are packed, so transformers cannot shard them")
    if isinstance(experts, Mxfp4GptOssExperts):
        if experts.down_proj_precision_config is None:
            raise MoeError("their MXFP4 weights are offloaded, or were never loaded")
        tensors = {}
        for matrix, (count, rows, blocks) in _list_mxfp4_scales(experts).items():
            ours = matrix.removesuffix("_proj")
            tensors[f"{ours}_bias"] = getattr(experts, f"{matrix}_bias")
            for name, size in ((ours, blocks * _BLOCK_BYTES), (f"{ours}_scales", blocks)):
                tensors[name] = torch.empty(count, rows, size, dtype=torch.uint8, device="meta")
        config = Mxfp4Experts.describe(experts)
    else:
        sources = list_sources(experts)
        tensors = {s.name: view_as_bytes(getattr(experts, s.attribute)) for s in sources}
        config = DeepseekFp4Experts.describe(experts)
    check_support(experts, tensors, config, device, options)


def take_4_bits(experts: Any, block: nn.Module, options: Options | None) -> None:
    if isinstance(experts, Mxfp4GptOssExperts):
        _make_mxfp4(experts, lambda name, shape: _unswizzle(experts, name, shape))
        # The forward that transformers gives the block routes for Triton's kernels.
        if getattr(find_forward(block), "__func__", None) is mlp_forward:
            set_class(block, type(block))
    elif isinstance(experts, FP8Experts):
        names = {source.name: source.attribute for source in list_sources(experts)}
        set_class(experts, DeepseekFp4Experts)
        setattr(experts, STATE, PackedState(names, None))
    if options is not None:
        experts._restore()
        getattr(experts, STATE).options = options


class Mxfp4Loader(HfQuantizer):
    """Loads the checkpoint's own tensors. transformers would expand them to bf16, unless it has a
    GPU and can fetch kernels from the Hub."""

    requires_calibration = True
    quantization_config: Mxfp4Config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: object) -> None:
        floats = self.quantization_config.modules_to_not_convert
        for name, module in model.named_modules():
            if isinstance(module, GptOssExperts) and should_convert_module(name, floats):
                _make_mxfp4(module, lambda _, s: torch.empty(s, dtype=torch.uint8, device="meta"))

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
