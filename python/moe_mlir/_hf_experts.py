"""The experts implementation `moe_mlir`, which reads floats and fp8 in place."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe_mlir._compiler import Json, Options
from moe_mlir._config import ExpertsConfig, Format
from moe_mlir._experts import Experts
from moe_mlir._gates import trace
from moe_mlir._hf_patches import find_forward, has_hooks
from moe_mlir._hf_site import Site, Source, Survey, read_tensors, warn_of_fallback
from moe_mlir._hf_watch import PARAMETRIZATIONS, STATE, Watch
from moe_mlir._layer import Device
from moe_mlir._library import MoeError

NAME = "moe_mlir"
#: How many inputs of a GEMM may share a scale.
_INPUT_GROUPS = range(32, 1025, 32)


def uses_interface(module: nn.Module) -> bool:
    """Whether it asks its configuration for an experts implementation."""
    return "is_concatenated" in vars(module)


def watch_experts(experts: nn.Module) -> Watch:
    names = experts.named_modules()
    return Watch(
        experts, [m for name, m in names if name and not name.startswith(PARAMETRIZATIONS)]
    )


def trace_activation(experts: Any) -> Json:
    # accelerate hooks the activation too, and the tracer would not know its moves.
    bare = object.__new__(type(experts))
    vars(bare).update(vars(experts))
    if isinstance(activation := getattr(experts, "act_fn", None), nn.Module):
        vars(bare)["act_fn"] = find_forward(activation)
    function = bare._apply_gate if experts.has_gate else bare.act_fn
    width = experts.down_proj.shape[1 if experts.is_transposed else 2]
    return trace(function, 2 if experts.has_gate else 1, width, not experts.is_concatenated)


def list_sources(experts: Any) -> tuple[Source, ...]:
    names = {"gate_up": "gate_up_proj" if experts.has_gate else "up_proj", "down": "down_proj"}
    sources = [Source(ours, 0, theirs, experts.is_transposed) for ours, theirs in names.items()]
    for ours, theirs in names.items():
        if experts.has_bias:
            sources.append(Source(f"{ours}_bias", 0, f"{theirs}_bias"))
        if hasattr(experts, f"{theirs}_scale_inv"):
            sources.append(Source(f"{ours}_scales", 0, f"{theirs}_scale_inv"))
        if getattr(experts, "activation_scheme", None) == "static":
            sources.append(Source(f"{ours}_input_scales", 0, f"{ours}_proj_activation_scale"))
    own = {name for name, t in {**experts._parameters, **experts._buffers}.items() if t is not None}
    if unread := own - {source.attribute for source in sources}:
        raise MoeError(f"no kernel reads their {', '.join(sorted(unread))}")
    return tuple(sources)


def describe_fp8(experts: Any) -> Format:
    """With the rule by which a checkpoint's activations are quantised."""
    rows, columns = experts.block_size or (0, 0)
    weights = Format(codec="e4m3", block=(rows, columns))
    if experts.activation_scheme == "static" or not columns:
        return dataclasses.replace(weights, inputs="e4m3")
    groups = [group for group in _INPUT_GROUPS if columns % group == 0]
    if not groups:
        return weights
    is_rounded = experts.down_proj_scale_inv.dtype is torch.float8_e8m0fnu
    return dataclasses.replace(
        weights, inputs="e4m3", input_group=groups[-1], power_of_two=is_rounded
    )


def _describe(experts: Any) -> ExpertsConfig:
    """All but what a call decides."""
    return ExpertsConfig(
        top_k=1,
        activation=trace_activation(experts),
        interleaved=not experts.is_concatenated,
        format=describe_fp8(experts) if isinstance(experts, FP8Experts) else None,
    )


def fit_to_call(config: ExpertsConfig, kinds: tuple[Any, ...]) -> ExpertsConfig:
    dtype, ids_dtype, routing_dtype, top_k = kinds
    return dataclasses.replace(
        config,
        top_k=top_k,
        dtype=dtype if config.format else None,
        ids_dtype=ids_dtype,
        routing_dtype=routing_dtype,
    )


def check_support(
    experts: nn.Module,
    tensors: dict[str, Tensor],
    config: ExpertsConfig,
    device: "Device | None",
    options: Options | None,
) -> None:
    if device is None:
        # Where offloaded weights will run is not known before they do.
        parameter = next(experts.parameters())
        device = "cpu" if parameter.is_meta else parameter.device
    why = Experts.find_obstacle(
        tensors, config, device=device, options=options, needs_tensor_cores=False
    )
    if why:
        raise MoeError(why)


def check_experts(experts: nn.Module, device: "Device | None", options: Options | None) -> None:
    """Raises if no call of theirs could be ours."""
    # DeepSpeed's ZeRO-3 leaves them empty between calls.
    if not experts.down_proj.numel():
        return
    tensors = read_tensors([experts], list_sources(experts))
    tensors = {n: t.to_local() if isinstance(t, DTensor) else t for n, t in tensors.items()}
    check_support(experts, tensors, _describe(experts), device, options)


class ExpertsSite(Site):
    def __init__(self, experts: Any, options: Options | None = None) -> None:
        last: ExpertsSite | None = vars(experts).get(STATE)
        super().__init__(last.options if last and options is None else options)
        chosen = experts.config._experts_implementation
        if last and chosen == NAME:
            chosen = last.fallback
        elif chosen in (NAME, None):
            # transformers' default has no static scales for activations.
            is_static = getattr(experts, "activation_scheme", None) == "static"
            chosen = "eager" if is_static else "grouped_mm"
        #: The implementation that runs whenever ours cannot.
        self.fallback: str = chosen

    def _inspect(self, root: nn.Module) -> tuple[tuple[Source, ...], ExpertsConfig]:
        return list_sources(root), _describe(root)

    def _make_survey(self, root: nn.Module) -> Survey:
        watch = watch_experts(root)
        if any(map(has_hooks, watch.inner)):
            return Survey(watch)
        try:
            return Survey(watch, *self._inspect(root))
        except MoeError as error:
            warn_of_fallback(root, error)
            return Survey(watch)

    def _compile(self, survey: Survey, tensors: dict[str, Tensor], kinds: Any) -> Experts:
        return Experts(tensors, fit_to_call(survey.facts, kinds), options=self.options)

    def _find_fallback(self, experts: nn.Module) -> Callable[..., Tensor]:
        function: Callable[..., Tensor]
        if self.fallback == "eager":
            function = inspect.unwrap(type(experts).forward)
        elif isinstance(experts, FP8Experts):
            function = ALL_FP8_EXPERTS_FUNCTIONS[self.fallback]
        else:
            function = ALL_EXPERTS_FUNCTIONS[self.fallback]
        return function

    def run(self, experts: nn.Module, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        survey = self._find_survey(experts, (tokens, weights))
        if survey is not None:
            kinds = tokens.dtype, ids.dtype, weights.dtype, ids.shape[-1]
            output = self._run_kernel(experts, survey, (tokens, ids, weights), kinds)
            if output is not None:
                return output
        return self._find_fallback(experts)(experts, tokens, ids, weights)


def _run_experts(
    self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    site: ExpertsSite | None = getattr(self, STATE, None)
    if site is None:
        site = ExpertsSite(self)
        setattr(self, STATE, site)
    return site.run(self, hidden_states, top_k_index, top_k_weights)


# Here, so that a process which only unpickles a model knows the name too.
ALL_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
