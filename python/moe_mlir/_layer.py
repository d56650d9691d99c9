"""A compiled layer with its weights."""

import contextlib
import importlib.util
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from moe_mlir import _hub, _numpy
from moe_mlir._compiler import LAYER_TYPES, TYPE_NAMES, Json, Options, check_import, describe_path
from moe_mlir._deployment import Deployment
from moe_mlir._fork import delay_forks
from moe_mlir._layer_names import count_decoder_layers, number_mtp_layers, select_layer
from moe_mlir._library import INSTANCES, MoeError, Port, Source
from moe_mlir._tensors import Tensor, bind, choose_device, describe_tensors, find_dtype, name_dtype

if TYPE_CHECKING:
    import torch

    from moe_mlir._torch import Runner

Device: TypeAlias = "str | int | torch.device"
Group: TypeAlias = "torch.distributed.ProcessGroup"
PathLike: TypeAlias = "str | os.PathLike[str]"


@contextlib.contextmanager
def _open_source(weights: "PathLike | Mapping[str, Tensor]") -> Iterator[Source]:
    path = None if isinstance(weights, Mapping) else os.fspath(weights)
    if path is not None and path.endswith(".json"):
        raise MoeError(f"'{path}' holds no weights; name the checkpoint's folder")
    with contextlib.closing(Source(path)) as source:
        if isinstance(weights, Mapping):
            bind(source, weights)
        yield source


def _check_folder(folder: PathLike) -> None:
    path = os.fspath(folder)
    if os.path.isfile(path):
        raise MoeError(f"'{path}' is a file; name the checkpoint's folder")
    if not os.path.isdir(path):
        raise MoeError(f"there is no folder '{path}'")


def _fetch_layer(snapshot: _hub.Snapshot, model: Json, options: Options | None) -> None:
    """The shards that the compiler reads. No other rank takes part, as each may lack others."""
    if options is not None and options.families is not None:
        model = model | {"families": describe_path(options.families)}
    snapshot.supply(lambda: check_import(model))


def _find_gather(group: "Group | None", key: str) -> Callable[[bytes], bytes]:
    if group is None:
        return bytes
    with delay_forks:
        from moe_mlir._ranks import Ranks

    return Ranks(group, INSTANCES[key].device).gather


def describe_import(layer: int | None, dtype: object, experts_only: bool) -> Json:
    """The keys of a request's `model` that say which layer to import, and how."""
    keys: Json = {"experts-only": bool(experts_only)}
    if layer is not None:
        # A number from a command line is text, and a fraction must not be cut off.
        keys["layer"] = int(str(layer))
    if dtype is not None:
        name = name_dtype(dtype)
        if name not in LAYER_TYPES:
            raise ValueError(f"expected a dtype of {', '.join(LAYER_TYPES)}, found {name}")
        keys["dtype"] = TYPE_NAMES[name]
    return keys


def _describe_experts(top_k: int, activation: str) -> Json:
    return {"top-k": operator.index(top_k), "activation": str(activation)}


def build_layer(
    tensors: Mapping[str, Tensor],
    experts: Json,
    device: "Device | None",
    group: "Group | None" = None,
    options: Options | None = None,
) -> "Layer":
    """`tensors` has `gate_up` and `down`, and may have a `_bias` of each and a `router`.

    `experts` is what their shapes leave open, as a request has it.
    """
    deployment = Deployment(choose_device(device, tensors), group, options)
    if (stored := find_dtype("down", tensors["down"])) not in LAYER_TYPES:
        raise TypeError(f"expected weights of {', '.join(LAYER_TYPES)}, found {stored}")
    key, _ = deployment.compile({"experts": experts, "tensors": describe_tensors(tensors)})
    with _open_source(tensors) as source:
        return Layer(key, source, None)


