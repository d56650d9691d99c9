"""Finds a layer's tensors in a mapping, by the number in their names."""

import re
from collections.abc import Mapping
from typing import Any

from moe_mlir._tensors import Tensor

#: The layer's number in a tensor's name, as `moe_load_weights` finds it.
LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
#: What comes before the number of an MTP layer that counts from 0.
_MTP_PREFIX = re.compile(r"(model\.|language_model\.)?mtp(\.layers|_layers)?\.")
_TEXT_CONFIG_KEYS = "thinker_config", "llm_config", "text_config"


def count_decoder_layers(config: Mapping[str, Any]) -> int | None:
    for key in _TEXT_CONFIG_KEYS:
        if isinstance(config.get(key), Mapping):
            config = config[key]
    count = config.get("num_hidden_layers")
    return count if isinstance(count, int) else None


def _split_names(tensors: Mapping[str, Tensor]) -> dict[str, tuple[str, int, str]]:
    """What each has before its first number, that number, and the rest."""
    numbers = {name: LAYER_NUMBER.search(name) for name in tensors}
    return {
        name: (name[: n.start()], int(n[0]), name[n.end() :]) for name, n in numbers.items() if n
    }


def number_mtp_layers(
    tensors: Mapping[str, Tensor], decoder_layers: int | None
) -> Mapping[str, Tensor]:
    """Names those under `mtp.layers.i.` as the layers that follow the decoder's."""
    parts = _split_names(tensors)
    mtp = {name: own for name, own in parts.items() if _MTP_PREFIX.fullmatch(own[0])}
    if not mtp or decoder_layers is None:
        return tensors
    # A module has the prefix of the decoder's layers, or the usual one if it is of an MTP layer.
    rests = {rest for _, _, rest in mtp.values() if ".experts." in rest}
    prefixes = {own[0] for name, own in parts.items() if name not in mtp and own[2] in rests}
    renamed = {
        f"{prefix}{decoder_layers + index}{rest}": tensors[name]
        for prefix in sorted(prefixes | {"model.layers."})
        for name, (_, index, rest) in mtp.items()
    }
    return {name: tensor for name, tensor in tensors.items() if name not in mtp} | renamed


def select_layer(tensors: Mapping[str, Tensor], layer: int) -> dict[str, Tensor]:
    parts = _split_names(tensors)
    own = {name: tensors[name] for name, (_, number, _) in parts.items() if number == layer}
    if not own:
        has_mtp = any(_MTP_PREFIX.fullmatch(prefix) for prefix, _, _ in parts.values())
        advice = "; the numbers of MTP layers need num_hidden_layers" if has_mtp else ""
        raise ValueError(f"no tensor's name has {layer} as its first number{advice}")
    return own
