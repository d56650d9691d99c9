"""Looks at each model that is given `experts_implementation="moe_mlir"`.

transformers takes a registered name for any model, and tells the implementation nothing before its
first call. So these wrap its functions, and do nothing for a model with another implementation.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import AutoHfQuantizer

from moe_mlir._hf_experts import NAME
from moe_mlir._hf_formats import Mxfp4Loader
from moe_mlir._hf_misread import check_config, check_dropped_tensors, check_loaded
from moe_mlir._hf_models import (
    can_call_us,
    check_model,
    find_closed_experts,
    refuse_model,
    take_experts,
)
from moe_mlir._hf_quantizers import keep_experts_quantised

_post_init = PreTrainedModel.post_init
_from_pretrained = PreTrainedModel.from_pretrained.__func__
_from_config = PreTrainedModel._from_config.__func__
_get_hf_quantizer = modeling_utils.get_hf_quantizer
#: Switches without our checks.
set_implementation: Callable[[Any, object], None] = PreTrainedModel.set_experts_implementation


def _names_us(implementation: object) -> bool:
    values = implementation.values() if isinstance(implementation, dict) else [implementation]
    return NAME in values


def _runs_us(model: Any) -> bool:
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return any(part.config._experts_implementation == NAME for part in parts)


def _adopt(model: Any) -> None:
    check_model(model, None, None)
    take_experts(model, None)


@functools.wraps(_post_init)
def _refuse_closed_experts(self: Any) -> None:
    """Before any weight is loaded. A part of a model, such as a vision tower, may have none."""
    if self.config._experts_implementation == NAME:
        closed = find_closed_experts(self)
        if closed and not any(map(can_call_us, self.modules())):
            raise refuse_model(self, closed)
    _post_init(self)


@functools.wraps(_from_pretrained)
def _load(cls: type, *args: Any, **kwargs: Any) -> Any:
    wants_report = kwargs.pop("output_loading_info", False)
    model, report = _from_pretrained(cls, *args, output_loading_info=True, **kwargs)
    if _runs_us(model):
        check_loaded(model)
        check_dropped_tensors(model, report["unexpected_keys"])
        _adopt(model)
    return (model, report) if wants_report else model


@functools.wraps(_from_config)
def _make(cls: type, *args: Any, **kwargs: Any) -> Any:
    model = _from_config(cls, *args, **kwargs)
    # A model makes its parts through this too, but without the keyword.
    if _names_us(kwargs.get("experts_implementation")):
        _adopt(model)
    return model


@functools.wraps(set_implementation)
def _switch(self: Any, experts_implementation: object) -> None:
    if _names_us(experts_implementation) and not _runs_us(self):
        check_loaded(self)
        _adopt(self)
    set_implementation(self, experts_implementation)


@functools.wraps(_get_hf_quantizer)
def _choose_quantizer(config: Any, wanted: Any, device_map: Any, *rest: Any, **more: Any) -> Any:
    stored = getattr(config, "quantization_config", None)
    if (
        config._experts_implementation == NAME
        and config.model_type == "gpt_oss"
        and stored is not None
        and dict(stored).get("quant_method") == "mxfp4"
        and getattr(config, "distributed_config", None) is None
    ):
        merged = AutoHfQuantizer.merge_quantization_configs(stored, wanted)
        if not merged.dequantize:
            config.quantization_config = merged
            return Mxfp4Loader(merged), config, device_map
    text = config.get_text_config(decoder=True)
    stored = stored or getattr(text, "quantization_config", None)
    is_ours = NAME in (config._experts_implementation, text._experts_implementation)
    if is_ours:
        check_config(config)
    quantizer, config, device_map = _get_hf_quantizer(config, wanted, device_map, *rest, **more)
    if stored and is_ours:
        keep_experts_quantised(quantizer, dict(stored))
    return quantizer, config, device_map


PreTrainedModel.post_init = _refuse_closed_experts
PreTrainedModel.from_pretrained = classmethod(_load)
PreTrainedModel._from_config = classmethod(_make)
PreTrainedModel.set_experts_implementation = _switch
modeling_utils.get_hf_quantizer = _choose_quantizer
