"""Experts that hold the stacked tensors of a quantised checkpoint, in place of floats."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe_mlir._compiler import Options
from moe_mlir._config import ExpertsConfig, Format
from moe_mlir._decoding import decode
from moe_mlir._hf_experts import NAME, ExpertsSite, check_support, trace_activation
from moe_mlir._hf_packed import PackedExperts, PackedState
from moe_mlir._hf_patches import has_hooks, set_class
from moe_mlir._hf_site import Source, is_observed, needs_gradients
from moe_mlir._hf_watch import PARAMETRIZATIONS, STATE
from moe_mlir._layer import Device
from moe_mlir._library import MoeError

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Layout:
    #: The class that transformers has for these experts.
    kind: Any
    #: By the names that `Experts` has for them, its matrices of floats and their shapes.
    floats: dict[str, tuple[str, torch.Size]]
    format: Format
    sources: tuple[Source, ...]
    is_packed: bool

    def read(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: parameters[attribute].mT if is_transposed else parameters[attribute]
            for name, _, attribute, is_transposed in self.sources
        }


def describe_quantised(experts: nn.Module, layout: Layout) -> ExpertsConfig:
    """All but what a call decides."""
    floats = {name: torch.empty(shape, device="meta") for name, shape in layout.floats.values()}
    return ExpertsConfig(
        top_k=1,
        activation=trace_activation(_imitate(experts, layout, floats)),
        packed=layout.is_packed,
        format=layout.format,
    )


def _imitate(experts: nn.Module, layout: Layout, floats: dict[str, Tensor]) -> Any:
    """The module that transformers would have."""
    imitation = object.__new__(layout.kind)
    vars(imitation).update(vars(experts), _parameters=floats)
    return imitation


class QuantisedExperts(nn.Module, abc.ABC):
    """Whenever transformers' code must run, it gets floats that last only for that call."""

    _moe_mlir_layout: Layout

    def describe(self) -> ExpertsConfig:
        return describe_quantised(self, self._moe_mlir_layout)

    @abc.abstractmethod
    def _run_kernel(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor: ...

    def run_floats(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        layout = self._moe_mlir_layout
        # accelerate may have taken them away by the time of the backward pass.
        kept = dict(self._parameters)

        def run(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            with torch.no_grad(), torch._C._DisableFuncTorch():
                tensors = layout.read(kept | self._unpack())
                floats = {}
                for ours, (theirs, shape) in layout.floats.items():
                    count = 2 if theirs == "gate_up_proj" else 1
                    floats[theirs] = decode(
                        tensors, ours, layout.format, shape, count, tokens.dtype
                    )
            is_ours = self.config._experts_implementation == NAME
            function = ALL_EXPERTS_FUNCTIONS["grouped_mm"] if is_ours else layout.kind.forward
            return function(_imitate(self, layout, floats), tokens, ids, weights)

        if needs_gradients((tokens, weights)) and not is_observed():
            # Or the graph would keep the floats of every layer.
            return checkpoint(run, tokens, ids, weights, use_reentrant=False)
        return run(tokens, ids, weights)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if PARAMETRIZATIONS in self._modules:
            raise MoeError(
                "quantised experts take no adapter; load the model with dequantize=True in its "
                "quantisation config"
            )
        is_ours = self.config._experts_implementation == NAME
        run = self._run_kernel if is_ours else self.run_floats
        return run(hidden_states, top_k_index, top_k_weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Values and scales must keep their types when the model changes its own, so `fn` is
        shown them as integers."""
        if recurse:
            for child in self.children():
                child._apply(fn)
        return super()._apply(lambda t: fn(t.view(_INTEGERS[t.itemsize])).view(t.dtype), False)


class _Site(ExpertsSite):
    def _inspect(self, root: Any) -> tuple[tuple[Source, ...], ExpertsConfig]:
        return root._moe_mlir_layout.sources, root.describe()

    def _find_fallback(self, experts: nn.Module) -> Callable[..., Tensor]:
        return QuantisedExperts.run_floats


class ByteExperts(QuantisedExperts):
    """Of fp8 or int8, which are read in place."""

    def use(self, options: Options | None) -> None:
        setattr(self, STATE, _Site(self, options))

    def _unpack(self) -> dict[str, Tensor]:
        return {}

    def _run_kernel(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._moe_mlir.run(self, tokens, ids, weights)


class WordExperts(QuantisedExperts, PackedExperts):
    """Of integers that share an int32, which are packed."""

    def _view(self, name: str, tensor: Tensor) -> Tensor:
        sources = self._moe_mlir_layout.sources
        return tensor.mT if any(s.name == name and s.is_transposed for s in sources) else tensor

    def _run_kernel(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        is_hooked = any(map(has_hooks, self._modules.values()))
        if is_hooked or needs_gradients((tokens, weights)) or is_observed():
            return self.run_floats(tokens, ids, weights)
        return PackedExperts.forward(self, tokens, ids, weights)


def check_quantised(experts: Any, device: "Device | None", options: Options | None) -> None:
    tensors = experts._moe_mlir_layout.read(experts._parameters)
    check_support(experts, tensors, experts.describe(), device, options)


def make_quantised(experts: nn.Module, layout: Layout, parameters: dict[str, Tensor]) -> None:
    for name, _ in layout.floats.values():
        delattr(experts, name)
    for name, tensor in parameters.items():
        setattr(experts, name, nn.Parameter(tensor, requires_grad=False))
    experts._moe_mlir_layout = layout
    if layout.is_packed:
        set_class(experts, WordExperts)
        setattr(experts, STATE, PackedState({s.name: s.attribute for s in layout.sources}, None))
    else:
        set_class(experts, ByteExperts)
        experts.use(None)
