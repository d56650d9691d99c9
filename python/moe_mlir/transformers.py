"""Runs the experts of transformers 5 models, in place on the model's own parameters.

Importing this registers `experts_implementation="moe_mlir"`. `replace_blocks` is faster.
"""

import inspect
import json
import re
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from moe_mlir import _hf_sharded
from moe_mlir._blocks import Blueprint, find_detour, find_edit, get_stock_class, make_blueprint
from moe_mlir._compiler import Json, Options
from moe_mlir._deployment import Deployment
from moe_mlir._hf_experts import NAME
from moe_mlir._hf_formats import has_4_bits
from moe_mlir._hf_loading import set_implementation
from moe_mlir._hf_misread import check_loaded
from moe_mlir._hf_models import (
    can_call_us,
    check_model,
    name_quantisation,
    refuse_model,
    take_experts,
)
from moe_mlir._hf_patches import is_offloaded
from moe_mlir._hf_recording import record_layers
from moe_mlir._hf_site import show_progress
from moe_mlir._hf_whole import BlockSite
from moe_mlir._layer import Device, Group
from moe_mlir._library import MoeError

__all__ = ["record_layers", "replace_blocks"]

#: The layer's number, near the end of a block's name.
_BLOCK_NAME = re.compile(r"(?:^|\.)layers\.([0-9]+)\.\w+$")


class _Block(NamedTuple):
    name: str
    layer: int


def _find_blocks(model: Any) -> list[_Block]:
    if _hf_sharded.has_sharded_blocks(model):
        raise MoeError(
            "this model's MoE blocks are already replaced, and sharded; load it again for another "
            "group, device or options"
        )
    blocks = [
        _Block(name, int(match[1]))
        for name, module in model.named_modules()
        if isinstance(getattr(module, "experts", None), nn.Module)
        and (match := _BLOCK_NAME.search(name))
    ]
    if not blocks:
        raise MoeError(
            f"this {model.config.get_text_config().model_type} model has no MoE block to replace; "
            "if its decoder layers hold experts themselves, load it with "
            f'experts_implementation="{NAME}"'
        )
    return blocks


def _describe_blocks(model: Any, blocks: list[_Block]) -> Json:
    """The content of a `config.json` whose layers are just these blocks."""
    text = model.config.get_text_config()
    config: Json = json.loads(text.to_json_string(use_diff=False))
    # Granite's shared expert lies beside the block, where transformers still runs it.
    if hasattr(model.get_submodule(blocks[0].name.rpartition(".")[0]), "shared_mlp"):
        key = "shared_intermediate_size"
        config[key] = config[text.attribute_map.get(key, key)] = 0
    return config


def _is_on_meta(module: nn.Module) -> bool:
    """Experts of 4 bits have parameters there once they are packed."""
    return any(
        is_offloaded(inner)
        or (not has_4_bits(inner) and any(p.is_meta for p in inner.parameters(recurse=False)))
        for inner in module.modules()
    )


def _find_why_not_whole(model: Any, name: str) -> str | None:
    """Why one kernel can never read all of the block's tensors."""
    module = model.get_submodule(name)
    if method := name_quantisation(model):
        return f"'{name}' is quantised by {method}"
    inputs = list(inspect.signature(get_stock_class(module).forward).parameters.values())
    for given in inputs[2:]:
        if given.name != "input_ids" and given.kind is given.POSITIONAL_OR_KEYWORD:
            return f"'{name}' also takes '{given.name}'"
    if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        return f"'{name}' is sharded already, as transformers' tensor parallelism does it"
    if _is_on_meta(module):
        return f"'{name}' is offloaded, or was never loaded"
    return None


def _check_edits(model: Any, block: _Block) -> Blueprint:
    module = model.get_submodule(block.name)
    blueprint = make_blueprint(module, model.config.get_text_config(), block.layer)
    if edit := find_edit(module, block.name, blueprint):
        raise MoeError(f"cannot replace '{block.name}': {edit}")
    return blueprint


def _replace_in_place(
    model: Any, blocks: list[_Block], config: Json, device: "Device | None", options: Options | None
) -> None:
    has_interface = any(map(can_call_us, model.modules()))
    sites = {}
    for block in show_progress("compiling blocks", blocks):
        module = model.get_submodule(block.name)
        if device is not None and _is_on_meta(module):
            raise MoeError(f"cannot move '{block.name}': it is offloaded, or was never loaded")
        if not (why := _find_why_not_whole(model, block.name)):
            blueprint = _check_edits(model, block)
            sites[block.name] = BlockSite(block.name, block.layer, config, blueprint, options)
            sites[block.name].compile_for(module, device)
        elif not has_interface:
            raise refuse_model(model, f"{why}, and its experts take no experts implementation")
    if len(sites) < len(blocks):
        check_model(model, device, options)

    # Nothing above has changed the model, and nothing below refuses it.
    if has_interface:
        take_experts(model, options or Options())
        set_implementation(model, NAME)
    for block in show_progress("replacing blocks", blocks):
        module = model.get_submodule(block.name)
        if device is not None:
            module.to(torch.device(device))
        if block.name in sites:
            sites[block.name].install(module)


def _shard(
    model: Any,
    blocks: list[_Block],
    config: Json,
    device: "Device | None",
    group: Group,
    options: Options | None,
) -> None:
    if config.get("output_router_logits"):
        raise MoeError(_hf_sharded.NO_ROUTER_LOGITS)
    for block in blocks:
        module = model.get_submodule(block.name)
        if why := _find_why_not_whole(model, block.name) or find_detour(module, block.name):
            raise MoeError(f"cannot shard '{block.name}' over a group: {why}")
        _check_edits(model, block)
    for block in show_progress("sharding blocks", blocks):
        module = model.get_submodule(block.name)
        sharded = _hf_sharded.shard_block(
            module, block.name, block.layer, config, device=device, group=group, options=options
        )
        model.set_submodule(block.name, sharded)
    _hf_sharded.guard_router_logits(model)


def replace_blocks(
    model: Any,
    *,
    device: "Device | None" = None,
    group: "Group | None" = None,
    options: Options | None = None,
) -> int:
    """Runs each MoE block whole, router and shared expert included, and returns their number.

    The blocks keep their parameters, and move to `device` if there is one. With a `group` they are
    instead packed and sharded over its ranks, each of which must load the whole model.
    """
    # Refuses a device or options that no block could have.
    Deployment("cpu" if device is None else device, None, options)
    blocks = _find_blocks(model)
    check_loaded(model)
    config = _describe_blocks(model, blocks)
    if group is None:
        _replace_in_place(model, blocks, config, device, options)
    else:
        _shard(model, blocks, config, device, group, options)
    return len(blocks)
