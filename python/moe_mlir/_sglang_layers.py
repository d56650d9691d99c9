"""Runs SGLang's `FusedMoE` layers on their own parameters.

Only the step between a layer's dispatch and its combine is replaced. Where we take the place of the
Triton runner, the parameters look as it wants them, so it can take any call that we cannot.
"""

import abc
import contextlib
import functools
import logging
from collections.abc import Callable, Collection
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel
from sglang.srt.utils import use_intel_amx_backend
from torch import Tensor

from moe_mlir import _compressing, _sglang_packed
from moe_mlir._compiler import Options
from moe_mlir._config import ExpertsConfig
from moe_mlir._engine import (
    SWITCH,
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
from moe_mlir._sglang_formula import (
    describe_config,
    describe_packed_config,
    describe_tensors,
    ignores_routing_weights,
)
from moe_mlir._tensors import name_dtype

_logger = logging.getLogger("moe_mlir")
#: The methods and schemes that give the runner their `get_triton_quant_info`, and do no more.
#: A subclass of one may compute something else.
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "W8A8FP8MoEMethod",
    "CompressedTensorsW8A8Fp8MoE",
    "ModelOptFp8MoEMethod",
)
#: These read a checkpoint. Others hand over weights that are laid out for SGLang's kernels.
_PLAIN_LOAD_FORMATS = (
    *("auto", "pt", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("npcache", "mistral", "dummy"),
)


def _get_method(layer: Any) -> Any:
    """What knows the layer's format."""
    wrappers = "CompressedTensorsFusedMoEMethod", "GPTQMarlinMoEMethod", "AWQMoEMethod"
    return layer.scheme if type(layer.quant_method).__name__ in wrappers else layer.quant_method


def _get_triton_weights(layer: Any) -> Any:
    if type(layer.quant_method).__name__ != "ModelOptFp8MoEMethod":
        return layer.quant_method.get_triton_quant_info(layer)
    # That method makes one only as it runs.
    return TritonMoeQuantInfo(
        w13_weight=layer.w13_weight,
        w2_weight=layer.w2_weight,
        use_fp8_w8a8=True,
        w13_scale=layer.w13_weight_scale,
        w2_scale=layer.w2_weight_scale,
        a13_scale=layer.w13_input_scale,
        a2_scale=layer.w2_input_scale,
    )


def _check_layer(layer: Any, methods: Collection[str], runners: Collection[str]) -> None:
    if not (dispatcher := get_moe_a2a_backend()).is_none():
        raise Unsupported(f"moe_mlir does not take tokens from the dispatcher {dispatcher.value}")
    if get_exec().kernel.enable_nvidia_megakernel:
        raise Unsupported("--enable-nvidia-megakernel runs the model without its layers")
    if type(layer) is not FusedMoE:
        raise Unsupported(f"its class {type(layer).__name__} has a formula of its own")
    if (method := type(_get_method(layer)).__name__) not in methods:
        raise Unsupported(f"moe_mlir does not read the weights of {method}")
    if runners and layer.runner_backend.value not in runners:
        raise Unsupported(
            f"it is set up for the runner {layer.runner_backend.value}; moe_mlir takes the place "
            f"of --moe-runner-backend {' or '.join(runners)}"
        )
    if use_intel_amx_backend(layer):
        raise Unsupported("SGLang has rearranged its weights for its own CPU kernels")


def _check_mirrors() -> None:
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


class _Core(abc.ABC):
    """Takes the place of one layer's `run_moe_core`."""

    config: ExpertsConfig
    #: For the log: the weights, and how they are stored.
    description: str
    _experts: Experts

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._ignores_weights = ignores_routing_weights(layer.moe_runner_config)

    @abc.abstractmethod
    def _read(self) -> dict[str, Tensor]: ...

    @abc.abstractmethod
    def _fall_back(self, dispatched: Any, obstacle: str) -> Any: ...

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

    def _make_output(self, tokens: Tensor) -> Tensor:
        terms = () if self.config.combine else (self.config.top_k,)
        # SGLang's quickest all-reduce needs its input in this pool.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            return tokens.new_empty((len(tokens), *terms, tokens.shape[-1]))

    def __call__(self, dispatch_output: Any) -> Any:
        tokens, tensors = dispatch_output.hidden_states, self._read()
        if obstacle := self._find_obstacle(dispatch_output, tensors):
            return self._fall_back(dispatch_output, obstacle)
        routing = dispatch_output.topk_output
        weights = routing.topk_weights
        if self._ignores_weights:
            weights = torch.ones_like(weights)
        out = self._make_output(tokens)
        self._experts(tokens, routing.topk_ids, weights, tensors=tensors, out=out)
        return StandardCombineInput(out)


class _TritonCore(_Core):
    def __init__(self, layer: Any, device: torch.device, options: Options) -> None:
        super().__init__(layer)
        _check_layer(layer, _METHODS, ["triton"])
        settings = layer.moe_runner_config
        weights = _get_triton_weights(layer)
        self.config = describe_config(settings, weights, device)
        tensors = describe_tensors(weights)
        check_support(tensors, self.config, device, options)
        storage = "in place"
        self._mirrors: Mirrors | None = None
        outlines = _compressing.outline(tensors)
        if _compressing.is_candidate(self.config, device, options):
            try:
                _check_mirrors()
                self.config, self._mirrors = _compressing.compress(
                    layer, tensors, self.config, options
                )
                storage = "compressed"
            except Unsupported as reason:
                storage += f", as {reason}"
        self._experts = Experts(outlines, self.config, device=device, options=options)
        format = self.config.format
        self.description = f"{format.codec if format else name_dtype(self.config.dtype)}, {storage}"

    def _read(self) -> dict[str, Tensor]:
        """Afresh for every call, as updates and offloading replace parameters."""
        layer = self._layer
        if self._mirrors is None:
            return describe_tensors(_get_triton_weights(layer))
        if not torch.compiler.is_compiling():
            self._mirrors.settle()
        biases = (getattr(layer, f"{matrix}_weight_bias", None) for matrix in ("w13", "w2"))
        return name_tensors("_bias", *biases) | self._mirrors.tensors

    def _fall_back(self, dispatched: Any, obstacle: str) -> Any:
        # An idle rank's routing lacks the columns of fused shared experts.
        if len(dispatched.hidden_states):
            _warn_once(obstacle)
        with self._mirrors.show_plain() if self._mirrors else contextlib.nullcontext():
            return FusedMoE.run_moe_core(self._layer, dispatched)


class _PackedCore(_Core):
    """Made before SGLang has rearranged the weights, so its kernel can take no call."""

    def __init__(self, layer: Any, options: Options) -> None:
        super().__init__(layer)
        method = _get_method(layer)
        find_weights, runners = _sglang_packed.METHODS[type(method).__name__]
        _check_layer(layer, _sglang_packed.METHODS, runners)
        _check_mirrors()
        load_format = get_model().load_format
        refuse_any(
            {
                "LoRA is enabled": get_lora().enable_lora or get_lora().lora_paths,
                f"the load format is {load_format}": load_format not in _PLAIN_LOAD_FORMATS,
            }
        )
        self._weights = weights = find_weights(method, layer)
        tensors = weights.read(layer)
        device = tensors["down"].device
        self.config = describe_packed_config(layer, weights, device)
        check_support(tensors, self.config, device, options)
        self._experts = Experts(tensors, self.config, options=options)
        self._mirrors = _sglang_packed.pack(layer, weights, self._experts)
        keys = weights.name_parameters()
        self._biases = [keys[name] for name in tensors if name.endswith("_bias")]
        self.description = f"{weights.label}, packed"

    def _read(self) -> dict[str, Tensor]:
        if not torch.compiler.is_compiling():
            self._mirrors.settle()
        biases = {key: getattr(self._layer, key) for key in self._biases}
        return self._weights.view(biases) | self._mirrors.tensors

    def _fall_back(self, dispatched: Any, obstacle: str) -> Any:
        tokens = dispatched.hidden_states
        if len(tokens):
            raise MoeError(
                f"moe_mlir has packed {self._layer.layer_name}, and takes no call {obstacle}; "
                f"start SGLang without {SWITCH}"
            )
        return StandardCombineInput(self._make_output(tokens))


_warned: set[str] = set()


def _warn_once(obstacle: str) -> None:
    if obstacle not in _warned:
        _warned.add(obstacle)
        _logger.warning("moe_mlir leaves calls %s to SGLang", obstacle)


def _choose_options() -> Options:
    return Options(
        batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        compression=read_compression(),
    )


def _pack_or_process(process: Callable[[Any], None], layer: Any) -> None:
    """After every load. `layer.moe_mlir` is then our core, or why the layer has none."""
    if not hasattr(layer, "moe_mlir"):
        try:
            layer.moe_mlir = _PackedCore(layer, _choose_options())
        except (Unsupported, MoeError) as obstacle:
            layer.moe_mlir = str(obstacle)
        else:
            layer.run_moe_core = layer.moe_mlir
    if isinstance(layer.moe_mlir, str):
        process(layer)


def watch_loading(layer: Any) -> None:
    """A layer that we pack has to be taken as it is loaded, before its weights are rearranged."""
    if type(_get_method(layer)).__name__ in _sglang_packed.METHODS:
        method = layer.quant_method
        process = method.process_weights_after_loading
        method.process_weights_after_loading = functools.partial(_pack_or_process, process)


def _find_core(layer: Any, device: torch.device, options: Options) -> _Core:
    outcome: _Core | str | None = getattr(layer, "moe_mlir", None)
    if isinstance(outcome, str):
        raise Unsupported(outcome)
    return outcome or _TritonCore(layer, device, options)


def take_over(model: torch.nn.Module, device_type: str) -> None:
    """Compiles for each layer that we support, and leaves the others untouched."""
    device, options = torch.device(device_type), _choose_options()
    invariant = ", batch-invariant" if options.batch_invariant else ""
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
            core = _find_core(layer, device, options)
        except (Unsupported, MoeError) as obstacle:
            report.refuse(name, str(obstacle))
        else:
            layer.run_moe_core = core
            report.accept(name, core.description + invariant)
    if get_parallel().tp_rank == 0:
        report.write()
