"""SGLang's entry point. Importing it loads neither torch nor the library."""

import logging
from typing import Any

from moe_mlir._engine import is_enabled

#: The releases whose Triton runner `_sglang_formula` describes.
_SERIES = "1.0."


def _after_loading(result: None, model_runner: Any) -> None:
    from moe_mlir._sglang_layers import take_over

    # A draft model has back ends of its own.
    with model_runner.model_context():
        take_over(model_runner.model, model_runner.device)


def _after_building(result: None, layer: Any, *_: Any, **__: Any) -> None:
    from moe_mlir._sglang_layers import watch_loading

    watch_loading(layer)


def _before_forward(*_: Any, **__: Any) -> None:
    from moe_mlir._mirrors import settle_all

    settle_all()


def register() -> None:
    if not is_enabled():
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.version import __version__ as version

    if not version.startswith(_SERIES):
        logging.getLogger("moe_mlir").warning(
            "moe_mlir leaves all layers to SGLang: expected version %sx, found %s", _SERIES, version
        )
        return
    layer = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE"
    HookRegistry.register(f"{layer}.__init__", _after_building, HookType.AFTER)
    # By then the weights have their last layout and LoRA has wrapped its layers, and no graph has
    # been captured yet.
    runner = "sglang.srt.model_executor.model_runner.ModelRunner"
    HookRegistry.register(f"{runner}.initialize", _after_loading, HookType.AFTER)
    HookRegistry.register(f"{runner}.forward", _before_forward, HookType.BEFORE)
