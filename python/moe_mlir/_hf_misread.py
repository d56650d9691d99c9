"""Checkpoints whose quantised experts transformers loads as wrong floats, with no error."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers.integrations.compressed_tensors import get_experts_scheme
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from moe_mlir._hf_quantised import QuantisedExperts
from moe_mlir._hf_schemes import match_groups
from moe_mlir._library import MoeError

#: Those of weights, as a checkpoint names them or once transformers has stacked them.
_SCALES = re.compile(r"((weight|proj)(_global)?_scale(_inv|_2)?|scales)$")


def _refuse(why: str) -> MoeError:
    return MoeError(
        f"transformers misreads the experts of this checkpoint: {why}. "
        "moe_mlir.Layer.from_checkpoint loads the layers of quantised checkpoints"
    )


def _name_experts(model: Any) -> set[str]:
    return {name for name, _ in model.named_modules() if name.endswith(".experts")}


def check_config(config: Any) -> None:
    """Before or after loading, when the quantisation config may have become an object."""
    own = getattr(config, "quantization_config", None)
    own = own or getattr(config.get_text_config(decoder=True), "quantization_config", None)
    if not own:
        return
    stored = own if isinstance(own, Mapping) else own.to_dict()
    method = getattr(name := stored.get("quant_method"), "value", name)
    if isinstance(own, Mapping) and method and method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        raise _refuse(f"it does not know the quant_method {method}")
    if algorithm := stored.get("moe_quant_algo"):
        raise _refuse(f"it ignores its moe_quant_algo {algorithm}")


def check_dropped_tensors(model: Any, names: Iterable[str]) -> None:
    """`names` are those of the checkpoint's tensors that transformers had no place for."""
    experts = _name_experts(model)
    for name in sorted(names):
        block, found, _ = name.partition(".experts.")
        if found and f"{block}.experts" in experts and _SCALES.search(name):
            raise _refuse(f"it has dropped '{name}'")


def _check_side_file(source: str) -> None:
    """ModelOpt may state its format only there. Without an algorithm, it is for the KV cache."""
    path = Path(source, "hf_quant_config.json")
    if not source or not path.is_file():
        return
    try:
        stated = json.loads(path.read_bytes())
    except ValueError as error:
        raise MoeError(f"'{path}' is no JSON: {error}") from error
    match stated:
        case {"quantization": {"quant_algo": str(name)}} | {"quant_algo": str(name)}:
            raise _refuse(f"it ignores the format {name} that '{path}' states")


def check_loaded(model: Any) -> None:
    check_config(model.config)
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None:
        _check_side_file(str(getattr(model, "name_or_path", "")))
    config = getattr(getattr(quantizer, "quantization_config", None), "quantization_config", None)
    if config is None or not getattr(config, "config_groups", None):
        return
    if any(isinstance(module, QuantisedExperts) for module in model.modules()):
        return
    find_group, weights = match_groups(config), get_experts_scheme(config).weights
    if getattr(weights, "strategy", None) == "tensor_group" and any(
        find_group(f"{name}.0.down_proj") for name in _name_experts(model)
    ):
        raise _refuse("it ignores the global scales of NVFP4")
