"""Whether a transformers block computes what its configuration says, which is what we compile."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from moe_mlir._hf_patches import has_hooks, has_own_forward, is_offloaded, strip_adapters
from moe_mlir._hf_watch import FORMULAS

#: The forwards of transformers' blocks that have a second result, which their models drop.
_RETURN_PAIRS = ("GptOssMLP.forward", "Llama4TextMoe.forward", "OpenAIPrivacyFilterMLP.forward")
#: Those whose first result has a row for each token, whatever the input's shape.
_RETURN_ROWS = ("Llama4TextMoe.forward",)
#: A block reads its configuration only when it is made, and every call asks for the mode.
_IGNORED = ("config", "training")


class Part(NamedTuple):
    """A module of a block, as transformers makes it."""

    kind: type
    settings: dict[str, object]
    #: By name, whether it has that tensor or None.
    tensors: dict[str, bool]


#: By the module's name in the block, with a leading dot. The block's own name is empty.
Blueprint: TypeAlias = dict[str, Part]


def get_stock_class(module: nn.Module) -> Any:
    return getattr(type(module), "_stock_class", type(module))


def returns_pair(kind: Any) -> bool:
    """A model of any type may be made of these blocks, or of classes that derive from them."""
    return kind.forward.__qualname__ in _RETURN_PAIRS


def returns_rows(kind: Any) -> bool:
    return kind.forward.__qualname__ in _RETURN_ROWS


def _walk(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Adapters are no edit: they come and go, and `find_detour` reports them."""
    module = strip_adapters(module)
    yield name, module
    for own, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{name}.{own}")


def _make_comparable(value: object) -> object:
    """Activations keep functions that are bound to them, or to their arguments."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return getattr(value, "__func__", value)


def _describe(module: nn.Module) -> Part:
    settings = {
        name: _make_comparable(value)
        for name, value in vars(module).items()
        if not name.startswith("_") and name not in _IGNORED and not isinstance(value, Tensor)
    }
    tensors = {**module._parameters, **module._buffers}
    return Part(get_stock_class(module), settings, {n: t is not None for n, t in tensors.items()})


def make_blueprint(block: nn.Module, config: Any, layer: int) -> Blueprint:
    kind = get_stock_class(block)
    takes_layer = "layer_idx" in inspect.signature(kind.__init__).parameters
    with torch.device("meta"):
        stock = kind(config, layer_idx=layer) if takes_layer else kind(config)
    return {name: _describe(module) for name, module in _walk(stock)}


def _is_stock(method: object) -> bool:
    """A patch may take the name of what it replaces, but not its globals."""
    home = getattr(method, "__globals__", {}).get("__name__", "")
    return bool(home.startswith(("transformers.", "torch.")))


def _list_edits(module: nn.Module, name: str, usual: Part) -> Iterator[str]:
    part = _describe(module)
    if has_own_forward(module):
        yield f"'{name}' has another forward than its class"
    for method in FORMULAS:
        if hasattr(part.kind, method) and not _is_stock(getattr(part.kind, method)):
            yield f"'{name}.{method}' is not transformers' own"
        elif method != "forward" and method in vars(module):
            yield f"'{name}' has another {method} than its class"
    for key, value in usual.settings.items():
        if (found := part.settings.get(key)) != value:
            yield f"'{name}.{key}' is {found!r}, where its configuration gives {value!r}"
    for key, is_there in usual.tensors.items():
        if part.tensors.get(key, False) != is_there:
            yield f"'{name}.{key}' has been {'removed' if is_there else 'added'}"


def find_edit(block: nn.Module, prefix: str, blueprint: Blueprint) -> str | None:
    modules = dict(_walk(block))
    for name in sorted(modules.keys() | blueprint.keys()):
        module, usual = modules.get(name), blueprint.get(name)
        if module is None or usual is None or get_stock_class(module) is not usual.kind:
            found = "nothing" if module is None else type(module).__name__
            expected = "nothing" if usual is None else usual.kind.__name__
            return f"'{prefix}{name}' is {found}, where its configuration gives {expected}"
        for edit in _list_edits(module, prefix + name, usual):
            return edit
    return None


def find_detour(block: nn.Module, prefix: str) -> str | None:
    """What must run inside the block, where a kernel for all of it would pass it by."""
    for name, module in list(block.named_modules(prefix=prefix))[1:]:
        if strip_adapters(module) is not module:
            return f"'{name}' has an adapter"
        if has_hooks(module):
            return f"'{name}' has a forward hook, which a compiled block would never call"
        if is_offloaded(module):
            return f"'{name}' is offloaded"
    return None


def name_tensors(block_name: str, layer: int) -> str:
    """The start of the names under which the compiler looks for the block's tensors."""
    return f"model.layers.{layer}.{block_name.rpartition('.')[2]}"
