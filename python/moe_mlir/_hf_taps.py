"""Hooks that see the tokens and the choices of a transformers model's MoE layers."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_mlir._hf_patches import strip_adapters
from moe_mlir._hf_sharded import has_sharded_blocks
from moe_mlir._library import MoeError

#: The stack, the layer's number and its block. Gemma's decoder layers hold the experts themselves.
_OWNER_NAME = re.compile(r"((?:.*\.)?layers)\.([0-9]+)(\.\w+)?")


class Tap:
    """Keeps what one MoE layer has been given in the last forward, padding included."""

    def __init__(self, name: str, owner: Any, is_block: bool) -> None:
        self.name = name
        self.is_hash = bool(getattr(owner, "is_hash", False))
        self.num_experts = 0
        self._owner = owner
        self._entry: nn.Module = owner if is_block else owner.router
        self._inputs: list[dict[str, Tensor]] = []
        self._ids: list[Tensor] = []
        self._num_choices = 0
        self._awaits_logits = False

    @contextlib.contextmanager
    def attach(self) -> Iterator[None]:
        """A replaced block with a hook inside it runs transformers' router, whose choices show."""
        with (
            self._entry.register_forward_pre_hook(self._see_tokens, with_kwargs=True),
            self._owner.experts.register_forward_pre_hook(self._see_choices),
            self._owner.register_forward_hook(self._see_output),
        ):
            yield

    def _see_tokens(self, entry: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = inspect.signature(entry.forward).bind(*args, **kwargs).arguments
        inputs = {"hidden_states": args[0] if args else kwargs["hidden_states"]}
        if (states := given.get("prev_router_hidden_states")) is not None:
            inputs["router_states"] = states
        # The model may go on to write into them.
        self._inputs.append({k: v.flatten(0, -2).to("cpu", copy=True) for k, v in inputs.items()})

    def _keep(self, ids: Tensor, num_experts: int, num_without_weights: int = 0) -> None:
        self._ids.append(ids.flatten(0, -2).cpu())
        self.num_experts = num_experts
        self._num_choices = num_experts + num_without_weights

    def _see_choices(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        experts = strip_adapters(module)
        routing = args[1] if len(args) > 1 else None
        if not isinstance(routing, Tensor):
            self._awaits_logits = True
        elif routing.is_floating_point():
            # Aria's experts take the logits, and choose for themselves.
            self._keep(experts.route_tokens_to_experts(routing)[0], routing.shape[-1])
        elif hasattr(experts, "identity_expert"):
            self._keep(routing, experts.num_routed_experts, experts.zero_expert_num)
        elif hasattr(getattr(self._owner, "gate", None), "num_router_classes"):
            # ZAYA passes on the choice to skip the experts as expert 0, with a weight of 0.
            skips = (routing == 0) & (args[2] == 0)
            self._keep(routing.masked_fill(skips, experts.num_experts), experts.num_experts, 1)
        else:
            self._keep(routing, experts.num_experts)

    def _see_output(self, block: Any, args: object, output: Any) -> None:
        """Llama 4, and gpt-oss on Triton, give their experts no ids, but return the logits."""
        if self._awaits_logits and isinstance(output, tuple):
            logits = output[1]
            self._keep(torch.topk(logits, strip_adapters(block.router).top_k)[1], logits.shape[-1])
        self._awaits_logits = False

    def take(self, num_tokens: int) -> tuple[dict[str, Tensor], Tensor]:
        """The inputs and the ids of a forward, with a row for each token.

        An id from `num_experts` on is a choice without weights, such as an identity expert.
        """
        inputs, ids, self._inputs, self._ids = self._inputs, self._ids, [], []
        if len(inputs) != 1:
            raise MoeError(f"expected '{self.name}' to run once for a batch, found {len(inputs)}")
        if len(ids) != 1:
            raise MoeError(
                f"cannot record '{self.name}': it does not give all choices to its experts in one "
                "call, as transformers' own blocks do"
            )
        if not len(inputs[0]["hidden_states"]) == len(ids[0]) == num_tokens:
            raise MoeError(
                f"cannot tell the padding in '{self.name}': it has routed {len(ids[0])} tokens for "
                f"a batch of {num_tokens}"
            )
        if ids[0].min() < 0 or ids[0].max() >= self._num_choices:
            raise MoeError(
                f"cannot record '{self.name}': it makes choices outside its {self.num_experts} "
                "experts"
            )
        return inputs[0], ids[0]


def find_taps(model: Any) -> dict[int, Tap]:
    """By layer. A model's first stack with experts reads the text; any other reads its results."""
    if has_sharded_blocks(model) or any(isinstance(p, DTensor) for p in model.parameters()):
        raise MoeError("cannot record a sharded model; load it again in one process")
    stacks: dict[str, dict[int, Tap]] = {}
    for name, module in model.named_modules():
        match = _OWNER_NAME.fullmatch(name)
        has_experts = isinstance(getattr(module, "experts", None), nn.Module)
        # JetMoE's attention has experts too.
        if match and has_experts and "Attention" not in type(module).__name__:
            tap = Tap(name, module, is_block=bool(match[3]))
            stacks.setdefault(match[1], {})[int(match[2])] = tap
    if not stacks:
        raise MoeError(f"this {type(model).__name__} has no MoE layer to record")
    return next(iter(stacks.values()))
