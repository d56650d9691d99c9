"""Routed experts for an engine that owns their weights."""

import inspect
import operator
from collections.abc import Mapping

import torch
from torch import Tensor

from moe_mlir._compiler import LAYER_TYPES, TYPE_NAMES, Json, Options
from moe_mlir._config import Activation, ExpertsConfig, check_finite
from moe_mlir._deployment import Deployment
from moe_mlir._gates import trace
from moe_mlir._layer import Device
from moe_mlir._library import MoeError
from moe_mlir._stateless import Outline, StatelessLayer, describe_parameters
from moe_mlir._tensors import choose_device, name_dtype

PACKED = "packed"
ESCAPES = "escapes"
#: What a tensor of each codec may hold.
_CONTAINERS = {
    "e4m3": ("float8_e4m3fn",),
    "int8": ("int8", "int32"),
    "int4": ("uint8", "int32"),
    "e2m1": ("uint8", "float4_e2m1fn_x2", "int32"),
}


def _name_type(what: str, dtype: object, allowed: tuple[str, ...]) -> str:
    name = name_dtype(dtype)
    if name not in allowed:
        raise TypeError(f"expected {what} to be {' or '.join(allowed)}, found {name}")
    return TYPE_NAMES[name]


def _describe_activation(activation: Activation) -> Json:
    # The transformers integration traces functions of one tensor that holds both parts.
    if isinstance(activation, dict):
        return {"function": activation}
    if not callable(activation):
        return {"activation": str(activation)}
    parameters = inspect.signature(getattr(activation, "forward", activation)).parameters.values()
    count = sum(parameter.default is parameter.empty for parameter in parameters)
    if count not in (1, 2):
        raise TypeError(f"expected an activation of 1 or 2 tensors, found one of {count}")
    return {"function": trace(lambda parts: activation(*parts.chunk(count, -1)), count, 2, False)}


def _check_scales(tensors: Mapping[str, Tensor], matrix: str) -> None:
    """The compiler takes their bytes for e4m3 beside global scales, and else for E8M0."""
    name, global_name = f"{matrix}_scales", f"{matrix}_global_scales"
    if name not in tensors:
        return
    found = name_dtype(tensors[name].dtype)
    if global_name in tensors:
        if found != "float8_e4m3fn":
            raise TypeError(
                f"expected '{name}' to hold float8_e4m3fn beside '{global_name}', found {found}"
            )
    elif found == "float8_e4m3fn":
        raise TypeError(f"expected '{global_name}' beside '{name}' of float8_e4m3fn, as in NVFP4")
    elif found in ("int8", "float4_e2m1fn_x2"):
        raise TypeError(f"expected '{name}' to hold floats or E8M0 bytes, found {found}")


def _check_containers(tensors: Mapping[str, Tensor], config: ExpertsConfig) -> None:
    """The compiler cannot tell one type of 8 bits from another."""
    codec = config.format.codec if config.format else None
    allowed = _CONTAINERS.get(codec or "", LAYER_TYPES)
    for name in tensors.keys() & {"gate_up", "down"}:
        if (found := name_dtype(tensors[name].dtype)) not in allowed:
            why = f"for the codec {codec}" if codec else "without a format"
            raise TypeError(
                f"expected '{name}' to hold {' or '.join(allowed)} {why}, found {found}"
            )
        _check_scales(tensors, name)
        if codec == "int8" and (zeros := tensors.get(f"{name}_zeros")) is not None:
            _name_type(f"'{name}_zeros' for the codec int8", zeros.dtype, _CONTAINERS[codec])


def _describe_model(tensors: Mapping[str, Tensor], config: ExpertsConfig) -> Json:
    if not isinstance(config, ExpertsConfig):
        raise TypeError(f"expected a moe_mlir.ExpertsConfig, found {type(config).__name__}")
    described = describe_parameters(tensors)
    _check_containers(tensors, config)
    experts = _describe_activation(config.activation) | {
        "top-k": operator.index(config.top_k),
        "interleaved": bool(config.interleaved),
        "weight-on-input": bool(config.weight_on_input),
        "scale": check_finite("scale", config.scale),
        "combine": bool(config.combine),
        "storage": "compact" if config.compact else PACKED if config.packed else "in-place",
    }
    if config.compact and not config.packed:
        raise ValueError("expected compact=True only with packed=True")
    for key, dtype, allowed in (
        ("dtype", config.dtype, LAYER_TYPES),
        ("ids-dtype", config.ids_dtype, ("int32", "int64")),
        ("routing-dtype", config.routing_dtype, LAYER_TYPES),
    ):
        if dtype is not None:
            experts[key] = _name_type(key.replace("-", "_"), dtype, allowed)
    if config.routing is not None:
        experts["routing"] = config.routing.describe()
    elif "router" in tensors:
        raise ValueError("a 'router' needs a routing in the config")
    if config.format is not None:
        experts["format"] = config.format.describe()
    if config.quantize is not None:
        experts["quantize"] = str(config.quantize)
    return {"experts": experts, "tensors": described}


