"""Runs SGLang's `FusedMoE` layers on their own parameters.

Only the step between a layer's dispatch and its combine is replaced. Its parameters look as
SGLang's Triton runner wants them, so that runner can take any call that we cannot.
"""

import contextlib
import logging
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.runtime_context import get_exec, get_model, get_parallel
from sglang.srt.utils import use_intel_amx_backend
from torch import Tensor

from moe_mlir import _compressing
from moe_mlir._compiler import Options
from moe_mlir._config import ExpertsConfig
from moe_mlir._engine import (
    Report,
    Unsupported,
    check_support,
    name_tensors,
    read_compression,
    refuse_any,
)
from moe_mlir._experts import Experts
from moe_mlir._library import MoeError
from moe_mlir._mirrors import Mirrors
from moe_mlir._sglang_formula import describe_config, describe_tensors, ignores_routing_weights
from moe_mlir._tensors import name_dtype

_logger = logging.getLogger("moe_mlir")
#: The methods and schemes that give the runner their `get_triton_quant_info`, and do no more.
#: A subclass of one may compute something else.
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "W8A8FP8MoEMethod",
    "CompressedTensorsW8A8Fp8MoE",
)


def _check_layer(layer: Any) -> None:
    if not (dispatcher := get_moe_a2a_backend()).is_none():
        raise Unsupported(f"moe_mlir does not take tokens from the dispatcher {dispatcher.value}")
    if get_exec().kernel.enable_nvidia_megakernel:
        raise Unsupported("--enable-nvidia-megakernel runs the model without its layers")
    if type(layer) is not FusedMoE:
        raise Unsupported(f"its class {type(layer).__name__} has a formula of its own")
    method = type(layer.quant_method).__name__
    if method == "CompressedTensorsFusedMoEMethod":
        method = type(layer.scheme).__name__
    if method not in _METHODS:
        raise Unsupported(f"moe_mlir does not read the weights of {method}")
    if not layer.runner_backend.is_triton():
        raise Unsupported(
            f"it is set up for the runner {layer.runner_backend.value}; moe_mlir takes the place "
            "of --moe-runner-backend triton"
        )
    if use_intel_amx_backend(layer):
        raise Unsupported("SGLang has rearranged its weights for its own CPU kernels")


def _check_compression() -> None:
    settings, model = get_exec(), get_model()
    refuse_any(
        {
            "the memory saver would keep the plain weights too": (
                settings.features.enable_memory_saver
            ),
            "weights are offloaded": settings.offload.cpu_offload_gb > 0
            or settings.offload.offload_group_size > 0,
            "SGLang moves its experts": settings.moe.enable_eplb
            or get_parallel().dwdp_size > 1
            or settings.moe.elastic_ep_backend
            or settings.moe.enable_elastic_expert_backup,
            "its weights arrive after graphs are captured": (
                model.startup_weight_load_mode != "serial"
            ),
            "other processes share its weights": model.weight_cache_mode != "off"
            or model.remote_instance_weight_loader_start_seed_via_transfer_engine
            or model.load_format == "remote_instance",
        }
    )


