"""Blocks that our own `Layer` shards over a group. It packs their weights, which are then freed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_mlir._blocks import get_stock_class, name_tensors, returns_pair
from moe_mlir._compiler import Json, Options
from moe_mlir._layer import Device, Group, Layer
from moe_mlir._library import MoeError

NO_ROUTER_LOGITS = "blocks that a group shards give no router logits; unset output_router_logits"
_FREED = "moe_mlir has packed its weights and freed the originals"
#: What a module calls around its own forward.
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def _refuse_loading(_: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: object) -> None:
    """Without `strict`, torch would skip these weights and say nothing."""
    for name in state_dict:
        if name.startswith(prefix):
            raise MoeError(f"cannot load '{name}': {_FREED}. Load the model again")


class ShardedBlock(nn.Module):
    def __init__(self, layer: Layer, original: nn.Module, device: "Device") -> None:
        super().__init__()
        self.layer = layer
        self._dtype = getattr(torch, layer.inputs[0].dtype)
        self._returns_pair = returns_pair(get_stock_class(original))
        is_trained = any(weight.requires_grad for weight in original.parameters())
        empty = torch.empty(0, dtype=self._dtype, device=torch.device(device))
        #: Users say through it whether the experts are trained.
        self.packed_experts = nn.Parameter(empty, requires_grad=is_trained)
        self.register_load_state_dict_pre_hook(_refuse_loading)
        # The same tables, so that the hooks' handles still remove them.
        for table in _HOOK_TABLES:
            setattr(self, table, getattr(original, table))

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None) -> Any:
        # Under autocast a norm gives f32, whatever the weights are.
        inputs = [hidden_states.to(self._dtype)]
        if torch.is_grad_enabled() and self.packed_experts.requires_grad:
            # So a backward pass reaches the layer's refusal.
            inputs[0] = inputs[0] + self.packed_experts.sum().to(inputs[0])
        if len(self.layer.inputs) > 1:
            if input_ids is None:
                raise ValueError("this layer chooses experts by token, so it needs input_ids")
            inputs.append(input_ids)
        output = self.layer(*inputs).to(hidden_states.dtype)
        return (output, None) if self._returns_pair else output

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise MoeError(
            f"cannot save '{prefix.rstrip('.')}': {_FREED}. Load the model again without a group"
        )


@contextlib.contextmanager
def _on_host(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Makes room on the GPU, so that it never holds the weights twice."""
    if device.type == "cuda":
        module.cpu()
        torch.cuda.empty_cache()
    try:
        yield
    except BaseException:
        module.to(device)
        raise


def shard_block(
    block: nn.Module,
    name: str,
    number: int,
    config: Json,
    *,
    device: "Device | None",
    group: Group,
    options: Options | None,
) -> ShardedBlock:
    weight = max(block.experts.parameters(), key=Tensor.numel)
    home, dtype = weight.device, weight.dtype
    target = home if device is None else device
    with _on_host(block, home):
        tensors = block.state_dict(prefix=f"{name_tensors(name, number)}.")
        layer = Layer.from_state_dict(
            config, tensors, number, dtype=dtype, device=target, group=group, options=options
        )
    return ShardedBlock(layer, block, target)


def has_sharded_blocks(module: nn.Module) -> bool:
    return any(isinstance(inner, ShardedBlock) for inner in module.modules())


def _refuse_router_logits(model: Any, args: object, kwargs: dict[str, Any]) -> None:
    is_wanted = kwargs.get("output_router_logits")
    if is_wanted is None:
        is_wanted = getattr(model.config, "output_router_logits", False)
    if is_wanted:
        raise MoeError(NO_ROUTER_LOGITS)


def guard_router_logits(model: nn.Module) -> None:
    """The model would otherwise fail on an empty tuple of logits."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and has_sharded_blocks(module):
            module.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
