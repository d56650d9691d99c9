"""Checkpoints whose quantised experts transformers loads as wrong floats, with no error."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from safetensors import safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.integrations.compressed_tensors import get_experts_scheme
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from moe_mlir._hf_quantised import QuantisedExperts
from moe_mlir._hf_schemes import match_groups
from moe_mlir._hub import CONFIG
from moe_mlir._library import MoeError

#: Those of weights, as a checkpoint names them or once transformers has stacked them.
_SCALES = re.compile(r"((weight|proj)(_global)?_scale(_inv|_2)?|scales)$")
#: The number of the decoder layer that has these experts. transformers loads no MTP layer.
_LAYER = re.compile(r"(?!.*mtp)(?:.*\.)?layers\.([0-9]+)\.(?:.*\.)?experts\b")
#: Quantisers scale a matrix until its largest value is near 127 or 448.
_LEAST_TOP_CODE = 64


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


def _read_json(path: Path) -> Any:
    if not path.is_file():
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise MoeError(f"'{path}' is no JSON: {error}") from error


def _find_folder(model: Any) -> Path | None:
    """Where the model came from. A name on the Hub is looked up only in the default cache."""
    source = str(getattr(model, "name_or_path", ""))
    if os.path.isdir(source):
        return Path(source)
    if not (commit := getattr(model.config, "_commit_hash", None)):
        return None
    try:
        config = try_to_load_from_cache(source, CONFIG, revision=commit)
    except HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _check_side_file(folder: Path) -> None:
    """ModelOpt may state its format only there. Without an algorithm, it is for the KV cache."""
    path = folder / "hf_quant_config.json"
    match _read_json(path):
        case {"quantization": {"quant_algo": str(name)}} | {"quant_algo": str(name)}:
            raise _refuse(f"it ignores the format {name} that '{path}' states")


def _list_stored_tensors(folder: Path) -> list[str]:
    if (path := folder / "model.safetensors").is_file():
        with safe_open(path, "pt") as file:
            return list(file.keys())
    index = _read_json(folder / "model.safetensors.index.json")
    return list(index["weight_map"]) if index else []


def _check_stored_scales(model: Any, folder: Path) -> None:
    """transformers applies scales only if `config.json` states a format, which it may then drop."""
    if not (path := folder / CONFIG).is_file() or b'"quantization_config"' in path.read_bytes():
        return
    layers = {match[1] for name in _name_experts(model) if (match := _LAYER.match(name))}
    for name in sorted(_list_stored_tensors(folder)):
        if _SCALES.search(name) and (match := _LAYER.match(name)) and match[1] in layers:
            raise _refuse(f"it has dropped '{name}', whose format {CONFIG} does not state")


def _holds_codes(matrices: Tensor) -> bool:
    """Whether the first expert has only numbers of fp8 or of int8, some far beyond any weight."""
    matrices = matrices.to_local() if isinstance(matrices, DTensor) else matrices
    if matrices.is_meta or not matrices.numel():
        return False
    values = matrices.detach()[0].float()
    if not values.abs().max() >= _LEAST_TOP_CODE:
        return False
    values = values.cpu()
    kinds = torch.float8_e4m3fn, torch.int8
    return any(torch.equal(values, values.to(kind).float()) for kind in kinds)


def _check_values(model: Any) -> None:
    """For files that cannot be found again, as after `cache_dir` or `subfolder`."""
    for name in sorted(_name_experts(model)):
        tensors = dict(model.get_submodule(name).named_parameters())
        if any("scale" in key for key in tensors):
            continue
        for key, tensor in tensors.items():
            is_float = tensor.is_floating_point() and tensor.itemsize > 1
            if is_float and tensor.dim() == 3 and _holds_codes(tensor):
                raise _refuse(f"'{name}.{key}' holds values of 8 bits without their scales")


def check_loaded(model: Any) -> None:
    check_config(model.config)
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None and (folder := _find_folder(model)):
        _check_side_file(folder)
        _check_stored_scales(model, folder)
    _check_values(model)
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
