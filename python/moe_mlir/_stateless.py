"""A compiled layer that holds no weights: each call is given the caller's own tensors."""

import array
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from moe_mlir import _op
from moe_mlir._compiler import TYPE_NAMES, Json, Options
from moe_mlir._deployment import Deployment
from moe_mlir._layer import Device, describe_import
from moe_mlir._layer_names import LAYER_NUMBER
from moe_mlir._library import Port
from moe_mlir._tensors import choose_device, name_dtype
from moe_mlir._torch import is_watched

#: The compiler sees only bytes in these.
_BYTES = ("int8", "uint8", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2")


class Outline(NamedTuple):
    """What the code that reads a tensor depends on."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Outline":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride())

    def fits(self, tensor: Tensor) -> bool:
        """The stride of a dimension of size 1 means nothing."""
        if tensor.dtype is not self.dtype or tensor.shape != self.shape:
            return False
        strides = tensor.stride()
        return strides == self.strides or all(
            size == 1 or own == other
            for size, own, other in zip(self.shape, self.strides, strides, strict=True)
        )

    def __str__(self) -> str:
        return f"{name_dtype(self.dtype)} {list(self.shape)} with strides {list(self.strides)}"


def _is_plain(tensor: Tensor) -> bool:
    """Whether its memory is its value."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not tensor.is_neg()
    )


def describe_parameters(tensors: Mapping[str, Tensor]) -> Json:
    """As the `tensors` of a request, with their strides."""
    described: Json = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or not _is_plain(tensor):
            raise TypeError(
                f"expected '{name}' to be a plain torch tensor, whose memory is its value, found "
                f"a {type(tensor).__name__}"
            )
        dtype = name_dtype(tensor.dtype)
        if dtype not in _BYTES and dtype not in TYPE_NAMES:
            raise TypeError(f"'{name}' holds {dtype}, which no kernel reads")
        described[name] = {
            "dtype": "i8" if dtype in _BYTES else TYPE_NAMES[dtype],
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
        }
    return described


class StatelessLayer:
    """Serves any tensors of the types, shapes and strides that it was made from."""

    def __init__(self, key: str, outlines: Mapping[str, Outline], layer: int | None = None) -> None:
        self._key = key
        self._runner = runner = _op.find_runner(key)
        self.device: torch.device = runner.device
        self.inputs: tuple[Port, ...] = runner.instance.inputs
        self.outputs: tuple[Port, ...] = runner.instance.outputs
        #: In the module's order, each with whether a call reads it.
        self._parameters: list[tuple[str, Outline, bool]] = []
        for parameter in runner.instance.parameters:
            # Layers of one shape share the module of the first.
            name = parameter.name
            name = name if layer is None else LAYER_NUMBER.sub(str(layer), name, count=1)
            # Any that the compiler has added holds packed bytes, or an address.
            dtype = torch.int64 if parameter.dtype == "int64" else torch.uint8
            own = Outline(dtype, parameter.shape, parameter.strides)
            self._parameters.append((name, outlines.get(name, own), parameter.is_in_forward))
        #: Those that a call reads.
        self.tensor_names: tuple[str, ...] = tuple(n for n, _, read in self._parameters if read)
        self._outlines = [outline for _, outline, read in self._parameters if read]
        self._usual = [
            (place, name, *outline)
            for place, (name, outline, read) in enumerate(self._parameters)
            if read
        ]

    def __copy__(self) -> "StatelessLayer":
        return self

    def __deepcopy__(self, memo: object) -> "StatelessLayer":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"cannot pickle a {type(self).__name__}, whose code is loaded into this process; make "
            "it again"
        )

    def _fits(self, tensor: Tensor | None, outline: Outline) -> bool:
        return tensor is not None and tensor.device == self.device and outline.fits(tensor)

    def fits(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether a call takes them."""
        pairs = zip(self.tensor_names, self._outlines, strict=True)
        return all(self._fits(tensors.get(name), outline) for name, outline in pairs)

    def _select(self, tensors: Mapping[str, Tensor], name: str, outline: Outline) -> Tensor:
        tensor = tensors.get(name)
        if tensor is None:
            raise ValueError(f"the tensors have no '{name}'")
        if not self._fits(tensor, outline):
            raise ValueError(
                f"expected '{name}' to be {outline} on {self.device}, found "
                f"{Outline.of(tensor)} on {tensor.device}"
            )
        return tensor

    def _locate(self, tensors: Mapping[str, Tensor]) -> "array.array[int]":
        """The addresses of all parameters, and 0 for those that are not given."""
        addresses = array.array("Q")
        for name, outline, _ in self._parameters:
            tensor = self._select(tensors, name, outline) if name in tensors else None
            if tensor is not None and not _is_plain(tensor):
                raise TypeError(f"expected '{name}' to be a plain tensor")
            addresses.append(0 if tensor is None else tensor.data_ptr())
        return addresses

    def _try_locating(self, tensors: Mapping[str, Tensor]) -> "array.array[int] | None":
        """The addresses for a forward, in the fewest steps. None if any tensor needs more."""
        addresses = array.array("Q", self._runner.no_addresses)
        device, is_grad_enabled = self.device, torch.is_grad_enabled()
        for place, name, dtype, shape, strides in self._usual:
            tensor = tensors.get(name)
            if (
                tensor is None
                or tensor.dtype is not dtype
                or tensor.shape != shape
                or tensor.device != device
                or not _is_plain(tensor)
                or tensor.stride() != strides
                or (is_grad_enabled and tensor.requires_grad)
            ):
                return None
            addresses[place] = tensor.data_ptr()
        return addresses

    def __call__(
        self, *inputs: Tensor, tensors: Mapping[str, Tensor], out: Tensor | None = None
    ) -> Tensor:
        """Runs tokens of shape `[..., hidden]` and any further `inputs`, on the current stream."""
        if not is_watched(*inputs, out=out) and (addresses := self._try_locating(tensors)):
            return self._runner.run_at(inputs, addresses, out)
        weights = [
            self._select(tensors, name, outline)
            for name, outline in zip(self.tensor_names, self._outlines, strict=True)
        ]
        output: Tensor = torch.ops.moe_mlir.forward.in_place(list(inputs), weights, self._key)
        if out is None:
            return output
        self._runner.check_output(out, output.shape)
        return out.copy_(output)


def compile_block(
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    layer: int,
    *,
    dtype: object = None,
    device: "Device | None" = None,
    options: Options | None = None,
) -> StatelessLayer:
    """As `Layer.from_state_dict`, for floats that are read in place. Reads none of their values."""
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    model = {"config": settings, "tensors": describe_parameters(tensors), "in-place": True}
    deployment = Deployment(choose_device(device, tensors), None, options)
    key, _ = deployment.compile(model | describe_import(layer, dtype, experts_only=False))
    return StatelessLayer(key, {name: Outline.of(t) for name, t in tensors.items()}, layer)