class _Core:
    """Takes the place of one layer's `run_moe_core`."""

    def __init__(self, layer: Any, device: torch.device, options: Options) -> None:
        _check_layer(layer)
        settings = layer.moe_runner_config
        weights = layer.quant_method.get_triton_quant_info(layer)
        self.config = describe_config(settings, weights, device)
        tensors = describe_tensors(weights)
        check_support(tensors, self.config, device, options)
        self._ignores_weights = ignores_routing_weights(settings)
        self._layer = layer
        #: For the log.
        self.storage = "in place"
        self._mirrors: Mirrors | None = None
        outlines = _compressing.outline(tensors)
        if _compressing.is_candidate(self.config, device, options):
            try:
                _check_compression()
                self.config, self._mirrors = _compressing.compress(
                    layer, tensors, self.config, options
                )
                self.storage = "compressed"
            except Unsupported as reason:
                self.storage += f", as {reason}"
        self._experts = Experts(outlines, self.config, device=device, options=options)

    def _read(self) -> dict[str, Tensor]:
        """Afresh for every call, as updates and offloading replace parameters."""
        layer = self._layer
        if self._mirrors is None:
            return describe_tensors(layer.quant_method.get_triton_quant_info(layer))
        if not torch.compiler.is_compiling():
            self._mirrors.settle()
        biases = (getattr(layer, f"{matrix}_weight_bias", None) for matrix in ("w13", "w2"))
        return name_tensors("_bias", *biases) | self._mirrors.tensors

    def _fall_back(self, dispatched: Any) -> Any:
        with self._mirrors.show_plain() if self._mirrors else contextlib.nullcontext():
            return FusedMoE.run_moe_core(self._layer, dispatched)

    def _find_obstacle(self, dispatched: Any, tensors: dict[str, Tensor]) -> str | None:
        # The tokens themselves may then be uninitialised.
        if dispatched.hidden_states_pre_quant or dispatched.hidden_states_scale is not None:
            return "whose tokens are quantised already"
        if not TopKOutputChecker.format_is_standard(dispatched.topk_output):
            return "without ids and weights"
        if dispatched.hidden_states.dtype is not self.config.dtype:
            return "whose tokens are not of the layer's type"
        if dispatched.topk_output.topk_ids.shape[-1] != self.config.top_k:
            return "with another top_k than the layer's"
        if not self._experts.fits(tensors):
            return "on weights whose type, layout or device has changed"
        return None

    def __call__(self, dispatch_output: Any) -> Any:
        tokens, tensors = dispatch_output.hidden_states, self._read()
        if obstacle := self._find_obstacle(dispatch_output, tensors):
            # An idle rank's routing lacks the columns of fused shared experts.
            if len(tokens):
                _warn_once(obstacle)
            return self._fall_back(dispatch_output)
        routing = dispatch_output.topk_output
        weights = routing.topk_weights
        if self._ignores_weights:
            weights = torch.ones_like(weights)
        terms = () if self.config.combine else (self.config.top_k,)
        # SGLang's quickest all-reduce needs its input in this pool.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = tokens.new_empty((len(tokens), *terms, tokens.shape[-1]))
        self._experts(tokens, routing.topk_ids, weights, tensors=tensors, out=out)
        return StandardCombineInput(out)


_warned: set[str] = set()


def _warn_once(obstacle: str) -> None:
    if obstacle not in _warned:
        _warned.add(obstacle)
        _logger.warning("moe_mlir leaves calls %s to SGLang", obstacle)


def _summarise(config: ExpertsConfig, storage: str, options: Options) -> str:
    weights = config.format.codec if config.format else name_dtype(config.dtype)
    return f"{weights}, {storage}{', batch-invariant' if options.batch_invariant else ''}"


def take_over(model: torch.nn.Module, device_type: str) -> None:
    """Compiles for each layer that we support, and leaves the others untouched."""
    device = torch.device(device_type)
    options = Options(
        batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        compression=read_compression(),
    )
    adapted = {m.base_layer for m in model.modules() if isinstance(m, FusedMoEWithLoRA)}
    layers = {name: m for name, m in model.named_modules() if isinstance(m, FusedMoE)}
    report = Report("SGLang", _logger)
    if not layers:
        report.refuse("the whole model", "it has no FusedMoE layer")
    for name, layer in layers.items():
        if layer in adapted:
            report.refuse(name, "its experts take LoRA adapters")
            continue
        try:
            core = _Core(layer, device, options)
        except (Unsupported, MoeError) as obstacle:
            report.refuse(name, str(obstacle))
        else:
            layer.run_moe_core = core
            report.accept(name, _summarise(core.config, core.storage, options))
    if get_parallel().tp_rank == 0:
        report.write()
