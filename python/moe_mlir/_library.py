"""libmoe_runtime, through ctypes. The structs mirror moe_runtime.h."""

import ctypes
import functools
import math
import os
import struct
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

CPU = -1
#: By `moe_dtype`, under the names that numpy and torch use.
DTYPES = ("bfloat16", "float16", "float32", "float64", "int32", "int64", "int8")
_COMPILED_LAYER = -1
_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}
_MAX_TENSORS = 8

#: Takes this rank's bytes, and returns all ranks' in order.
AllGather = Callable[[bytes], bytes]
_Gather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)


class MoeError(RuntimeError):
    """The compiler or the runtime has refused something, or has failed."""


@dataclass(frozen=True)
class Port:
    """An input or an output of a layer, which has `width` values for each token."""

    name: str
    dtype: str
    width: int


@dataclass(frozen=True)
class Parameter:
    """A tensor that the caller owns. One that is not in a forward is only packed and unpacked."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_in_forward: bool


class _ModuleInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("target", c_char_p),
        ("weight_bytes", c_size_t),
        ("num_inputs", c_int32),
        ("num_outputs", c_int32),
        ("num_ranks", c_int32),
        ("splits_tokens", c_int32),
        ("chunk_tokens", c_int64),
        ("num_parameters", c_int32),
    )


class _ParameterInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("dtype", c_int),
        ("num_dimensions", c_int32),
        ("shape", c_int64 * 3),
        ("strides", c_int64 * 3),
        ("is_in_forward", c_int32),
    )


class _TensorInfo(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("name", c_char_p), ("width", c_int64), ("dtype", c_int))


class _Requirements(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("workspace_bytes", c_size_t), ("capturable", c_int32))


class _InstanceOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_int32),
        ("rank", c_int32),
        ("nccl_comm", c_void_p),
        ("all_gather", _Gather),
        ("all_gather_context", c_void_p),
    )


_Struct = TypeVar("_Struct", bound=ctypes.Structure)


@functools.cache
def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(__file__).parent / "lib" / "libmoe_runtime.so.1"))
    library.moe_last_error.restype = c_char_p
    library.moe_version.restype = c_char_p
    return library


def get_version() -> str:
    return str(_load().moe_version().decode())


def _make_error() -> MoeError:
    return MoeError(_load().moe_last_error().decode(errors="replace"))


def _check(status: int) -> None:
    if status:
        raise _make_error()


def _ask(kind: type[_Struct], function: Any, *arguments: object) -> _Struct:
    answer = kind(ctypes.sizeof(kind))
    _check(function(*arguments, byref(answer)))
    return answer


class Source:
    """The checkpoint at `path`, or else tensors that are bound one by one."""

    def __init__(self, path: str | None = None) -> None:
        self.handle = c_void_p()
        self._owners: list[object] = []
        if path is None:
            _check(_load().moe_source_create(byref(self.handle)))
        else:
            _check(_load().moe_source_open(os.fsencode(path), byref(self.handle)))

    def bind(self, name: str, dtype: str, shape: Sequence[int], address: int, owner: Any) -> None:
        sizes = (c_int64 * len(shape))(*shape)
        _check(
            _load().moe_source_bind(
                self.handle,
                name.encode(),
                DTYPES.index(dtype),
                sizes,
                len(shape),
                c_void_p(address),
            )
        )
        self._owners.append(owner)

    def close(self) -> None:
        _load().moe_source_close(self.handle)
        self.handle = c_void_p()
        self._owners.clear()


class Instance:
    """A module on a device. It is never destroyed, as a CUDA graph may hold its kernels."""

    def __init__(self, path: str, device: int, rank: int, size: int, gather: AllGather | None):
        library = _load()
        self.device = device
        self._module = c_void_p()
        self._handle = c_void_p()
        self._gather = gather
        self._cause: BaseException | None = None
        self._callback = _Gather(self._gather_for_library) if gather else _Gather()
        _check(library.moe_module_open(os.fsencode(path), byref(self._module)))
        try:
            info = _ask(_ModuleInfo, library.moe_module_get_info, self._module)
            if info.num_ranks != size:
                raise MoeError(f"'{path}' is for {info.num_ranks} ranks, but there are {size}")
            options = _InstanceOptions(
                ctypes.sizeof(_InstanceOptions), device, rank, None, self._callback
            )
            if library.moe_instance_create(self._module, byref(options), byref(self._handle)):
                self._raise_error()
        except BaseException:
            library.moe_module_close(self._module)
            raise

        self.weight_bytes: int = info.weight_bytes
        self.splits_tokens = bool(info.splits_tokens)
        self.inputs = self._list_ports(library.moe_module_get_input, info.num_inputs)
        self.outputs = self._list_ports(library.moe_module_get_output, info.num_outputs)
        self.parameters = tuple(map(self._describe_parameter, range(info.num_parameters)))
        self.find_workspace_bytes = functools.lru_cache(1024)(self._find_workspace_bytes)
        # moe_forward_args. Packing it is several times as fast as filling a Structure.
        arrays = (f"{n}P{8 * (_MAX_TENSORS - n)}x" for n in (info.num_inputs, info.num_outputs))
        self._arguments = struct.Struct("NPqqPPN" + "".join(arrays) + "P")
        self._forward = library.moe_forward
        self._token_bytes = [
            port.width * _ITEM_BYTES[port.dtype] for port in (*self.inputs, *self.outputs)
        ]
        # Each part of a batch must start at a multiple of 16 bytes.
        aligned = 16 // math.gcd(16, *self._token_bytes)
        self._part_tokens = math.lcm(info.chunk_tokens, aligned)

    def _limit_threads(self) -> None:
        """On the CPU, this thread's next work uses no more threads than torch's would."""
        # Another thread may still be importing torch.
        count = getattr(sys.modules.get("torch"), "get_num_threads", None)
        _load().moe_limit_threads(count() if count and self.device == CPU else 0)

    def _raise_error(self) -> NoReturn:
        cause, self._cause = self._cause, None
        if cause is None or isinstance(cause, Exception):
            raise _make_error() from cause
        raise cause

    def _list_ports(self, function: Any, count: int) -> tuple[Port, ...]:
        infos = (_ask(_TensorInfo, function, self._module, index) for index in range(count))
        return tuple(Port(info.name.decode(), DTYPES[info.dtype], info.width) for info in infos)

    def _describe_parameter(self, index: int) -> Parameter:
        info = _ask(_ParameterInfo, _load().moe_module_get_parameter, self._module, index)
        shape, strides = (
            tuple(sizes[: info.num_dimensions]) for sizes in (info.shape, info.strides)
        )
        name = info.name.decode()
        return Parameter(name, DTYPES[info.dtype], shape, strides, bool(info.is_in_forward))

    def _gather_for_library(self, context: int, own: int, into: int, size: int) -> int:
        assert self._gather
        try:
            gathered = self._gather(ctypes.string_at(own, size))
        except BaseException as error:  # It cannot pass through C, so it is raised later.
            self._cause = error
            return 1
        ctypes.memmove(into, gathered, len(gathered))
        return 0

    def _find_workspace_bytes(self, tokens: int) -> int:
        function = _load().moe_module_get_requirements
        return int(_ask(_Requirements, function, self._module, c_int64(tokens)).workspace_bytes)

    def find_group_tokens(self, tokens: int, given: int | None) -> int:
        """The most tokens of any rank. Asks the others unless it is `given`."""
        if given is not None:
            if not self.splits_tokens:
                raise ValueError("group_tokens is only for a layer whose tokens are split")
            return given
        if self.splits_tokens and self._gather:
            return max(memoryview(self._gather(struct.pack("q", tokens))).cast("q"))
        return tokens

    def load_weights(self, source: Source, layer: int | None, address: int) -> None:
        self._limit_threads()
        which = self._handle, source.handle, c_int64(_COMPILED_LAYER if layer is None else layer)
        _check(_load().moe_compare_weights(*which))
        _check(_load().moe_load_weights(*which, c_void_p(address), c_size_t(self.weight_bytes)))

    def count_weight_bytes(self, address: int) -> int:
        """Of those that `load_weights` was given, the ones that hold something."""
        used = c_size_t()
        _check(_load().moe_count_weight_bytes(self._handle, c_void_p(address), byref(used)))
        return used.value

    def move_weights(self, stream: int, addresses: int, unpacks: bool) -> None:
        self._limit_threads()
        function = _load().moe_unpack_weights if unpacks else _load().moe_pack_weights
        _check(function(self._handle, c_void_p(addresses), c_void_p(stream)))

    def forward(self, stream: int, tokens: int, most: int, weights: int, *rest: int) -> None:
        """Takes the fields of `moe_forward_args` after its size, less the unused tensors. If the
        module has parameters, `weights` is the address of their addresses."""
        layout = self._arguments
        if self.parameters:
            arguments = layout.pack(layout.size, stream, tokens, most, 0, *rest, weights)
        else:
            arguments = layout.pack(layout.size, stream, tokens, most, weights, *rest, 0)
        if self._forward(self._handle, arguments):
            self._raise_error()

    def forward_on_cpu(
        self,
        tokens: int,
        most: int,
        weights: int,
        get_workspace: Callable[[int], int],
        size: int,
        *tensors: int,
    ) -> None:
        """Returns to Python after each chunk, where a signal can stop it."""
        self._limit_threads()
        # Ranks meet in Python in every chunk. One that stopped between two would be out of step.
        if self._gather or most != tokens or tokens <= self._part_tokens:
            self.forward(0, tokens, most, weights, get_workspace(size), size, *tensors)
            return
        for first in range(0, tokens, self._part_tokens):
            count = min(self._part_tokens, tokens - first)
            part = (at + first * step for at, step in zip(tensors, self._token_bytes, strict=True))
            self.forward(0, count, count, weights, get_workspace(size), size, *part)


#: By a hash of all that went into each. Torch's graphs name an instance by that key.
INSTANCES: dict[str, Instance] = {}