class Layer:
    """One MoE layer, or its experts alone, on one device. The class methods make one.

    It keeps its weights in a layout of its own, and no reference to what they came from. With a
    torch.distributed `group` it is sharded, and all ranks must make it and call it together.
    """

    def __init__(self, key: str, source: Source, layer: int | None) -> None:
        instance = INSTANCES[key]
        #: The inputs and the outputs, in the order of a call.
        self.inputs: tuple[Port, ...] = instance.inputs
        self.outputs: tuple[Port, ...] = instance.outputs
        self._key = key
        self._weights: Any
        self._runner: Runner | None = None
        if importlib.util.find_spec("torch"):
            with delay_forks:
                from moe_mlir import _op

            self._runner = _op.find_runner(key)
            self._weights = self._runner.allocate_weights()
        else:
            self._weights = _numpy.allocate(instance.weight_bytes)
        instance.load_weights(source, layer, self._locate_weights())
        if self._runner:
            self._weights = self._runner.shrink_weights(self._weights)

    def __copy__(self) -> "Layer":
        """Nothing changes a layer, so it is its own copy."""
        return self

    def __deepcopy__(self, memo: object) -> "Layer":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "cannot pickle a moe_mlir.Layer, whose code is loaded into this process; make it "
            "again from its weights"
        )

    def _locate_weights(self) -> int:
        return int(self._weights.data_ptr() if self._runner else self._weights.ctypes.data)

    @property
    def weight_bytes(self) -> int:
        """The memory that this rank's weights take."""
        return int(self._weights.nbytes)

    def __call__(
        self, hidden_states: Tensor, *more: Tensor, group_tokens: int | None = None
    ) -> Any:
        """Runs tokens of shape `[..., hidden]`, and any further `inputs`, on the current stream.

        Returns the same kind of tensor, or a tuple of them if there are several `outputs`. With
        split tokens, `group_tokens` is the most that any rank has; without it the ranks first
        tell each other, which a CUDA graph cannot capture.
        """
        runner = self._runner
        tokens: Any = hidden_states
        # Dynamo cannot trace `not` on a tuple of tensors.
        is_alone = len(more) == 0 and group_tokens is None
        if is_alone and runner is not None and not runner.is_watched(tokens):
            output = runner.try_usual(tokens, self._weights.data_ptr())
            if output is not None:
                return output
        inputs: Any = (hidden_states, *more)
        outputs: list[Any]
        if runner is not None and not isinstance(hidden_states, np.ndarray):
            outputs = runner.call(inputs, self._weights, group_tokens)
        else:
            outputs = _numpy.run(INSTANCES[self._key], inputs, self._locate_weights(), group_tokens)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @classmethod
    def _load_from_hub(
        cls, key: str, snapshot: _hub.Snapshot, layer: int | None, group: "Group | None"
    ) -> "Layer":
        """Fetches what only the library reads: a stored module's tensors, and static scales."""

        def load() -> "Layer":
            with _open_source(snapshot.folder) as source:
                return cls(key, source, layer)

        return snapshot.supply(load, _find_gather(group, key))

    @classmethod
    def from_checkpoint(
        cls,
        folder: PathLike,
        layer: int | None = None,
        *,
        revision: str | None = None,
        dtype: object = None,
        experts_only: bool = False,
        device: Device = "cpu",
        group: "Group | None" = None,
        options: Options | None = None,
    ) -> "Layer":
        """A decoder layer's MoE block, by default the first, from a Hugging Face checkpoint.

        `folder` may also be a name on the Hub, with a `revision`. Only the shards that hold the
        block are fetched.
        """
        deployment = Deployment(device, group, options)
        wanted = describe_import(layer, dtype, experts_only)
        if name := _hub.find_name(folder, revision):
            snapshot = _hub.Snapshot(name, revision)
            model = {"checkpoint": describe_path(snapshot.folder)} | wanted
            _fetch_layer(snapshot, model, options)
            key, number = deployment.compile(model)
            return cls._load_from_hub(key, snapshot, number, group)
        _check_folder(folder)
        with _open_source(folder) as source:
            key, number = deployment.compile({"checkpoint": describe_path(folder)} | wanted)
            return cls(key, source, number)

    @classmethod
    def from_state_dict(
        cls,
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        layer: int,
        *,
        dtype: object = None,
        experts_only: bool = False,
        device: "Device | None" = None,
        group: "Group | None" = None,
        options: Options | None = None,
    ) -> "Layer":
        """The same, from the content of `config.json` and tensors under a checkpoint's names."""
        own = select_layer(number_mtp_layers(tensors, count_decoder_layers(config)), layer)
        deployment = Deployment(choose_device(device, own), group, options)
        # Tensors in memory are floats, whatever they were loaded from.
        settings = {key: value for key, value in config.items() if key != "quantization_config"}
        model = {"config": settings, "tensors": describe_tensors(own)}
        key, _ = deployment.compile(model | describe_import(layer, dtype, experts_only))
        with _open_source(own) as source:
            return cls(key, source, layer)

    @classmethod
    def from_tensors(
        cls,
        router: Tensor,
        gate_up: Tensor,
        down: Tensor,
        *,
        top_k: int,
        normalize: bool = True,
        activation: str = "silu",
        device: "Device | None" = None,
        group: "Group | None" = None,
        options: Options | None = None,
    ) -> "Layer":
        """A layer with a softmax `router` of `[experts, hidden]`, before `from_experts`."""
        tensors = {"router": router, "gate_up": gate_up, "down": down}
        experts = _describe_experts(top_k, activation) | {"routing": {"normalize": bool(normalize)}}
        return build_layer(tensors, experts, device, group, options)

    @classmethod
    def from_experts(
        cls,
        gate_up: Tensor,
        down: Tensor,
        *,
        top_k: int,
        activation: str = "silu",
        device: "Device | None" = None,
        group: "Group | None" = None,
        options: Options | None = None,
    ) -> "Layer":
        """Experts that are called with `(hidden_states, topk_ids, topk_weights)`.

        `gate_up` is `[experts, 2 * width, hidden]` with the gate first, or half of that for experts
        without a gate. `down` is `[experts, hidden, width]`, and its dtype is the layer's.
        """
        tensors = {"gate_up": gate_up, "down": down}
        return build_layer(tensors, _describe_experts(top_k, activation), device, group, options)

    @classmethod
    def from_module(
        cls,
        module: PathLike,
        weights: "PathLike | Mapping[str, Tensor]",
        layer: int | None = None,
        *,
        revision: str | None = None,
        num_hidden_layers: int | None = None,
        device: Device = "cpu",
        group: "Group | None" = None,
    ) -> "Layer":
        """A file of `moe-run --emit module`, with the weights of its own layer or of another.

        `weights` may also be a name on the Hub, with a `revision`. A mapping has no config, so
        `num_hidden_layers` gives the number of its first MTP layer.
        """
        if num_hidden_layers is not None and not isinstance(weights, Mapping):
            raise ValueError("num_hidden_layers is only for a mapping; config.json gives it here")
        # The library would take -1 for the module's own layer, and not for the last.
        if layer is not None and layer < 0:
            raise ValueError(f"expected layer to be at least 0, found {layer}")
        name = _hub.find_name(weights, revision)
        key = Deployment(device, group).open(os.fspath(module))
        if name:
            return cls._load_from_hub(key, _hub.Snapshot(name, revision), layer, group)
        if isinstance(weights, Mapping):
            weights = number_mtp_layers(weights, num_hidden_layers)
            weights = weights if layer is None else select_layer(weights, layer)
        with _open_source(weights) as source:
            return cls(key, source, layer)