class Experts(StatelessLayer):
    """Compiled for the types, shapes and strides of `tensors`, which may be on `meta`.

    It keeps no reference to them. Each call is given the tensors to read, so one object serves
    all layers of a model.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        config: ExpertsConfig,
        *,
        device: "Device | None" = None,
        options: Options | None = None,
    ) -> None:
        model = _describe_model(tensors, config)
        key, _ = Deployment(choose_device(device, tensors), None, options).compile(model)
        super().__init__(key, {name: Outline.of(tensor) for name, tensor in tensors.items()})
        self.config = config
        #: Those that `pack` reads. A call reads `packed` in their place.
        self.packed_names = tuple(name for name, _, is_read in self._parameters if not is_read)

    @staticmethod
    def find_obstacle(
        tensors: Mapping[str, Tensor],
        config: ExpertsConfig,
        *,
        device: "Device | None" = None,
        options: Options | None = None,
        needs_tensor_cores: bool = True,
    ) -> str | None:
        """Why the constructor would refuse the same arguments, or None. Compiles nothing.

        With `needs_tensor_cores`, a GEMM that would run on a GPU without them is an obstacle too.
        """
        try:
            model = _describe_model(tensors, config)
            reply = Deployment(choose_device(device, tensors), None, options).query(model)
        except (MoeError, TypeError, ValueError) as error:
            return str(error)
        if needs_tensor_cores and reply.plain_gemms:
            return (
                f"{' and '.join(reply.plain_gemms)} would not run on tensor cores, for this GPU "
                "and these types, strides and scales"
            )
        return None

    @property
    def packed_shape(self) -> tuple[int, ...]:
        """The experts, and the bytes that each takes once it is packed."""
        for name, outline, _ in self._parameters:
            if name == PACKED:
                return outline.shape
        raise MoeError("these experts read their weights in place; set packed=True in their config")

    def pack(self, tensors: Mapping[str, Tensor], *, out: Tensor | None = None) -> Tensor:
        """Packs on the current stream, into bytes of `packed_shape` with a row for each expert."""
        shape = self.packed_shape
        packed = torch.zeros(shape, dtype=torch.uint8, device=self.device) if out is None else out
        self._move(tensors, self._name_rows(packed), unpacks=False)
        return packed

    def unpack(
        self, packed: Tensor, *, out: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """The tensors of `packed_names`, with the bits that `pack` was given."""
        _ = self.packed_shape
        return self._unpack(self._name_rows(packed), out)

    def _name_rows(self, packed: Tensor) -> dict[str, Tensor]:
        if self.config.compact:
            raise MoeError("compact weights are more than one tensor; use a PackedTensors for them")
        return {PACKED: packed}

    def _unpack(
        self, packed: Mapping[str, Tensor], out: Mapping[str, Tensor] | None
    ) -> dict[str, Tensor]:
        if self.config.quantize is not None:
            raise MoeError("quantize= has rounded the weights, so the originals cannot be unpacked")
        if out is None:
            out = {
                name: torch.empty_strided(o.shape, o.strides, dtype=o.dtype, device=self.device)
                for name, o, is_read in self._parameters
                if not is_read
            }
        self._move(out, packed, unpacks=True)
        return {name: out[name] for name in self.packed_names}

    def _move(
        self, tensors: Mapping[str, Tensor], packed: Mapping[str, Tensor], unpacks: bool
    ) -> None:
        if missing := [name for name in self.packed_names if name not in tensors]:
            raise ValueError(f"the tensors have no '{missing[0]}'")
        own = {name: tensors[name] for name in self.packed_names} | dict(packed)
        self._runner.move_weights(self._locate(own), unpacks)

    def __call__(
        self, *inputs: Tensor, tensors: Mapping[str, Tensor], out: Tensor | None = None
    ) -> Tensor:
        if self.config.combine:
            return super().__call__(*inputs, tensors=tensors, out=out)
        terms = self.config.top_k, self.inputs[0].width
        if out is None:
            return super().__call__(*inputs, tensors=tensors).unflatten(-1, terms)
        if out.shape[-2:] != terms or not out.is_contiguous():
            raise ValueError(f"expected a contiguous 'out' whose shape ends with {list(terms)}")
        super().__call__(*inputs, tensors=tensors, out=out.flatten(-2))
        return out
