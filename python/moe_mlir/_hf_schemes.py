"""What a quantisation config says about a projection, for the methods that store each apart."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from moe_mlir._config import Format
from moe_mlir._engine import Unsupported
from moe_mlir._engine_weights import make_integer_format


class Part(NamedTuple):
    """One of a projection's tensors."""

    #: What ends its name in a checkpoint.
    suffix: str
    #: What follows `gate_up` and `down` in its name for `Experts`. None if it is only saved again.
    role: str | None
    #: How one tensor serves the gate and the up projection. Without it their rows are joined.
    sharing: Literal["equal", "largest"] | None = None


@dataclass(frozen=True)
class Scheme:
    format: Format
    parts: tuple[Part, ...]
    #: Whether a checkpoint has the input before the output.
    is_transposed: bool = False
    #: Whether several values share an int32. No kernel reads those in place.
    is_in_words: bool = False


#: Gives the scheme of a quantised projection, by its name in the checkpoint.
SchemeFinder = Callable[[str], Scheme]
#: Tensors that say nothing: exporters write a bias of zeros, and the zero points of symmetry.
IDLE_SUFFIXES = frozenset({"bias", "weight_zero_point", "input_zero_point"})
#: Each adds a step or another encoding, and transformers drops it without a word.
_REFUSED_KEYS = ("transform_config", "moe_sparsity_config", "adapter", "rotation", "moe_quant_algo")
_BYTE_FORMATS = ("float-quantized", "int-quantized", "naive-quantized")
_BYTE_CODECS: dict[str, Literal["e4m3", "int8"]] = {"float": "e4m3", "int": "int8"}


