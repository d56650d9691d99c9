"""Parameters that look as they were loaded, although only their packed form is kept.

Engines and trainers read and write a live model's parameters in many ways. An operation on a
mirror unpacks its layer, and runs on the result. That is packed again before the next forward, or
when another layer's turn comes, so only one layer at a time takes further memory.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_mlir._engine import COMPRESSION, SWITCH
from moe_mlir._packed import PackedTensors

_all: "weakref.WeakSet[Mirrors]" = weakref.WeakSet()
#: SGLang loads some models from several threads, and one must not close what another is writing.
_turn = threading.RLock()


def _view(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _wait_for(device: torch.device) -> None:
    """An engine may load on one stream and run on another."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Mirror(Tensor):
    """A matrix that is packed, or a view of one."""

    _owner: "Mirrors"
    _name: str
    #: The same view, on `meta`.
    _outline: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def make(owner: "Mirrors", name: str, outline: Tensor, like: Tensor) -> "Mirror":
        with torch.inference_mode(like.is_inference()):
            mirror: Mirror = Tensor._make_wrapper_subclass(
                Mirror,
                outline.shape,
                strides=outline.stride(),
                storage_offset=outline.storage_offset(),
                dtype=outline.dtype,
                device=like.device,
            )
        mirror._owner, mirror._name, mirror._outline = owner, name, outline
        return mirror

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode leaves ops such as `to` whole, which may or may not give a view.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view and isinstance(base := args[0], Mirror):
            views = op(base._outline, *args[1:], **kwargs)
            return tree_map_only(
                Tensor, lambda v: cls.make(base._owner, base._name, v, base), views
            )
        if torch.Tag.inplace_view in op.tags:
            args[0]._refuse()
        mirrors: dict[int, Mirror] = {}
        owners = []

        def open_(mirror: Mirror) -> Tensor:
            owners.append(mirror._owner)
            plain = _view(mirror._owner.open()[mirror._name].untyped_storage(), mirror._outline)
            mirrors[id(plain)] = mirror
            return plain

        with _turn:
            args, kwargs = tree_map_only(Mirror, open_, (args, kwargs))
            result = op(*args, **kwargs)
            for other in _all - {owners[-1]}:
                other.close()
        return tree_map_only(Tensor, lambda tensor: mirrors.get(id(tensor), tensor), result)

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            "moe_mlir has packed this parameter, so it has no plain memory to work on; start the "
            + (
                f"engine with {COMPRESSION}=never"
                if self._owner.is_compressed
                else f"engine without {SWITCH}"
            )
        )

    def data_ptr(self) -> NoReturn:
        self._refuse()

    def untyped_storage(self) -> NoReturn:
        self._refuse()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape or values.dtype != self.dtype:
            self._refuse()
        self.detach().copy_(values)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.to("cpu", copy=True).__reduce_ex__(protocol)


class Mirrors:
    """Turns parameters of `module` into mirrors of `packed`, which already has their values.

    `names` has each parameter's name, by that of its matrix. They stay the same objects, which is
    refused with a `RuntimeError` while anything else has a view of one.
    """

    def __init__(self, module: torch.nn.Module, names: Mapping[str, str], packed: PackedTensors):
        self._parameters: dict[str, Any] = module._parameters
        self._names = names
        self._packed = packed
        self._plain: dict[str, Tensor] | None = None
        self._outlines = {
            name: torch.empty_like(self._parameters[key], device="meta")
            for name, key in names.items()
        }
        swapped = []
        try:
            for name, key in names.items():
                swapped.append((self._parameters[key], self._swap(name)))
        except RuntimeError:
            for pair in swapped:
                torch.utils.swap_tensors(*pair)
            raise
        _all.add(self)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """What a call reads in place of the matrices."""
        return self._packed.tensors

    @property
    def is_compressed(self) -> bool:
        """Otherwise the matrices are quantised."""
        return bool(self._outlines["down"].is_floating_point())

    def _swap(self, name: str) -> Tensor:
        """Returns a tensor with the parameter's memory."""
        parameter = self._parameters[self._names[name]]
        mirror = Mirror.make(self, name, self._outlines[name], parameter)
        mirror.__dict__.update(vars(parameter), _is_param=True)
        torch.utils.swap_tensors(parameter, mirror)
        return mirror

    def open(self) -> dict[str, Tensor]:
        """The plain matrices, which may be changed until `close`."""
        if self._plain is None:
            self._plain = self._packed.unpack()
            _wait_for(self._plain["down"].device)
        return self._plain

    def close(self) -> None:
        if self._plain is not None:
            device = self._plain["down"].device
            _wait_for(device)
            self._packed.pack(self._plain)
            _wait_for(device)
            self._plain = None

    @contextlib.contextmanager
    def show_plain(self) -> Iterator[None]:
        """For a kernel of the engine's that only reads the parameters, even under a CUDA graph."""
        mirrors = {key: self._parameters[key] for key in self._names.values()}
        plain = self._packed.unpack()
        self._parameters.update({key: plain[name] for name, key in self._names.items()})
        try:
            yield
        finally:
            self._parameters.update(mirrors)

    def settle(self) -> None:
        """Packs what has changed, even a parameter that another has replaced."""
        for name, key in self._names.items():
            if type(parameter := self._parameters[key]) is not Mirror:
                with torch.inference_mode():
                    memory = self.open()[name].untyped_storage()
                    _view(memory, self._outlines[name]).copy_(parameter)
                self._swap(name)
        self.close()


def settle_all() -> None:
    """Before a forward, which a CUDA graph may run without any of our code."""
    for mirrors in _all:
        mirrors.settle()
