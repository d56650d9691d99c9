"""Where the plug-in enters vLLM: after it builds an MoE layer or loads a model, and before a step.

Its registry of replacements goes by a class's exact name, and so would miss subclasses.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import meta

from moe_mlir._engine import SWITCH, Report, Unsupported, is_enabled
from moe_mlir._mirrors import settle_all
from moe_mlir._vllm_layer import Layer
from moe_mlir._vllm_method import take_over

#: vLLM shows only what is logged under its own name.
_logger = init_logger("vllm.moe_mlir")
#: One loader may call another.
_reported: weakref.WeakSet[Any] = weakref.WeakSet()


def _forward(runner: Any, layer: Layer, *args: Any, **kwargs: Any) -> Any:
    if layer.gate is None:
        return type(runner)._forward_impl(runner, *args, **kwargs)
    # vLLM runs any gate that it finds. Outside this call, models need to find it.
    runner._modules["gate"] = None
    try:
        return type(runner)._forward_impl(runner, *args, **kwargs)
    finally:
        runner._modules["gate"] = layer.gate


def _list_expert_weights(runner: Any) -> list[torch.Tensor]:
    layer: Layer = runner.moe_mlir
    return layer.list_expert_rows(type(runner).get_expert_weights(runner))


def _adopt(runner: Any, _: None) -> None:
    try:
        layer = Layer(get_current_vllm_config(), runner)
    except Unsupported as reason:
        runner.moe_mlir = str(reason)
        return
    runner.moe_mlir = layer
    _watch_steps()
    take_over(runner.routed_experts.quant_method, layer)
    runner._forward_impl = functools.partial(_forward, runner, layer)
    runner.get_expert_weights = functools.partial(_list_expert_weights, runner)
    # On a CPU, vLLM would let torch.compile trace through the layer.
    ops, has_shared = torch.ops.vllm, runner.shared_experts is not None
    runner._forward_entry = ops.moe_forward_shared if has_shared else ops.moe_forward


def _report(_: Any, model: Any) -> None:
    if model in _reported or get_tensor_model_parallel_rank():
        return
    _reported.add(model)
    report = Report("vLLM", _logger)
    runners = [module for module in model.modules() if isinstance(module, MoERunner)]
    for runner in runners:
        if isinstance(runner.moe_mlir, Layer):
            report.accept(runner.layer_name, runner.moe_mlir.description)
        else:
            report.refuse(runner.layer_name, runner.moe_mlir)
    report.write()
    if not runners:
        _logger.info("moe_mlir finds none of vLLM's MoE layers in %s", type(model).__name__)


def _follow(owner: object, name: str, hook: Callable[[Any, Any], None]) -> None:
    """After each call of a function, `hook` is given its first argument and its result."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        hook(self, result)
        return result

    setattr(owner, name, followed)


def _settle_before(owner: type, name: str) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def settled(*args: Any, **kwargs: Any) -> Any:
        settle_all()
        return method(*args, **kwargs)

    setattr(owner, name, settled)


@functools.cache
def _watch_steps() -> None:
    """Only a worker's process should import this."""
    from vllm.v1.worker.gpu_worker import Worker

    for name in "execute_model", "execute_dummy_batch":
        _settle_before(Worker, name)


@functools.cache
def install() -> None:
    _follow(MoERunner, "__init__", _adopt)
    for loader in BaseModelLoader, *BaseModelLoader.__subclasses__():
        if "load_model" in vars(loader):
            _follow(loader, "load_model", _report)
    # vLLM 0.26 reloads into fresh memory, and no loader writes the padding of the experts.
    _follow(meta, "materialize_meta_tensor", lambda _, tensor: tensor.data.zero_())
    # vLLM keys its compiled graphs by these variables, and passes them on to Ray's workers.
    envs.environment_variables[SWITCH] = is_enabled