def find_refused_key(stored: Mapping[str, Any]) -> str | None:
    if (stored.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparsity_config"
    return next((key for key in _REFUSED_KEYS if stored.get(key)), None)


def _require(settings: Any, owner: str, **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        if (found := getattr(settings, key)) not in values:
            raise Unsupported(
                f"the integration has no kernel for {owner}{key} = {getattr(found, 'value', found)}"
            )


def _describe_inputs(inputs: Any) -> dict[str, Any]:
    if inputs is None:
        return {}
    owner = "input_activations."
    _require(inputs, owner, num_bits=(8,), symmetric=(True,), dynamic=(False, True))
    _require(
        inputs, owner, strategy=("tensor", "token", "group") if inputs.dynamic else ("tensor",)
    )
    group = inputs.group_size if inputs.strategy == "group" else 0
    return {"inputs": _BYTE_CODECS[inputs.type], "input_group": group}


def has_exponents(weights: Any) -> bool:
    """Whether the scales are E8M0, as in MXFP4 and MXFP8."""
    return getattr(weights, "scale_dtype", None) is torch.uint8


def _describe_group(group: Any, layout: str) -> Scheme:
    weights, inputs = group.weights, group.input_activations
    if weights is None:
        raise Unsupported("their group in config_groups has no weights")
    if group.output_activations is not None:
        raise Unsupported("no kernel has output_activations")
    blocks = {
        "tensor": (0, 0),
        "channel": (1, 0),
        "group": (1, weights.group_size),
        "block": tuple(weights.block_structure or ()),
    }
    _require(weights, "weights.", dynamic=(False,), strategy=tuple(blocks))
    if has_exponents(weights):
        raise Unsupported("the integration has no kernel for weights.scale_dtype = torch.uint8")
    parts = [Part("weight_scale", "_scales")]
    codec: Literal["e4m3", "int8", "int4"]
    if layout == "pack-quantized":
        _require(weights, "weights.", type=("int",), num_bits=(4, 8))
        codec = "int4" if weights.num_bits == 4 else "int8"
        parts += [Part("weight_packed", ""), Part("weight_shape", None)]
        if not weights.symmetric:
            _require(weights, "zero points with weights.", strategy=("channel", "group"))
            parts.append(Part("weight_zero_point", "_zeros"))
    elif layout in _BYTE_FORMATS:
        _require(weights, "weights.", num_bits=(8,), symmetric=(True,))
        codec = _BYTE_CODECS[weights.type]
        parts.append(Part("weight", ""))
    else:
        raise Unsupported(f"the integration has no kernel for format = {layout}")
    if weights.actorder in ("group", "dynamic"):
        parts.append(Part("weight_g_idx", "_groups", "equal"))
    if inputs is not None and not inputs.dynamic:
        parts.append(Part("input_scale", "_input_scales", "largest"))
    format = Format(codec=codec, block=blocks[weights.strategy], **_describe_inputs(inputs))
    return Scheme(format, tuple(parts), is_in_words=layout == "pack-quantized")


def _make_matcher(targets: Mapping[str, Any]) -> Callable[[str], Any]:
    """A name wins over a regular expression, and that over a class. The library's own matcher
    would take minutes for the names of a large model."""
    patterns = [(re.compile(t[3:]), targets[t]) for t in sorted(targets) if t.startswith("re:")]

    def match(name: str) -> Any:
        matches = (value for pattern, value in patterns if pattern.match(name))
        return targets.get(name) or next(matches, None) or targets.get("Linear")

    return match


def match_groups(config: Any) -> Callable[[str], Any]:
    """Gives the group of compressed-tensors that quantises a linear module, or None."""
    groups = config.config_groups.values()
    find_group = _make_matcher({target: group for group in groups for target in group.targets})
    is_ignored = _make_matcher(dict.fromkeys(config.ignore or (), True))
    return lambda name: None if is_ignored(name) else find_group(name)


def read_compressed_tensors(config: Any) -> SchemeFinder:
    find_group = match_groups(config.quantization_config)

    def find(name: str) -> Scheme:
        if (group := find_group(name)) is None:
            raise Unsupported(f"'{name}' is quantised, but targets and ignore leave it out")
        layout = group.format or config.quantization_config.format
        return _describe_group(group, getattr(layout, "value", layout))

    return find


def _follow_dynamic(scheme: Scheme, config: Any, stored: Mapping[str, Any]) -> SchemeFinder:
    """transformers does not save `dynamic`, so experts with settings of their own would lose
    them. The first rule that matches a name holds."""
    rules = (stored.get("dynamic") or {}).items()

    def find(name: str) -> Scheme:
        for rule, settings in rules:
            if not re.match(rule.removeprefix("+:").removeprefix("-:"), name):
                continue
            if rule.startswith("-:"):
                raise Unsupported(f"'{name}' is quantised, but dynamic leaves it out")
            for key, value in settings.items():
                if key != "mse" and value != getattr(config, key, None):
                    raise Unsupported(f"dynamic gives '{name}' its own {key}")
            break
        return scheme

    return find


def read_gptq(config: Any, stored: Mapping[str, Any]) -> SchemeFinder:
    _require(config, "", bits=(4, 8), format=("gptq", "gptq_v2"))
    is_less_one = config.format == "gptq" and not config.sym
    parts = (
        Part("qweight", ""),
        Part("scales", "_scales"),
        Part("qzeros", None if config.sym else "_zeros"),
        Part("g_idx", "_groups" if config.desc_act and config.group_size > 0 else None, "equal"),
    )
    format = make_integer_format(config.bits, config.group_size, zeros_less_one=is_less_one)
    scheme = Scheme(format, parts, is_transposed=True, is_in_words=True)
    return _follow_dynamic(scheme, config, stored)


def read_awq(config: Any, stored: Mapping[str, Any]) -> SchemeFinder:
    _require(config, "", bits=(4,), format=("gemm",), zero_point=(True,), desc_act=(False,))
    parts = Part("qweight", ""), Part("scales", "_scales"), Part("qzeros", "_zeros")
    format = make_integer_format(config.bits, config.group_size, packing="awq")
    scheme = Scheme(format, parts, is_transposed=True, is_in_words=True)
    return _follow_dynamic(scheme, config, stored)
