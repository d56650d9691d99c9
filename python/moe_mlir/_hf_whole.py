"""Runs a whole block in place, router and shared expert included."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_mlir._blocks import (
    Blueprint,
    find_detour,
    find_edit,
    get_stock_class,
    name_tensors,
    returns_pair,
    returns_rows,
)
from moe_mlir._compiler import Json, Options
from moe_mlir._hf_experts import NAME, uses_interface
from moe_mlir._hf_patches import (
    has_hooks,
    is_recording,
    list_recorded,
    set_class,
    strip_adapters,
)
from moe_mlir._hf_site import Site, Source, Survey, warn_of_fallback
from moe_mlir._hf_watch import STATE, Watch
from moe_mlir._layer import Device
from moe_mlir._stateless import StatelessLayer, compile_block


class _Facts(NamedTuple):
    #: The outputs that transformers may record from what the kernel does not give.
    recorded: tuple[str, ...]
    #: The attributes of the configuration, which takes microseconds to give one itself. Its experts
    #: implementation can switch the kernel off, but Llama 4 has none.
    config: dict[str, object] | None


def _is_cast(tokens: Tensor) -> bool:
    """Whether autocast would run the block's projections in another type."""
    device = "cpu" if tokens.is_cpu else "cuda"
    return bool(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is not tokens.dtype
    )


class BlockSite(Site):
    def __init__(
        self, name: str, layer: int, config: Json, blueprint: Blueprint, options: Options | None
    ) -> None:
        super().__init__(options)
        self._name = name
        self._layer = layer
        self._config = config
        self._blueprint = blueprint
        self._returns_pair = returns_pair(blueprint[""].kind)
        self._returns_rows = returns_rows(blueprint[""].kind)
        self._takes_ids = blueprint[""].settings.get("is_hash", False)
        prefix = name_tensors(name, layer)
        #: By the compiler's name, the path of the module in the block and the tensor's own name.
        self._tensors = {
            f"{prefix}{path}.{own}": (path, own)
            for path, part in blueprint.items()
            for own, is_there in part.tensors.items()
            if is_there
        }
        # Aria has another name for it.
        self._down = f"{prefix}.experts.down_proj"
        if self._down not in self._tensors:
            self._down = next(name for name in self._tensors if ".experts." in name)

    def compile_for(self, block: nn.Module, device: "Device | None") -> None:
        """Raises what the compiler has against a block that has no edit. Changes nothing."""
        tensors = {}
        for name, (path, own) in self._tensors.items():
            module = block
            for step in path.split(".")[1:]:
                module = strip_adapters(module._modules[step])
            tensors[name] = getattr(module, own)
        self._compile_block(tensors, device)

    def install(self, block: nn.Module) -> None:
        setattr(block, STATE, self)
        if get_stock_class(block) is type(block):
            set_class(block, _derive_class(get_stock_class(block)))
        # So that torch.compile and CUDA graphs may make the first call.
        survey = self._renew_survey(block)
        if survey.sources is not None:
            tensors = survey.read(block)
            down = tensors[self._down]
            self._renew_kernel(block, survey, tensors, (down.dtype, down.device))

    def _compile_block(self, tensors: dict[str, Tensor], device: "Device | None") -> StatelessLayer:
        dtype = tensors[self._down].dtype
        return compile_block(
            self._config, tensors, self._layer, dtype=dtype, device=device, options=self.options
        )

    def _compile(
        self, survey: Survey, tensors: dict[str, Tensor], kinds: tuple[torch.dtype, torch.device]
    ) -> StatelessLayer | None:
        down = tensors[self._down]
        return self._compile_block(tensors, None) if kinds == (down.dtype, down.device) else None

    def _make_survey(self, root: nn.Module) -> Survey:
        modules = list(root.modules())
        watch = Watch(root, modules[1:])
        # The kernel has no second result, which a hook on the block might read.
        if find_detour(root, self._name) or (self._returns_pair and has_hooks(root)):
            return Survey(watch)
        if edit := find_edit(root, self._name, self._blueprint):
            warn_of_fallback(root, edit)
            return Survey(watch)
        if any(module.training for module in modules):
            return Survey(watch)
        sources = [
            Source(name, modules.index(root.get_submodule(path[1:])), own)
            for name, (path, own) in self._tensors.items()
        ]
        hidden = modules if self._returns_pair else watch.inner
        recorded = tuple(output for module in hidden for output in list_recorded(module))
        config = vars(root.experts.config) if uses_interface(root.experts) else None
        return Survey(watch, tuple(sources), _Facts(recorded, config))

    def run(self, block: nn.Module, tokens: Tensor, input_ids: Tensor | None = None) -> Any:
        """None if transformers must run this call."""
        survey = None if block.training else self._find_survey(block, (tokens,))
        if survey is None or _is_cast(tokens):
            return None
        recorded, config = survey.facts
        if config is not None and config["_experts_implementation_internal"] != NAME:
            return None
        if recorded and is_recording(recorded):
            return None
        # DeepSeek V4 gives the ids to all its blocks, and only those with a hash table read them.
        inputs = (tokens, input_ids) if self._takes_ids and input_ids is not None else (tokens,)
        output = self._run_kernel(block, survey, inputs, (tokens.dtype, tokens.device))
        if output is None:
            return None
        if self._returns_rows:
            output = output.flatten(0, -2)
        return (output, None) if self._returns_pair else output


def _make_empty_block(stock: Any) -> Any:
    return object.__new__(_derive_class(stock))


@functools.cache
def _derive_class(stock: Any) -> type:
    """A forward on the instance would be bound to it: its weights would wait for the garbage
    collector, and the replicas of DataParallel would all call the original."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = getattr(self, STATE).run(self, *args, **kwargs) if len(args) > 0 else None
        return stock.forward(self, *args, **kwargs) if output is None else output

    def reduce(self: Any, protocol: int) -> tuple[object, ...]:
        return _make_empty_block, (stock,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_stock_class": stock}
    # transformers and accelerate find modules by the names of their classes.
    return type(stock.__name__, (stock,), members | {"__module__": __name__})
